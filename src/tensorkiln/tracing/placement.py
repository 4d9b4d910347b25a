"""The devices of a trace's ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorkiln.errors import KilnError
from tensorkiln.ir import Op, Value

if TYPE_CHECKING:
    from tensorkiln.tracing.tensor import Tensor


@dataclass(eq=False)
class _Group:
    device: str | None
    members: list[Op | Value]


class Placement:
    """Groups of ops that share a device. A tensor that no op of the trace makes is a member too."""

    def __init__(self) -> None:
        self._groups: dict[Op | Value, _Group] = {}

    def place(self, op: Op, device: str | None, beside: Sequence[Tensor]) -> None:
        op.device = device or op.device
        if not beside:
            return
        groups = [self._group(op, op.device)]
        groups += [self._group(x._value.op or x._value, x._placed) for x in beside]
        devices = sorted({group.device for group in groups if group.device})
        if len(devices) > 1:
            raise KilnError(
                f"{op.label} cannot be on both {devices[0]} and {devices[1]}: "
                "give colocated ops one device, or leave the group with colocate_with=None"
            )
        groups = list(dict.fromkeys(groups))
        largest = max(groups, key=lambda group: len(group.members))
        for group in groups:
            if devices and not group.device:
                group.device = devices[0]
                for member in group.members:
                    if isinstance(member, Op) and member.results:
                        member.device = group.device
            if group is not largest:
                largest.members += group.members
                self._groups.update(dict.fromkeys(group.members, largest))

    def _group(self, member: Op | Value, device: str | None) -> _Group:
        return self._groups.setdefault(member, _Group(device, [member]))
