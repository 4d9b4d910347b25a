"""Building graphs with NumPy's broadcasting, and with the checks that each op's sizes need."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.errors import ShapeError
from tensorkiln.ir import (
    Dim,
    DType,
    ListType,
    Op,
    OpKind,
    Region,
    Shape,
    TensorType,
    Type,
    Value,
    dims,
)
from tensorkiln.ir.dims import Expr
from tensorkiln.ir.traverse import symbols_in
from tensorkiln.ir.types import BOOL, F32, HALVES, format_shape
from tensorkiln.ops import (
    control,
    elementwise as ew,
    indexing,
    layers,
    lists,
    movement,
    products,
    reduction,
    sources,
    stretching,
)
from tensorkiln.ops.emitter import Assumption, Emitter

Operand: TypeAlias = Value | Expr | float
Pads: TypeAlias = Sequence[tuple[Dim, Dim]]


def _elementwise(kind: OpKind) -> Callable[..., Value]:
    def method(self: Builder, *operands: Operand) -> Value:
        return self.apply(kind, *operands)

    return method


class Builder(Emitter):
    """Axes are never negative. A method may give back its operand when it has nothing to do."""

    # Elementwise ops. A number or a dimension takes the dtype of the tensor beside it.

    neg = _elementwise(ew.neg)
    abs = _elementwise(ew.abs_)
    floor = _elementwise(ew.floor)
    sqrt = _elementwise(ew.sqrt)
    exp = _elementwise(ew.exp)
    log = _elementwise(ew.log)
    tanh = _elementwise(ew.tanh)
    logistic = _elementwise(ew.logistic)
    not_ = _elementwise(ew.not_)
    add = _elementwise(ew.add)
    sub = _elementwise(ew.sub)
    mul = _elementwise(ew.mul)
    div = _elementwise(ew.div)
    pow = _elementwise(ew.pow_)
    maximum = _elementwise(ew.maximum)
    minimum = _elementwise(ew.minimum)
    and_ = _elementwise(ew.and_)
    or_ = _elementwise(ew.or_)
    equal = _elementwise(ew.equal)
    not_equal = _elementwise(ew.not_equal)
    less = _elementwise(ew.less)
    less_equal = _elementwise(ew.less_equal)

    def apply(self, kind: OpKind, /, *operands: Operand, **attrs: Any) -> Value:
        """Any elementwise op."""
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        return self.emit(kind, *self.align(*(self.tensor(x, dtype) for x in operands)), **attrs)

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        dtype = next(x.dtype for x in (if_true, if_false) if isinstance(x, Value))
        sides = [self.tensor(x, dtype) for x in (if_true, if_false)]
        return self.emit(ew.select, *self.align(condition, *sides))

    def clamp(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.minimum(self.maximum(x, low), high)

    def leaky(self, x: Value, slope: Operand) -> Value:
        return self.select(self.less(x, 0), self.mul(x, slope), x)

    def is_nan(self, x: Value) -> Value:
        return self.emit(ew.not_equal, x, x)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(ew.cast, x, dtype=dtype)

    def widen(self, x: Value) -> Value:
        return self.cast(x, F32) if x.dtype in HALVES else x

    # Making tensors.

    def tensor(self, x: Operand, dtype: DType) -> Value:
        if isinstance(x, Value):
            return x
        if isinstance(x, Expr):
            return self.cast(self.from_sizes(x), dtype)
        with np.errstate(over="ignore"):
            return self.constant(x, dtype)

    def full(self, shape: Sequence[Dim], value: Operand, dtype: DType) -> Value:
        return self.broadcast(self.tensor(value, dtype), shape)

    def iota(self, length: Dim) -> Value:
        return self.emit(sources.iota, length=length)

    # Shapes.

    def conform(self, x: Value, shape: Sequence[Dim]) -> Value:
        """`x` under other names for its sizes, with a check that they are the same."""
        if x.shape == tuple(shape):
            return x
        message = f"the shapes {format_shape(x.shape)} and {format_shape(tuple(shape))} must match"
        self.require_equal(x.rank, len(shape), message)
        for size, wanted in zip(x.shape, shape, strict=True):
            self.require_equal(size, wanted, message)
        return self.emit(movement.reshape, x, shape=shape)

    def broadcast_shape(self, *shapes: Sequence[Dim]) -> Shape:
        """A symbolic size is taken not to stretch: `align` checks that it equals the others.

        One that is `varying` does stretch where it turns out to be one, and so do the others
        with `exact_broadcasting`.
        """
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(s)) + tuple(s) for s in shapes), strict=True)
        return tuple(map(self._broadcast_size, columns))

    def _broadcast_size(self, sizes: Sequence[Dim]) -> Dim:
        long = [size for size in sizes if size != 1] or [1]
        if len(set(long)) == 1:
            return long[0]
        long = [size for size in long if not dims.at_least(1, size)] or long
        return _plainest(stretching.exact_size(long) if self.exact_broadcasting else long)

    def align(self, *values: Value) -> list[Value]:
        """The values as operands of an elementwise op."""
        shape = self.broadcast_shape(*(x.shape for x in values))
        if self.exact_broadcasting:
            # Scores that stretched to their mask would no longer be those of an attention.
            for x in (x for x in values if x.rank == len(shape) and _is_scores(x)):
                shape = tuple(
                    full if size == 1 or isinstance(full, int) else size
                    for size, full in zip(x.shape, shape, strict=True)
                )
        return [self._stretchable(x, shape) if x.rank else x for x in values]

    def _stretchable(self, x: Value, shape: Shape) -> Value:
        if x.shape == shape:
            return x
        for axis in range(-min(x.rank, len(shape)), 0):
            size, full = x.shape[axis], shape[axis]
            if size == full or isinstance(size, int):
                continue
            # A slice such as `[1:2]` is there to stretch, though it would be empty on a short axis.
            single = dims.at_least(1, size) and not dims.at_least(1, full)
            if not self.varying.isdisjoint(size.symbols) or (single and "?" in str(size)):
                x = self.stretch_axis(x, x.rank + axis, full)
            elif single and not self.exact_broadcasting:
                self.require_equal(size, 1, Assumption(f"{size} was taken to be 1"))
                x = self.emit(movement.reshape, x, shape=[*x.shape[:axis], 1, *x.shape[axis:][1:]])
        message = f"{format_shape(x.shape)} does not broadcast to {format_shape(shape)}"
        if self.exact_broadcasting and x.rank <= len(shape):
            x = self._stretched(x, shape[len(shape) - x.rank :], message)
        own = (1,) * (len(shape) - x.rank) + x.shape
        self.require_equal(len(own), len(shape), message)
        wanted = tuple(1 if a == 1 else b for a, b in zip(own, shape, strict=True))
        for size, other in zip(own, wanted, strict=True):
            certain = stretching.must_equal(size, other)
            self.require_equal(size, other, message if certain else Assumption(message))
        return x if wanted == x.shape else self.emit(movement.reshape, x, shape=wanted)

    def stretch_axis(self, x: Value, axis: int, full: Dim) -> Value:
        size = x.shape[axis]
        self.require_equal((size - 1) * (size - full), 0, f"{size} is neither 1 nor {full}")
        return self.gather(x, self.minimum(self.iota(full), size - 1), axis)

    def _stretched(self, x: Value, shape: Shape, message: str) -> Value:
        wanted = list(x.shape)
        for axis, (size, full) in enumerate(zip(x.shape, shape, strict=True)):
            if not isinstance(size, int) and not stretching.must_equal(size, full):
                wanted[axis] = full
                if stretching.joint_size([size, full]) != full and not stretching.never_one(full):
                    self.require_equal((size - 1) * (size - full), 0, Assumption(message))
        return x if tuple(wanted) == x.shape else self.emit(stretching.stretch, x, shape=wanted)

    def broadcast(self, x: Value, shape: Sequence[Dim]) -> Value:
        x = self._stretchable(x, tuple(shape)) if x.rank else x
        return x if x.shape == tuple(shape) else self.emit(movement.broadcast, x, shape=shape)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        if x.shape == tuple(shape):
            return x
        if x.size != dims.product(shape) or any(dims.at_least(-1, size) for size in shape):
            message = f"{format_shape(x.shape)} cannot be reshaped to {format_shape(tuple(shape))}"
            self.require_equal(x.size, dims.product(shape), message)
            for size in shape:
                self.require_at_least(size, 0, message)
        return self.emit(movement.reshape, x, shape=shape)

    def squeeze(self, x: Value, axes: Iterable[int]) -> Value:
        dropped = set(axes)
        x = self.conform(x, [1 if i in dropped else size for i, size in enumerate(x.shape)])
        return self.reshape(x, [size for i, size in enumerate(x.shape) if i not in dropped])

    def unsqueeze(self, x: Value, axes: Iterable[int]) -> Value:
        """`axes` are positions in the result."""
        shape = list(x.shape)
        for axis in sorted(axes):
            shape.insert(axis, 1)
        return self.reshape(x, shape)

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector that broadcasts along `axis` of a tensor of this rank."""
        return self.reshape(vector, [vector.size if i == axis else 1 for i in range(rank)])

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        if list(perm) == list(range(x.rank)):
            return x
        return self.emit(movement.transpose, x, perm=perm)

    def swap_axes(self, x: Value, a: int, b: int) -> Value:
        return self.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = [axis for axis in range(x.rank) if axis != source]
        perm.insert(destination, source)
        return self.transpose(x, perm)

    def slice(
        self, x: Value, starts: Sequence[Dim], shape: Sequence[Dim], steps: Sequence[int] = ()
    ) -> Value:
        """The caller has clamped the ranges to `x`, or has required that they fit."""
        steps = tuple(steps) or (1,) * x.rank
        if tuple(shape) == x.shape and set(starts) <= {0} and set(steps) <= {1}:
            return x
        return self.emit(movement.slice_, x, starts=starts, steps=steps, shape=shape)

    def slice_axis(self, x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
        starts: list[Dim] = [0] * x.rank
        shape, steps = list(x.shape), [1] * x.rank
        starts[axis], shape[axis], steps[axis] = start, count, step
        return self.slice(x, starts, shape, steps)

    def flip(self, x: Value, axis: int) -> Value:
        return self.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        if len({x.rank for x in parts}) == 1 and axis < parts[0].rank:
            shape = [_plainest(sizes) for sizes in zip(*(x.shape for x in parts), strict=True)]
            before, after = shape[:axis], shape[axis + 1 :]
            parts = [self.conform(x, [*before, x.shape[axis], *after]) for x in parts]
        return self.emit(movement.concat, *parts, axis=axis)

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self.concat([self.unsqueeze(x, [axis]) for x in parts], axis)

    def pad(self, x: Value, pads: Pads, value: Operand = 0) -> Value:
        if all(tuple(pair) == (0, 0) for pair in pads):
            return x
        self._require_pads(pads)
        return self.emit(movement.pad, x, self.tensor(value, x.dtype), pads=pads)

    def _require_pads(self, pads: Pads) -> None:
        for low, high in pads:
            self.require_at_least(dims.minimum(low, high), 0, "a pad is negative")

    # Indexing.

    def gather(self, x: Value, indices: Value, axis: int) -> Value:
        return self.emit(indexing.gather, x, indices, axis=axis)

    def gather_elements(self, x: Value, indices: Value, axis: int) -> Value:
        self._require_within(x, indices, axis)
        return self.emit(indexing.gather_elements, x, indices, axis=axis)

    def gather_nd(self, x: Value, indices: Value, batch_axes: int = 0) -> Value:
        indices = self.conform(indices, x.shape[:batch_axes] + indices.shape[batch_axes:])
        return self.emit(indexing.gather_nd, x, indices, batch_axes=batch_axes)

    def scatter_elements(
        self, x: Value, indices: Value, updates: Value, axis: int, combine: str = "replace"
    ) -> Value:
        self._require_within(x, indices, axis)
        updates, combine = self.conform(updates, indices.shape), _combiner(combine, x.dtype)
        return self.emit(indexing.scatter_elements, x, indices, updates, axis=axis, combine=combine)

    def scatter_nd(
        self, x: Value, indices: Value, updates: Value, combine: str = "replace"
    ) -> Value:
        if indices.rank and isinstance(depth := indices.shape[-1], int):
            updates = self.conform(updates, indices.shape[:-1] + x.shape[depth:])
        combine = _combiner(combine, x.dtype)
        return self.emit(indexing.scatter_nd, x, indices, updates, combine=combine)

    def _require_within(self, x: Value, indices: Value, axis: int) -> None:
        for other, (size, count) in enumerate(zip(x.shape, indices.shape, strict=False)):
            if other != axis:
                self.require_at_least(size, count, f"indices {indices.type} exceed {x.type}")

    def top_k(self, x: Value, k: Dim, axis: int, *, largest: bool = True) -> Sequence[Value]:
        message = f"cannot take {k} of {x.shape[axis]} elements"
        self.require_equal(dims.clamp(k, 0, x.shape[axis]), k, message)
        return self.emit_all(indexing.top_k, x, k=k, axis=axis, largest=largest)

    # Reductions and products.

    def reduce(
        self, combine: str, x: Value, axes: Iterable[int], *, keepdims: bool = False
    ) -> Value:
        return self.emit(reduction.reduce, x, combine=combine, axes=sorted(axes), keepdims=keepdims)

    def mean(self, x: Value, axes: Iterable[int], *, keepdims: bool = False) -> Value:
        return self.emit(layers.mean, x, axes=sorted(axes), keepdims=keepdims)

    def softmax(self, x: Value, axes: Iterable[int]) -> Value:
        return self.emit(layers.softmax, x, axes=sorted(axes))

    def reduce_window(
        self,
        combine: str,
        x: Value,
        window: Sequence[Dim],
        strides: Sequence[int],
        dilations: Sequence[int],
        pads: Pads,
    ) -> Value:
        geometry = {"window": window, "strides": strides, "dilations": dilations, "pads": pads}
        return self.windowed(reduction.reduce_window, x, combine=combine, **geometry)

    def conv(
        self,
        x: Value,
        filters: Value,
        *,
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Pads = (),
        groups: int = 1,
        channels_last: bool = False,
    ) -> Value:
        spatial = x.rank - 2
        if x.rank == filters.rank >= 3:
            shape, axis = list(x.shape), -1 if channels_last else 1
            if not dims.differ(shape[axis], filters.shape[1] * groups):
                shape[axis] = filters.shape[1] * groups
                x = self.conform(x, shape)
        return self.windowed(
            products.conv,
            x,
            filters,
            strides=strides or (1,) * spatial,
            dilations=dilations or (1,) * spatial,
            pads=pads or ((0, 0),) * spatial,
            groups=groups,
            channels_last=channels_last,
        )

    def windowed(self, kind: OpKind, /, *operands: Value, **attrs: Any) -> Value:
        """An op that slides a window, with checks that its `pads` and its result make sense."""
        self._require_pads(attrs["pads"])
        result = self.emit(kind, *operands, **attrs)
        for size in result.shape:
            self.require_at_least(size, 0, f"the window does not fit in {operands[0].type}")
        return result

    def matmul(self, a: Value, b: Value) -> Value:
        """NumPy's, vectors included."""
        if 0 in (a.rank, b.rank) or dims.differ(a.shape[-1], b.shape[max(b.rank - 2, 0)]):
            raise ShapeError(f"{self.origin or 'matmul'}: cannot multiply {a.type} by {b.type}")
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, [1])), [a.rank - 1])
        if a.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, [0]), b), [b.rank - 2])
        depth = _plainest([a.shape[-1], b.shape[-2]])
        a = self.conform(a, (*a.shape[:-1], depth))
        b = self.conform(b, (*b.shape[:-2], depth, b.shape[-1]))
        if b.rank > 2:
            batch = self.broadcast_shape(a.shape[:-2], b.shape[:-2])
            a, b = (self._stretchable(x, batch + x.shape[-2:]) for x in (a, b))
        return self.emit(products.matmul, a, b)

    # Regions.

    def cond(self, condition: Value, then: Region, otherwise: Region) -> Sequence[Value]:
        """The branches agree in dtypes and ranks. A size in which they differ is a new symbol."""
        inner = {s for branch in (then, otherwise) for op in branch.ops for s in op.defines}
        defines, types = [], list[Type]()
        for a, b in zip(then.results, otherwise.results, strict=True):
            if not isinstance(a.type, TensorType) or not isinstance(b.type, TensorType):
                common = lists.joined_shape([a.type.shape, b.type.shape])
                kept = common and tuple(None if inner & set(symbols_in(s)) else s for s in common)
                types.append(ListType(a.dtype, kept) if isinstance(a.type, ListType) else a.type)
                continue
            shape = list(a.shape)
            for axis, (size, other) in enumerate(zip(a.shape, b.shape, strict=False)):
                if size != other or inner & dims.symbols(size):
                    defines.append(self.fresh_symbol())
                    shape[axis] = defines[-1].dim
            types.append(TensorType(a.dtype, tuple(shape)))
        condition = self.reshape(self.cast(condition, BOOL), ())
        regions = (then, otherwise)
        return self.emit_all(control.if_, condition, regions=regions, types=types, defines=defines)

    def scan(
        self, length: Dim, carried: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        """`body(step, *carried)` gives the next `carried`, of equal types, then rows to stack."""
        with self.nested() as region:
            params = [self.parameter(t) for t in (control.STEP, *(x.type for x in carried))]
            region.results = list(body(*params))
        return self.emit_all(control.scan, *carried, regions=[region], length=length)

    def decomposed(self, op: Op) -> Sequence[Value]:
        """A composite's results, built from simpler ops."""
        assert op.kind.decompose is not None
        results = op.kind.decompose(op, self)
        return [results] if isinstance(results, Value) else results


def _combiner(combine: str, dtype: DType) -> str:
    """Bools add up to whether any is true, as in NumPy and PyTorch."""
    return {"sum": "max", "prod": "min"}.get(combine, combine) if dtype == BOOL else combine


def _is_scores(x: Value, steps: int = 4) -> bool:
    """Whether `x` is a product of batches of matrices, or a few elementwise ops past one."""
    if x.op is None or not steps:
        return False
    if x.op.kind is products.matmul:
        return x.op.operands[1].rank > 2
    same = (y for y in x.op.operands if y.shape == x.shape)
    return x.op.kind.elementwise and any(_is_scores(y, steps - 1) for y in same)


def _plainest(sizes: Sequence[Dim]) -> Dim:
    """Of sizes that must be equal, the one to go on with: known soonest, then shortest."""
    if len(set(sizes)) == 1:
        return sizes[0]
    return min(sizes, key=lambda size: (isinstance(size, Expr), "?" in str(size), len(str(size))))
