"""`tensorkiln.nn` against PyTorch, in values and gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorkiln as tk
import tensorkiln.array as xp
from tensorkiln import nn

LABELS = np.array([[0, 4, -100], [2, 2, 1]])
SEEN = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], bool)
IMAGE, QKV = [(2, 4, 7, 6)], [(2, 2, 3, 8), (2, 2, 4, 8), (2, 2, 4, 5)]
ROWS, PAIR = [(3, 5)], [(3, 5), (3, 5)]

# The shapes of a, b and c; our expression; PyTorch's.
CASES = [
    ([(2, 3, 5), (4, 5), (4,)], "linear(a, b, c)", "linear(a, b, c)"),
    ([(2, 4, 9), (6, 2, 3)], "conv(a, b, groups=2, dilation=2)", "conv1d(a, b, None, 1, 0, 2, 2)"),
    (
        [*IMAGE, (3, 4, 3, 2), (3,)],
        "conv(a, b, c, stride=(2, 1), padding=(1, 2))",
        "conv2d(a, b, c, (2, 1), (1, 2))",
    ),
    (
        [*IMAGE, (3, 4, 2, 3), (3,)],
        "first(conv(last(a), b, c, stride=2, padding='same', channels_last=True))",
        "conv2d(pad(a, (0, 1, 0, 1)), b, c, 2)",
    ),
    (
        [(1, 2, 4, 4, 4), (2, 2, 2, 2, 2)],
        "conv(a, b, padding=[(0, 1), 1, (2, 0)])",
        "conv3d(pad(a, (2, 0, 1, 1, 0, 1)), b)",
    ),
    (
        [*IMAGE, (4, 3, 3, 3), (6,)],
        "conv_transpose(a, b, c, stride=2, padding=(1, 0), output_padding=1, groups=2)",
        "conv_transpose2d(a, b, c, 2, (1, 0), 1, 2)",
    ),
    (
        [*IMAGE, (4, 3, 4, 1)],
        "first(conv_transpose(last(a), b, stride=2, padding='same', channels_last=True))",
        "conv_transpose2d(a, b, None, 2, (1, 0), (0, 1))",
    ),
    (IMAGE, "max_pool(a, 2)", "max_pool2d(a, 2)"),
    (
        IMAGE,
        "max_pool(a, 3, stride=(3, 2), padding=1, dilation=(1, 2), ceil_mode=True)",
        "max_pool2d(a, 3, (3, 2), 1, (1, 2), ceil_mode=True)",
    ),
    (
        IMAGE,
        "average_pool(a, (2, 3), stride=2, padding=1, ceil_mode=True)",
        "avg_pool2d(a, (2, 3), 2, 1, True)",
    ),
    (
        IMAGE,
        "first(average_pool(last(a), 3, padding=1, count_include_pad=False, channels_last=True))",
        "avg_pool2d(a, 3, None, 1, False, False)",
    ),
    (IMAGE, "resize(a, (9, 4), mode='nearest')", "interpolate(a, (9, 4))"),
    (IMAGE, "resize(a, (9, 4))", "interpolate(a, (9, 4), mode='bilinear')"),
    (
        IMAGE,
        "resize(a, 9, mode='cubic', align_corners=True)",
        "interpolate(a, 9, mode='bicubic', align_corners=True)",
    ),
    (
        IMAGE,
        "resize(a, (3, 8), mode='cubic', antialias=True)",
        "interpolate(a, (3, 8), mode='bicubic', antialias=True)",
    ),
    ([*IMAGE, (7, 6), (7, 6)], "layer_norm(a, b, c, axis=(2, 3))", "layer_norm(a, (7, 6), b, c)"),
    (ROWS, "layer_norm(a)", "layer_norm(a, (5,))"),
    ([*ROWS, (5,)], "rms_norm(a, b)", "rms_norm(a, (5,), b, 1e-6)"),
    ([*IMAGE, (4,), (4,)], "group_norm(a, 2, b, c)", "group_norm(a, 2, b, c)"),
    (IMAGE, "first(group_norm(last(a), 4, channels_last=True))", "instance_norm(a)"),
    (
        [*IMAGE, (4,), (4,)],
        "batch_norm(a, None, None, b, c, training=True)",
        "batch_norm(a, None, None, b, c, True)",
    ),
    (
        [*IMAGE, (4,), (4,)],
        "batch_norm(a, stop_gradient(b), stop_gradient(c * c), c, b)",
        "batch_norm(a, b.detach(), (c * c).detach(), c, b)",
    ),
    (
        QKV,
        "attention(a, b, c, causal=True)",
        "scaled_dot_product_attention(a, b, c, is_causal=True)",
    ),
    (QKV, "attention(a, b, c, SEEN)", "scaled_dot_product_attention(a, b, c, SEEN)"),
    (
        QKV,
        "attention(a, b[:1], c[0], a[0, :, :, :4], scale=0.5)",
        "scaled_dot_product_attention(a, b[:1], c[0], a[0, :, :, :4], scale=0.5)",
    ),
    (
        QKV,
        "attention(a, b, c, scale=a.mean())",
        "scaled_dot_product_attention(a * a.mean(), b, c, scale=1)",
    ),
    *(
        (ROWS, f"{name}(4 * a)", f"{name}(4 * a)")
        for name in ["relu", "leaky_relu", "elu", "gelu", "sigmoid", "silu", "hardswish"]
    ),
    (ROWS, "softplus(a * STEEP)", "softplus(a * STEEP)"),
    (ROWS, "gelu(a, approximate=True)", "gelu(a, approximate='tanh')"),
    (ROWS, "softmax(a, 0) + log_softmax(a)", "softmax(a, 0) + log_softmax(a, -1)"),
    ([(101, 2)], "embedding(abs(LABELS), a)", "embedding(abs(LABELS), a)"),
    (ROWS, "a * one_hot(LABELS[1], 5)", "a * one_hot(LABELS[1], 5)"),
    (
        [(2, 3, 5)],
        "cross_entropy(a, LABELS, label_smoothing=0.1)",
        "cross_entropy(a.mT, LABELS, label_smoothing=0.1)",
    ),
    (
        [(2, 5, 3)],
        "cross_entropy(a, LABELS, axis=1, reduction='none')",
        "cross_entropy(a, LABELS, reduction='none')",
    ),
    (ROWS, "cross_entropy(a, LABELS[1], ignore_index=None)", "cross_entropy(a, LABELS[1])"),
    (PAIR, "cross_entropy(a, softmax(b))", "cross_entropy(a, softmax(b, 1))"),
    *(
        (PAIR, text, text)
        for text in [
            "binary_cross_entropy_with_logits(a * STEEP, sigmoid(b))",
            "mse_loss(a, b)",
            "l1_loss(a, b, reduction='sum')",
            "huber_loss(a, b, delta=0.5, reduction='none')",
        ]
    ),
]
CONSTANTS = {"LABELS": LABELS, "SEEN": SEEN, "STEEP": np.array([0, 1, 1, 200, -200], np.float32)}
LAYOUTS = {"last": lambda x: xp.moveaxis(x, 1, -1), "first": lambda x: xp.moveaxis(x, -1, 1)}


@pytest.mark.parametrize(("shapes", "ours", "theirs"), CASES, ids=[case[1] for case in CASES])
def test_values_and_gradients_agree_with_pytorch(shapes, ours, theirs):
    import torch

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    constants = {name: torch.tensor(array) for name, array in CONSTANTS.items()}
    y = eval(theirs, vars(torch.nn.functional) | constants, dict(zip("abc", leaves, strict=False)))
    upstream = rng.standard_normal(y.shape).astype(np.float32)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(upstream))]

    def function(*inputs):
        with tk.GradientTape() as tape:
            tape.watch(inputs)
            y = eval(ours, vars(nn) | CONSTANTS | LAYOUTS, dict(zip("abc", inputs, strict=False)))
        return y, *tape.gradient(y, inputs, upstream)

    traced = tk.function(function, shapes={"inputs_0": ("n", *shapes[0][1:])}, backend="reference")
    for found in (function(*map(xp.asarray, arrays)), traced(*arrays)):
        for own, other in zip(found, expected, strict=True):
            assert_allclose(np.asarray(own), other.numpy(), rtol=1e-4, atol=2e-5, strict=True)


def test_native_training_steps_follow_pytorch():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(2, 4, 3, padding=1), torch.nn.BatchNorm2d(4), torch.nn.Linear(36, 5)
    convolution, norm, dense = layers
    parts = [convolution, norm, torch.nn.ReLU(), torch.nn.MaxPool2d(2), torch.nn.Flatten(), dense]
    network = torch.nn.Sequential(*parts)
    theirs = [*network.parameters(), norm.running_mean, norm.running_var]
    ours = [tk.Variable(x.detach().numpy()) for x in theirs]

    @tk.function(threads=1)
    def step(x, labels):
        with tk.GradientTape() as tape:
            x = nn.conv(x, *ours[:2], padding=1)
            x = nn.max_pool(nn.relu(nn.batch_norm(x, *ours[6:], *ours[2:4], training=True)), 2)
            loss = nn.cross_entropy(nn.linear(x.reshape(3, -1), *ours[4:6]), labels)
        for variable, gradient in zip(ours, tape.gradient(loss, ours[:6]), strict=False):
            variable.assign_sub(0.1 * gradient)
        return loss

    optimiser = torch.optim.SGD(network.parameters(), 0.1)
    for _ in range(3):
        x, labels = torch.randn(3, 2, 6, 6), torch.randint(5, (3,))
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(network(x), labels)
        loss.backward(), optimiser.step()
        assert_allclose(step(x, labels), loss.item(), rtol=1e-5)
    for own, other in zip(ours, theirs, strict=True):
        assert_allclose(own, other.detach(), atol=1e-5)
    assert step.host_ops == []


def test_fake_quant_rounds_and_passes_gradients_inside_its_range():
    x = xp.asarray([[-1, 0.4, 0.6, 9], [-1, 0.9, 1.1, 9]])
    with tk.GradientTape() as tape:
        tape.watch(x)
        y = nn.fake_quant(x, 0, [3, 6], bits=2, axis=0)
    assert y.tolist() == [[0, 0, 1, 3], [0, 0, 2, 6]]
    assert tape.gradient(y, x).tolist() == [[0, 1, 1, 0]] * 2


def test_dropout_is_native_fair_and_repeatable():
    def dropped(x, state):
        with tk.GradientTape() as tape:
            tape.watch(x)
            y = nn.dropout(x, 0.25, state=state)
        return y, tape.gradient(y, x)

    x, state, compiled = xp.ones((200, 300)), tk.Variable(7), tk.function(dropped)
    (first, gradient), (second, _) = compiled(x, state), compiled(x, state)
    assert compiled.host_ops == []
    assert_array_equal([gradient, dropped(x, tk.Variable(7))[0]], [first, first])
    assert_allclose(np.unique(first), [0, 4 / 3])
    first, second = np.asarray(first) == 0, np.asarray(second) == 0
    # Each limit is over four standard deviations.
    assert abs(first.mean() - 0.25) < 0.008
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs((first & other).mean() - 0.25**2) < 0.005
    assert_array_equal([nn.dropout(x, training=False), 1 - nn.dropout(x, 1)], [x, x])
    assert not np.array_equal(nn.dropout(x), nn.dropout(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.mse_loss(x[:, 0], x[:, :1]), r"shape \[2, 1\].*need \[2\]: reshape"),
        (lambda x: nn.cross_entropy(x, [0, 3]), "out of range"),
        (lambda x: nn.cross_entropy(x, [0, -1]), "out of range"),
        (lambda x: nn.embedding([-1], x), "out of range"),
        (lambda x: nn.conv(x[None], xp.ones((1, 2, 1, 1))), r"\[batch, channels, \*sizes\]"),
        (lambda x: nn.conv(x[None], xp.ones((1, 5, 1))), "does not fit 2 channels"),
        (lambda x: nn.max_pool(x[None], (2, 2)), "one for each"),
        (lambda x: nn.attention(x, x, x, xp.ones((2, 2), dtype=xp.int64)), "mask != 0"),
        (lambda x: nn.batch_norm(x, x[0], x[0], training=True), "give variables or None"),
        (lambda x: nn.layer_norm(x, xp.ones(2)), "must match"),
        (lambda x: nn.layer_norm(x, 3), "use axis="),
        (lambda x: nn.dropout(x, 1.5), "from 0 to 1"),
        (lambda x: nn.dropout(x, True), "from 0 to 1"),
        (lambda x: nn.gelu(x, approximate="erf"), "True or False"),
        (lambda x: nn.cross_entropy(x, [0, 1], label_smoothing=10), "from 0 to 1"),
        (lambda x: nn.huber_loss(x, x, delta=0), "must be positive"),
        (lambda x: nn.one_hot([0, 1], -1), "cannot have -1 classes"),
        (lambda x: nn.one_hot(x, 3), "indices are integers"),
        (lambda x: nn.max_pool(x[None], 4), "window does not fit"),
        (lambda x: nn.conv(x[None], xp.ones((1, 2, 4))), "window does not fit"),
        (lambda x: nn.resize(x[None], 2, align_corners=True, antialias=True), "leave out align"),
        (lambda x: nn.fake_quant(x, 1, 0), "above the high one"),
        (lambda x: nn.fake_quant(x, 0, 1, bits=2.5), "bits is an integer"),
        (lambda x: nn.group_norm(x, 1.5), "groups is an integer"),
        (lambda x: nn.rms_norm(x, epsilon=None), "epsilon must be a number"),
        (lambda x: nn.batch_norm(x, None, None, training=True, momentum=None), "momentum must"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(tk.KilnError, match=message):
        call(xp.ones((2, 3)))


def test_the_mean_loss_of_many_half_floats_does_not_overflow():
    loss = nn.cross_entropy(np.zeros((70_000, 4), np.float16), np.zeros(70_000, int))
    assert loss.dtype == np.float16 and loss.item() == np.float16(np.log(4))


def test_float32_statistics_are_not_rounded_to_the_half_floats_beside_them():
    y = nn.batch_norm(np.float16([[1000, 2050]]), np.float32([0, 2049]), np.float32([1e6, 1]))
    assert y.dtype == np.float16 and y.tolist() == [[1, 1]]


@pytest.mark.parametrize("convolve", [nn.conv, nn.conv_transpose])
def test_the_channels_may_be_a_named_size(convolve):
    summed = tk.function(convolve, shapes={"x": (1, "channels", 1)}, backend="reference")
    weight = np.ones((2, 2, 1), np.float32)
    assert summed(np.float32([[[1], [2]]]), weight).tolist() == [[[3], [3]]]
    with pytest.raises(tk.KilnError, match="must match"):
        summed(np.ones((1, 3, 1), np.float32), weight)


def test_a_float_bias_is_not_rounded_for_an_integer_convolution():
    assert nn.conv([[[1, 2]]], [[[3, 4]]], [0.5]).tolist() == [[[11.5]]]


def test_one_row_of_a_named_batch_does_not_spoil_the_running_variance():
    variance = tk.Variable([1.0, 1.0], trainable=False)

    @tk.function(shapes={"x": ("n", 2)}, backend="reference")
    def step(x):
        return nn.batch_norm(x, None, variance, training=True)

    with pytest.raises(tk.KilnError, match="larger batch"):
        step(np.ones((1, 2), np.float32))
    assert variance.tolist() == [1, 1]
