"""Ops that make tensors, or rearrange them by a rule that does not depend on their elements."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.common.context import Complex
from tensorkiln.formats.stablehlo.importer import Importer, reads
from tensorkiln.formats.stablehlo.source import Node
from tensorkiln.ir import Dim, Value, dims

moves = functools.partial(reads, form="moves")


def result_shape(node: Node, b: Importer, sizes: Sequence[Value]) -> list[Dim]:
    """The declared shape, with what it leaves open taken from a dynamic op's last operand."""
    if not sizes or (node.shape is not None and None not in node.shape):
        return list(node.shape)
    given = b.to_sizes(sizes[0], signed=False)
    return [a if n is None else n for a, n in zip(given, node.shape or given, strict=True)]


@reads("constant", "chlo.constant", "arith.constant", form="anything")
def constant(node: Node, b: Importer) -> Value | Complex:
    array = np.asarray(node["value"])
    if array.dtype.kind in "US":
        raise b.unsupported(f"a constant must be dense, not {node['value']:.40}")
    parts = (array.real, array.imag) if node.types[0].is_complex else (array,)
    values = [b.stretch(b.constant(part, node.dtype), node.shape) for part in parts]
    return Complex(*values) if len(values) == 2 else values[0]


@reads("chlo.constant_like", form="pointwise")
def constant_like(node: Node, b: Importer, x: Value) -> Value:
    return b.constant(node["value"], node.dtype)


@reads("@AllocateBuffer")
def allocate(node: Node, b: Importer, *sizes: Value) -> Value:
    return b.stretch(b.constant(0, node.dtype), result_shape(node, b, sizes))


@reads("iota", "dynamic_iota")
def iota(node: Node, b: Importer, *sizes: Value) -> Value:
    shape, axis = result_shape(node, b, sizes), node["iota_dimension"]
    row = b.along(b.cast(b.iota(shape[axis]), node.dtype), axis, len(shape))
    result = b.stretch(row, shape)
    if node.dtype.kind in "iu" and node.dtype.itemsize >= 4:
        b.iotas[row] = axis
    return result


@reads("get_dimension_size", form="anything")
def get_dimension_size(node: Node, b: Importer, x: Value | Complex) -> Value:
    shape = x.shape if isinstance(x, Value) else x.real.shape
    return b.from_sizes(shape[node["dimension"]], node.dtype)


@moves("set_dimension_size")
def set_dimension_size(node: Node, b: Importer, x: Value, size: Value) -> Value:
    axis, (count,) = node["dimension"], b.to_sizes(size, signed=False)
    b.require_at_least(x.shape[axis], count, f"axis {axis} of {x.type} can shrink, but not grow")
    return b.slice_axis(x, axis, 0, count)


@reads("shape.shape_of")
def shape_of(node: Node, b: Importer, x: Value) -> Value:
    return b.from_sizes(x.shape)


@reads("tensor.dim")
def dim(node: Node, b: Importer, x: Value, axis: Value) -> Value:
    return b.from_sizes(x.shape[b.number(axis)])


@reads("tensor.from_elements")
def from_elements(node: Node, b: Importer, *items: Value) -> Value:
    return b.reshape(b.stack(items, 0), node.shape)


@moves("reshape", "dynamic_reshape")
def reshape(node: Node, b: Importer, x: Value, *sizes: Value) -> Value:
    shape = result_shape(node, b, sizes)
    return b.reshape(x, shape) if b.compact(x).rank or not x.rank else b.stretch(x, shape)


def placed(b: Importer, x: Value, axes: Sequence[int], rank: int) -> Value:
    """`x` with its axes at `axes` of that many, and sizes of one between. A scalar stays one."""
    if not x.rank:
        return x
    order = sorted(range(x.rank), key=axes.__getitem__)
    return b.unsqueeze(b.transpose(x, order), set(range(rank)) - set(axes))


