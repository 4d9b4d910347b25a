"""Writing an optimized module in the format that a file's name asks for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from tensorkiln import progress
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir import Module


@dataclass(frozen=True)
class Request:
    """The options of `save`. `opset` is ONNX's, and the others are TFLite's."""

    opset: int | None = None
    channels_last: bool = False
    allow_custom_ops: bool = False
    target: str | os.PathLike[str] | None = None

    def check(self, path: Path) -> None:
        """An option of the other format is refused, since ignoring it would mislead."""
        foreign = {"opset": self.opset is not None}
        if not names_tflite(path):
            foreign = {
                "channels_last": self.channels_last,
                "allow_custom_ops": self.allow_custom_ops,
                "target": self.target is not None,
            }
        for name in filter(foreign.get, foreign):
            raise UnsupportedError(
                f"cannot write {path}: {name} (--{name.replace('_', '-')}) is only for "
                f"{'.onnx' if names_tflite(path) else '.tflite'} files"
            )


def names_tflite(path: Path) -> bool:
    return path.suffix.lower() == ".tflite"


def write(module: Module, path: Path, request: Request) -> None:
    """Changes `module`."""
    progress.report("Writing")
    (_write_tflite if names_tflite(path) else _write_onnx)(module, path, request)


def _write_onnx(module: Module, path: Path, request: Request) -> None:
    from tensorkiln.formats.onnx.write import write
    from tensorkiln.passes.layout import assign_layout

    if any(op.attrs.get("channels_last") for op in module.body.walk()):
        assign_layout(module.body, channels_last=False)
    write(module, path, opset=request.opset)


def _write_tflite(module: Module, path: Path, request: Request) -> None:
    from tensorkiln.formats.tflite.write import write

    write(
        module, path, channels_last=request.channels_last, allow_custom_ops=request.allow_custom_ops
    )
