"""One product in place of several that share an input: Q, K and V, or a gate and its partner."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import Array, Op, Region, Value
from tensorkiln.ir.traverse import use_counts
from tensorkiln.passes.axes import long_axes
from tensorkiln.rewrite import Fuel, Rewriter, Rules


class _Layer(NamedTuple):
    product: Op
    matrix: Array
    bias: Array | None
    last: Op


def merge_products(region: Region, fuel: Fuel | None = None) -> None:
    """The matrices and biases are joined, and each user gets a slice of the result."""
    groups = {layer.last: group for group in _groups(region) for layer in group}
    merged: dict[Op, Value] = {}
    # Layers that share their weights share the joined ones too.
    matrices: dict[tuple[int, ...], Array] = {}
    rules = Rules()

    @rules.rule(ops.matmul, ops.add)
    def slice_merged_product(op: Op, b: Rewriter) -> Value | None:
        if (group := groups.get(op)) is None:
            return None
        position = [layer.last for layer in group].index(op)
        own, first = group[position], group[0].product
        if first not in merged:
            key = tuple(id(layer.matrix) for layer in group)
            if key not in matrices:
                matrices[key] = np.concatenate([layer.matrix for layer in group], 1)
            result = b.again(first, own.product.operands[0], b.constant(matrices[key]))
            if any(layer.bias is not None for layer in group):
                result = b.add(result, b.constant(np.concatenate([_bias(x) for x in group])))
            merged[first] = result
        start = sum(layer.matrix.shape[1] for layer in group[:position])
        return b.slice_axis(merged[first], op.result.rank - 1, start, own.matrix.shape[1])

    if groups:
        rules.apply(region, fuel)


def _bias(layer: _Layer) -> Array:
    bias = np.zeros((), layer.matrix.dtype) if layer.bias is None else layer.bias.reshape(-1)
    return np.broadcast_to(bias, layer.matrix.shape[1])


def _groups(outermost: Region) -> list[list[_Layer]]:
    counts = use_counts(outermost)
    groups: dict[tuple[Region, Value, str | None], list[_Layer]] = defaultdict(list)
    for region in (outermost, *(nested for op in outermost.walk() for nested in op.regions)):
        biases = {op.operands[0]: op for op in region.ops if _adds_bias(op)}
        for op in region.ops:
            matrix = op.operands[1].constant if op.kind is ops.matmul else None
            if matrix is not None and matrix.ndim == 2 and matrix.size:
                add = biases.get(op.result) if counts[op.result] == 1 else None
                layer = _Layer(op, matrix, add.operands[1].constant if add else None, add or op)
                groups[region, op.operands[0], op.device].append(layer)
    return [group for group in groups.values() if len(group) > 1]


def _adds_bias(op: Op) -> bool:
    if op.kind is not ops.add:
        return False
    x, bias = op.operands
    along_features = set(long_axes(bias.shape)) <= {x.rank - 1}
    return bias.constant is not None and along_features and x.shape == op.result.shape
