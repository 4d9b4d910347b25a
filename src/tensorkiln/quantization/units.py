"""Splitting a graph into the runs of ops that can each be one integer kernel."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Array, Op, Region, TensorType, Value
from tensorkiln.ir.traverse import reads
from tensorkiln.ir.types import BOOL, F32, I8, U8
from tensorkiln.passes.axes import long_axes
from tensorkiln.passes.matching import PRODUCTS, either_order, scalar
from tensorkiln.passes.simplify.quantized import is_packed_constant
from tensorkiln.quantization import grids
from tensorkiln.quantization.grids import Grid

Readers = Mapping[Value, Sequence[Op | None]]


class Role(enum.Enum):
    LAYER = "a product with constant weights, with its bias and its clamps"
    KEEPING = "its result is on the grid of its input"
    JOINING = "a concatenation"
    COMPUTING = "its result has a grid of its own"


@dataclass(eq=False)
class Unit:
    """`inputs` are the float tensors that `ops` read, other than constants."""

    role: Role
    ops: list[Op]
    inputs: list[Value]
    fixed: Grid | None = None

    @property
    def result(self) -> Value:
        return self.ops[-1].result


@dataclass(eq=False)
class Layer(Unit):
    """`adding` is the op that adds a bias for each channel, if there is one."""

    adding: Op | None = None

    @property
    def product(self) -> Op:
        return self.ops[0]

    @property
    def weights(self) -> Array | None:
        """None if the source has already quantized them."""
        return self.product.operands[1].constant

    @property
    def bias(self) -> Array | None:
        bias = self.adding.operands[1].constant if self.adding else None
        channels = self.result.shape[channel_axis(self.product)]
        return None if bias is None else np.broadcast_to(bias.reshape(-1), channels)  # type: ignore[arg-type]


def channel_axis(product: Op) -> int:
    """Of its input and of its result."""
    last = product.kind is ops.matmul or product.channels_last
    return product.result.rank - 1 if last else 1


def feature_axis(product: Op) -> int:
    """The axis of the weights along which the result's channels lie."""
    if product.kind is ops.matmul:
        return product.operands[1].rank - 1
    return int(product.kind is ops.conv_transpose)


def is_weights(value: Value, least: int = 1) -> bool:
    array = value.constant
    if array is None or array.dtype != F32 or array.size < max(least, 1):
        return False
    return bool(np.isfinite(array.min()) and np.isfinite(array.max()))


def readers_of(region: Region) -> Readers:
    """None reads the region's results."""
    readers: dict[Value, list[Op | None]] = defaultdict(list)
    for op in region.ops:
        for value in reads(op):
            readers[value].append(op)
    for value in region.results:
        readers[value].append(None)
    return readers


_FIXED = {
    ops.softmax: grids.PROBABILITY,
    ops.logistic: grids.PROBABILITY,
    ops.tanh: grids.UNIT,
    ops.log_softmax: grids.LOG_PROBABILITY,
}
_KEEPING = (
    *(ops.reshape, ops.transpose, ops.slice_, ops.gather, ops.pad),
    *(ops.average_pool, ops.resize, ops.reduce_window, ops.reduce),
)
_BINARY = (ops.add, ops.sub, ops.mul, ops.maximum, ops.minimum)
# Roots, powers and the like magnify a rounded input's error without bound.
_CHAINED = (*_BINARY, ops.neg, ops.abs_, ops.less, ops.less_equal, ops.select, ops.batch_norm)
# A constant below this, or not finite, is a mask, beside which a grid would lose everything else.
_MASKED = -5e3


def _is_constant(value: Value) -> bool:
    return value.constant is not None or is_packed_constant(value)


def numbers_of(value: Value) -> Array | None:
    """The contents of a constant, even of one that the source has quantized."""
    if value.op is None or not is_packed_constant(value):
        return value.constant
    constants = [x.op for x in dict.fromkeys(value.op.operands) if x.op]
    return np.asarray(Interpreter().run(Region([], [*constants, value.op], [value]), [])[0])


