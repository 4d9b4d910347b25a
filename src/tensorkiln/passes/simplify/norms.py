"""Recognising means, layer norms and RMS norms from the pieces that exporters write.

Statistics may be reshaped at any step. That keeps their order, so it is enough that they have the
right shape where they meet the data.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorkiln import ops
from tensorkiln.ir import Op, Value, dims
from tensorkiln.ir.types import FLOATS, HALVES
from tensorkiln.ops import Builder
from tensorkiln.ops.define import common_shape
from tensorkiln.passes.axes import long_axes
from tensorkiln.passes.matching import (
    either_order,
    kept_shape,
    reduction_behind,
    rounds_to,
    scalar,
    scaling,
    uniform,
    unreshaped,
)
from tensorkiln.rewrite import Rewriter, Rules

rules = Rules()


@rules.rule(ops.mul, ops.div)
def recognise_mean(op: Op, b: Rewriter) -> Value | None:
    if (scaled := scaling(op.result)) is None or b.uses(scaled[0]) > 1:
        return None
    total = b.sole(unreshaped(scaled[0]), ops.reduce)
    if total is None or total.combine != "sum":
        return None
    (x,) = total.operands
    count = dims.product(x.shape[axis] for axis in total.axes)
    if not isinstance(count, int) or not rounds_to(scaled[1] * count, 1, x.dtype):
        return None
    # In sixteen bits that margin would also let `count - 1` pass, as in the unbiased variance.
    exact = count if op.kind is ops.div else 1 / count
    if x.dtype in HALVES and scalar(op.operands[1]) != scalar(b.tensor(exact, x.dtype)):
        return None
    return b.reshape(b.mean(x, total.axes, keepdims=total.keepdims), op.result.shape)


class _Spread(NamedTuple):
    """The mean square of `x` along `axes`, about its mean if `centred`, plus `epsilon`."""

    x: Value
    axes: tuple[int, ...]
    centred: bool
    epsilon: float


def _squared(value: Value) -> Value | None:
    op = unreshaped(value).producer(ops.mul)
    return op.operands[0] if op and op.operands[0] is op.operands[1] else None


def _mean_square(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    mean = unreshaped(value).producer(ops.mean)
    x = _squared(mean.operands[0]) if mean and mean.operands[0].producer(ops.mul) else None
    return (x, mean.axes) if mean and x else None


def _is_mean_of(mean: Op | None, x: Value, axes: tuple[int, ...]) -> bool:
    return mean is not None and mean.operands[0] is x and mean.axes == axes


def _uncentred(value: Value, axes: tuple[int, ...]) -> Value | None:
    """`x`, if `value` is `x` less its mean."""
    if (op := value.producer(ops.sub)) is None:
        return None
    x, mean = op.operands
    return x if _is_mean_of(reduction_behind(mean, ops.mean), x, axes) else None


def _spread(value: Value) -> _Spread | None:
    epsilon = 0.0
    if (add := unreshaped(value).producer(ops.add)) and (number := scalar(add.operands[1])):
        value, epsilon = add.operands[0], number
    if (floor := unreshaped(value).producer(ops.maximum)) and scalar(floor.operands[1]) == 0:
        value = floor.operands[0]
    if square := _mean_square(value):
        x = _uncentred(*square)
        return _Spread(x or square[0], square[1], x is not None, epsilon)
    # Flax takes the square of the mean from the mean of the squares. TensorFlow centres first.
    if (sub := unreshaped(value).producer(ops.sub)) and (square := _mean_square(sub.operands[0])):
        mean = _squared(sub.operands[1])
        if mean and _is_mean_of(unreshaped(mean).producer(ops.mean), *square):
            return _Spread(_uncentred(*square) or square[0], square[1], True, epsilon)
    return None


def _lined_up(spread: _Spread | None, value: Value) -> _Spread | None:
    fits = spread and spread.x.dtype in FLOATS and value.shape == kept_shape(spread.x, spread.axes)
    return spread if fits else None


def _deviation(value: Value) -> _Spread | None:
    op = unreshaped(value).producer(ops.sqrt, ops.pow_)
    if op is None or (op.kind is ops.pow_ and scalar(op.operands[1]) != 0.5):
        return None
    return _spread(op.operands[0])


def _inverse_deviation(value: Value) -> _Spread | None:
    op = unreshaped(value).producer(ops.div, ops.pow_, ops.sqrt)
    if op is None:
        return None
    if op.kind is ops.pow_:
        return _spread(op.operands[0]) if scalar(op.operands[1]) == -0.5 else None
    quotient = op if op.kind is ops.div else op.operands[0].producer(ops.div)
    if quotient is None or scalar(quotient.operands[0]) != 1:
        return None
    return (_deviation if op is quotient else _spread)(quotient.operands[1])


def _normaliser(value: Value) -> tuple[_Spread, list[Value]] | None:
    """A spread and at most one gain, if `value` is that gain over the spread's root."""
    if spread := _lined_up(_inverse_deviation(value), value):
        return spread, []
    for inverse, gain in either_order(value.producer(ops.mul)):
        if spread := _lined_up(_inverse_deviation(inverse), inverse):
            return spread, [gain]
    if op := value.producer(ops.div):
        gain, root = op.operands
        if spread := _lined_up(_deviation(root), root):
            return spread, [gain]
    return None


