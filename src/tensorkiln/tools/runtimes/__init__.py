"""Each format's own runtime. It runs in a process of its own: a bad file can crash its kernels."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensorkiln.errors import KilnError
from tensorkiln.formats import sources
from tensorkiln.ir import Array
from tensorkiln.tools.child import Child, Crash

Arrays = dict[str, Array]

_LONGEST_REASON = 400


class Call(NamedTuple):
    """One run of a file, with fresh state. `inputs` are in the model's order.

    `outputs` names the results where the file does not. With `cut`, the inputs and outputs may be
    any tensors. `plain` turns off the runtime's optimizer or fast kernels. `inner` asks for those
    of these tensors that it has, besides the outputs.
    """

    path: Path
    inputs: Arrays
    outputs: Sequence[str]
    signature: str | None = None
    trust_code: bool = False
    cut: bool = False
    plain: bool = False
    inner: Sequence[str] = ()


class Runtime(NamedTuple):
    """The module `name` of this package has `run(call)`, and needs `package`.

    `lacks` matches the refusals of files that are valid all the same.
    """

    name: str
    title: str
    package: str
    cuts: bool = False
    has_plain_mode: bool = False
    shows_inner: bool = False
    lacks: str | None = None

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


RUNTIMES = {
    sources.ONNX: Runtime(
        "onnx_runtime",
        "ONNX Runtime",
        "onnxruntime",
        cuts=True,
        has_plain_mode=True,
        shows_inner=True,
        lacks="NOT_IMPLEMENTED|not a registered function|official released|Unsupported model IR"
        "|Numpy_type|No corresponding Numpy type|not supported|[Uu]nsupported",
    ),
    sources.TFLITE: Runtime(
        "litert", "LiteRT", "ai_edge_litert", has_plain_mode=True, shows_inner=True
    ),
    sources.TENSORFLOW: Runtime(
        "tf_session", "TensorFlow", "tensorflow", cuts=True, shows_inner=True
    ),
    sources.KERAS: Runtime("tf_keras", "Keras", "keras"),
    sources.PYTORCH: Runtime("pytorch", "PyTorch", "torch", shows_inner=True),
    sources.STABLEHLO: Runtime(
        "xla", "XLA", "jaxlib", lacks="can't be translated to XLA|dynamic shapes|UNIMPLEMENTED"
    ),
}


class Refusal(KilnError):
    """A runtime refused a file or its inputs, or crashed."""

    def __init__(self, runtime: Runtime, reason: str) -> None:
        super().__init__(reason[:_LONGEST_REASON])
        self.is_a_lack = bool(runtime.lacks and re.search(runtime.lacks, reason))


class Workers(contextlib.AbstractContextManager["Workers"]):
    """A runtime's process starts at its first call."""

    def __init__(self) -> None:
        self._children: dict[Runtime, Child] = {}

    def __exit__(self, *exception: object) -> None:
        while self._children:
            self._children.popitem()[1].close()

    def run(self, runtime: Runtime, call: Call) -> Arrays:
        if runtime not in self._children:
            self._children[runtime] = Child()
        try:
            outcome = self._children[runtime].call(_run, runtime.name, call)
        except Crash:
            self._children.pop(runtime).close()
            raise Refusal(runtime, "it crashed") from None
        if isinstance(outcome, str):
            raise Refusal(runtime, outcome)
        return outcome


def _run(name: str, call: Call) -> Arrays | str:
    """A refusal goes back as text, since its class would make the parent import the runtime."""
    try:
        results: Arrays = importlib.import_module(f"{__name__}.{name}").run(call)
    except Exception as error:  # Each runtime has error classes of its own.
        return " ".join(str(error).split()) or type(error).__name__
    return results
