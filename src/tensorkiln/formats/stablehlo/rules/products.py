"""General dot products and convolutions, raised to the IR's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.formats.stablehlo.importer import Importer, reads
from tensorkiln.formats.stablehlo.rules.movement import arranged, flipped, spaced
from tensorkiln.formats.stablehlo.rules.windows import pads_of, without_cuts
from tensorkiln.formats.stablehlo.source import Node
from tensorkiln.ir import DType, Value, dims
from tensorkiln.ir.types import BOOL, F32, FLOATS, I8, I32, U8
from tensorkiln.passes.axes import nominal


def _working_dtype(node: Node, *operands: Value) -> DType:
    """One that holds the operands and the result."""
    dtypes = {node.dtype, *(x.dtype for x in operands)}
    if floats := dtypes & FLOATS:
        return max(floats | {F32} if len(floats) > 1 else floats, key=lambda dtype: dtype.itemsize)
    return I32 if node.dtype == BOOL else node.dtype


def _is_weight(x: Value) -> bool:
    while op := x.producer(ops.dequantize, ops.cast, ops.reshape, ops.transpose):
        x = op.operands[0]
    return x.constant is not None


@reads("dot")
def dot(node: Node, b: Importer, x: Value, y: Value) -> Value:
    dtype = _working_dtype(node, x, y)
    return b.cast(b.matmul(b.cast(x, dtype), b.cast(y, dtype)), node.dtype)


@reads("dot_general")
def dot_general(node: Node, b: Importer, x: Value, y: Value) -> Value:
    numbers = node["dot_dimension_numbers"]
    labels: list[list[Any]] = []
    for side, operand in (("lhs", x), ("rhs", y)):
        named: dict[int, Any] = {}
        for role in ("batching", "contracting"):
            named |= {
                axis: (role, i) for i, axis in enumerate(numbers[f"{side}_{role}_dimensions"])
            }
        labels.append([named.get(axis, (side, axis)) for axis in range(operand.rank)])
    left, right = labels
    batch = sorted(_with_role(left, "batching"))
    wanted = [*batch, *_with_role(left, "lhs"), *_with_role(right, "rhs")]

    # Weights go on the right, and otherwise the operand whose last axis is summed on the left.
    summed_last = [bool(_with_role(side[-1:], "contracting")) for side in labels]
    if (_is_weight(x), summed_last[1]) > (_is_weight(y), summed_last[0]):
        x, y, left, right = y, x, right, left
    sizes = dict(zip([*right, *left], [*y.shape, *x.shape], strict=True))
    y = b.conform(y, [sizes[label] for label in right])
    summed = _with_role(left, "contracting")
    batch = _with_role(left, "batching")
    rows, columns = (_with_role(side, "lhs", "rhs") for side in (left, right))
    outer = rows[:-1]
    if batch and rows:
        # Further axes of the rows, such as heads that share their keys, become batch axes.
        longest = max(reversed(rows), key=lambda label: nominal(sizes[label]))
        outer = [label for label in rows if label != longest]
    rows = [label for label in rows if label not in outer]

    def as_matrices(z: Value, own: list[Any], lead: list[Any], *groups: list[Any]) -> Value:
        z = arranged(b, z, own, [*lead, *groups[0], *groups[1]])
        last = [dims.product(sizes[label] for label in group) for group in groups]
        return b.reshape(z, [*z.shape[: len(lead)], *last])

    lead = [*outer, *batch]
    x = as_matrices(x, left, lead, rows, summed)
    y = as_matrices(y, right, lead if batch else [], summed, columns)
    if {x.dtype, y.dtype} <= {I8, U8} and node.dtype == I32:
        product = b.emit(ops.integer_matmul, x, y, *(b.constant(0, z.dtype) for z in (x, y)))
    else:
        dtype = _working_dtype(node, x, y)
        product = b.emit(ops.matmul, b.cast(x, dtype), b.cast(y, dtype))
    made = [*lead, *rows, *columns]
    product = b.reshape(product, [sizes[label] for label in made])
    return b.cast(arranged(b, product, made, wanted), node.dtype)


def _with_role(labels: Sequence[Any], *roles: str) -> list[Any]:
    return [label for label in labels if label[0] in roles]


def _order(numbers: dict[str, Any], side: str, channels_last: bool) -> list[int]:
    batch, features = (numbers[f"{side}_{part}_dimension"] for part in ("batch", "feature"))
    spatial = numbers[f"{side}_spatial_dimensions"]
    return [batch, *spatial, features] if channels_last else [batch, features, *spatial]


@reads("convolution", "dynamic_conv")
def convolution(node: Node, b: Importer, x: Value, filters: Value, *given_pads: Value) -> Value:
    numbers, count = node["dimension_numbers"], x.rank - 2
    strides, spacing, dilations = (
        list(node.attrs.get(name) or [1] * count)
        for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    pads, groups = pads_of(node, b, count, given_pads), node["feature_group_count"]
    last = _order(numbers, "input", False) != list(range(x.rank))
    dtype = _working_dtype(node, x, filters)
    x = b.transpose(b.cast(x, dtype), _order(numbers, "input", last))
    features = (numbers[f"kernel_{side}_feature_dimension"] for side in ("output", "input"))
    filters = b.transpose(
        b.cast(filters, dtype), [*features, *numbers["kernel_spatial_dimensions"]]
    )
    reversal = enumerate(node.attrs.get("window_reversal") or (), 2)
    filters = flipped(b, filters, [axis for axis, reverse in reversal if reverse])
    if node["batch_group_count"] > 1:
        groups = node["batch_group_count"]
        x = _batch_groups_as_features(b, x, groups, x.rank - 1 if last else 1)

    def of_all_axes(spatial: Sequence[Any], other: Any) -> list[Any]:
        return [other, *spatial, other] if last else [other, other, *spatial]

    layout = {"groups": groups, "channels_last": last, "dilations": dilations}
    if not count:
        rows, taps = (b.unsqueeze(y, [2]) for y in (x, filters))
        result = b.squeeze(b.conv(rows, taps, groups=groups), [2])
    elif max(spacing) > 1 and not dims.symbols(*filters.shape) and 0 not in x.shape:
        reaches = [(k - 1) * d for k, d in zip(filters.shape[2:], dilations, strict=True)]
        cuts = [
            (reach - low, reach - high) for reach, (low, high) in zip(reaches, pads, strict=True)
        ]
        turned = _for_transposed_conv(b, filters, groups)
        result = b.emit(ops.conv_transpose, x, turned, strides=spacing, pads=cuts, **layout)
        steps = of_all_axes(strides, 1)
        result = b.slice(result, [0] * x.rank, list(map(dims.ceil_div, result.shape, steps)), steps)
    else:
        zero = b.constant(0, dtype)
        x = spaced(b, x, of_all_axes([step - 1 for step in spacing], 0), zero)
        x, pads = without_cuts(b, x, of_all_axes(pads, (0, 0)), zero)
        result = b.conv(x, filters, strides=strides, pads=pads[2 - last :][:count], **layout)
    result = arranged(b, result, _order(numbers, "output", last), range(result.rank))
    return b.cast(result, node.dtype)


def _batch_groups_as_features(b: Importer, x: Value, groups: int, axis: int) -> Value:
    shape = [x.shape[0] // groups, *x.shape[1:]]
    x = b.move_axis(b.reshape(x, [groups, *shape]), 0, axis)
    shape[axis] *= groups
    return b.reshape(x, shape)


def _for_transposed_conv(b: Importer, filters: Value, groups: int) -> Value:
    """From [features, channels per group, *window] to [channels, features per group, ...]."""
    filters = flipped(b, filters, range(2, filters.rank))
    first, second, *window = filters.shape
    if groups == 1:
        return b.swap_axes(filters, 0, 1)
    grouped = b.reshape(filters, [groups, first // groups, second, *window])
    return b.reshape(b.swap_axes(grouped, 1, 2), [groups * second, first // groups, *window])
