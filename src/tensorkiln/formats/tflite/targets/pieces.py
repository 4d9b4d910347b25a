"""A model's pieces as models of their own, and the plan that chains them."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from tensorkiln.formats.tflite.targets.report import Judgement, describe_call
from tensorkiln.formats.tflite.writing.graph import Model, Subgraph, Tensor


def plan_path(path: Path) -> Path:
    return path.with_suffix(".pieces.json")


def split(
    model: Model, judgement: Judgement, path: Path
) -> tuple[dict[Path, Model], dict[str, Any]]:
    """A tensor has one name in every piece's signature: the model's own for it, if it has one."""
    names: dict[Tensor, str] = {}
    ends = (*model.main.inputs, *model.main.outputs)
    for tensor, name in zip(ends, (*model.input_names, *model.output_names), strict=True):
        names.setdefault(tensor, name)
    taken = {*model.input_names, *model.output_names}

    def name_of(tensor: Tensor) -> str:
        if tensor not in names:
            stem = tensor.name or f"tensor_{len(names)}"
            wishes = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
            names[tensor] = next(wish for wish in wishes if wish not in taken)
            taken.add(names[tensor])
        return names[tensor]

    calls = judgement.raised(nested=False).operators
    parts = [(describe_call(call), call.subgraphs[0]) for call in calls]
    if stored := [x for x in dict.fromkeys(model.main.outputs) if x.data is not None]:
        description = {"name": f"func_{len(parts)}_CPU_FLOAT", "device": "CPU", "ops": 0}
        parts.append((description, Subgraph([], stored)))
    files, steps = {}, []
    for description, body in parts:
        file = path.with_suffix(f".{description['name']}.tflite")
        inputs, outputs = list(map(name_of, body.inputs)), list(map(name_of, body.outputs))
        files[file] = Model(body, inputs, outputs, model.signature)
        steps.append(description | {"file": file.name, "inputs": inputs, "outputs": outputs})
    return files, {
        "version": 1,
        "inputs": model.input_names,
        "pieces": steps,
        "outputs": dict(zip(model.output_names, map(name_of, model.main.outputs), strict=True)),
    }
