"""`Variable`: a tensor that can be given a new value."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkiln.backends.cpu.system import after_fork
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Array, TensorType, Value
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops import resources
from tensorkiln.tracing.context import Recorder, Trace, builder, contents, hold, users_line
from tensorkiln.tracing.dtypes import category, to_dtype
from tensorkiln.tracing.manager import MANAGER
from tensorkiln.tracing.operands import common_dtype, value_of
from tensorkiln.tracing.scopes import current_scope
from tensorkiln.tracing.tensor import Tensor


def _in_place(combine: Callable[[Any, Any], Any]) -> Any:
    def method(self: Variable, other: Any) -> Variable:
        self._update(lambda: combine(self, other))
        return self

    return method


class Variable(Tensor):
    """State that lasts from call to call. Its dtype and shape are fixed.

    Each use reads the value that it has then. Tapes watch it if it is a `trainable` float.
    """

    # `_array` is replaced and never written to, so a read needs neither a copy nor the lock.
    __slots__ = ("__weakref__", "_array", "_device", "_lock", "_trainable")

    def __init__(
        self, initial: Any, *, dtype: Any = None, name: str | None = None, trainable: bool = True
    ) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise KilnError(f"the name of a variable is a string, not {name!r}")
        b, scope = builder(), current_scope()
        array = contents(value_of(initial, None if dtype is None else to_dtype(dtype)))
        if array is None:
            raise KilnError(
                f"{users_line()}: the first value of a variable must be known before the function "
                "runs: make it from constants, then assign to it"
            )
        self._array: Array = np.require(array, requirements=["C", "A"])
        type = TensorType(array.dtype, array.shape)
        self._value, self._region = Value(type, None, scope._prefix + (name or "variable")), None
        self._device, self._lock = scope._device, threading.RLock()
        self._trainable = bool(trainable) and array.dtype in FLOATS
        _variables[id(self)] = self
        if isinstance(b, Trace):
            b.created.append(self)

    @staticmethod
    def shared(
        name: str, initial: Any = None, *, container: str = "", trainable: bool = True
    ) -> Variable:
        """The process's one variable of this name in `container`.

        If there is none, it is made from `initial`: a value, or a function that gives one.
        """
        if initial is None:
            return MANAGER.lookup(container, name, Variable)

        def create() -> Variable:
            first = initial() if callable(initial) else initial
            return Variable(first, name=name, trainable=trainable)

        return MANAGER.lookup_or_create(container, name, Variable, create)

    @staticmethod
    def forget(name: str | None = None, *, container: str = "") -> None:
        """Frees a shared name, or all in `container`. Whoever holds the variable keeps it."""
        if name is None:
            MANAGER.clear(container)
        else:
            MANAGER.delete(container, name)

    @property
    def trainable(self) -> bool:
        """It is fixed, since compiled code would not see it change."""
        return self._trainable

    def read(self) -> Tensor:
        """The value now, which later assignments do not change."""
        return Tensor(self._in(builder()))

    def assign(self, value: Any) -> Tensor:
        """Gives the new value, as `assign_add` and `assign_sub` do."""
        return self._update(lambda: value)

    def assign_add(self, amount: Any) -> Tensor:
        return self._update(lambda: self + amount)

    def assign_sub(self, amount: Any) -> Tensor:
        return self._update(lambda: self - amount)

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __itruediv__ = _in_place(operator.mul), _in_place(operator.truediv)
    # Without its own, an operator would bind the variable's name to a plain tensor.
    __ifloordiv__, __imod__ = _in_place(operator.floordiv), _in_place(operator.mod)
    __ipow__, __imatmul__ = _in_place(operator.pow), _in_place(operator.matmul)
    __iand__, __ior__, __ixor__ = map(_in_place, (operator.and_, operator.or_, operator.xor))
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._update(lambda: self.at[key].set(value))

    def _update(self, new: Callable[[], Any]) -> Tensor:
        b = builder()
        if isinstance(b, Trace):
            value = self._fitted(new())
            b.emit_all(resources.assign_variable, b.handle(self), value)
            return Tensor(value)
        with self._lock:
            value = self._fitted(new())
            if not b.eager or (array := contents(value)) is None:
                raise KilnError(f"{users_line()}: a variable cannot be assigned here")
            self._array = np.require(array, requirements=["C", "A"])
        return Tensor(value)

    def _fitted(self, given: Any) -> Value:
        own = self._value.type
        if category(dtype := common_dtype([self, given])) > category(self.dtype):
            raise ShapeError(
                f"{users_line()}: the variable {self.name!r} is {own}, and cannot hold "
                f"{dtype.name} values: convert them with astype"
            )
        b, value = builder(), value_of(given, self.dtype)
        message = (
            f"the variable {self.name!r} is {own}, and cannot be given {value.type}: "
            "reshape or broadcast the value, or make a new variable"
        )
        b.require_equal(value.rank, self.ndim, message)
        for size, wanted in zip(value.shape, self._value.shape, strict=True):
            b.require_equal(size, wanted, message)
        return b.conform(value, self._value.shape)

    def _in(self, b: Recorder) -> Value:
        if isinstance(b, Trace):
            return self._seen(b, b.emit(resources.read_variable, b.handle(self)))
        return self._seen(b, hold(self._array))

    def _seen(self, b: Recorder, read: Value) -> Value:
        for tape in b.tapes:
            tape._record_read(self, read, b)
        return read

    def _contents(self) -> Array:
        if isinstance(builder(), Trace):
            self._refuse_contents()
        return self._array

    @property
    def _placed(self) -> str | None:
        return self._device

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._contents(), self.name, self.trainable)

    def __repr__(self) -> str:
        text = np.array2string(self._array, separator=", ", prefix="Variable(")
        return f"Variable({text}, dtype={self.dtype.name}, name={self.name!r})"


def _restored(array: Array, name: str, trainable: bool) -> Variable:
    return Variable(array, name=name, trainable=trainable)


_variables: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()


def _renew_locks() -> None:
    """A thread that held a lock during a fork does not exist in the child to release it."""
    for variable in _variables.values():
        variable._lock = threading.RLock()


after_fork(_renew_locks)
