"""Tensor lists, and TensorArrays, whose list travels in their flow value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.common import containers, slicing
from tensorkiln.formats.common.containers import Items, Listed, Rows
from tensorkiln.formats.tensorflow.lists import Blank, TensorList, stacked
from tensorkiln.formats.tensorflow.node import Node, reads
from tensorkiln.formats.tensorflow.values import Opaque
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import I32, I64
from tensorkiln.ops import Builder, lists
from tensorkiln.ops.lists import LooseShape


def _declared(b: Builder, shape: Value) -> LooseShape:
    """A scalar stands for any rank, and a negative size for any size."""
    if not shape.rank or not isinstance(shape.size, int):
        return None
    known = b.known_sizes(shape) or [-1] * shape.size
    return tuple(size if dims.at_least(size, 0) else None for size in known)


def _list(node: Node, item: Any) -> TensorList:
    if not isinstance(item, TensorList):
        raise node.unsupported("its operand is not a list that the graph has made")
    return item


def _listed(b: Builder, items: TensorList, given: Value | LooseShape) -> Listed:
    """An op that reads a list may know more of its elements than the one that made it."""
    shape = _declared(b, given) if isinstance(given, Value) else given
    if shape is not None and items.declared is not None and isinstance(items.contents, Blank):
        pairs = zip(items.declared, shape, strict=True)
        shape = tuple(own if size is None else size for own, size in pairs)
    return items.listed(b, shape)


@reads("TensorListReserve", "EmptyTensorList")
def new_list(node: Node, b: Builder, shape: Value, count: Value) -> TensorList:
    length = node.size(count, signed=False) if node.op == "TensorListReserve" else 0
    return TensorList(node.dtype("element_dtype"), Blank(length), _declared(b, shape))


@reads("TensorListFromTensor")
def from_tensor(node: Node, b: Builder, x: Value, shape: Value) -> TensorList:
    return TensorList(x.dtype, Rows(x), _declared(b, shape))


@reads("TensorListGetItem", anything=True)
def get_item(node: Node, b: Builder, items: Any, index: Value, shape: Any) -> Value:
    return containers.element(b, _listed(b, _list(node, items), shape), index)


@reads("TensorListSetItem", anything=True)
def set_item(node: Node, b: Builder, items: Any, index: Value, item: Any) -> TensorList:
    grows = bool(node.get("resize_if_index_out_of_bounds"))
    return _list(node, items).write(b, index, node.operands(item)[0], grows=grows)


@reads("TensorListPushBack", anything=True)
def push_back(node: Node, b: Builder, items: Any, item: Any) -> TensorList:
    return _list(node, items).write(b, None, node.operands(item)[0])


@reads("TensorListPopBack", anything=True)
def pop_back(node: Node, b: Builder, items: Any, shape: Value) -> list[Any]:
    listed, last = _list(node, items).listed(b), b.constant(-1, I64)
    item = containers.element(b, listed, last)
    if isinstance(listed, Value):
        return [items.holding(b.emit(lists.list_erase, listed, last)), item]
    if isinstance(listed, Items):
        rest = listed.values[:-1]
        return [items.holding(Items(item.dtype, rest) if rest else Blank(0)), item]
    count = dims.maximum(listed.stacked.shape[0] - 1, 0)
    return [items.holding(Rows(b.slice_axis(listed.stacked, 0, 0, count))), item]


@reads("TensorListLength", anything=True)
def length(node: Node, b: Builder, items: Any) -> Value:
    return b.cast(_list(node, items).length(b), I32)


@reads("TensorListElementShape", anything=True)
def element_shape(node: Node, b: Builder, items: Any) -> Value:
    shape = _list(node, items).declared
    sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
    return b.from_sizes(sizes, node["shape_type"])


@reads("TensorListResize", anything=True)
def resize(node: Node, b: Builder, items: Any, size: Value) -> TensorList:
    own, count = _list(node, items), node.size(size, signed=False)
    if isinstance(own.contents, Blank):
        return own.holding(Blank(count))
    rows = stacked(b, own.listed(b))
    kept = dims.minimum(count, rows.shape[0])
    pads = [(0, count - kept)] + [(0, 0)] * (rows.rank - 1)
    return own.holding(Rows(b.pad(b.slice_axis(rows, 0, 0, kept), pads)))


@reads("TensorListStack", anything=True)
def stack(node: Node, b: Builder, items: Any, shape: Any) -> Value:
    return stacked(b, _listed(b, _list(node, items), shape))


def _counts_up(b: Builder, indices: Value, length: Dim) -> bool:
    """Whether `indices` is the whole range, which is how a TensorArray is stacked and unstacked."""
    if indices.shape != (length,):
        return False
    if indices.constant is not None:
        return np.array_equal(indices.constant, np.arange(indices.constant.size))
    for kind, neutral in ((ops.add, 0), (ops.mul, 1)):
        if (op := indices.producer(kind)) and op.operands[1].constant is not None:
            indices = op.operands[0] if (op.operands[1].constant == neutral).all() else indices
    cast = indices.producer(ops.cast)
    return bool((cast.operands[0] if cast else indices).producer(ops.iota))


@reads("TensorListGather", anything=True)
def gather(node: Node, b: Builder, items: Any, indices: Value, shape: Any) -> Value:
    rows = stack(node, b, items, shape)
    return rows if _counts_up(b, indices, rows.shape[0]) else b.gather(rows, indices, 0)


@reads("TensorListScatterIntoExistingList", anything=True)
def scatter_into(node: Node, b: Builder, items: Any, x: Value, indices: Value) -> TensorList:
    own = _list(node, items)
    rows = stacked(b, own.listed(b, x.shape[1:]))
    if _counts_up(b, indices, x.shape[0]) and dims.at_least(x.shape[0], rows.shape[0]):
        return own.holding(Rows(x))
    if own.grows or node.op.startswith("TensorList"):
        reach = node.size(b.add(b.reduce("max", indices, [0]), 1), signed=False)
        pads = [(0, dims.maximum(reach - rows.shape[0], 0))] + [(0, 0)] * (rows.rank - 1)
        rows = b.pad(rows, pads)
    return own.holding(Rows(b.scatter_nd(rows, b.unsqueeze(indices, [1]), x)))


@reads("TensorListScatter", "TensorListScatterV2")
def scatter(
    node: Node, b: Builder, x: Value, indices: Value, shape: Value, count: Value | None = None
) -> TensorList:
    blank = Blank(0 if count is None else dims.maximum(node.size(count), 0))
    return scatter_into(node, b, TensorList(x.dtype, blank, _declared(b, shape)), x, indices)


@reads("TensorListConcat", "TensorListConcatV2", anything=True)
def concat(node: Node, b: Builder, items: Any, *hints: Any) -> list[Value]:
    if node.op == "TensorListConcatV2" and hints[1].size != 0:
        raise node.unsupported("lengths for elements that were never written are not supported")
    listed = _list(node, items).listed(b)
    results = [containers.joined(b, listed, 0, stack=False)]
    if isinstance(listed, Items):
        results.append(b.from_sizes([item.shape[0] for item in listed.values]))
    elif isinstance(listed, Rows):
        results.append(b.full(listed.stacked.shape[:1], listed.stacked.shape[1], I64))
    return results


@reads("TensorListSplit")
def split(node: Node, b: Builder, x: Value, shape: Value | None, lengths: Value) -> TensorList:
    if b.known_sizes(lengths) is None:
        return TensorList(x.dtype, b.emit(lists.list_split, x, lengths, axis=0))
    parts = slicing.split_v(node, b, x, lengths, b.constant(0))
    return TensorList(x.dtype, Items(x.dtype, tuple(parts)))


@reads("TensorArrayV3")
def new_array(node: Node, b: Builder, size: Value) -> list[Any]:
    blank = Blank(node.size(size, signed=False))
    items = TensorList(node.dtype("dtype"), blank, node["element_shape"], node["dynamic_size"])
    return [Opaque("the handle of a TensorArray"), items]


_ARRAY_OPS: dict[str, Callable[..., Any]] = {
    "TensorArrayCloseV3": lambda node, b: [],
    "TensorArrayConcatV3": concat,
    "TensorArrayGatherV3": lambda node, b, at, flow: gather(
        node, b, flow, at, node["element_shape"]
    ),
    "TensorArrayReadV3": lambda node, b, at, flow: get_item(node, b, flow, at, None),
    "TensorArrayScatterV3": lambda node, b, at, x, flow: scatter_into(node, b, flow, x, at),
    "TensorArraySizeV3": length,
    "TensorArraySplitV3": lambda node, b, x, lengths, flow: _list(node, flow).holding(
        split(node, b, x, None, lengths).contents
    ),
    "TensorArrayWriteV3": lambda node, b, at, x, flow: set_item(node, b, flow, at, x),
}


@reads(*_ARRAY_OPS, anything=True)
def array_op(node: Node, b: Builder, handle: Any, *inputs: Any) -> Any:
    return _ARRAY_OPS[node.op](node, b, *map(node.importer.dereferenced, inputs))
