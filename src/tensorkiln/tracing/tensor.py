"""The tensor, eager or traced, and its operators."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Array, Dim, DType, OpKind, Region, Value
from tensorkiln.ir.traverse import free_symbols
from tensorkiln.ir.types import BOOL, F64, FLOATS, INTEGERS, U8, U64
from tensorkiln.ops import derivatives
from tensorkiln.tracing.context import Recorder, Trace, builder, contents, hold, users_line
from tensorkiln.tracing.dtypes import holds, is_narrow, to_dtype
from tensorkiln.tracing.operands import (
    NUMBERS,
    Readable,
    aligned,
    common_dtype,
    promoted,
    value_of,
)
from tensorkiln.tracing.sizes import Size, to_axis, to_size
from tensorkiln.tracing.spellings import STANDARD_NAMES
from tensorkiln.tracing.structure import flatten

if TYPE_CHECKING:
    from tensorkiln.tracing.indexing import Places

Function = Callable[..., "Tensor"]

# NumPy's sum of bools is their or, their product is their and, and so on.
_ALSO_OF_BOOLS = (ops.add, ops.mul, ops.maximum, ops.minimum, ops.abs_, ops.less, ops.less_equal)


def elementwise(kind: OpKind, *, floating: bool = False) -> Function:
    def function(*operands: Any) -> Tensor:
        b, values = builder(), promoted(*operands, floating=floating)
        if values[0].dtype == BOOL and kind in _ALSO_OF_BOOLS:
            return Tensor(b.cast(b.emit(kind, *aligned(*(b.cast(x, U8) for x in values))), BOOL))
        return Tensor(b.emit(kind, *aligned(*values)))

    return function


def comparison(kind: OpKind) -> Function:
    """Integers compare exactly, even where the dtype cannot hold one, as in `pixels < 256`."""
    compare = elementwise(kind)

    def function(a: Any, b: Any, /) -> Tensor:
        dtype = common_dtype([a, b])
        if dtype in INTEGERS and not (type(a) is type(b) is int):
            return compare(_comparable(a, dtype), _comparable(b, dtype))
        if dtype == F64 and all(common_dtype([x]) in INTEGERS for x in (a, b)):
            # No dtype holds both uint64 and a signed integer. Where signs differ, they decide.
            build, sides = builder(), [Tensor(value_of(x)) for x in (a, b)]
            signs = [(x >= 0).astype(U8) for x in sides]
            bits = compare(*(x.astype(U64) for x in sides))
            answers = signs[0] == signs[1], bits, compare(*signs)
            return Tensor(build.select(*aligned(*map(value_of, answers))))
        return compare(a, b)

    return function


def _comparable(x: Any, dtype: DType) -> Any:
    if type(x) is int and not holds(dtype, x):
        return math.inf if x > 0 else -math.inf
    return Tensor(value_of(x)) if isinstance(x, Size) and is_narrow(dtype) else x


def _equality(kind: OpKind) -> Any:
    """What cannot be a tensor equals none, so that `None in gradients` works."""
    compare = comparison(kind)

    def method(self: Tensor, other: Any) -> Any:
        numeric = isinstance(other, (*NUMBERS, Size, list, tuple)) or hasattr(other, "__array__")
        return compare(self, other) if numeric else NotImplemented

    return method


def swapped(function: Function) -> Function:
    return lambda a, b: function(b, a)


def _truncated_division(a: Any, b: Any) -> tuple[Value, Value, Value, Value]:
    """The operands, C's remainder, and where Python's differs from it."""
    build, (x, y) = builder(), aligned(*promoted(a, b))
    rest = build.apply(ops.rem, x, y)
    signs_differ = build.not_equal(build.less(rest, 0), build.less(y, 0))
    return x, y, rest, build.and_(build.not_equal(rest, 0), signs_differ)


def remainder(a: Any, b: Any, /) -> Tensor:
    """Has the sign of `b`, as in Python."""
    build, (_, y, rest, wraps) = builder(), _truncated_division(a, b)
    if y.dtype in FLOATS:
        # A zero takes that sign too. Subtracting a difference of nothing keeps its slope of one.
        zero = build.select(build.less(y, 0), build.tensor(-0.0, y.dtype), 0)
        nothing = build.sub(build.emit(derivatives.stop_gradient, rest), rest)
        rest = build.select(build.equal(rest, 0), build.sub(zero, nothing), rest)
    return Tensor(build.select(wraps, build.add(rest, y), rest))


def floor_divide(a: Any, b: Any, /) -> Tensor:
    build, (x, y, rest, wraps) = builder(), _truncated_division(a, b)
    whole = build.div(build.sub(x, rest), y)
    if x.dtype not in FLOATS:
        return Tensor(build.sub(whole, build.cast(wraps, x.dtype)))
    whole = build.sub(build.emit(ops.round_, whole), build.cast(wraps, x.dtype))
    # A quotient that rounds down to zero was positive. One with a zero in it needs no rounding.
    whole = build.select(build.equal(whole, 0), 0, whole)
    exact = build.or_(build.equal(x, 0), build.equal(y, 0))
    return Tensor(build.select(exact, build.div(x, y), whole))


def power(a: Any, b: Any, /) -> Tensor:
    if isinstance(b, (int, np.integer)) and b < 0 and common_dtype([a, b]) in INTEGERS:
        raise ShapeError(f"{users_line()}: an integer has no negative power: write {b}.0 for {b}")
    return elementwise(ops.pow_)(a, b)


def matmul(a: Any, b: Any, /) -> Tensor:
    values = promoted(a, b)
    try:
        return Tensor(builder().matmul(*values))
    except ShapeError as error:
        raise ShapeError(
            f"{error}. The last size of the first must be the number of rows of the second, and "
            "the axes before the matrices must broadcast: transpose with .mT, or reshape"
        ) from None


def _both_ways(function: Function) -> tuple[Function, Function]:
    return function, swapped(function)


def namespace() -> Any:
    """By name, since it is built on this module."""
    return importlib.import_module("tensorkiln.array")


def _reduction(name: str) -> Any:
    def method(self: Tensor, axis: Any = None, *, out: None = None, **options: Any) -> Any:
        if out is not None:
            raise KilnError("a tensor cannot be written to an array given as out=")
        given = {key: item for key, item in options.items() if item is not None}
        if "ddof" in given:
            given["correction"] = given.pop("ddof")
        return getattr(namespace(), name)(self, axis=axis, **given)

    return method


class Tensor(Readable):
    """An array that never changes. One that is traced has a dtype and a shape, but no contents."""

    __slots__ = ("_region", "_value")

    def __init__(self, value: Value) -> None:
        if not isinstance(value, Value):
            raise KilnError("to make a tensor, call tensorkiln.array.asarray")
        b = builder()
        self._value = value
        self._region: Region | None = None if b.eager else b.region

    def _in(self, b: Recorder) -> Value:
        if self._region is None:
            return b.imported(self._value)
        if self._region is not b.region and self._region not in b.open_regions:
            made = f" from {self._value.op.label}" if self._value.op else ""
            raise KilnError(
                f"{users_line()}: the tensor{made} was kept from a function, branch or loop body "
                "whose trace is over: return it from there, or assign it to a Variable"
            )
        return self._value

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

    @property
    def name(self) -> str | None:
        return self._value.name

    @property
    def _placed(self) -> str | None:
        return self._value.op.device if self._value.op else None

    @property
    def device(self) -> str:
        return self._placed or "cpu"

    def named(self, name: str) -> Tensor:
        """Names the op that makes this tensor, in the current scope."""
        if not isinstance(name, str) or not name:
            raise KilnError(f"the name of a tensor is a string, not {name!r}")
        b, value = builder(), value_of(self)
        if isinstance(b, Trace) and value.op:
            b.names.give_back(value.name or "")
            value.name = b.names.take(b.prefix + name)
            value.op.origin = f"{value.name} at {users_line()}"
            b.renamed.add(value)
        return Tensor(value)

    __add__, __radd__ = _both_ways(elementwise(ops.add))
    __sub__, __rsub__ = _both_ways(elementwise(ops.sub))
    __mul__, __rmul__ = _both_ways(elementwise(ops.mul))
    __truediv__, __rtruediv__ = _both_ways(elementwise(ops.div, floating=True))
    __floordiv__, __rfloordiv__ = _both_ways(floor_divide)
    __mod__, __rmod__ = _both_ways(remainder)
    __pow__, __rpow__ = _both_ways(power)
    __matmul__, __rmatmul__ = _both_ways(matmul)
    __and__, __rand__ = _both_ways(elementwise(ops.and_))
    __or__, __ror__ = _both_ways(elementwise(ops.or_))
    __xor__, __rxor__ = _both_ways(elementwise(ops.xor))
    __lshift__, __rlshift__ = _both_ways(elementwise(ops.shift_left))
    __rshift__, __rrshift__ = _both_ways(elementwise(ops.shift_right))
    __lt__, __gt__ = _both_ways(comparison(ops.less))
    __le__, __ge__ = _both_ways(comparison(ops.less_equal))
    __eq__ = _equality(ops.equal)
    __ne__ = _equality(ops.not_equal)
    __neg__ = elementwise(ops.neg)
    __abs__ = elementwise(ops.abs_)
    __invert__ = elementwise(ops.not_)

    def __pos__(self) -> Tensor:
        return Tensor(value_of(self))

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return floor_divide(self, other), remainder(self, other)

    def __getitem__(self, key: Any) -> Tensor:
        from tensorkiln.tracing.indexing import indexed

        return Tensor(indexed(value_of(self), key))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise KilnError("a tensor cannot be changed in place: use x = x.at[index].set(value)")

    @property
    def at(self) -> Places:
        """`x.at[index].set(y)` is `x` with `y` at those places. There is also `add`."""
        from tensorkiln.tracing.indexing import Places

        return Places(self)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(namespace().any(self == item))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a scalar has no length")
        return self.shape[0].__index__()

    all, any, argmax, argmin = map(_reduction, ("all", "any", "argmax", "argmin"))
    max, min, prod, sum = map(_reduction, ("max", "min", "prod", "sum"))
    mean, std, var = map(_reduction, ("mean", "std", "var"))

    def astype(self, dtype: Any) -> Tensor:
        return Tensor(value_of(self, to_dtype(dtype)))

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        if order != "C":
            raise KilnError("a tensor is reshaped only in row-major order")
        return namespace().reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        return namespace().permute_dims(self, order) if axes and order is not None else self.T

    def flatten(self) -> Any:
        return self.reshape(self.size)

    def squeeze(self, axis: Any = None) -> Any:
        ones = [at for at, size in enumerate(self._value.shape) if size == 1]
        return namespace().squeeze(self, ones if axis is None else axis)

    def swapaxes(self, first: int, second: int, /) -> Tensor:
        axes = (to_axis(axis, self.ndim) for axis in (first, second))
        return Tensor(builder().swap_axes(value_of(self), *axes))

    def to_device(self, device: Any, /, *, stream: None = None) -> Tensor:
        check_device(device)
        return self

    def _contents(self) -> Array:
        if (array := contents(self._value)) is None:
            self._refuse_contents()
        return array

    def _refuse_contents(self) -> NoReturn:
        cast = self._value.producer(ops.cast)
        if sizes := (cast.operands[0] if cast else self._value).producer(ops.sizes):
            raise ShapeError(
                f"the size {min(free_symbols(sizes))} is not known until run time: fix it with "
                "shapes=, or choose with tensorkiln.cond"
            )
        raise KilnError(
            f"{users_line()}: the contents of this tensor are not known until run time, so Python "
            "and NumPy cannot use them. In place of if, use tensorkiln.cond or "
            "tensorkiln.array.where; of a loop, tensorkiln.while_loop; of NumPy, tensorkiln.array; "
            "of a Program, its Graph. To see a value, return it. A custom op that needs contents "
            "is defined with host=True"
        )

    def _as_dim(self) -> Dim:
        if self.dtype not in INTEGERS or self._value.size != 1:
            raise ShapeError(f"a size or a bound is one integer, not {self._value.type}")
        return builder().to_sizes(value_of(self))[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """A copy, unless one is forbidden: then a view that is read-only."""
        if copy is not False:
            return np.array(self._contents(), dtype)
        view = np.array(self._contents(), dtype, copy=False).view()
        view.flags.writeable = False
        return view

    def numpy(self) -> Array:
        return np.array(self._contents())

    def tolist(self) -> Any:
        return self._contents().tolist()

    def item(self) -> Any:
        return self._contents().item()

    def __bool__(self) -> bool:
        return bool(self._contents())

    def __int__(self) -> int:
        return int(self._contents().item())

    def __index__(self) -> int:
        return int(self._contents().__index__())

    def __float__(self) -> float:
        return float(self._contents().astype(F64).item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._contents().__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return eager_tensor, (self._contents(),)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """A ufunc of the standard gives a tensor. For anything else NumPy gets the contents."""
        name, xp = STANDARD_NAMES.get(ufunc.__name__, ufunc.__name__), namespace()
        if method == "__call__" and not options and name in xp.__all__:
            return getattr(xp, name)(*operands)
        if any(isinstance(x, Tensor) for x in options.get("out", ())):
            return NotImplemented
        arrays = [x._contents() if isinstance(x, Tensor) else x for x in operands]
        return _unless_gradient_is_lost(ufunc, operands, getattr(ufunc, method)(*arrays, **options))

    def __array_function__(self, function: Any, types: Any, positional: Any, named: Any) -> Any:
        """NumPy does as it would have done: it calls a method, or takes the contents."""
        result = getattr(function, "__wrapped__", function)(*positional, **named)
        if function.__name__.endswith("_like"):
            return result
        return _unless_gradient_is_lost(function, (positional, named), result)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return namespace()

    def __repr__(self) -> str:
        if self._region:
            return f"Tensor({self._value.type})"
        text = np.array2string(self._contents(), separator=", ", prefix="Tensor(")
        return f"Tensor({text}, dtype={self.dtype.name})"


def _unless_gradient_is_lost(function: Any, arguments: Any, result: Any) -> Any:
    """Floats that NumPy has computed from a watched tensor would pass for constants."""
    if not (tapes := builder().tapes):
        return result
    tensors = [x for x in flatten(arguments)[0] if isinstance(x, Tensor)]
    arrays = [x for x in flatten(result)[0] if isinstance(x, (np.ndarray, np.generic))]
    if any(x.dtype in FLOATS for x in arrays) and any(
        t._watches(x) for t in tapes for x in tensors
    ):
        raise KilnError(
            f"{users_line()}: a tape cannot follow this use of numpy.{function.__name__}: use "
            "tensorkiln.array, or np.asarray(tensor) if no gradient is wanted"
        )
    return result


def eager_tensor(array: Array) -> Tensor:
    """Keeps `array`, which nothing may write to."""
    tensor = object.__new__(Tensor)
    tensor._value, tensor._region = hold(array), None
    return tensor


def check_device(device: Any) -> None:
    if device not in (None, "cpu"):
        raise KilnError(f"to put ops on {device!r}, make them within tensorkiln.scope(device=)")
