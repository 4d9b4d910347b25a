"""New tensors, random numbers, and numbers read from tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.torch import sizes
from tensorkiln.formats.torch.call import Call, converted, number, reads
from tensorkiln.ir import Dim, Value, dims
from tensorkiln.ir.types import BOOL, F64, FLOATS, I64
from tensorkiln.ops import Builder
from tensorkiln.ops.resizing import positions


def _filled(call: Call, b: Builder, shape: Sequence[Dim], value: Any) -> Value:
    return b.broadcast(converted(b, value, call.dtype), shape)


@reads("full.default")
def full(call: Call, b: Builder, shape: Sequence[Dim], value: Any, *_: Any) -> Value:
    return _filled(call, b, shape, value)


@reads("full_like", "fill")
def full_like(call: Call, b: Builder, x: Value, value: Any, *_: Any) -> Value:
    return _filled(call, b, x.shape, value)


@reads("scalar_tensor")
def scalar_tensor(call: Call, b: Builder, value: Any, *_: Any) -> Value:
    return _filled(call, b, (), value)


@reads("empty.memory_format", "empty_strided", "empty_permuted", "_efficientzerotensor")
def empty(call: Call, b: Builder, shape: Sequence[Dim], *_: Any) -> Value:
    return _filled(call, b, shape, 0)


@reads("arange.start_step")
def arange(call: Call, b: Builder, start: Any, end: Any, step: Any, *_: Any) -> Value:
    """An integer range truncates its start and step. Only int64 does so before it is counted."""
    bounds = start, end, step
    real = call.dtype != I64 and any(map(sizes.is_real, bounds))
    first, last, stride = (converted(b, x, F64 if real else I64) for x in bounds)
    if (count := call.traced_size(0)) is not None:
        b.require_at_least(count, 0, "the range ends before it starts")
    elif not real and isinstance(step, int):
        low, high = (b.to_sizes(x)[0] for x in (first, last))
        count = dims.maximum(dims.ceil_div(high - low if step > 0 else low - high, abs(step)), 0)
    else:
        steps = b.div(b.cast(b.sub(last, first), F64), b.cast(stride, F64))
        (count,) = b.to_sizes(b.cast(b.apply(ops.ceil, steps), I64), signed=False)
    if call.dtype not in FLOATS:
        first, stride = b.cast(first, I64), b.cast(stride, I64)
    values = positions(b, count, first.dtype)
    values = values if step == 1 else b.mul(values, stride)
    return values if start == 0 else b.add(values, first)


@reads("linspace")
def linspace(call: Call, b: Builder, start: Any, end: Any, count: Dim, *_: Any) -> Value:
    """The ends take the result's dtype first, and each half is measured from its own end."""
    dtype = call.working_dtype if call.dtype in FLOATS else F64
    first, last = (b.cast(converted(b, x, call.dtype), dtype) for x in (start, end))
    step, index = b.div(b.sub(last, first), dims.maximum(count - 1, 1)), positions(b, count, dtype)
    rising, falling = b.mul(index, step), b.mul(b.sub(count - 1, index), step)
    early = b.less(index, dims.maximum(count // 2, 1))
    return b.select(early, b.add(first, rising), b.sub(last, falling))


@reads("prims::iota")
def iota(call: Call, b: Builder, count: Dim, start: Dim, step: Dim, *_: Any) -> Value:
    return b.add(b.mul(positions(b, count, I64), step), start)


@reads("arange.default")
def arange_to(call: Call, b: Builder, end: Any, *_: Any) -> Value:
    return arange(call, b, 0, end, 1)


def _drawn(b: Builder, shape: Sequence[Dim], distribution: str = "uniform") -> Value:
    return b.emit(ops.random.random, shape=shape, distribution=distribution, seed=None)


@reads("rand.default", "rand_like.default")
def uniform(call: Call, b: Builder, like: Any, *_: Any) -> Value:
    # Rounding to the dtype must not give one.
    steps = 2 / torch.finfo(call.result.dtype).eps
    drawn = _drawn(b, like.shape if isinstance(like, Value) else like)
    return b.div(b.floor(b.mul(drawn, steps)), steps)


@reads("randn.default", "randn_like.default")
def normal(call: Call, b: Builder, like: Any, *_: Any) -> Value:
    return _drawn(b, like.shape if isinstance(like, Value) else like, "normal")


@reads("randint.low")
def random_integers(call: Call, b: Builder, low: Dim, high: Dim, shape: Any, *_: Any) -> Value:
    return b.add(b.cast(b.mul(_drawn(b, shape), high - low), I64), low)


@reads("randint.default")
def random_naturals(call: Call, b: Builder, high: Dim, shape: Any, *_: Any) -> Value:
    return random_integers(call, b, 0, high, shape)


@reads("randperm.default")
def permutation(call: Call, b: Builder, count: Dim, *_: Any) -> Value:
    return b.top_k(_drawn(b, [count]), count, 0)[1]


@reads("bernoulli.p")
def bernoulli(call: Call, b: Builder, x: Value, chance: float, generator: Any) -> Value:
    if call.node.kwargs.get("generator") is not None:
        raise UnsupportedError("the op has a generator of its own")
    return b.less(_drawn(b, x.shape), chance)


@reads("native_dropout")
def dropout(call: Call, b: Builder, x: Value, share: float, training: bool | None) -> list[Value]:
    if training is False or share == 0:
        return [x, b.full(x.shape, True, BOOL)]
    kept = b.less_equal(share, _drawn(b, x.shape))
    scale = 0 if share == 1 else 1 / (1 - number(share))
    return [b.mul(b.mul(b.widen(x), b.cast(kept, call.working_dtype)), scale), kept]


@reads("_local_scalar_dense")
def item(call: Call, b: Builder, x: Value) -> Any:
    scalar = b.cast(b.reshape(x, ()), sizes.dtype_of(call.result))
    known = b.known_sizes(scalar)
    return scalar if known is None else known[0]


@reads("_assert_scalar")
def assert_scalar(call: Call, b: Builder, holds: Any, message: str) -> None:
    if isinstance(holds, Value):
        (holds,) = b.to_sizes(b.cast(holds, BOOL), signed=False)
    b.require_equal(holds + 0, 1, message)


@reads("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def settled_by_tracing(call: Call, b: Builder, *_: Any) -> None:
    return None
