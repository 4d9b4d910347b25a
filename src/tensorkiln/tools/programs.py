"""Compiling a model as a command's options ask."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tensorkiln import pipeline
from tensorkiln.backends.program import Program
from tensorkiln.tools.files import refuse_lists


def compile_model(
    model: str | Path,
    selection: pipeline.Selection,
    shapes: pipeline.Shapes | None,
    replicas: int | None,
    **options: Any,
) -> Program:
    """`options` are those of `compile`."""
    if replicas is None:
        program = pipeline.compile(selection.to_compile(model), shapes=shapes, **options)
    else:
        from tensorkiln.transforms.distributed import replicate

        program = pipeline.compile(replicate(selection.load(model, shapes), replicas), **options)
    refuse_lists(program._versions.lists)
    return program
