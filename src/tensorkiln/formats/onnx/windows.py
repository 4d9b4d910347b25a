"""ONNX's ways of saying where a sliding window goes, as explicit pads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.formats.onnx.node import Node
from tensorkiln.ir import Dim, dims

Pair = tuple[Dim, Dim]
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Window(NamedTuple):
    """One spatial axis."""

    size: Dim
    stride: int
    dilation: int
    pads: Pair

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    def fits_in(self, length: Dim) -> Dim:
        return (length + self.pads[0] + self.pads[1] - self.span) // self.stride + 1

    def same_pads(self, length: Dim, auto_pad: str) -> Pair:
        covered = (dims.ceil_div(length, self.stride) - 1) * self.stride + self.span
        return halves(dims.maximum(covered - length, 0), auto_pad)

    def ceiling_pads(self, length: Dim) -> Pair:
        """Pads that add the last, partial window, unless it would start in the padding."""
        low, high = self.pads
        most = dims.minimum(high + self.stride - 1, self.span - 1)
        if not isinstance(length, int):
            return low, most
        covered = (self._replace(pads=(low, most)).fits_in(length) - 1) * self.stride + self.span
        return low, dims.maximum(covered - length - low, dims.minimum(high, most))


def halves(total: Dim, auto_pad: str) -> Pair:
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)


def auto_pad(node: Node) -> str:
    return str(node.one_of("auto_pad", _AUTO_PADS)) if node.attr("auto_pad", "") else "NOTSET"


def per_axis(node: Node, name: str, count: int, default: int, least: int) -> Sequence[int]:
    items: Sequence[int] = node.attr(name, ()) or (default,) * count
    if len(items) != count or min(items, default=least) < least:
        raise node.error(f"{name} must hold {count} numbers of at least {least}, not {list(items)}")
    return items


def stated_windows(node: Node, kernel: Sequence[Dim]) -> list[Window]:
    """With the pads that the node lists, whatever its `auto_pad`."""
    count = len(kernel)
    pads = per_axis(node, "pads", 2 * count, 0, 0)
    strides, dilations = (per_axis(node, name, count, 1, 1) for name in ("strides", "dilations"))
    return list(map(Window, kernel, strides, dilations, zip(pads, pads[count:], strict=False)))


def windows(node: Node, lengths: Sequence[Dim], kernel: Sequence[Dim]) -> list[Window]:
    if len(lengths) != len(kernel) or not kernel:
        raise node.error(f"a window of {len(kernel)} axes does not fit {len(lengths)} spatial axes")
    mode, stated = auto_pad(node), stated_windows(node, kernel)
    if mode == "NOTSET":
        return stated
    return [
        window._replace(pads=(0, 0) if mode == "VALID" else window.same_pads(length, mode))
        for window, length in zip(stated, lengths, strict=True)
    ]
