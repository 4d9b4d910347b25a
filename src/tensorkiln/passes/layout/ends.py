"""Changing the layout of a model's own inputs and outputs."""

from __future__ import annotations

from collections import defaultdict

from tensorkiln import ops
from tensorkiln.ir import Module, Op, Region, TensorType, Value
from tensorkiln.passes.axes import Perm, inverse, permuted
from tensorkiln.passes.layout import passages


def _image_tensors(op: Op) -> list[Value]:
    """The op's tensors that are known to have their channels on axis 1."""
    if "channels_last" in op.attrs:
        return [] if op.channels_last else [op.operands[0], op.result]
    if op.kind in (ops.reduce_window, ops.average_pool, ops.resize) and op.result.rank == 4:
        before, after = op.operands[0].shape, op.result.shape
        window = op.attrs.get("window", (1, 1, 1, 1))
        if (
            before[:2] == after[:2]
            and window[:2] == (1, 1)
            and (before[3], 1) != (after[3], window[3])
        ):
            return [op.operands[0], op.result]
    return []


def _images(region: Region) -> set[Value]:
    """Those tensors, and all that meet them in ops that keep the meaning of each axis."""
    neighbours = defaultdict(list)
    waiting = []
    for op in region.walk():
        waiting += _image_tensors(op)
        if op.kind is not ops.reshape:
            for x in passages.ordered_operands(op):
                if x.rank == op.results[0].rank and x.constant is None:
                    neighbours[x].append(op.results[0])
                    neighbours[op.results[0]].append(x)
    found = set()
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += neighbours[value]
    return found


def move_channels_last(module: Module) -> dict[str, Perm]:
    """Transposes the image inputs and outputs, and says by what. `assign_layout` should follow."""
    body, moved = module.body, {}
    images = _images(body)
    start = ops.Builder()
    for position, (name, old) in enumerate(zip(module.input_names, body.params, strict=False)):
        if old in images:
            perm = moved[name] = (0, *range(2, old.rank), 1)
            new = Value(TensorType(old.dtype, permuted(old.shape, perm)), None, old.name)
            body.params[position] = new
            # The old parameter becomes the transpose's result, so its readers need no change.
            old.op = Op(ops.transpose, [new], {"perm": inverse(perm)})
            old.op.results, old.name = (old,), None
            start.region.ops.append(old.op)
    body.ops[:0] = start.region.ops
    end = ops.Builder(body)
    for position, (name, old) in enumerate(zip(module.output_names, body.results, strict=False)):
        if old in images:
            moved[name] = (0, *range(2, old.rank), 1)
            body.results[position] = end.transpose(old, moved[name])
    return moved
