"""The traced tensor: its operators, its indexing, and the rules by which dtypes combine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tensorkiln import ops
from tensorkiln.array._trace import Size, builder, current, to_dim, to_size
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Dim, DType, OpKind, Value, dims
from tensorkiln.ir.types import BOOL, DTYPES, F32, F64, FLOATS, HALVES, I64, INTEGERS

Function = Callable[..., "Tensor"]


def _category(dtype: DType) -> int:
    return 2 if dtype in FLOATS else 1 if dtype in INTEGERS else 0


def to_dtype(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    if found not in DTYPES.values():
        raise ShapeError(f"tensors cannot hold {found}")
    return found


def _wider(a: DType, b: DType) -> DType:
    if a == b or _category(a) != _category(b):
        return max(a, b, key=_category)
    return to_dtype(np.promote_types(*(F32 if side in HALVES else side for side in (a, b))))


def common_dtype(operands: Sequence[Any]) -> DType:
    """Tensors decide. Numbers and NumPy arrays can only raise bool to int64, or that to float32."""
    strong = [x.dtype for x in operands if isinstance(x, Tensor)]
    dtype = functools.reduce(_wider, strong, BOOL)
    for x in operands:
        if not isinstance(x, Tensor):
            category = 1 if _holds_size(x) else _category(to_dtype(np.asarray(x).dtype))
            if category > _category(dtype):
                dtype = (BOOL, I64, F32)[category]
    return dtype


def _holds_size(x: Any) -> bool:
    return isinstance(x, Size) or (isinstance(x, (list, tuple)) and any(map(_holds_size, x)))


def value_of(x: Any, dtype: DType | None = None) -> Value:
    b, trace = current()
    if isinstance(x, Tensor):
        if x._trace is not trace:
            raise KilnError("a tensor was kept from another use of a custom op")
        return x._value if dtype is None else b.cast(x._value, dtype)
    if dtype is None:
        dtype = to_dtype(x.dtype) if hasattr(x, "dtype") else common_dtype([x])
    if isinstance(x, Size):
        return b.cast(b.from_sizes(to_dim(x)), dtype)
    if _holds_size(x):
        return b.stack([value_of(item, dtype) for item in x], 0)
    # By way of Python's integers, NumPy refuses those that do not fit.
    exact = dtype in INTEGERS and np.asarray(x).dtype in INTEGERS
    return b.constant(np.array(np.asarray(x, object) if exact else x, dtype))


def promoted(*operands: Any, floating: bool = False) -> list[Value]:
    dtype = common_dtype(operands)
    return [value_of(x, F32 if floating and dtype not in FLOATS else dtype) for x in operands]


def elementwise(kind: OpKind, *, floating: bool = False) -> Function:
    def function(*operands: Any) -> Tensor:
        return Tensor(builder().apply(kind, *promoted(*operands, floating=floating)))

    return function


def swapped(function: Function) -> Function:
    return lambda a, b: function(b, a)


def _truncated_division(a: Any, b: Any) -> tuple[Value, Value, Value, Value]:
    """The operands, C's remainder, and where Python's differs from it."""
    build, (x, y) = builder(), promoted(a, b)
    rest = build.apply(ops.rem, x, y)
    signs_differ = build.not_equal(build.less(rest, 0), build.less(y, 0))
    return x, y, rest, build.and_(build.not_equal(rest, 0), signs_differ)


def remainder(a: Any, b: Any, /) -> Tensor:
    """Has the sign of `b`, as in Python."""
    build, (_, y, rest, wraps) = builder(), _truncated_division(a, b)
    return Tensor(build.select(wraps, build.add(rest, y), rest))


def floor_divide(a: Any, b: Any, /) -> Tensor:
    build, (x, y, rest, wraps) = builder(), _truncated_division(a, b)
    whole = build.div(build.sub(x, rest), y)
    if x.dtype in FLOATS:
        whole = build.select(build.equal(y, 0), build.div(x, y), build.emit(ops.round_, whole))
    return Tensor(build.sub(whole, build.cast(wraps, x.dtype)))


def matmul(a: Any, b: Any, /) -> Tensor:
    return Tensor(builder().matmul(*promoted(a, b)))


def _both_ways(function: Function) -> tuple[Function, Function]:
    return function, swapped(function)


class Tensor:
    """A value in the graph that is being built. It has a dtype and a shape, but no contents."""

    __slots__ = ("_trace", "_value")
    __array_ufunc__ = None

    def __init__(self, value: Value) -> None:
        self._value, self._trace = value, current()[1]

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return tuple(map(to_size, self._value.shape))

    @property
    def ndim(self) -> int:
        return self._value.rank

    @property
    def size(self) -> int | Size:
        return to_size(self._value.size)

    @property
    def T(self) -> Tensor:
        return Tensor(builder().transpose(value_of(self), range(self.ndim)[::-1]))

    @property
    def mT(self) -> Tensor:
        if self.ndim < 2:
            raise ShapeError(f"{self._value.type} is not a matrix or a stack of them")
        return Tensor(builder().swap_axes(value_of(self), self.ndim - 2, self.ndim - 1))

    __add__, __radd__ = _both_ways(elementwise(ops.add))
    __sub__, __rsub__ = _both_ways(elementwise(ops.sub))
    __mul__, __rmul__ = _both_ways(elementwise(ops.mul))
    __truediv__, __rtruediv__ = _both_ways(elementwise(ops.div, floating=True))
    __floordiv__, __rfloordiv__ = _both_ways(floor_divide)
    __mod__, __rmod__ = _both_ways(remainder)
    __pow__, __rpow__ = _both_ways(elementwise(ops.pow_))
    __matmul__, __rmatmul__ = _both_ways(matmul)
    __and__, __rand__ = _both_ways(elementwise(ops.and_))
    __or__, __ror__ = _both_ways(elementwise(ops.or_))
    __xor__, __rxor__ = _both_ways(elementwise(ops.xor))
    __lshift__, __rlshift__ = _both_ways(elementwise(ops.shift_left))
    __rshift__, __rrshift__ = _both_ways(elementwise(ops.shift_right))
    __lt__, __gt__ = _both_ways(elementwise(ops.less))
    __le__, __ge__ = _both_ways(elementwise(ops.less_equal))
    __eq__ = elementwise(ops.equal)  # type: ignore[assignment]
    __ne__ = elementwise(ops.not_equal)  # type: ignore[assignment]
    __neg__ = elementwise(ops.neg)
    __abs__ = elementwise(ops.abs_)
    __invert__ = elementwise(ops.not_)

    def __pos__(self) -> Tensor:
        return self

    def __getitem__(self, key: Any) -> Tensor:
        return Tensor(_indexed(value_of(self), list(key) if isinstance(key, tuple) else [key]))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise KilnError("a tensor cannot be changed in place: build a new one with where or concat")

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a scalar has no length")
        return self.shape[0].__index__()

    def _contents(self) -> Any:
        if (array := self._value.constant) is None:
            raise KilnError(
                "the contents of this tensor are not known until run time: use the functions of "
                "tensorkiln.array (where, in place of if), or define the op with host=True"
            )
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Only a constant has contents, such as an operand that the model stores."""
        return np.array(self._contents(), dtype)

    def __bool__(self) -> bool:
        return bool(self._contents())

    def __int__(self) -> int:
        return int(self._contents().item())

    def __index__(self) -> int:
        return int(self._contents().__index__())

    def __float__(self) -> float:
        return float(self._contents().astype(F64).item())

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        import tensorkiln.array

        return tensorkiln.array

    def __repr__(self) -> str:
        return f"Tensor({self._value.type})"


