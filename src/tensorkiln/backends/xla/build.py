"""From a module to XLA programs, and the interpreter's ops between them if there are any."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorkiln import ops, progress
from tensorkiln.backends.host import HostModule, HostPlan, NativeCluster, describe, native_call
from tensorkiln.backends.signature import Signature
from tensorkiln.backends.xla.arithmetic import window_first_conv
from tensorkiln.backends.xla.callbacks import CALLBACKS
from tensorkiln.backends.xla.executable import Resident, XlaCode, XlaPlan
from tensorkiln.backends.xla.lowering import RULES
from tensorkiln.backends.xla.places import Placement, check_devices, replica_devices
from tensorkiln.backends.xla.quotients import mark_exact_divisions
from tensorkiln.distributed import replicas
from tensorkiln.distributed.channels import number_channels
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Effect, Module, Op, Region, Symbol, TensorType, Value
from tensorkiln.ir.traverse import copy_module, remove_dead_ops
from tensorkiln.ops.replicas import replicate
from tensorkiln.ops.sharding import sharded
from tensorkiln.passes import order
from tensorkiln.passes.cluster import cluster, form_clusters
from tensorkiln.passes.decompose import decompose
from tensorkiln.passes.simplify import simplify
from tensorkiln.passes.xla_faults import BITWISE, bitwise_as_unsigned
from tensorkiln.rewrite import Rewriter, Rules

_rules = Rules()
_rules.rule(*BITWISE)(bitwise_as_unsigned)


@_rules.rule(ops.conv)
def lay_filters_window_first(op: Op, b: Rewriter) -> Value | None:
    x, filters = op.operands
    if not op.channels_last or filters.constant is None:
        return None
    laid = b.transpose(filters, [*range(2, filters.rank), 1, 0])
    laid.name = filters.name
    return b.emit(window_first_conv, x, laid, **op.attrs)


def lower(module: Module) -> None:
    body = module.body
    decompose(body, lambda op: op.kind is sharded)
    simplify(body, recognise=False)
    _rules.apply(body)
    mark_exact_divisions(body)
    number_channels(body)


def _lowers(op: Op, *, inside: bool = False) -> bool:
    """A collective has a meaning only `inside` the region of its replicas."""
    if op.kind not in RULES or op.defines or (op.kind.effect & Effect.EXCHANGE and not inside):
        return False
    if not all(isinstance(value.type, TensorType) for value in (*op.operands, *op.results)):
        return False
    if len({replica_devices(x) for x in Region(ops=[op]).walk() if x.kind is replicate}) > 1:
        return False
    inside = inside or op.kind is replicate
    return all(_lowers(nested, inside=inside) for region in op.regions for nested in region.ops)


def _callbacks(region: Region) -> list[str]:
    return [describe(op) for op in region.walk() if op.kind in CALLBACKS]


class XlaModule:
    """A module that runs as one XLA program."""

    def __init__(self, signature: Signature, code: XlaCode) -> None:
        self.signature, self.codes = signature, [code]
        self.host_ops: Sequence[str] = _callbacks(code.region)
        if not code.symbols:
            code.plan({})

    def plan(self, sizes: Mapping[Symbol, int]) -> XlaPlan:
        return self.codes[0].plan(sizes)


class ClusteredModule(HostModule):
    def __init__(self, signature: Signature, body: Region, codes: Sequence[XlaCode]) -> None:
        super().__init__(signature, body)
        self.codes = codes
        self.host_ops = [*self.host_ops, *(op for code in codes for op in _callbacks(code.region))]

    def plan(self, sizes: Mapping[Symbol, int]) -> HostPlan:
        return _ClusteredPlan(self, sizes)


class _ClusteredPlan(HostPlan):
    def _execute(self, executor: Interpreter, arrays: tuple[Any, ...]) -> list[Any]:
        """Another version of the model may have left the state on the devices."""
        arrays = tuple(x.on_host() if type(x) is Resident else x for x in arrays)
        return super()._execute(executor, arrays)


def build(module: Module, *, precision: str) -> XlaModule | ClusteredModule:
    check_devices(module.body)
    progress.report("Optimizing")
    module = copy_module(module)
    replicas.run_alone(module.body)
    order.prepare(module, lower=lower)
    progress.report("Compiling")
    signature, body = Signature.split_from(module), module.body
    remove_dead_ops(body)
    places = Placement(body).places
    used = {op.device for op in body.ops} or {None}
    tensors = all(isinstance(value.type, TensorType) for value in (*body.params, *body.results))
    if tensors and len(used) == 1 and all(map(_lowers, body.ops)):
        place, state = places[used.pop()], len(signature.state)
        return XlaModule(signature, XlaCode(body, signature.outputs, place, precision, state))

    form_clusters(body, _lowers)
    codes = []
    for op in list(_clusters(body)):
        results = [(value.name or op.label, value.type) for value in op.results]
        codes.append(XlaCode(op.regions[0], results, places[op.device], precision))
        op.kind, op.attrs, op.regions = native_call, {"cluster": NativeCluster(codes[-1])}, ()  # type: ignore[arg-type]
    return ClusteredModule(signature, body, codes)


def _clusters(region: Region) -> Iterator[Op]:
    return (op for op in region.walk() if op.kind is cluster)
