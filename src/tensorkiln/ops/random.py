"""The source of random numbers."""

from __future__ import annotations

import weakref

import numpy as np

from tensorkiln.ir import Array, Effect, Op, TensorType, Value
from tensorkiln.ir.types import F64
from tensorkiln.ops.define import expect, primitive

# Each op has a stream of its own, which lasts as long as the program that holds the op.
_streams: weakref.WeakKeyDictionary[Value, np.random.RandomState] = weakref.WeakKeyDictionary()


def _random_type(op: Op) -> TensorType:
    expect(op.distribution in ("uniform", "normal"), f"{op.distribution} is not a distribution")
    return TensorType(F64, op.shape)


@primitive(_random_type, effect=Effect.READ | Effect.WRITE)
def random(op: Op) -> Array:
    """Uniform on [0, 1), or standard normal. A `seed` that is not None fixes the whole stream."""
    if op.result not in _streams:
        # Unlike `Generator`, this class keeps its streams from one NumPy version to the next.
        _streams[op.result] = np.random.RandomState(op.seed)
    stream = _streams[op.result]
    draw = stream.random_sample if op.distribution == "uniform" else stream.standard_normal
    return np.asarray(draw(op.shape))
