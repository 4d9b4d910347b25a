"""Dropout. Its numbers are hashes of a variable and of positions, so that it runs natively."""

from __future__ import annotations

import secrets
from typing import Any

import numpy as np

import tensorkiln.array as xp
from tensorkiln.backends.cpu.system import after_fork
from tensorkiln.errors import KilnError
from tensorkiln.ir.types import I64
from tensorkiln.nn._activations import real
from tensorkiln.tracing.context import builder
from tensorkiln.tracing.operands import value_of
from tensorkiln.tracing.tensor import Tensor
from tensorkiln.tracing.variables import Variable

_shared_state = Variable(secrets.randbits(63), name="random_state")


def _reseed() -> None:
    _shared_state._array = np.array(secrets.randbits(63), I64)


after_fork(_reseed)


def _mixed(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, in which each bit of the input flips half those of the output."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def _random_bits(like: Tensor, state: Variable) -> Tensor:
    # Knuth's linear congruential generator, which passes through every 64-bit number.
    key = state._update(lambda: state * 6364136223846793005 + 1442695040888963407)
    low, high = (_mixed(xp.astype(half, xp.uint32)) for half in (key, key >> 32))
    places = xp.reshape(Tensor(builder().iota(value_of(like).size)), like.shape)
    return _mixed(_mixed(xp.astype(places, xp.uint32) + high) ^ low)


def dropout(
    x: Any, rate: float = 0.5, *, training: bool = True, state: Variable | None = None
) -> Tensor:
    """Zeroes each element with the chance `rate`, and scales the others to keep the mean.

    Each use advances `state`, such as `Variable(seed)`. By default the process shares one.
    """
    if isinstance(rate, (bool, str)) or rate is None or not 0 <= rate <= 1:
        raise KilnError(f"the rate of dropout must be from 0 to 1, not {rate}")
    state = _shared_state if state is None else state
    if not isinstance(state, Variable) or (state.dtype, state.shape) != (I64, ()):
        raise KilnError("the state of dropout is an int64 scalar variable, such as Variable(42)")
    values, rate = real(x), float(rate)
    if not training or rate == 0:
        return values
    kept = _random_bits(values, state) > min(int(rate * 2**32), 2**32 - 1)
    return xp.where(kept, values * (1 / (1 - rate) if rate < 1 else 0), 0)
