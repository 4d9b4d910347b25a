"""Shared libraries and WebAssembly modules, from the system's linker."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.backends.cpu.library.processors import object_format
from tensorkiln.backends.cpu.target import Target, host_target
from tensorkiln.errors import KilnError

_WASM_STACK_BYTES = 65536
# Some triples hold two of these, of which the first counts.
_SYSTEMS = ("android", "musl", "linux", "freebsd", "ios", "apple")
_WITHOUT = "An object file (.o) needs no linker"


def lowest_address(target: Target, linked: bool) -> int:
    """Below which there is no data. Every WebAssembly linker leaves the first kilobyte empty."""
    return 0 if object_format(target) != "Wasm" else _WASM_STACK_BYTES if linked else 1024


def _from_environment() -> list[str]:
    text = os.environ.get("CC", "")
    try:
        return [text] if shutil.which(text) else shlex.split(text)
    except ValueError as error:
        raise KilnError(f"CC is {text!r}, which is not a command: {error}") from None


def _platform(target: Target) -> tuple[str, str | None]:
    """A compiler for one system links the objects of another, against the wrong C library."""
    return target.architecture, next((name for name in _SYSTEMS if name in target.triple), None)


def find_linker(target: Target) -> list[str]:
    """The start of a command. It is looked for before the long work of compiling."""
    command = _from_environment()
    if object_format(target) == "Wasm":
        # CC is usually a compiler for this machine, and only Clang can link for others too.
        if any("clang" in word for word in command):
            command += ["--target=wasm32", "-nostdlib"]
        elif shutil.which("wasm-ld"):
            return ["wasm-ld"]
        else:
            raise KilnError(
                "a .wasm needs LLVM's linker, wasm-ld: install it (apt install lld, or brew "
                f"install lld), or set CC to a Clang that has it. {_WITHOUT}"
            )
    if command:
        if not shutil.which(command[0]):
            raise KilnError(f"CC is {command[0]!r}, which was not found: install it, or unset CC")
        return command
    if _platform(target) == _platform(host_target()):
        names, advice = ["cc", "gcc", "clang"], "apt install gcc, or xcode-select --install"
    else:
        system = target.triple.replace("-unknown-", "-")
        names, advice = [f"{system}-gcc"], "for AArch64 Linux, apt install gcc-aarch64-linux-gnu"
    if found := next(filter(shutil.which, names), None):
        return [found]
    raise KilnError(
        f"a shared library needs a C compiler to link it, and there is no {' or '.join(names)}: "
        f"install one ({advice}), or set CC to one for {target.triple}. {_WITHOUT}"
    )


def link(
    linker: Sequence[str], target: Target, code: Path, output: Path, functions: Sequence[str]
) -> None:
    if object_format(target) == "Wasm":
        # With the stack first, an overflow traps and cannot reach the weights.
        options = ["--stack-first", "-z", f"stack-size={_WASM_STACK_BYTES}", "--no-entry"]
        options += ["--strip-all", *(f"--export={name}" for name in [*functions, "__heap_base"])]
        rest = []
    elif object_format(target) == "Mach-O":
        options, rest = ["-install_name", f"@rpath/{output.name}"], ["-shared"]
    else:
        # Android requires a soname. Elsewhere, one would hide the path that a program links by.
        options = [f"-soname={output.name}"] * ("android" in target.triple)
        rest = ["-shared", "-pthread", "-lm"]
    if list(linker) != ["wasm-ld"]:
        options = [word for option in options for word in ("-Xlinker", option)]
    command = [*linker, str(code), "-o", str(output), *options, *rest]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode or not output.exists():
        said = done.stderr.strip() or f"it ended with status {done.returncode} and wrote nothing"
        raise KilnError(f"{shlex.join(linker)} could not link for {target.triple}: {said}")
