"""Running a region on JAX's tracers, with every size known.

Device code cannot raise. It carries a fault instead: two integers, which are zeros until something
fails, and then the number of the first site that did and a detail for its message.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from jax import lax, numpy as jnp

from tensorkiln import ops
from tensorkiln.backends.xla.places import Place
from tensorkiln.interpret import failed_check
from tensorkiln.ir import Op, OpKind, Region, Symbol, Value, dims
from tensorkiln.ir.traverse import map_dims
from tensorkiln.ir.types import F32, HALVES, I64

Tracer: TypeAlias = Any
# From the fault's detail to the error.
Site: TypeAlias = Callable[[int], BaseException]
Rule: TypeAlias = Callable[..., Tracer | Sequence[Tracer]]
R = TypeVar("R", bound=Rule)

RULES: dict[OpKind, Rule] = {}


def rule(*kinds: OpKind) -> Callable[[R], R]:
    """A rule takes the lowering, the op with numbers for its dimensions, and the operands."""

    def add(function: R) -> R:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return add


def widened(x: Tracer) -> Tracer:
    return lax.convert_element_type(x, F32) if x.dtype in HALVES else x


class Lowering:
    """`replicas` is their number inside a region of replicas, and zero outside."""

    def __init__(self, sizes: Mapping[Symbol, int], place: Place, precision: str) -> None:
        self.sizes, self.place, self.precision = sizes, place, precision
        self.values: dict[Value, Tracer] = {}
        self.sites: list[Site] = []
        self.fault: Tracer = np.zeros(2, I64)
        self.replicas = 0
        # A scan goes on after a fault, which may come from a site that is not traced yet.
        self.scanning = False

    def inner(self, fault: Tracer) -> Lowering:
        """For a nested region, which JAX traces apart. It shares the values and the sites."""
        nested = copy.copy(self)
        nested.fault = fault
        return nested

    def run(self, region: Region, arguments: Sequence[Tracer]) -> list[Tracer]:
        for check in region.checks:
            if dims.evaluate(check.left - check.right, self.sizes):
                # Its ops may not even type for these sizes, yet it may never be reached.
                self.fail_if(np.True_, lambda _, check=check: failed_check(check, self.sizes))  # type: ignore[misc]
                return [self.zeros(value) for value in region.results]
        self.values.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            # Weights are arguments of the program, and are there already.
            if op.kind is not ops.constant or op.result not in self.values:
                self.values.update(zip(op.results, self._results(op), strict=True))
        return [self.values[value] for value in region.results]

    def _results(self, op: Op) -> list[Tracer]:
        if not op.regions and not op.effect and all(0 in self.shape(x) for x in op.results):
            return [self.zeros(value) for value in op.results]
        attrs = {name: self._concrete(item) for name, item in op.attrs.items()}
        concrete = Op(op.kind, op.operands, attrs, op.regions, op.origin)
        concrete.results = op.results
        made: Any = RULES[op.kind](self, concrete, *(self.values[value] for value in op.operands))
        return [
            x if x.dtype == value.dtype else lax.convert_element_type(x, value.dtype)
            for x, value in zip(
                made if isinstance(made, (list, tuple)) else [made], op.results, strict=True
            )
        ]

    def _concrete(self, attribute: Any) -> Any:
        return map_dims(attribute, lambda dim: dims.evaluate(dim, self.sizes))

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(max(size, 0) for size in self._concrete(value.shape))

    def zeros(self, value: Value) -> Tracer:
        return lax.full(self.shape(value), 0, value.dtype)

    def site(self, error: Site) -> int:
        self.sites.append(error)
        return len(self.sites)

    def fail_if(self, failed: Tracer, error: Site, detail: Tracer = 0) -> None:
        fault = jnp.stack([np.int64(self.site(error)), lax.convert_element_type(detail, I64)])
        self.fault = lax.select(lax.bitwise_and(failed, self.sound()), fault, self.fault)

    def sound(self) -> Tracer:
        """Whether nothing has failed so far."""
        return self.fault[0] == 0
