"""What users call ops and tensors, and choosing layers by those names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.errors import KilnError
from tensorkiln.ir import Op, Region
from tensorkiln.quantization.options import Options
from tensorkiln.quantization.units import Layer, find_units, numbers_of, readers_of

_ORIGIN = re.compile(r"(\S+) '(.*)'.*", re.DOTALL)


class Node(NamedTuple):
    """The source's op that an op comes from."""

    type: str
    name: str


def node_of(op: Op) -> Node:
    if match := _ORIGIN.fullmatch(op.label):
        return Node(*match.groups())
    return Node(op.kind.name, op.label)


def name_tensors(region: Region) -> None:
    """Gives every computed tensor a name of its own, the same in every run."""
    taken = Counter(value.name for value in region.params)
    for op in region.walk():
        for value in op.results if op.operands else ():
            name = value.name or node_of(op).name
            unique = name if value.name and not taken[name] else f"{name}#{taken[name + '#']}"
            taken[name if unique == name else name + "#"] += 1
            value.name = unique


def compiled_pattern(text: str, where: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise KilnError(f"{where}: {text!r} is not a regular expression: {error}") from None


def _names(op: Op) -> set[str]:
    own = [*op.results, *(x for x in op.operands if x.constant is not None)]
    return {node_of(op).name, *(x.name for x in own if x.name)}


def _types(op: Op) -> set[str]:
    """The sum that adds a convolution's bias is no `Add` to a user."""
    own = node_of(op).type.lower()
    is_bias = op.kind is ops.add and numbers_of(op.operands[1]) is not None
    return {own} if is_bias else {own, op.kind.name}


def _matching(text: str, option: str, candidates: Sequence[Op]) -> set[Op]:
    """A name comes first, then a type of op, and only then a pattern."""
    found = {op for op in candidates if text in _names(op)} or {
        op for op in candidates if text.lower() in _types(op)
    }
    if not found:
        pattern = compiled_pattern(text, f"{option} names no layer, tensor or op")
        found = {op for op in candidates if any(map(pattern.search, _names(op)))}
    if not found:
        raise KilnError(
            f"{option}: {text!r} matches no layer, tensor or op. A report lists the layers' names"
        )
    return found


class Selection:
    def __init__(self, region: Region, options: Options) -> None:
        candidates = [op for op in region.walk() if op.operands]
        self.included, self.excluded = (
            {op for text in getattr(options, option) for op in _matching(text, option, candidates)}
            for option in ("include", "exclude")
        )
        # In every mode, a product also answers to the names of its bias and its clamps.
        self.layers = {
            unit.product: unit.ops
            for own in (region, *(inner for op in region.walk() for inner in op.regions))
            if self.included or self.excluded
            for unit in find_units(own, readers_of(own))
            if isinstance(unit, Layer)
        }

    def allows(self, group: Iterable[Op], *, has_weights: bool = True) -> bool:
        """`include` chooses among layers. What lies between the chosen ones follows them."""
        group = {part for op in group for part in self.layers.get(op, [op])}
        wanted = not self.included or not has_weights or bool(group & self.included)
        return wanted and not group & self.excluded
