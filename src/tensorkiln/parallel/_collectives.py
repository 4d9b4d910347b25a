"""Tensor functions by which replicas work together. Outside any replicas there is just one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from tensorkiln.distributed.replicas import emit_replicate, with_count
from tensorkiln.distributed.sharding import are_whole_numbers, checked_count, is_whole_number
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Dim, OpKind, TensorType, Value
from tensorkiln.ir.types import F32, FLOATS, I64
from tensorkiln.ops import collectives, replicas
from tensorkiln.tracing.context import builder, users_line
from tensorkiln.tracing.control import without_effects
from tensorkiln.tracing.operands import promoted, value_of
from tensorkiln.tracing.sizes import Size, to_axis, to_size
from tensorkiln.tracing.structure import flatten, mapped
from tensorkiln.tracing.tensor import Tensor

Groups = Sequence[Sequence[int]] | None

_COMBINERS = {name: name for name in ("sum", "prod", "min", "max", "mean")} | {"product": "prod"}
# Set while `run_replicas` traces its function.
_known_count: ContextVar[int | None] = ContextVar("replicas", default=None)


def _count() -> Dim:
    b = builder()
    if (known := _known_count.get()) or b.eager:
        return known or 1
    op = next((op for op in b.root.ops if op.kind is replicas.replica_count), None)
    if op:
        return op.result.shape[0]
    with b.within(b.root):
        return b.emit(replicas.replica_count, defines=[b.fresh_symbol()]).shape[0]


def replica_count() -> int | Size:
    """How many replicas there are. Until the graph is replicated it is a size with no value."""
    return to_size(_count())


def replica_id() -> Tensor:
    """The number of this replica, from zero."""
    return Tensor(builder().emit(replicas.replica_id))


def _checked(groups: Groups) -> Groups:
    listed = isinstance(groups, Sequence) and all(
        are_whole_numbers(g, 0) and len(g) for g in groups
    )
    if groups is not None and not (listed and groups):
        raise ShapeError(
            f"{users_line()}: groups are lists of replicas, like [[0, 1], [2, 3]], not {groups!r}"
        )
    return groups and [list(map(int, group)) for group in groups]


def _members(groups: Groups) -> Dim:
    return len(groups[0]) if groups else _count()


def _to_combine(x: Any, op: str) -> tuple[Value, str]:
    if not isinstance(op, str) or op not in _COMBINERS:
        raise KilnError(f"{users_line()}: op is one of {', '.join(_COMBINERS)}, not {op!r}")
    value = value_of(x)
    floats = op == "mean" and value.dtype not in FLOATS
    return builder().cast(value, F32) if floats else value, _COMBINERS[op]


def _split(kind: OpKind, x: Value, along: int, groups: Groups, **attrs: Any) -> Tensor:
    b, members = builder(), _members(groups)
    message = f"the {kind.name} cannot split axis {along} of {x.type} evenly among its replicas"
    b.require_equal(x.shape[along] % members, 0, message)
    return Tensor(b.emit(kind, x, groups=groups, members=members, **attrs))


def all_reduce(x: Any, op: str = "sum", *, groups: Groups = None) -> Any:
    """The sum, product, min, max or mean over a group. `x` may be a list or dict of tensors."""

    def reduce(leaf: Any) -> Tensor | None:
        if leaf is None:
            return None
        value, combine = _to_combine(leaf, op)
        attrs = {"combine": combine, "groups": _checked(groups)}
        return Tensor(builder().emit(collectives.all_reduce, value, **attrs))

    return mapped(reduce, x)


def all_gather(x: Any, axis: int = 0, *, groups: Groups = None) -> Tensor:
    """The tensors of a group, joined along `axis` in its order. Scalars make a vector."""
    b, value, groups = builder(), value_of(x), _checked(groups)
    value = b.reshape(value, value.shape or [1])
    attrs = {"axis": to_axis(axis, value.rank), "groups": groups, "members": _members(groups)}
    return Tensor(b.emit(collectives.all_gather, value, **attrs))


def reduce_scatter(x: Any, op: str = "sum", axis: int = 0, *, groups: Groups = None) -> Tensor:
    """As `all_reduce`, but each member keeps only its own piece along `axis`."""
    value, combine = _to_combine(x, op)
    axis = to_axis(axis, value.rank)
    kind = collectives.reduce_scatter
    return _split(kind, value, axis, _checked(groups), axis=axis, combine=combine)


def all_to_all(
    x: Any, split_axis: int = 0, concat_axis: int = 0, *, groups: Groups = None
) -> Tensor:
    """Sends each member its piece along `split_axis`, and joins those that arrive."""
    value = value_of(x)
    split, join = (to_axis(axis, value.rank) for axis in (split_axis, concat_axis))
    kind = collectives.all_to_all
    return _split(kind, value, split, _checked(groups), split_axis=split, concat_axis=join)


def permute(x: Any, pairs: Sequence[tuple[int, int]] | Mapping[int, int]) -> Tensor:
    """Sends `x` from the first replica of each pair to the second. Any other gets zeros."""
    listed = list(pairs.items()) if isinstance(pairs, Mapping) else pairs
    if not isinstance(listed, Sequence) or not all(
        are_whole_numbers(pair, 0) and len(pair) == 2 for pair in listed
    ):
        raise ShapeError(
            f"{users_line()}: pairs are (sender, receiver), such as [(0, 1), (1, 0)], not {pairs!r}"
        )
    listed = [(int(sender), int(receiver)) for sender, receiver in listed]
    return Tensor(builder().emit(collectives.collective_permute, value_of(x), pairs=listed))


def broadcast(x: Any, source: int = 0, *, groups: Groups = None) -> Tensor:
    """The `x` of the member at the position `source` in each group."""
    if not is_whole_number(source, 0):
        raise ShapeError(f"{users_line()}: source is a position in the group, not {source!r}")
    attrs = {"source": int(source), "groups": _checked(groups)}
    return Tensor(builder().emit(collectives.collective_broadcast, value_of(x), **attrs))


def run_replicas(
    function: Callable[..., Any],
    n: int,
    replicated: Sequence[Any] = (),
    packed: Sequence[Any] = (),
    *,
    devices: Mapping[str, Sequence[int]] | None = None,
) -> tuple[Tensor, ...]:
    """Runs `function(*replicated, *packed)` on `n` replicas, inside a larger computation.

    Each of `replicated` holds a tensor for each replica, and each of `packed` is given to all.
    Value `k` of replica `r` is result `k * n + r`. `devices` lists `n` devices under each alias.
    """
    b, n, aliases = builder(), checked_count(n), {} if devices is None else devices
    if not callable(function) or not all(
        isinstance(x, (list, tuple)) for x in (replicated, packed)
    ):
        raise KilnError(f"{users_line()}: run_replicas takes a function, a count and two lists")
    if not isinstance(aliases, Mapping) or not all(
        isinstance(alias, str) and are_whole_numbers(listed, 0) for alias, listed in aliases.items()
    ):
        raise KilnError(f"{users_line()}: devices is like {{'core': [0, 1]}}, not {devices!r}")
    stacked = [_stacked(given, at, n) for at, given in enumerate(replicated)]
    whole = list(map(value_of, packed))
    with without_effects():
        token = _known_count.set(n)
        try:
            with b.nested() as region:
                params = [b.parameter(TensorType(x.dtype, x.shape[1:])) for x in stacked]
                params += [b.parameter(x.type) for x in whole]
                leaves, _ = flatten(function(*map(Tensor, params)))
                region.results = [value_of(leaf) for leaf in leaves if leaf is not None]
        finally:
            _known_count.reset(token)
        listed = {alias: list(map(int, numbers)) for alias, numbers in aliases.items()}
        results = emit_replicate(b, with_count(region, n), n, stacked, whole, listed)
    return tuple(Tensor(b.gather(x, b.constant(r, I64), 0)) for x in results for r in range(n))


def _stacked(given: Any, position: int, n: int) -> Value:
    what = f"{users_line()}: replicated input {position}"
    if isinstance(given, (list, tuple)):
        if len(given) != n:
            raise ShapeError(f"{what} has {len(given)} operands for {n} replicas")
        dtypes = {x.dtype for x in given if isinstance(x, Tensor)}
        values = promoted(*given)
        if len(dtypes) > 1 or len({x.shape for x in values}) > 1:
            raise ShapeError(f"{what} has operands of different dtypes or shapes")
        return builder().stack(values, 0)
    value = value_of(given)
    if value.shape[:1] != (n,):
        raise ShapeError(f"{what} is {value.type}, and needs a row for each of {n} replicas")
    return value
