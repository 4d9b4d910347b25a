"""The forms in which exporters write composites, and near misses that must stay as they are."""

import math

import numpy as np
import pytest
from pass_support import after, build, counts, kinds, only, random_inputs, tensor, weights

from tensorkiln import ops
from tensorkiln.ir.types import BF16, BOOL, F16, F32
from tensorkiln.passes.simplify import simplify

ROOT = math.sqrt(2 / math.pi)


def erf(b, x):
    return b.emit(ops.erf, x)


def cubic_gate(b, x, cubic=0.044715):
    return b.tanh(b.mul(ROOT, b.add(x, b.mul(cubic, b.pow(x, 3)))))


GELUS = {
    "pytorch": lambda b, x: b.mul(b.mul(x, b.add(erf(b, b.div(x, 2**0.5)), 1)), 0.5),
    "dynamo": lambda b, x: b.mul(x, b.mul(0.5, b.add(erf(b, b.div(x, 2**0.5)), 1))),
    "tensorflow": lambda b, x: b.mul(b.mul(0.5, x), b.add(1, erf(b, b.mul(x, 0.5**0.5)))),
    "jax_erfc": lambda b, x: b.mul(b.mul(0.5, x), b.sub(1, erf(b, b.mul(b.neg(x), 0.5**0.5)))),
    "halved_last": lambda b, x: b.div(b.mul(x, b.add(erf(b, b.div(x, 2**0.5)), 1)), 2),
    "tanh": lambda b, x: b.mul(b.mul(0.5, x), b.add(1, cubic_gate(b, x))),
    "tanh_factored": lambda b, x: b.mul(
        b.mul(x, 0.5),
        b.add(1, b.tanh(b.mul(b.mul(x, 0.7978845608), b.add(1, b.mul(b.mul(0.044715, x), x))))),
    ),
}


@pytest.mark.parametrize("form", GELUS)
@pytest.mark.parametrize("dtype", [F32, F16])
def test_gelu(form, dtype):
    module = build(GELUS[form], tensor("n", 6, dtype=dtype))
    result = after(simplify, module, tolerance=1e-5 if dtype == F32 else 1e-2)
    assert kinds(result) == ["gelu"]
    assert only(result, ops.gelu).approximate == form.startswith("tanh")


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x, y: b.mul(b.mul(x, 0.5), b.add(erf(b, b.div(x, 1.414)), 1)),
        lambda b, x, y: b.mul(b.mul(x, 0.5), b.add(erf(b, b.div(y, 2**0.5)), 1)),
        lambda b, x, y: b.mul(b.mul(x, 0.5), b.sub(1, erf(b, b.div(x, 2**0.5)))),
        lambda b, x, y: b.mul(b.mul(x, 0.5), b.add(1, cubic_gate(b, x, 0.0447))),
    ],
)
def test_nearly_gelu(function):
    assert "gelu" not in kinds(after(simplify, build(function, tensor(6), tensor(6))))


def mean(b, x, axis=2):
    return b.mean(x, [axis], keepdims=True)


def pytorch_layer_norm(b, x, scale, bias):
    centred = b.sub(x, mean(b, x))
    normal = b.div(b.sub(x, mean(b, x)), b.sqrt(b.add(mean(b, b.pow(centred, 2)), 1e-3)))
    return b.add(b.mul(normal, scale), bias)


def scaled_first_layer_norm(b, x, scale, bias):
    centred = b.sub(x, mean(b, x))
    root = b.pow(b.add(mean(b, b.mul(centred, centred)), 1e-3), 0.5)
    return b.add(b.div(b.mul(scale, centred), root), bias)


def tensorflow_factor(b, x, scale):
    centred = b.sub(x, mean(b, x))
    return b.mul(b.div(1, b.sqrt(b.add(mean(b, b.mul(centred, centred)), 1e-3))), scale)


def tensorflow_layer_norm(b, x, scale, bias):
    factor = tensorflow_factor(b, x, scale)
    return b.add(b.mul(x, factor), b.sub(bias, b.mul(mean(b, x), factor)))


def keras_layer_norm(b, x, scale, bias):
    factor = tensorflow_factor(b, x, scale)
    return b.add(b.mul(x, factor), b.add(b.mul(b.neg(mean(b, x)), factor), bias))


