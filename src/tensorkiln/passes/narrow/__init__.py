"""Computing only the part of each tensor that is used.

Slices and constant gathers say what is wanted. Going backwards, each op is asked for the union of
what its users want; going forwards, it is built again to compute just that.
"""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.ir import Op, Region, Symbol, TensorType, Value, dims
from tensorkiln.ir.traverse import copy_op, reads
from tensorkiln.passes.axes import nominal
from tensorkiln.passes.narrow.plans import Plan, planner, whole
from tensorkiln.passes.narrow.windows import Window, symbols_of, take, union, window_shape
from tensorkiln.rewrite import Fuel, Rewriter

# Saving less than a fifth of an op does not pay for slicing its operands.
_LARGEST_SHARE = 0.8


def narrow(region: Region, fuel: Fuel | None = None) -> bool:
    """Rewrites in place, and says whether anything changed."""
    changed = [narrow(nested, fuel) for op in region.ops for nested in op.regions]
    plans = _plan(region, fuel or Fuel())
    if not any(any(plan.result) for plan in plans.values()):
        return any(changed)
    b = Rewriter()
    values: dict[Value, Value] = {}
    held: dict[Value, Window] = {}
    for op in region.ops:
        plan = plans.get(op)
        if plan is None or not (any(plan.result) or op.operands[0] in held):
            b.region.ops.append(copy_op(op, values))
            continue
        b.origin, b.device = op.origin, op.device
        operands = [
            take(b, values.get(x, x), held.get(x, whole(x)), window)
            for x, window in zip(op.operands, plan.operands, strict=True)
        ]
        result = operands[0] if plan.attrs is None else b.again(op, *operands, **plan.attrs)
        values[op.result] = result
        if any(plan.result):
            held[op.result] = plan.result
        elif result.name is None:
            result.name = op.result.name
    region.ops, region.results = b.region.ops, [values.get(x, x) for x in region.results]
    return True


def _plan(region: Region, fuel: Fuel) -> dict[Op, Plan]:
    wanted: dict[Value, Window] = {}

    def want(value: Value, window: Window | None = None) -> None:
        if isinstance(value.type, TensorType):
            window = whole(value) if window is None else window
            wanted[value] = tuple(map(union, wanted.get(value, window), window, value.shape))

    for value in region.results:
        want(value)
    plans: dict[Op, Plan] = {}
    bound_later: set[Symbol] = set()
    for op in reversed(region.ops):
        bound_later.update(op.defines)
        plan = None
        if make := planner(op):
            parts = wanted.get(op.result, whole(op.result))
            window = tuple(None if symbols_of(part) & bound_later else part for part in parts)
            plan = make(op, window) if any(window) and not fuel.empty else None
            if plan and _pays(op, plan):
                fuel.spend("narrow", op)
            else:
                plan = make(op, whole(op.result)) if op.kind in (ops.slice_, ops.gather) else None
        if plan is None:
            for value in reads(op):
                want(value)
            continue
        plans[op] = plan
        for value, window in zip(op.operands, plan.operands, strict=True):
            want(value, window)
    return plans


def _pays(op: Op, plan: Plan) -> bool:
    size = dims.product(window_shape(plan.result, op.result.shape))
    return any(plan.result) and nominal(size) <= _LARGEST_SHARE * nominal(op.result.size)
