"""`host_call`: a NumPy function in the middle of a compiled program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln.array._custom import blaming, checked_result
from tensorkiln.errors import KilnError, RunError, ShapeError
from tensorkiln.ir import Array, Dim, DType, Symbol, TensorType, Value
from tensorkiln.ops.custom import ResultType
from tensorkiln.ops.transfers import host_receive, host_send
from tensorkiln.tracing.context import Recorder, builder, users_line
from tensorkiln.tracing.dtypes import to_dtype
from tensorkiln.tracing.operands import value_of
from tensorkiln.tracing.sizes import Size, to_dim
from tensorkiln.tracing.structure import flatten, rebuild
from tensorkiln.tracing.tensor import Tensor
from tensorkiln.tracing.traced import is_array


class _Handler:
    """The host's end of one call. Until its result is `needed`, the function may give none."""

    def __init__(self, key: str, call: Callable[[Sequence[Array]], Any], *, needed: bool) -> None:
        self.key, self.call, self.needed = key, call, needed
        self.gave_nothing = False
        self._answers: dict[int, Any] = {}
        self._tickets = itertools.count(1)

    def send(self, arrays: Sequence[Array], *, answered: bool) -> int:
        """Calls the function. If it is `answered`, keeps the answer and gives its ticket."""
        with blaming(self.key, RunError):
            # Copies both ways, since either side may reuse its buffers.
            answer = self.call([np.array(array) for array in arrays])
            if answered:
                several = isinstance(answer, (tuple, list))
                answer = tuple(map(np.array, answer)) if several else answer
                ticket = next(self._tickets)
                self._answers[ticket] = answer if several or answer is None else np.array(answer)
        return ticket if answered else 0

    def receive(
        self, ticket: int, dtypes: Sequence[DType], shapes: Sequence[Sequence[int | None]]
    ) -> list[Array]:
        answer = self._answers.pop(ticket)
        self.gave_nothing = answer is None
        if answer is None and not self.needed:
            return [np.zeros(shapes[0], dtypes[0])]  # type: ignore[arg-type]
        with blaming(self.key, RunError):
            results = answer if type(answer) is tuple else () if answer is None else (answer,)
            if len(dtypes) == 1 and results and results[0].ndim + 1 == len(shapes[0]):
                results = (answer,)  # A list of rows.
            if len(results) != len(dtypes):
                raise KilnError(
                    f"it gave {len(results)} results, not {len(dtypes)}: state them with returns="
                )
            return list(map(checked_result, results, dtypes, shapes))


class _Answer(Tensor):
    """A result whose type was only guessed. It tells its handler when something uses it."""

    __slots__ = ("_handler",)

    def __init__(self, value: Value, handler: _Handler) -> None:
        super().__init__(value)
        self._handler = handler

    def _in(self, b: Recorder) -> Value:
        self._handler.needed = True
        return super()._in(b)


def host_call(
    function: Callable[..., Any],
    /,
    *arguments: Any,
    returns: Any = None,
    name: str | None = None,
    mapped: bool = False,
) -> Any:
    """Calls `function(*arguments)` with NumPy arrays, each time that the program gets here.

    `returns` is `(dtype, shape)` or a tensor like the result, a list of those for several, or `()`
    for none. By default the result is like the first tensor. `name` is for errors. A `mapped` call
    runs once for each device of a sharded graph, on that device's rows, and the results are joined.
    """
    b = builder()
    key = f"the host call {name or getattr(function, '__name__', 'function')!r} at {users_line()}"
    if not callable(function):
        raise KilnError(f"{key} has no handler: {type(function).__name__} is not a function")
    leaves, layout = flatten(arguments)
    sent = [at for at, leaf in enumerate(leaves) if is_array(leaf) or isinstance(leaf, Size)]
    operands = [value_of(leaves[at]) for at in sent]
    fixed = [None if at in sent else leaf for at, leaf in enumerate(leaves)]

    def call(arrays: Sequence[Array]) -> Any:
        given = dict(zip(sent, arrays, strict=True))
        return function(*rebuild(layout, [given.get(*pair) for pair in enumerate(fixed)]))

    with blaming(key, ShapeError):
        single = returns is None or _is_one_type(returns)
        wanted = [Tensor(x) for x in operands[:1]] if returns is None else returns
        types = list(map(_result_type, [wanted] if single and returns is not None else wanted))
    if mapped:
        _expect_mappable(key, operands, types)
    handler = _Handler(key, call, needed=returns is not None)
    results = _emit(b, operands, types, key=key, handler=handler, mapped=bool(mapped))
    if not results or (b.eager and handler.gave_nothing):
        return None
    if returns is None and not b.eager:
        return _Answer(results[0], handler)
    return Tensor(results[0]) if single else tuple(map(Tensor, results))


def _is_one_type(given: Any) -> bool:
    if not isinstance(given, (tuple, list)):
        return True
    return len(given) == 2 and isinstance(given[0], (str, type, np.dtype))


def _result_type(given: Any) -> ResultType:
    if not isinstance(given, type) and hasattr(given, "dtype") and hasattr(given, "shape"):
        given = given.dtype, given.shape
    if not isinstance(given, (tuple, list)) or len(given) != 2:
        raise KilnError(f"returns takes (dtype, shape) or a tensor like the result, not {given!r}")
    dtype, shape = given
    sizes = [None if size is None else to_dim(size) for size in shape]
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise KilnError(f"the shape {tuple(shape)} has a negative size: use None for an open one")
    return to_dtype(dtype), sizes


def _expect_mappable(key: str, operands: Sequence[Value], types: Sequence[ResultType]) -> None:
    shapes: list[Sequence[Dim | None]] = [*(x.shape for x in operands), *(s for _, s in types)]
    if not operands or not all(s and isinstance(s[0], int) and None not in s for s in shapes):
        raise ShapeError(
            f"{key} is mapped, so it takes at least one tensor, and all that it takes and gives "
            "have a first axis of a fixed size"
        )


def _emit(
    b: Recorder, operands: Sequence[Value], types: Sequence[ResultType], **attrs: Any
) -> Sequence[Value]:
    defines: list[Symbol] = []

    def known(size: Dim | None) -> Dim:
        if size is None:
            defines.append(b.fresh_symbol())
        return defines[-1].dim if size is None else size

    tickets: Sequence[Value] = ()
    if operands or not types:
        tickets = b.emit_all(host_send, *operands, answered=bool(types), **attrs)
    if not types:
        return ()
    typed = [TensorType(dtype, tuple(map(known, shape))) for dtype, shape in types]
    shapes = [shape for _, shape in types]
    return b.emit_all(host_receive, *tickets, types=typed, shapes=shapes, defines=defines, **attrs)