def corrected_layer_norm(b, x, scale, bias):
    centred = b.sub(x, mean(b, x))
    variance = b.sub(mean(b, b.mul(centred, centred)), b.pow(mean(b, centred), 2))
    factor = b.mul(b.div(1, b.sqrt(b.add(b.maximum(variance, 0), 1e-3))), scale)
    return b.add(b.mul(x, factor), b.sub(bias, b.mul(mean(b, x), factor)))


def flax_layer_norm(b, x, scale, bias):
    first, second = (b.div(b.reduce("sum", y, [2]), 6) for y in (x, b.mul(x, x)))
    variance = b.unsqueeze(b.maximum(0, b.sub(second, b.mul(first, first))), [2])
    centred = b.sub(x, b.broadcast(b.unsqueeze(first, [2]), x.shape))
    return b.add(b.mul(centred, b.mul(b.pow(b.add(variance, 1e-3), -0.5), scale)), bias)


@pytest.mark.parametrize(
    "form",
    [
        pytorch_layer_norm,
        scaled_first_layer_norm,
        tensorflow_layer_norm,
        keras_layer_norm,
        corrected_layer_norm,
        flax_layer_norm,
    ],
)
def test_layer_norm(form):
    module = build(lambda b, x: form(b, x, weights(b, 6), weights(b, 6)), tensor("n", 3, 6))
    result = after(simplify, module)
    assert kinds(result) == ["layer_norm"]
    assert only(result, ops.layer_norm).epsilon == np.float32(1e-3)


def test_rms_norm():
    def llama(b, x):
        inverse = b.div(1, b.sqrt(b.add(mean(b, b.pow(x, 2)), 1e-6)))
        return b.mul(weights(b, 6), b.mul(x, inverse))

    assert kinds(after(simplify, build(llama, tensor("n", 3, 6)))) == ["rms_norm"]


def squares(b, x):
    centred = b.sub(x, mean(b, x))
    return b.mul(centred, centred)


@pytest.mark.parametrize(
    "deviation",
    [
        lambda b, x: b.add(b.sqrt(mean(b, squares(b, x))), 0.1),
        lambda b, x: b.sqrt(b.div(b.reduce("sum", squares(b, x), [2], keepdims=True), 3)),
        lambda b, x: b.sqrt(mean(b, squares(b, x), axis=1)),
        lambda b, x: b.sqrt(b.unsqueeze(b.mean(squares(b, x), [2]), [1])),
        lambda b, x: b.sqrt(mean(b, b.mul(x, x))),
    ],
    ids=["epsilon outside", "unbiased", "other axis", "misaligned", "not centred"],
)
def test_nearly_layer_norm(deviation):
    module = build(lambda b, x: b.div(b.sub(x, mean(b, x)), deviation(b, x)), tensor(4, 4, 4))
    assert "layer_norm" not in kinds(after(simplify, module))


@pytest.mark.parametrize("count", [100, 99])
def test_a_mean_in_sixteen_bits_needs_the_very_count(count):
    def function(b, x):
        total = b.reduce("sum", x, [0])
        return b.div(total, count), b.mul(b.reduce("sum", x, [1]), 1 / count)

    module = build(function, tensor(100, 100, dtype=BF16))
    assert counts(after(simplify, module, tolerance=1e-2))["mean"] == 2 * (count == 100)


def test_softmax_and_its_logarithm():
    def jax(b, x):
        shifted = b.sub(x, b.unsqueeze(b.maximum(-np.inf, b.reduce("max", x, [1])), [1]))
        total = b.unsqueeze(b.reduce("sum", b.exp(shifted), [1]), [1])
        return b.div(b.exp(shifted), total), b.sub(shifted, b.log(total))

    assert kinds(after(simplify, build(jax, tensor("n", 5)))) == ["softmax", "log_softmax"]


def test_softmax_without_its_shift_still_overflows():
    def naive(b, x):
        return b.div(b.exp(x), b.reduce("sum", b.exp(x), [0], keepdims=True))

    assert "softmax" not in kinds(after(simplify, build(naive, tensor(2)), [np.float32([1, 99])]))


def scores(b, q, k):
    return b.matmul(q, b.swap_axes(k, k.rank - 2, k.rank - 1))


def softmax(b, x):
    return b.softmax(x, [x.rank - 1])


def additive(b, keep, fill=-np.inf):
    return b.select(keep, b.constant(0, F32), fill)


