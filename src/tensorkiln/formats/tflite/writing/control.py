"""Forms of branches, loops and custom ops. A subgraph sees only its inputs, so all is passed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.tflite.writing import sizes
from tensorkiln.formats.tflite.writing.graph import Subgraph
from tensorkiln.formats.tflite.writing.lowering import Built, Lowering, form, held
from tensorkiln.ir import Op, Region, Symbol, TensorType, Value, dims
from tensorkiln.ir.traverse import captures, free_symbols
from tensorkiln.ir.types import BOOL, I32, I64
from tensorkiln.ops.custom import qualified_name

# The name of the tensor that a failed check is reported on. It is kept although nothing reads it.
GUARD = "size_check"
_MOST_UNROLLED_STEPS = 256


class _Closure:
    """The outer values and symbols that an op's regions use."""

    def __init__(self, op: Op, b: Lowering) -> None:
        self.b = b
        self.values = [value for value in captures(op) if value.constant is None]
        self.symbols: list[Symbol] = sorted(free_symbols(op))
        self.arguments = self.values + [b.ints([symbol.dim]) for symbol in self.symbols]

    def subgraph(
        self, types: Sequence[TensorType], body: Callable[..., Sequence[Value]], *, loops: bool
    ) -> Subgraph:
        """`body` takes values of these types. If it `loops`, the closure is handed on too."""
        b = self.b
        with b.subgraph() as graph:
            own = [b.fresh(type) for type in types]
            passed = [b.fresh(b.type_of(value)) for value in self.arguments]
            graph.inputs = [b.tensors[value] for value in own + passed]
            b.tensors.update(zip(self.values, graph.inputs[len(own) :], strict=False))
            for symbol, size in zip(self.symbols, passed[len(self.values) :], strict=True):
                b.made[(symbol.dim,)] = size
            results = distinct(b, body(*own), graph)
            graph.outputs = [b.tensor_of(x) for x in (results + passed if loops else results)]
        return graph


def distinct(b: Lowering, results: Sequence[Value], graph: Subgraph) -> list[Value]:
    """Each output of a subgraph needs a tensor of its own, which an operator writes."""
    taken, outputs = set(graph.inputs), []
    for value in results:
        tensor = b.tensor_of(value)
        outputs.append(b.copied(value) if tensor in taken or tensor.data is not None else value)
        taken.add(tensor)
    return outputs


def _inline(b: Lowering, op: Op, region: Region, arguments: Sequence[Value]) -> list[Value]:
    for param, argument in zip(region.params, arguments, strict=True):
        b.tensors[param] = b.tensor_of(argument)
        b.bind(param, op.defines)
    b.lower_ops(region)
    return list(map(b.stacked, region.results))


def _guard(b: Lowering, region: Region, taken: Value) -> None:
    """Fails if the branch is taken with sizes that it cannot work on.

    LiteRT prepares both branches for the actual shapes, up to the first operator whose result's
    shape depends on data. This is one, so the branch that is not taken cannot fail.
    """
    inner = {symbol for op in region.ops for symbol in op.defines}
    gaps = [c.left - c.right for c in region.checks if not inner & dims.symbols(c.left, c.right)]
    length = b.op("CAST", sizes.SIZE, b.reshape(taken, [1]))
    for gap in gaps:
        length = b.add(length, b.abs(b.ints([gap])))
    like = TensorType(I32, (b.fresh_symbol().dim,))
    b.tensor_of(b.op("RESHAPE", like, b.ints([0]), length)).name = GUARD


@form(ops.if_)
def branch(op: Op, b: Lowering) -> Built:
    closure, (condition,) = _Closure(op, b), op.operands
    guarded = bool(closure.symbols) or any(region.checks for region in op.regions)

    def arm(region: Region, wanted: bool) -> Subgraph:
        def body(*own: Value) -> Sequence[Value]:
            if guarded:
                _guard(b, region, own[0] if wanted else b.not_(own[0]))
            return _inline(b, op, region, [])

        return closure.subgraph([b.type_of(condition)] * guarded, body, loops=False)

    subgraphs = tuple(map(arm, op.regions, (True, False)))
    results = [b.fresh(b.type_of(value)) for value in op.results]
    inputs = [condition] * (1 + guarded) + closure.arguments
    b.append("IF", inputs, results).subgraphs = subgraphs
    return results


