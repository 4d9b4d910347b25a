"""Branches and loops. Where the condition has contents, they are Python's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorkiln import ops
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Region, Value, dims
from tensorkiln.ir.types import BOOL
from tensorkiln.ops import resources
from tensorkiln.passes.state import thread_state
from tensorkiln.tracing.context import Trace, builder, contents, users_line
from tensorkiln.tracing.dtypes import category, wider
from tensorkiln.tracing.operands import NUMBERS, common_dtype, value_of
from tensorkiln.tracing.structure import Layout, describe, flatten, leaves_like, mapped, rebuild
from tensorkiln.tracing.tensor import Tensor


@contextmanager
def without_effects() -> Iterator[None]:
    """Variables that the ops made here use are read before them all, and assigned after.

    A gradient runs a region a second time, so the region must not touch them itself.
    """
    b = builder()
    with b.nested() as region:
        yield
    if not isinstance(b, Trace):
        b.adopt(region)
        return
    written = thread_state(region, lambda handle: value_of(b.variables[handle]))
    b.adopt(region)
    for handle, value in written.items():
        b.emit_all(resources.assign_variable, handle, value)


def _condition(given: Any, of: str) -> Value:
    b, value = builder(), value_of(given)
    if dims.differ(value.size, 1):
        raise ShapeError(
            f"{users_line()}: the condition of {of} is {value.type}, not one element: reduce it "
            "with tensorkiln.array.all or any, or choose element by element with where"
        )
    return b.reshape(b.cast(value, BOOL), ())


def _as_tensors(given: Any) -> Any:
    return mapped(lambda leaf: None if leaf is None else Tensor(value_of(leaf)), given)


def _expect_functions(of: str, *functions: Any) -> None:
    if not all(map(callable, functions)):
        raise KilnError(f"{users_line()}: {of} takes two functions: wrap an expression in lambda")


def cond(
    condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """Runs `if_true(*operands)` or `if_false(*operands)`, and gives its results as tensors.

    The two must agree in structure, dtypes and ranks.
    """
    _expect_functions("cond", if_true, if_false)
    b, test = builder(), _condition(condition, "cond")
    if (known := contents(test)) is not None:
        return _as_tensors((if_true if known else if_false)(*operands))
    with without_effects():
        with b.nested() as then:
            first = mapped(_computed, if_true(*operands))
        with b.nested() as otherwise:
            second = mapped(_computed, if_false(*operands))
        leaves, layout = flatten(first)
        others = _matching(layout, leaves, second, "the other branch of cond", first)
        for pair in zip(leaves, others, strict=True):
            if pair[0] is not None:
                _add_results(then, otherwise, pair)
        results = iter(b.cond(test, then, otherwise))
    return rebuild(layout, [None if leaf is None else Tensor(next(results)) for leaf in leaves])


def _computed(leaf: Any) -> Any:
    """A number is left to take its dtype from the tensor that it must match."""
    return leaf if leaf is None or _is_number(leaf) else Tensor(value_of(leaf))


def _matching(layout: Layout, leaves: Sequence[Any], given: Any, what: str, like: Any) -> list[Any]:
    found = leaves_like(layout, given)
    if found is None or [x is None for x in found] != [x is None for x in leaves]:
        raise ShapeError(
            f"{users_line()}: {what} gives {describe(given)}, not {describe(like)}: "
            "return the same structure"
        )
    return found


def _add_results(then: Region, otherwise: Region, pair: tuple[Any, Any]) -> None:
    b, dtype = builder(), common_dtype(pair)
    for region, leaf in zip((then, otherwise), pair, strict=True):
        with b.within(region):
            region.results.append(value_of(leaf, None if isinstance(leaf, Tensor) else dtype))
    one, other = then.results[-1], otherwise.results[-1]
    if (one.dtype, one.rank) != (other.dtype, other.rank):
        raise ShapeError(
            f"{users_line()}: the branches of cond give {one.type} and {other.type}: "
            "make their dtypes and ranks agree, with astype, reshape or broadcast_to"
        )


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], values: Any) -> Any:
    """`while condition(*values): values = body(*values)`, and gives the last `values`.

    A tuple or list is spread over the arguments, unless the functions take only one. The body must
    keep the structure, dtypes and shapes, but a value that starts as a Python number takes the
    dtype that the body gives it.
    """
    _expect_functions("while_loop", condition, body)
    b, first = builder(), _as_tensors(values)
    spread = isinstance(values, (tuple, list)) and _takes(body, len(values))
    leaves, layout = flatten(first)
    starts = [leaf for leaf in flatten(values)[0] if leaf is not None]

    def structured(carried: Sequence[Value]) -> Any:
        tensors = map(Tensor, carried)
        return rebuild(layout, [None if leaf is None else next(tensors) for leaf in leaves])

    def apply(function: Callable[..., Any], carried: Sequence[Value]) -> Any:
        return function(*structured(carried)) if spread else function(structured(carried))

    def goes_on(carried: Sequence[Value]) -> Value:
        return _condition(apply(condition, carried), "while_loop")

    def step(carried: Sequence[Value]) -> list[Value]:
        given = apply(body, carried)
        if spread and len(values) == 1 and leaves_like(layout, given) is None:
            given = (given,)
        elif spread and not values and given is None:
            given = ()
        found = _matching(layout, leaves, given, "the body of while_loop", first)
        pairs = zip([leaf for leaf in found if leaf is not None], carried, strict=True)
        return [
            value_of(x, common_dtype([Tensor(old), x]) if _is_number(x) else None)
            for x, old in pairs
        ]

    defaults = [leaf._value for leaf in leaves if leaf is not None]

    def retyped(before: Sequence[Value], after: Sequence[Value]) -> list[Value]:
        return list(map(_retyped, starts, defaults, before, after))

    carried = entering = defaults
    if b.eager:
        while contents(goes_on(carried)):
            following = step(carried)
            entering = retyped(entering, following)
            carried = list(map(_carried, following, entering))
        return structured(carried)
    with without_effects():
        while True:
            with b.nested() as region:
                following = step([b.parameter(value.type) for value in carried])
            if (entering := retyped(carried, following)) == carried:
                break
            carried = entering
        with b.within(region):
            following = list(map(_carried, following, carried))
            region.results = [goes_on(following), *following]
        carried = list(b.emit_all(ops.while_, goes_on(carried), *carried, regions=[region]))
    return structured(carried)


def _retyped(start: Any, default: Value, old: Value, new: Value) -> Value:
    """After its first change a dtype only widens, so that tracing again comes to an end."""
    if not _is_number(start) or new.dtype == old.dtype or category(new.dtype) < category(old.dtype):
        return old
    takes = old is default or wider(old.dtype, new.dtype) == new.dtype
    return value_of(start, new.dtype) if takes else old


def _is_number(leaf: Any) -> bool:
    return type(leaf) in NUMBERS


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _carried(value: Value, first: Value) -> Value:
    b = builder()
    message = (
        f"a value enters while_loop as {first.type}, and the body gives {value.type}: start from "
        "the dtype and shape that it will have, and fill a growing one with x.at[i].set(row)"
    )
    b.require_equal(int(value.dtype == first.dtype and value.rank == first.rank), 1, message)
    for size, wanted in zip(value.shape, first.shape, strict=True):
        b.require_equal(size, wanted, message)
    return b.conform(value, first.shape)
