"""Replaces the composites that a consumer does not know by their decompositions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.ir import Op, Region, Value
from tensorkiln.ops import Builder
from tensorkiln.rewrite import Rules


def decompose(region: Region, keep: Callable[[Op], bool]) -> None:
    """`keep` is asked of each composite, also of those that decompositions are made from."""
    rules = Rules()

    @rules.rule_where(lambda kind: kind.decompose is not None)
    def decompose_composite(op: Op, b: Builder) -> Sequence[Value] | None:
        return None if keep(op) else b.decomposed(op)

    rules.apply(region)