def _loop(
    b: Lowering,
    op: Op,
    start: Sequence[Value],
    types: Sequence[TensorType],
    condition: Callable[..., Sequence[Value]],
    body: Callable[..., Sequence[Value]],
) -> Sequence[Value]:
    closure = _Closure(op, b)
    test, step = (
        closure.subgraph(types, condition, loops=False),
        closure.subgraph(types, body, loops=True),
    )
    results = [b.fresh(type) for type in (*types, *map(b.type_of, closure.arguments))]
    b.append("WHILE", [*start, *closure.arguments], results).subgraphs = (test, step)
    return results[: len(types)]


@form(ops.while_)
def while_loop(op: Op, b: Lowering) -> Built:
    (region,) = op.regions
    types = [TensorType(BOOL, ()), *map(b.type_of, region.params)]
    return _loop(
        b,
        op,
        op.operands,
        types,
        lambda *own: own[:1],
        lambda *own: _inline(b, op, region, own[1:]),
    )[1:]


@form(ops.scan)
def scan(op: Op, b: Lowering) -> Built:
    """Rows are written into tensors of their final size, seen as matrices."""
    (region,), count = op.regions, len(op.operands)
    # LiteRT prepares the body even for no steps, and a row must fit then too.
    room = dims.maximum(op.length, 1)
    stacks = [b.full([room, row.size], 0, row.dtype) for row in region.results[count:]]
    start = [b.constant(0, I32), *op.operands, *stacks]

    def condition(step: Value, *_: Value) -> Sequence[Value]:
        return [b.less(step, b.reshape(b.ints([op.length]), ()))]

    def body(step: Value, *own: Value) -> Sequence[Value]:
        results = _inline(b, op, region, [b.cast(step, I64), *own[:count]])
        place = b.mul(step, b.constant([1, 0], I32))
        filled = [
            b.op("DYNAMIC_UPDATE_SLICE", stack, stack, b.reshape(row, [1, row.size]), place)
            for stack, row in zip(own[count:], results[count:], strict=True)
        ]
        return [b.add(step, 1), *results[:count], *filled]

    results = _loop(b, op, start, list(map(b.type_of, start)), condition, body)[1:]
    rows = [b.slice_axis(stack, 0, 0, op.length) for stack in results[count:]]
    shapes = [value.shape for value in op.results[count:]]
    return [*results[:count], *map(b.reshape, rows, shapes)]


@form(ops.scan)
def unrolled(op: Op, b: Lowering) -> Built:
    if not isinstance(op.length, int) or not 0 < op.length <= _MOST_UNROLLED_STEPS:
        return None
    (region,), carried, steps = op.regions, op.operands, []
    if any(inner.defines or inner.regions for inner in region.ops):
        return None
    for step in range(op.length):
        # Built again, not copied, so that what depends only on the step folds.
        values = dict(zip(region.params, [b.constant(step, I64), *carried], strict=True))
        for inner in region.ops:
            operands = (values.get(x, x) for x in inner.operands)
            results = b.emit_all(inner.kind, *operands, **inner.attrs)
            values.update(zip(inner.results, results, strict=True))
        results = [values.get(x, x) for x in region.results]
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    return [*carried, *(b.stack(rows, 0) for rows in zip(*steps, strict=True))]


def _plain(item: object) -> object:
    if isinstance(item, tuple):
        return list(map(_plain, item))
    return item.tolist() if isinstance(item, np.ndarray) else item


@form(ops.custom)
def custom(op: Op, b: Lowering) -> Built:
    """Attributes become a FlexBuffer map, as TensorFlow's converter writes them."""
    if op.domain == "tflite":
        return b.missing(op, f"the builtin {op.name} cannot be read, and so cannot be written")
    if not b.allow_custom_ops:
        name = qualified_name(op.domain, op.name)
        return b.missing(op, f"{name} is not a TFLite builtin; allow custom ops to pass it through")
    from flatbuffers import flexbuffers

    inputs: list[Value | None] = [b.stored_as(x, x.dtype) for x in op.operands]
    for position in op.absent:
        inputs.insert(position, None)
    results = [b.fresh(b.type_of(value), value.dtype) for value in op.results]
    operator = b.append("CUSTOM", inputs, results)
    operator.custom_code = op.name
    attributes = {name: _plain(item) for name, item in op.attributes}
    # An op that was read from TFLite keeps its bytes.
    raw = attributes.get("custom_options")
    operator.custom_options = (
        raw if isinstance(raw, bytes) else bytes(flexbuffers.Dumps(attributes))
    )
    return [b.stored_as(x, held(x.dtype)) for x in results]
