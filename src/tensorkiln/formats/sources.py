"""The table of formats, and telling which one a model is in without importing any of them."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.companions import SAVED_MODEL_FILES


class Format(NamedTuple):
    """`formats/<package>/read.py` has the reader.

    `classes` are the framework's own models, as "module:name". `markers` are files that make a
    folder a model. `magic` is a pattern for the first bytes of a file.
    """

    name: str
    title: str
    package: str
    suffixes: tuple[str, ...]
    classes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    magic: bytes | None = None
    has_signatures: bool = False
    may_hold_code: bool = False


ONNX = Format("onnx", "ONNX", "onnx", (".onnx",), classes=("onnx:ModelProto",))
TFLITE = Format("tflite", "TFLite", "tflite", (".tflite",), magic=b"....TFL3", has_signatures=True)
KERAS = Format(
    "keras",
    "Keras",
    "tensorflow",
    (".keras", ".h5", ".hdf5"),
    classes=("keras:Model", "tf_keras:Model"),
    markers=("model.weights.h5",),
    magic=b"\x89HDF",
    may_hold_code=True,
)
TENSORFLOW = Format(
    "tensorflow",
    "TensorFlow",
    "tensorflow",
    (".pb", ".pbtxt"),
    classes=(
        "tensorflow:types.experimental.Callable",
        "tensorflow:__internal__.tracking.AutoTrackable",
        "tensorflow:Graph",
        "tensorflow:compat.v1.GraphDef",
    ),
    markers=SAVED_MODEL_FILES,
    has_signatures=True,
)
PYTORCH = Format(
    "pytorch",
    "PyTorch",
    "torch",
    (".pt2",),
    classes=("torch.export:ExportedProgram",),
    may_hold_code=True,
)
STABLEHLO = Format(
    "stablehlo",
    "StableHLO",
    "stablehlo",
    (".mlir",),
    classes=("jax.export:Exported",),
    magic=b"ML\xefR",
    has_signatures=True,
)
FORMATS = (ONNX, TFLITE, KERAS, TENSORFLOW, PYTORCH, STABLEHLO)

_BY_SUFFIX = {suffix: format for format in FORMATS for suffix in format.suffixes}
# An ONNX model starts with its IR version, from 3 on. No TensorFlow message starts so.
_ONNX_START = b"\x08[\x03-\x7f]"
_PICKLE_SUFFIXES = (".pt", ".pth")
_EXPORT_ADVICE = "torch.export.export(model.eval(), example_inputs)"
# What a failed download or checkout leaves in a model's place, by its first bytes.
_TEXTS = {
    rb"version https://git-lfs": "it is a Git LFS pointer, not the data: run `git lfs pull`",
    rb"\s*<(!doctype |!-- |html[ >]|head>|\?xml )": (
        "it is an HTML or XML page, not the data: download the raw file"
    ),
}
_STAND_INS = _TEXTS | {
    rb"\Z": "the file is empty: fetch or export it again",
    rb"\x1f\x8b\x08": "it is compressed with gzip: unpack it first",
}


def locate(source: object) -> object:
    """A local `Path` for any kind of name. A framework's own model stays as it is."""
    return local_path(source) if isinstance(source, (str, os.PathLike)) else source


def local_path(source: str | os.PathLike[str]) -> Path:
    text = os.fsdecode(source)
    if text.startswith("hf://"):
        from tensorkiln.formats.hub import download

        return download(text)
    if re.match(r"[a-z][a-z0-9+]+://", text):
        raise ModelError(f"{text}: give a local file, or hf://owner/repo/file; download it first")
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        _format_of_folder(path)
        return path
    try:
        # Closing a named pipe would end its writer, and the next open would wait for ever.
        if not path.is_fifo():
            path.open("rb").close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise ModelError(f"cannot read the model {text}: {reason.lower()}") from None
    return path


def require_contents(file: Path, *, may_be_empty: bool = False) -> None:
    """A file of raw weights `may_be_empty`, or start with any few bytes. Only text betrays it."""
    if (start := _first_bytes(file, 256)) is not None:
        text = start.removeprefix(codecs.BOM_UTF8).lower()
        for pattern, cause in (_TEXTS if may_be_empty else _STAND_INS).items():
            if re.match(pattern, text):
                raise ModelError(f"{file}: {cause}")


def _first_bytes(path: Path, count: int) -> bytes | None:
    """A pipe is not looked into, since it can be read only once."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with open(path, "rb") as file:
                return file.read(count)
    return None


def format_of(source: object) -> Format:
    """Of what `locate` gives."""
    if isinstance(source, Path):
        return _format_of_folder(source) if source.is_dir() else _format_of_file(source)
    for format in FORMATS:
        if any(_is_instance(source, name) for name in format.classes):
            return format
    kind = type(source).__name__
    if _is_instance(source, "torch.nn:Module"):
        raise ModelError(f"cannot load a model from {kind}: give what {_EXPORT_ADVICE} returns")
    raise ModelError(
        f"cannot load a model from {kind}: give a path, hf://owner/repo/file, an onnx.ModelProto, "
        "a tf.function, a Keras model, a torch.export.ExportedProgram or a jax.export.Exported"
    )


def _is_instance(source: object, name: str) -> bool:
    """A framework that has not been imported cannot have made `source`."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return isinstance(found, type) and isinstance(source, found)


def _format_of_folder(folder: Path) -> Format:
    for format in FORMATS:
        if any(os.path.isfile(folder / marker) for marker in format.markers):
            return format
    models = [file for file in folder.glob("*") if file.suffix.lower() in _BY_SUFFIX]
    models += [file.parent for file in folder.glob(f"*/{SAVED_MODEL_FILES[0]}")]
    inside = ", ".join(sorted(map(str, models))[:5])
    raise ModelError(
        f"{folder} is a folder with no {SAVED_MODEL_FILES[0]}: "
        f"name a model{inside and f', such as {inside}'}"
    )


def _format_of_file(path: Path) -> Format:
    """By its name, or else by its first bytes."""
    require_contents(path)
    named, start = _BY_SUFFIX.get(path.suffix.lower(), ONNX), _first_bytes(path, 8) or b""
    if named is not ONNX:
        return ONNX if named is TENSORFLOW and re.match(_ONNX_START, start) else named
    for format in FORMATS:
        if format.magic and re.match(format.magic, start, re.DOTALL):
            return format
    if path.suffix.lower() in _PICKLE_SUFFIXES and not re.match(_ONNX_START, start):
        if _is_exported_program(path):
            return PYTORCH
        raise UnsupportedError(
            f"{path} is a PyTorch pickle or TorchScript file, which holds no graph that can be "
            f"read: build the model in Python, and write a .pt2 file with "
            f"torch.export.save({_EXPORT_ADVICE}, 'model.pt2')"
        )
    return ONNX


def _is_exported_program(path: Path) -> bool:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("archive_format") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False