def _indexed(x: Value, key: list[Any]) -> Value:
    b = builder()
    used = sum(item is not None and item is not Ellipsis for item in key)
    ellipses = [at for at, item in enumerate(key) if item is Ellipsis]
    if used > x.rank or len(ellipses) > 1:
        raise ShapeError(f"too many indices for {x.type}")
    at = ellipses[0] if ellipses else len(key)
    key[at : at + 1] = [slice(None)] * (x.rank - used)
    axis = 0
    for item in key:
        if item is None:
            x = b.unsqueeze(x, [axis])
        elif isinstance(item, slice):
            x = b.slice_axis(x, axis, *_slice_range(item, x.shape[axis]))
        elif isinstance(item, (int, np.integer, Size)) and not isinstance(item, bool):
            size = x.shape[axis]
            index = _from_start(to_dim(item), size)
            message = f"index {item} is out of range for an axis of size {size}"
            b.require_at_least(dims.minimum(index, size - 1 - index), 0, message)
            x = b.squeeze(b.slice_axis(x, axis, index, 1), [axis])
            continue
        else:
            raise ShapeError("indices are integers, slices, None and ...: for tensors use take")
        axis += 1
    return x


def _from_start(index: Dim, size: Dim) -> Dim:
    return dims.choose(dims.less(index, 0), index + size, index)


def _slice_range(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, count and step, as Python clamps them."""
    step = 1 if item.step is None else item.step.__index__()
    if step == 0:
        raise ShapeError("a slice has the step zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (low, high) if step > 0 else (high, low)
    start, stop = (
        default if end is None else dims.clamp(_from_start(to_dim(end), size), low, high)
        for end, default in ((item.start, first), (item.stop, last))
    )
    span = stop - start if step > 0 else start - stop
    return start, dims.ceil_div(dims.maximum(span, 0), abs(step)), step