@moves("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(node: Node, b: Importer, x: Value, *sizes: Value) -> Value:
    shape, axes = result_shape(node, b, sizes), node["broadcast_dimensions"]
    source = b.compact(x)
    lined_up = placed(b, source, axes, len(shape))
    if source in b.iotas:
        b.iotas[lined_up] = axes[b.iotas[source]]
    for axis, (size, full) in enumerate(zip(lined_up.shape, shape, strict=False)):
        # Two formulas for one size: the first is kept, so that later ops need no reshape.
        if not isinstance(size, int) and not isinstance(full, int) and _agree(size, full):
            shape[axis] = size
    return b.stretch(lined_up, shape)


def _agree(size: Dim, full: Dim) -> bool:
    """JAX clamps at zero the sizes that a window leaves, where the IR checks them."""
    return full == dims.maximum(size, 0)


@moves("broadcast")
def broadcast(node: Node, b: Importer, x: Value) -> Value:
    sizes = node["broadcast_sizes"]
    return b.stretch(b.unsqueeze(x, range(len(sizes))), [*sizes, *x.shape])


@moves("transpose")
def transpose(node: Node, b: Importer, x: Value) -> Value:
    return b.transpose(x, node["permutation"])


def arranged(b: Importer, x: Value, labels: Sequence[Hashable], order: Sequence[Hashable]) -> Value:
    """`x`, whose axes have `labels`, in that `order`. Labels in only one are axes of size one."""
    x = b.squeeze(x, [axis for axis, label in enumerate(labels) if label not in order])
    kept = [label for label in labels if label in order]
    x = b.transpose(x, [kept.index(label) for label in order if label in kept])
    return b.unsqueeze(x, [axis for axis, label in enumerate(order) if label not in kept])


def flipped(b: Importer, x: Value, axes: Iterable[int]) -> Value:
    for axis in axes:
        x = x if x.shape[axis] in (0, 1) else b.flip(x, axis)
    return x


@moves("reverse")
def reverse(node: Node, b: Importer, x: Value) -> Value:
    return flipped(b, x, node["dimensions"])


@moves("concatenate")
def concatenate(node: Node, b: Importer, *parts: Value) -> Value:
    return b.concat(parts, node["dimension"])


def fixed(b: Importer, value: Value, what: str) -> list[int]:
    known: Any = b.known_sizes(value)
    if known is None or dims.symbols(*known):
        raise b.unsupported(f"its {what} must be constants")
    return list(known)


@moves("slice", "real_dynamic_slice")
def slice_(node: Node, b: Importer, x: Value, *ranges: Value) -> Value:
    if ranges:
        starts, ends = (b.to_sizes(value) for value in ranges[:2])
        steps = fixed(b, ranges[2], "strides")
    else:
        starts, ends, steps = node["start_indices"], node["limit_indices"], node["strides"]
    shape = [dims.ceil_div(z - a, n) for a, z, n in zip(starts, ends, steps, strict=True)]
    for size, start, count, step in zip(x.shape, starts, shape, steps, strict=True):
        message = f"{count} elements from {start} on do not lie in an axis of size {size}"
        b.require_at_least(count, 0, message)
        # An empty slice may start anywhere.
        outside = dims.maximum(dims.maximum(start + (count - 1) * step + 1 - size, -start), 0)
        b.require_equal(dims.minimum(outside, dims.maximum(count, 0)), 0, message)
    if (top := x.producer(ops.top_k)) and set(starts) == {0} and set(steps) == {1}:
        fewer = b.top_k(top.operands[0], shape[top.axis], top.axis, largest=top.largest)
        x = fewer[top.results.index(x)]
    return b.slice(x, starts, shape, steps)


def spaced(b: Importer, x: Value, gaps: Sequence[int], fill: Value) -> Value:
    """With `gaps` elements between neighbours."""
    for axis, gap in enumerate(gaps):
        if gap and x.shape[axis] not in (0, 1):
            size, shape = x.shape[axis], list(x.shape)
            pads = [(0, gap * (other == axis + 1)) for other in range(x.rank + 1)]
            shape[axis] = size * (gap + 1)
            x = b.reshape(b.pad(b.unsqueeze(x, [axis + 1]), pads, fill), shape)
            x = b.slice_axis(x, axis, 0, dims.maximum(shape[axis] - gap, 0))
    return x


def padded(b: Importer, x: Value, pads: Sequence[tuple[Dim, Dim]], fill: Value) -> Value:
    """A negative pad cuts."""
    shape = [size + low + high for size, (low, high) in zip(x.shape, pads, strict=True)]
    for size in shape:
        b.require_at_least(size, 0, f"the pads cut more than there is of {x.type}")
    x = b.pad(x, [(dims.maximum(low, 0), dims.maximum(high, 0)) for low, high in pads], fill)
    return b.slice(x, [dims.maximum(-low, 0) for low, _ in pads], shape)


@moves("pad", "dynamic_pad")
def pad(node: Node, b: Importer, x: Value, fill: Value, *counts: Value) -> Value:
    if counts:
        low, high = (b.to_sizes(value) for value in counts[:2])
        gaps = fixed(b, counts[2], "interior pads")
    else:
        low, high = node["edge_padding_low"], node["edge_padding_high"]
        gaps = node["interior_padding"]
    return padded(b, spaced(b, x, gaps, fill), list(zip(low, high, strict=True)), fill)