def is_real(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype == F32


def _variables(op: Op) -> list[Value]:
    return [x for x in op.operands if not _is_constant(x)]


class _Splitter:
    def __init__(self, region: Region, readers: Readers, *, thorough: bool) -> None:
        self.readers = readers
        self.chained = (*_CHAINED, ops.gelu) if thorough else _CHAINED
        self.position = {op: at for at, op in enumerate(region.ops)}
        # For the result of a chain of elementwise ops, the one tensor that it is a function of.
        self.sources: dict[Value, Value] = {}
        self.units = [unit for op in region.ops if (unit := _l2_norm(op))]
        claimed = {op for unit in self.units for op in unit.ops}
        for op in region.ops:
            if op not in claimed and len(op.results) == 1 and (unit := self.unit_at(op)):
                self.units.append(unit)
                claimed.update(unit.ops)
        self.units += self.chains()
        self.units.sort(key=lambda unit: self.position[unit.ops[-1]])

    def only_reader(self, value: Value) -> Op | None:
        return self.readers[value][0] if len(self.readers[value]) == 1 else None

    def with_clamps(self, chain: list[Op]) -> list[Op]:
        while (op := self.only_reader(chain[-1].result)) and op.kind in (ops.maximum, ops.minimum):
            if scalar(op.operands[1]) is None:
                break
            chain.append(op)
        return chain

    def unit_at(self, op: Op) -> Unit | None:
        variables = _variables(op)
        if not variables or self.continues_chain(op, variables) or not is_real(op.result):
            return None
        if not is_real(variables[0]):
            return None
        x = op.operands[0]
        if op.kind in PRODUCTS and variables == [x]:
            return self.layer(op)
        if op.kind in (*_BINARY, ops.matmul) and len(variables) == 2:
            return Unit(Role.COMPUTING, self.with_clamps([op]), variables)
        if op.kind is ops.concat and not any(map(_is_mask, op.operands)):
            return Unit(Role.JOINING, [op], variables)
        if op.kind in _FIXED or op.kind is ops.mean:
            return Unit(Role.COMPUTING, [op], [x], _FIXED.get(op.kind))
        if op.kind in _KEEPING and op.attrs.get("combine", "max") == "max":
            fill = scalar(op.operands[1]) if op.kind is ops.pad else op.attrs.get("fill", 0)
            if variables[0] is x and self.stays_in_range(op, fill):
                return Unit(Role.KEEPING, [op], [x])
            if op.kind is ops.pad and variables == [x] and not _is_mask(op.operands[1]):
                return Unit(Role.JOINING, [op], [x])
        return None

    def stays_in_range(self, op: Op, fill: float | None) -> bool:
        reader = self.only_reader(op.result)
        never_chosen = fill == -np.inf and reader and reader.attrs.get("combine") == "max"
        return bool(fill == 0 or never_chosen) and op.attrs.get("mode") != "cubic"

    def layer(self, product: Op) -> Layer | None:
        weights = product.operands[1]
        packed = weights.producer(ops.dequantize)
        if not is_weights(weights) and not (packed and packed.operands[0].dtype in (I8, U8)):
            return None
        adding = self.only_reader(product.result)
        if adding and not _adds_bias(adding, product):
            adding = None
        chain = self.with_clamps([product, adding] if adding else [product])
        return Layer(Role.LAYER, chain, product.operands[:1], adding=adding)

    def continues_chain(self, op: Op, variables: list[Value]) -> bool:
        divides = op.kind is ops.div and _is_constant(op.operands[1])
        if not (op.kind in self.chained or divides) or op.result.dtype not in (F32, BOOL):
            return False
        source, *others = {self.sources.get(x, x) for x in variables}
        if others or not is_real(source) or source.shape != op.result.shape:
            return False
        if any(map(_is_mask, op.operands)):
            return False
        self.sources[op.result] = source
        return True

    def chains(self) -> Iterator[Unit]:
        for value, source in self.sources.items():
            leaves = any(
                reader is None or not any(x in self.sources for x in reader.results)
                for reader in self.readers[value]
            )
            if leaves and is_real(value):
                found, waiting = set[Op](), [value]
                while waiting:
                    link = waiting.pop()
                    if link in self.sources and link.op and link.op not in found:
                        found.add(link.op)
                        waiting += link.op.operands
                yield Unit(Role.COMPUTING, sorted(found, key=self.position.__getitem__), [source])


def _is_mask(value: Value) -> bool:
    array = numbers_of(value)
    if array is None or array.dtype != F32:
        return False
    return not (array.min(initial=0) > _MASKED and array.max(initial=0) < np.inf)


def _adds_bias(op: Op, product: Op) -> bool:
    if op.kind is not ops.add or op.result.shape != product.result.shape:
        return False
    bias = op.operands[1]
    along_channels = set(long_axes(bias.shape)) <= {channel_axis(product)}
    return along_channels and (is_weights(bias) or is_packed_constant(bias))


def _guarded(op: Op) -> Value | None:
    """The length that `op` passes on, unless that is all but zero."""
    if op.kind is ops.select and (test := op.operands[0].producer(ops.equal)):
        length, zero = test.operands
        return length if length is op.operands[2] and scalar(zero) == 0 else None
    has_floor = op.kind in (ops.maximum, ops.add) and (scalar(op.operands[1]) or 0) > 0
    return op.operands[0] if has_floor or op.kind in (ops.reshape, ops.broadcast) else None


def _ops_between(source: Value, result: Value) -> list[Op]:
    """Those that compute `result` from `source` and constants, each after those that it reads."""
    op = result.op
    if op is None or result is source or _is_constant(result):
        return []
    earlier = (other for x in op.operands for other in _ops_between(source, x))
    return [*dict.fromkeys(earlier), op]


def _l2_norm(last: Op) -> Unit | None:
    """`x / sqrt(sum(x * x))`, in any of the ways in which it is guarded against zero."""
    if last.kind not in (ops.div, ops.mul) or not is_real(last.result):
        return None
    for x, length in either_order(last):
        inverted, rooted = last.kind is ops.div, False
        while op := length.op:
            if op.kind is ops.div and scalar(op.operands[0]) == 1:
                inverted, length = not inverted, op.operands[1]
            elif op.kind is ops.sqrt and not rooted:
                rooted, length = True, op.operands[0]
            elif (inner := _guarded(op)) and set(_variables(op)[-1:]) == {inner}:
                length = inner
            else:
                break
        total = length.producer(ops.reduce)
        square = total.operands[0].producer(ops.mul) if total and total.combine == "sum" else None
        divides_x = last.kind is ops.mul or x is last.operands[0]
        if square and square.operands == [x, x] and inverted and rooted and divides_x:
            x = _before_shrinking(x)
            return Unit(Role.COMPUTING, _ops_between(x, last.result), [x], grids.UNIT)
    return None


def _before_shrinking(x: Value) -> Value:
    """A norm may first divide by the largest element, so that its squares cannot overflow."""
    if (shrink := x.producer(ops.div)) and (choice := shrink.operands[1].producer(ops.select)):
        largest = choice.operands[1].producer(ops.reduce)
        size = largest.operands[0].producer(ops.abs_) if largest else None
        if size and size.operands[0] is shrink.operands[0] and choice.origin == shrink.origin:
            return shrink.operands[0]
    return x


def find_units(region: Region, readers: Readers, *, thorough: bool = False) -> list[Unit]:
    """In program order. `thorough` also takes the ops that are more accurate as floats."""
    return _Splitter(region, readers, thorough=thorough).units
