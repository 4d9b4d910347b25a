"""The right-hand side of a product, rearranged into panels that the microkernel reads in order."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.ir import Array
from tensorkiln.ir.types import BF16


def packed_size(matrices: Array, columns: int) -> int:
    return int(math.prod(matrices.shape[:-1]) * -(-matrices.shape[-1] // columns) * columns)


def pack(matrices: Array, leading: int, columns: int, out: Array) -> None:
    """From [*leading axes, *depth, N] to [*leading axes, panel, *depth, columns], over zeros.

    In bfloat16, each two neighbouring steps of depth are interleaved.
    """
    if not out.size:
        return
    depth = matrices.shape[leading:-1]
    starts = range(0, matrices.shape[-1], columns)
    panels = out.reshape(*matrices.shape[:leading], len(starts), -1, columns)
    for which in np.ndindex(*matrices.shape[:leading]):
        for panel, start in zip(panels[which], starts, strict=True):
            source = matrices[which][..., start : start + columns]
            width = source.shape[-1]
            if out.dtype == BF16:
                pairs = panel.reshape(-1, columns, 2)[:, :width]
                pairs[...] = source.reshape(-1, 2, width).swapaxes(1, 2)
            else:
                panel.reshape(*depth, columns)[..., :width] = source
