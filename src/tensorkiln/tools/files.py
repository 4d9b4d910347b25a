"""Arrays in .npz and .npy files."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorkiln.backends.arguments import quoted
from tensorkiln.errors import InputError, KilnError, UnsupportedError
from tensorkiln.formats.staging import staged
from tensorkiln.ir import Array
from tensorkiln.ir.graph import TensorSpec
from tensorkiln.ir.types import F32, flattened
from tensorkiln.tools.images import ImageRecipe, read_image

_ZIP_MAGIC = b"PK"
_DAMAGE = (
    ValueError,
    EOFError,
    MemoryError,
    RuntimeError,
    SyntaxError,  # From Pillow, for a PNG file with a bad chunk.
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_inputs(
    requests: Sequence[str], specs: Sequence[TensorSpec], recipe: ImageRecipe
) -> tuple[dict[str, Array], list[str]]:
    """Each request is `FILE` or `NAME=FILE`. Also tells how each image was turned into numbers."""
    by_name = {spec.name: spec for spec in specs}
    inputs: dict[str, Array] = {}
    notes: list[str] = []
    for request in requests:
        name, path = _split(request, list(by_name))
        try:
            found = _read(path, name, by_name, recipe, notes)
        except OSError as error:
            raise InputError(f"cannot read the input {path}: {error.strerror or error}") from None
        except _DAMAGE as error:
            raise InputError(f"cannot read the input {path}: {error}") from None
        for key, array in found.items():
            if key in inputs:
                raise InputError(f"the input {key!r} is given twice")
            if key not in by_name:
                raise InputError(
                    f"{path} holds {key!r}, which is not an input; the inputs are {quoted(by_name)}"
                )
            # NumPy saves bfloat16 as two bytes with no type.
            dtype = by_name[key].dtype
            untyped = dtype.name == "bfloat16" and array.dtype == np.dtype("V2")
            inputs[key] = array.view(dtype) if untyped else array
    if not notes and recipe != ImageRecipe():
        raise KilnError("--mean, --std, --white and --bgr are for images, and no input is one")
    return inputs, notes


def refuse_lists(inputs: Collection[str]) -> None:
    """Commands neither read nor make up an input that is a list of tensors."""
    if inputs:
        raise UnsupportedError(
            f"the input {min(inputs)!r} is a sequence, which can be given only from Python"
        )


def _split(request: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """Both the name and the path may hold an equals sign."""
    if "=" not in request or os.path.exists(request):
        return None, Path(os.path.expanduser(request))
    for name in sorted(names, key=len, reverse=True):
        if request.startswith(f"{name}="):
            return name, Path(os.path.expanduser(request[len(name) + 1 :]))
    raise InputError(
        f"the model has no input {request.partition('=')[0]!r}; the inputs are {quoted(names)}"
    )


def _read(
    path: Path,
    name: str | None,
    specs: Mapping[str, TensorSpec],
    recipe: ImageRecipe,
    notes: list[str],
) -> dict[str, Array]:
    with open(path, "rb") as file:
        magic = file.read(len(np.lib.format.MAGIC_PREFIX))
    if magic.startswith(_ZIP_MAGIC):
        arrays = read_npz(path)
        if name is not None:
            if name not in arrays and len(arrays) != 1:
                raise InputError(f"{path} holds {quoted(arrays)}, but not {name!r}")
            return {name: arrays.get(name, next(iter(arrays.values())))}
        unnamed = [f"arr_{position}" for position in range(len(specs))]
        if list(arrays) == unnamed and specs.keys().isdisjoint(unnamed):
            return dict(zip(specs, arrays.values(), strict=True))
        return arrays
    if name is None:
        if len(specs) != 1:
            raise InputError(
                f"say which input {path} is for, as NAME={path}; the inputs are {quoted(specs)}"
            )
        (name,) = specs
    if magic == np.lib.format.MAGIC_PREFIX:
        return {name: np.load(path)}
    array, note = read_image(path, specs[name], recipe)
    notes.append(note)
    return {name: array}


def read_npz(path: Path) -> dict[str, Array]:
    """`np.load` would confuse the names "a" and "a.npy"."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                arrays[member.filename.removesuffix(".npy")] = np.lib.format.read_array(file)
    return arrays


def write_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """`np.savez` takes names as keywords, so it fails on some. bfloat16 is written as float32."""
    arrays = {
        name: array.astype(F32) if array.dtype.name == "bfloat16" else array
        for name, array in flattened(outputs).items()
    }
    if path.suffix.lower() == ".npy" and len(arrays) != 1:
        raise KilnError(f"{path} can hold one array, but there are {len(arrays)}: use .npz")
    if unspellable := [name for name in arrays if "\0" in name]:
        raise KilnError(f"an .npz file cannot hold the name {quoted(unspellable)}")
    with staged(path) as draft, open(draft, "wb") as file:
        if path.suffix.lower() == ".npy":
            # Given a real file, NumPy writes through C, and misses a disk that fills at the end.
            stream: Any = SimpleNamespace(write=file.write)
            np.save(stream, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                member = zipfile.ZipInfo()
                member.filename = f"{name}.npy"  # The constructor would rewrite backslashes.
                with archive.open(member, "w", force_zip64=True) as stream:
                    np.lib.format.write_array(stream, array)
