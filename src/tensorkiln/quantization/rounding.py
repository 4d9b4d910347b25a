"""Rounding weights so that their errors cancel on the inputs that a layer really gets.

Each weight is rounded after making up for the errors of those before it, as far as their inputs
are correlated with its own. This is GPTQ (Frantar et al., 2022), in the form that needs one
Cholesky factor and no inverse (Chee et al., 2023).

It is all in float64. BLAS sums in an order that depends on its number of threads, and in float32
that flips a few roundings, each of which then changes all that follow it.
"""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import Array, Op
from tensorkiln.ir.types import F32, F64, I8
from tensorkiln.quantization.grids import Rounded, round_away

# Inputs are correlated only within blocks of this many, so work and memory stay linear.
LARGEST_BLOCK = 576
_ROWS = 12_000
_ROWS_AT_ONCE = 512
_FEWEST_ROWS = 32
_PANEL = 48


def has_moments(product: Op) -> bool:
    matrix = product.kind is ops.matmul and product.operands[1].rank == 2
    return (matrix or product.kind is ops.conv) and product.operands[1].constant is not None


def _patches(conv: Op, x: Array, count: int, random: np.random.Generator) -> Array:
    """What up to `count` of a convolution's windows see, in the order of its filters."""
    x = x if conv.channels_last else np.moveaxis(x, 1, -1)
    window = cast("tuple[int, ...]", conv.operands[1].shape[2:])
    pads = conv.pads
    if not all(isinstance(n, int) for pair in pads for n in pair):
        # Pads that follow open sizes keep those sizes, and for a sample this is near enough.
        spans = [(k - 1) * d for k, d in zip(window, conv.dilations, strict=True)]
        pads = [(span // 2, span - span // 2) for span in spans]
    geometry = list(zip(x.shape[1:-1], window, conv.strides, conv.dilations, pads, strict=True))
    places = [len(x), *((n + sum(p) - (k - 1) * d - 1) // s + 1 for n, k, s, d, p in geometry)]
    total = max(math.prod(places), 0)
    if not total:
        return np.empty((0, x.shape[-1] * math.prod(window)), x.dtype)
    image, *starts = np.unravel_index(random.choice(total, min(count, total), False), places)
    index, inside = [image[:, None]], np.ones((), bool)
    taps = np.indices(window).reshape(len(window), -1)
    for start, tap, (size, _, stride, dilation, (low, _)) in zip(
        starts, taps, geometry, strict=True
    ):
        place = start[:, None] * stride + tap * dilation - low
        inside = inside & (place >= 0) & (place < size)
        index.append(place.clip(0, size - 1))
    seen = x[tuple(index)] * inside[..., None]
    return np.asarray(seen.swapaxes(1, 2).reshape(len(seen), -1))


class Moments:
    """The mean and the second moments of a sample of the rows that a product multiplies."""

    def __init__(self, product: Op) -> None:
        self.product, self.is_conv = product, product.kind is ops.conv
        shape = cast("tuple[int, ...]", product.operands[1].shape)
        self.groups: int = product.groups if self.is_conv else 1
        self.depth = math.prod(shape[1:]) if self.is_conv else shape[0]
        self.blocks = -(-self.depth // LARGEST_BLOCK)
        self.size = -(-self.depth // self.blocks)
        self.count = 0
        self.sums = np.zeros((self.groups * self.blocks, self.size), F64)
        self.products = np.zeros((self.groups * self.blocks, self.size, self.size), F64)
        self.waiting: list[Array] = []
        self.random = np.random.default_rng(0)

    def add(self, x: Array, share: float, gains: Array) -> None:
        """`x` is this share of all the data. `gains` scale its channels."""
        count = math.ceil(_ROWS * share)
        if self.is_conv:
            rows = _patches(self.product, x, count, self.random)
        else:
            total = math.prod(x.shape[:-1])
            chosen = self.random.choice(total, min(count, total), replace=False)
            rows = x[np.unravel_index(chosen, x.shape[:-1])]
        self.waiting.append(rows * np.repeat(gains, rows.shape[1] // len(gains)))
        if sum(map(len, self.waiting)) >= _ROWS_AT_ONCE:
            self._flush()

    def _in_blocks(self, array: Array) -> Array:
        """From [groups, depth, n] to [groups * blocks, size, n]."""
        if spare := self.blocks * self.size - self.depth:
            array = np.pad(array, [(0, 0), (0, spare), (0, 0)])
        return np.ascontiguousarray(array).reshape(self.groups * self.blocks, self.size, -1)

    def _flush(self) -> None:
        if count := sum(map(len, self.waiting)):
            rows = np.concatenate(self.waiting).T.reshape(self.groups, self.depth, count)
            columns = self._in_blocks(rows).astype(F64)
            with np.errstate(all="ignore"):
                self.sums += columns.sum(2)
                self.products += columns @ columns.swapaxes(1, 2)
        self.count, self.waiting = self.count + count, []

    def _by_input(self, weights: Array) -> Array:
        if self.is_conv:
            return self._in_blocks(weights.reshape(self.groups, -1, self.depth).swapaxes(1, 2))
        return self._in_blocks(weights[None])

    def are_enough(self) -> bool:
        self._flush()
        return self.count >= _FEWEST_ROWS and bool(np.isfinite(self.products).all())

    def mean_response(self, weights: Array) -> Array:
        """Of each channel of the product, had it these weights."""
        by_block = (self.sums / self.count)[:, None] @ self._by_input(weights)
        return np.asarray(by_block.reshape(self.groups, self.blocks, -1).sum(1).reshape(-1))

    def round(
        self, weights: Array, scale: Array, limits: tuple[int, int], centred: bool
    ) -> Rounded:
        """If `centred`, a bias is left to make up for the mean of the error."""
        moments = self.products / self.count
        if centred:
            mean = self.sums / self.count
            moments -= mean[:, :, None] * mean[:, None]
        power = np.einsum("bii->bi", self.products) / self.count
        # Few rows show correlations that are not there, and an input may not vary at all.
        spread = np.einsum("bii->bi", moments)
        spread += np.maximum(spread, 0) * (0.01 + self.size / self.count / 2)
        spread += 1e-4 * power + 1e-3 * power.mean(1, keepdims=True) + 1e-30

        # The inputs that vary most go first, while there are others to make up for them. Equal
        # inputs must tie, whatever the last bits of their sums.
        order = np.argsort(-np.log(spread).astype(F32), 1, kind="stable")
        back, block = order[:, ::-1], np.arange(len(order))[:, None]
        factor = np.linalg.cholesky(moments[block[..., None], back[..., None], back[:, None]])
        factor = (factor / np.einsum("bii->bi", factor)[:, None])[:, ::-1, ::-1]
        feedback = np.ascontiguousarray(factor.swapaxes(1, 2))
        steps = self._by_input(np.broadcast_to(scale, weights.shape))[block, order]
        steps[steps == 0] = 1
        levels = _round_in_turn(self._by_input(weights)[block, order], steps, feedback, limits)

        levels = levels[block, np.argsort(order, 1)]
        levels = levels.reshape(self.groups, self.blocks * self.size, -1)[:, : self.depth]
        levels = levels.swapaxes(1, 2) if self.is_conv else levels
        return Rounded(np.ascontiguousarray(levels).reshape(weights.shape), scale)


def _round_in_turn(weights: Array, steps: Array, feedback: Array, limits: tuple[int, int]) -> Array:
    """Row `k` of a block takes `feedback[k, j]` times the error of each earlier row `j`."""
    levels, errors = np.empty(weights.shape, I8), np.zeros(weights.shape, F64)
    for start in range(0, weights.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        targets = weights[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
        for k in range(start, start + targets.shape[1]):
            recent = feedback[:, k : k + 1, start:k] @ errors[:, start:k]
            wanted = (targets[:, k - start] + recent[:, 0]) / steps[:, k]
            levels[:, k] = np.clip(round_away(wanted), *limits)
            errors[:, k] = weights[:, k] - levels[:, k] * steps[:, k]
    return levels
