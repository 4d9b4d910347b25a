"""Making regions of replicas: checking their collectives, and hoisting what all have in common."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

from tensorkiln import ops
from tensorkiln.errors import KilnError, ShapeError, UnsupportedError
from tensorkiln.ir import Dim, Effect, Module, Op, Region, Symbol, TensorType, Value, dims
from tensorkiln.ir.traverse import copy_region, free_symbols, reads
from tensorkiln.ir.types import I64
from tensorkiln.ops import Builder, collectives
from tensorkiln.ops.replicas import replica_count, replica_id, replicate
from tensorkiln.ops.sharding import sharded
from tensorkiln.rewrite import Rewriter, Rules

_LEVELLING = (collectives.all_reduce, collectives.all_gather, collectives.collective_broadcast)


def outside_replicas(region: Region) -> Iterable[Op]:
    for op in region.ops:
        yield op
        if op.kind is not replicate:
            for nested in op.regions:
                yield from outside_replicas(nested)


def speaks_of_replicas(region: Region) -> bool:
    """Whether it is written as the program of one replica among several."""
    return any(op.kind.effect & Effect.EXCHANGE for op in outside_replicas(region))


def with_count(region: Region, count: int, sizes: Mapping[Symbol, Dim] | None = None) -> Region:
    """A copy that knows how many replicas run it, and has `sizes` in place of some symbols."""
    known = dict(sizes or {})
    known.update((op.defines[0], count) for op in region.walk() if op.kind is replica_count)
    copy = copy_region(region, {}, functools.cache(lambda dim: dims.substitute(dim, known)))
    for inner in (copy, *(nested for op in copy.walk() for nested in op.regions)):
        inner.ops = [op for op in inner.ops if op.kind is not replica_count]
        inner.checks = [check for check in inner.checks if check.left != check.right]
    for op in outside_replicas(copy):
        if op.kind in collectives.COLLECTIVES:
            collectives.groups_of(op, count)
    for left, right, message in copy.checks:
        if dims.differ(left, right):
            raise ShapeError(f"{message} (with {count} replicas)")
    return copy


def run_alone(body: Region) -> None:
    """Replaces the collectives that no region of replicas holds by what they do on one."""
    if not speaks_of_replicas(body):
        return
    alone = with_count(body, 1)
    body.params, body.ops, body.results, body.checks = (
        getattr(alone, field.name) for field in dataclasses.fields(alone)
    )
    lonely, rules = set(outside_replicas(body)), Rules()

    @rules.rule(replica_id, *collectives.COLLECTIVES)
    def exchange_with_itself(op: Op, b: Rewriter) -> Value | None:
        if op not in lonely:
            return None
        if op.kind is replica_id or op.attrs.get("pairs") == ():
            return b.full(op.result.shape, 0, op.result.dtype)
        return op.operands[0]

    rules.apply(body)


def _acts(op: Op) -> bool:
    """No replica may assign to a variable, so reading one is as good as pure."""
    return bool(op.effect & ~Effect.READ)


class Variation:
    """Which values may differ between replicas. It refuses collectives that only some may reach."""

    def __init__(self, region: Region, varying: Iterable[Value]) -> None:
        self.values, self.symbols = set(varying), set[Symbol]()
        size = None
        while size != (size := len(self.values) + len(self.symbols)):
            self._visit(region)

    def _visit(self, region: Region) -> None:
        for op in region.ops:
            sized = bool(self.symbols) and not self.symbols.isdisjoint(free_symbols(op))
            if op.kind in collectives.COLLECTIVES and sized:
                raise _mismatched(op, "the size of its tensor may differ between replicas")
            if op.kind in (ops.if_, ops.while_, ops.scan):
                self._visit_control(op, sized)
            elif op.kind in _LEVELLING and len(op.groups or [()]) == 1:
                continue
            elif _acts(op) or sized or not self.values.isdisjoint(reads(op)):
                self.values.update(op.results)
            if op.defines and (sized or not self.values.isdisjoint((*op.operands, *op.results))):
                self.symbols.update(op.defines)

    def _visit_control(self, op: Op, sized: bool) -> None:
        body, is_while = op.regions[0], op.kind is ops.while_
        flows: list[tuple[Sequence[Value], Sequence[Value]]]
        if op.kind is ops.if_:
            deciding, flows = op.operands, [(r.results, op.results) for r in op.regions]
        else:
            deciding = [op.operands[0], body.results[0]] if is_while else []
            params, following = body.params[not is_while :], body.results[is_while:]
            flows = [(op.operands[is_while:], params), (following, params)]
            flows += [(params, op.results), (following, op.results)]
        for region in op.regions:
            self._visit(region)
        for sources, targets in flows:
            self.values.update(
                y for x, y in zip(sources, targets, strict=False) if x in self.values
            )
        if (sized and op.kind is ops.scan) or not self.values.isdisjoint(deciding):
            self.values.update(op.results)
            for nested in Region(ops=[op]).walk():
                if nested.kind in collectives.COLLECTIVES:
                    raise _mismatched(
                        nested, f"replicas may differ on the condition of {op.label} around it"
                    )


def _mismatched(op: Op, reason: str) -> KilnError:
    return KilnError(
        f"{op.label}: every replica must reach this {op.kind.name} alike, but {reason}: move it "
        "out, or make them agree first with all_reduce"
    )


def emit_replicate(
    b: Builder,
    region: Region,
    count: int,
    stacked: Sequence[Value],
    packed: Sequence[Value],
    aliases: Mapping[str, Sequence[int]] | None = None,
) -> Sequence[Value]:
    """Uses up `region`, which knows its `count`. Work that all replicas share goes before it."""
    if inner := next((op for op in region.walk() if op.kind in (replicate, sharded)), None):
        raise UnsupportedError(
            f"{inner.label}: a replica runs on one device, so it cannot be spread again: "
            "use shard alone, with a mesh of two axes"
        )
    Variation(region, region.params[: len(stacked)])
    shared = dict(zip(region.params[len(stacked) :], packed, strict=True))
    for op in _hoisted(region, shared, aliases or {}):
        b.region.ops.append(op)
    return b.emit_all(
        replicate,
        *stacked,
        *packed,
        regions=[region],
        count=count,
        replicated=len(stacked),
        aliases=list((aliases or {}).items()),
    )


def _hoisted(region: Region, shared: Mapping[Value, Value], aliases: Collection[str]) -> list[Op]:
    """Takes out the pure ops that use only outside values, which packed inputs stand for."""
    inside, bound = set(region.params) - shared.keys(), set[Symbol]()
    # The region's checks guard every op that has one of their symbols in its sizes.
    for check in region.checks:
        bound |= dims.symbols(check.left, check.right)
    hoisted, kept = [], []
    for op in region.ops:
        bound.update(op.defines)
        stays = _acts(op) or op.defines or op.device in aliases or bound & free_symbols(op)
        captured = reads(op)[len(op.operands) :]
        if stays or not inside.isdisjoint(reads(op)) or not shared.keys().isdisjoint(captured):
            inside.update(op.results)
            kept.append(op)
        else:
            op.operands = [shared.get(value, value) for value in op.operands]
            hoisted.append(op)
    region.ops = kept
    return hoisted


def replicated(module: Module, count: int, split: Collection[str]) -> Module:
    """`module` is the program of one replica, and those inputs that are `split` grow `count` times.

    An output that is the same on all replicas, and has no batch axis, is given once. Others are
    joined along their first axis.
    """
    b, source = Builder(), module.body
    pairs = list(zip(module.input_names, source.params, strict=True))
    batches = {s for name, x in pairs if name in split and (s := dims.as_symbol(x.shape[0]))}
    region = with_count(source, count, {symbol: symbol.dim // count for symbol in batches})
    stacked, packed, own = [], [], {}
    for (name, old), param in zip(pairs, region.params, strict=True):
        shape = list(old.shape)
        if batches & dims.symbols(*shape[name in split :]):
            raise UnsupportedError(
                f"input {name!r} is {old.type}, but only the first axis of an input is split: "
                "give its other sizes other names, with shapes="
            )
        if name not in split:
            packed.append(b.parameter(old.type, name))
            continue
        shape[0] *= count if isinstance(shape[0], int) else 1
        x = b.parameter(TensorType(old.dtype, tuple(shape)), name)
        b.require_equal(
            shape[0] % count,
            0,
            f"the graph has collectives, so each of the {count} replicas must get the same number "
            f"of rows of input {name!r}: pad the batch, or spread the plain graph with shard",
        )
        tiles = (count, *[1] * x.rank)
        x = b.emit(sharded, x, mesh=[count], tiles=tiles, devices=range(count))
        stacked.append(b.emit(ops.reshape, x, shape=(count, *param.shape)))
        own[param] = name
    region.params.sort(key=lambda param: param not in own)
    varying, yielded = Variation(region, own).values, list(region.results)
    bound = {symbol for op in region.ops for symbol in op.defines}
    early = [check for check in region.checks if not bound & dims.symbols(*check[:2])]
    b.region.checks += early
    region.checks = [check for check in region.checks if check not in early]
    outputs = len(module.outputs)
    for at, (name, value) in enumerate(zip(module.output_names, yielded, strict=True)):
        if not isinstance(value.type, TensorType) or bound & dims.symbols(*value.shape):
            raise UnsupportedError(
                f"the output {name!r} cannot be joined, since its size depends on data: pad it"
            )
        if at >= outputs and value in varying:
            variable = module.input_names[at - outputs + len(module.inputs)]
            raise KilnError(
                f"the replicas would each give the variable {variable!r} a value of their own: "
                "pass what is assigned to it, such as a gradient, through all_reduce"
            )
    results = emit_replicate(b, region, count, stacked, packed)
    for at, (x, value, old) in enumerate(zip(results, yielded, source.results, strict=True)):
        has_rows = at < outputs and _has_rows(old, [x for name, x in pairs if name in split])
        if value in varying or has_rows:
            b.region.results.append(b.reshape(x, (dims.product(x.shape[:2]), *x.shape[2:])))
        else:
            b.region.results.append(b.gather(x, b.constant(0, I64), 0))
    return dataclasses.replace(module, body=b.region, metadata=dict(module.metadata))


def _has_rows(value: Value, inputs: Sequence[Value]) -> bool:
    """Whether the first axis is that of a split input. Equal fixed sizes may be chance."""
    if not value.rank or value.shape[0] not in {x.shape[0] for x in inputs}:
        return False
    if not isinstance(value.shape[0], int):
        return True
    waiting, seen = [value], set[Value]()
    while waiting:
        x = waiting.pop()
        if x in inputs:
            return True
        if x.op and x not in seen:
            seen.add(x)
            tensors = (y for y in _leading(x.op) if isinstance(y.type, TensorType))
            waiting += [y for y in tensors if y.shape[:1] == x.shape[:1]]
    return False


def _leading(op: Op) -> Sequence[Value]:
    """The values whose first axis may become that of the op's result."""
    reduces = "keepdims" in op.attrs and 0 in op.axes
    if reduces or (op.kind is ops.transpose and op.perm[:1] != (0,)):
        return []
    if (op.kind is ops.gather and not op.axis) or (op.kind is ops.gather_nd and not op.batch_axes):
        return op.operands[1:]
    return op.operands[:1] if op.kind is ops.matmul else reads(op)