def guarded(b, x):
    return b.select(b.is_nan(x), 0, x)


def through_three_axes(b, q, k, v, keep):
    def flat(x):
        return b.reshape(x, [x.shape[0] * x.shape[1], *x.shape[2:]])

    logits = b.reshape(scores(b, flat(b.mul(q, 0.3)), flat(k)), [*q.shape[:3], k.shape[2]])
    attended = b.matmul(softmax(b, flat(b.add(logits, additive(b, keep, -1e9)))), flat(v))
    return b.reshape(attended, q.shape)


WEIGHTS = {
    "unmasked": lambda b, q, k, keep: softmax(b, b.div(scores(b, q, k), 3)),
    "added": lambda b, q, k, keep: softmax(b, b.add(additive(b, keep), scores(b, q, k))),
    "subtracted": lambda b, q, k, keep: softmax(b, b.sub(scores(b, q, k), additive(b, keep, 1e9))),
    "sdpa": lambda b, q, k, keep: guarded(
        b, softmax(b, b.add(scores(b, b.mul(q, 0.6), b.mul(k, 0.6)), additive(b, keep)))
    ),
    "where": lambda b, q, k, keep: softmax(b, b.select(keep, scores(b, q, k), -3e38)),
    "masked_fill": lambda b, q, k, keep: softmax(
        b, b.select(b.not_(keep), -np.inf, b.mul(scores(b, q, k), 0.3))
    ),
    "scaled_last": lambda b, q, k, keep: softmax(
        b, b.mul(b.add(b.select(keep, scores(b, q, k), -4), additive(b, keep, -2)), 0.3)
    ),
}
ATTENTION_TYPES = [tensor("n", 2, 3, 4), *[tensor("n", 2, "s", 4)] * 2]
KEEP = tensor("n", 1, 3, "s", dtype=BOOL)


@pytest.mark.parametrize("form", [*WEIGHTS, "three_axes"])
def test_attention_keeps_the_answer_of_a_fully_masked_row(form):
    def function(b, q, k, v, keep):
        if form == "three_axes":
            return through_three_axes(b, q, k, v, keep)
        return b.matmul(WEIGHTS[form](b, q, k, keep), v)

    module = build(function, *ATTENTION_TYPES, KEEP)
    arrays = random_inputs(module)
    arrays[3][:, :, 1] = False
    result = after(simplify, module, arrays)
    assert set(kinds(result)) <= {"attention", "select", "mul"}
    assert only(result, ops.attention).operands[:3] == result.body.params[:3]


def test_masks_that_hide_nothing_go():
    def function(b, q, k, v):
        always = b.less_equal(0, b.iota(k.shape[2]))
        logits = b.add(b.select(always, scores(b, q, k), -1e9), b.full([3, k.shape[2]], 0, F32))
        return b.matmul(softmax(b, logits), v)

    result = after(simplify, build(function, *ATTENTION_TYPES))
    assert kinds(result) == ["attention"]
    assert len(only(result, ops.attention).operands) == 3


def test_repeated_heads_are_stretched():
    def function(b, q, k, v, bias):
        def repeated(x):
            n, heads, s, depth = x.shape
            copies = b.broadcast(b.unsqueeze(x, [2]), [n, heads, 3, s, depth])
            return b.reshape(copies, [n, 3 * heads, s, depth])

        return b.matmul(softmax(b, b.add(scores(b, q, repeated(k)), bias)), repeated(v))

    types = [tensor("n", 6, 3, 4), *ATTENTION_TYPES[1:], tensor(1, 6, 3, "s")]
    result = after(simplify, build(function, *types))
    assert set(kinds(result)) == {"reshape", "attention"}
    assert only(result, ops.attention).operands[1].shape[1:3] == (2, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, q, k, v: b.matmul(b.softmax(scores(b, q, k), [2]), v),
        lambda b, q, k, v: b.matmul(softmax(b, b.tanh(scores(b, q, k))), v),
        lambda b, q, k, v: [b.matmul(w := softmax(b, scores(b, q, k)), v), w],
        lambda b, q, k, v: b.matmul(b.select(b.is_nan(w := softmax(b, scores(b, q, k))), 1, w), v),
    ],
    ids=["other axis", "capped", "weights wanted", "NaN to one"],
)
def test_nearly_attention(function):
    assert counts(after(simplify, build(function, *ATTENTION_TYPES)))["matmul"] == 2