def _norm(b: Builder, spread: _Spread, gains: list[Value]) -> Value:
    x = spread.x
    attrs = {"axes": spread.axes, "epsilon": spread.epsilon}
    one, zero = b.constant(1, x.dtype), b.constant(0, x.dtype)
    if spread.centred:
        result = b.emit(ops.layer_norm, x, one, zero, **attrs)
    else:
        result = b.emit(ops.rms_norm, x, one, **attrs)
    for gain in gains:
        result = b.emit(ops.mul, result, gain)
    return result


def _quotients(op: Op) -> Iterator[tuple[Value, _Spread, list[Value]]]:
    if op.kind is ops.div:
        if spread := _lined_up(_deviation(op.operands[1]), op.operands[1]):
            yield op.operands[0], spread, []
        return
    for numerator, factor in either_order(op):
        if found := _normaliser(factor):
            yield numerator, *found


@rules.rule(ops.mul, ops.div)
def recognise_norm(op: Op, b: Builder) -> Value | None:
    for numerator, spread, gains in _quotients(op):
        scaled = ((x, [gain]) for x, gain in either_order(numerator.producer(ops.mul)))
        for data, more in ((numerator, []), *scaled):
            if (_uncentred(data, spread.axes) if spread.centred else data) is spread.x:
                return _norm(b, spread, gains + more)
    return None


def _terms(value: Value, sign: int, depth: int) -> list[tuple[int, Value]]:
    op = value.producer(ops.add, ops.sub)
    if op is None or not depth:
        return [(sign, value)]
    left, right = op.operands
    other = sign if op.kind is ops.add else -sign
    return _terms(left, sign, depth - 1) + _terms(right, other, depth - 1)


@rules.rule(ops.add, ops.sub)
def recognise_expanded_layer_norm(op: Op, b: Builder) -> Value | None:
    """TensorFlow writes `x * k + (bias - mean * k)`."""
    terms = _terms(op.result, 1, depth=2)
    for data_term in terms:
        for x, factor in either_order(data_term[1].producer(ops.mul)):
            found = _normaliser(factor) if data_term[0] > 0 else None
            if found is None or not found[0].centred or found[0].x is not x:
                continue
            for mean_term in terms:
                if _takes_off_mean(*mean_term, factor, found[0]):
                    result = _norm(b, *found)
                    for term in terms:
                        if term is not data_term and term is not mean_term:
                            result = b.emit(ops.add if term[0] > 0 else ops.sub, result, term[1])
                    return result
    return None


def _takes_off_mean(sign: int, term: Value, factor: Value, spread: _Spread) -> bool:
    for mean, other in either_order(term.producer(ops.mul)):
        negated = mean.producer(ops.neg)
        if other is factor and (sign > 0) == (negated is not None):
            found = reduction_behind(negated.operands[0] if negated else mean, ops.mean)
            return _is_mean_of(found, spread.x, spread.axes)
    return False


@rules.rule(ops.mul, ops.add)
def affine_into_norm(op: Op, b: Rewriter) -> Value | None:
    kinds = (ops.layer_norm, ops.rms_norm) if op.kind is ops.mul else (ops.layer_norm,)
    for normal, parameter in either_order(op):
        norm = b.sole(normal, *kinds)
        if norm is None or normal.shape != op.result.shape:
            continue
        x, *parameters = norm.operands
        varying = long_axes(common_shape([p.shape for p in (parameter, *parameters)]))
        per_channel = len(varying) == 1 and parameter.constant is not None
        if not set(varying) <= set(norm.axes) and not per_channel:
            continue
        # Only the first scale and the first shift: a second would have to be regrouped.
        if len(parameters) == 2 and uniform(parameters[1]) != 0:
            continue
        if op.kind is ops.add:
            return b.again(norm, x, parameters[0], parameter)
        if uniform(parameters[0]) == 1:
            return b.again(norm, x, parameter, *parameters[1:])
    return None
