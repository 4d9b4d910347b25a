"""Sequences and optionals whose structure is known at import, so that they cost no ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.ir import DType, Value
from tensorkiln.ops import Builder, lists


@dataclass(frozen=True)
class Items:
    """A sequence of known length."""

    dtype: DType
    values: tuple[Value, ...]


@dataclass(frozen=True)
class Rows:
    """A sequence of the slices of one tensor along its first axis, as a loop collects them."""

    stacked: Value

    @property
    def dtype(self) -> DType:
        return self.stacked.dtype


class Absent:
    """An empty optional. One that holds something is that thing itself."""


Listed: TypeAlias = Items | Rows | Value
Anything: TypeAlias = Listed | Absent


def as_value(b: Builder, item: Listed) -> Value:
    """A tensor as it is, and a sequence as a list of the IR."""
    if isinstance(item, Items):
        return b.emit(lists.list_of, *item.values, dtype=item.dtype, shape=None)
    return b.emit(lists.list_rows, item.stacked) if isinstance(item, Rows) else item
