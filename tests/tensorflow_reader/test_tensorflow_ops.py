"""Each rule against TensorFlow's own kernel, with fixed sizes and with open ones."""

import numpy as np
import pytest
from tensorflow_reader.tensorflow_cases import (
    CASES,
    IMAGE,
    X,
    Y,
    batch_norm,
)
from tensorflow_support import assert_agree, check, kinds, normal, raw, tf, traced

import tensorkiln as tk


@pytest.mark.parametrize("open_axes", [(), (0,)], ids=["fixed", "open"])
@pytest.mark.parametrize("name", CASES)
def test_op_agrees_with_tensorflow(name, open_axes):
    check(*CASES[name], open_axes=open_axes)


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "area", "conv", "pools", "depthwise"])
def test_images_of_open_size_agree(name):
    check(*CASES[name], open_axes=(1, 2))


def test_channels_first_gives_the_same_as_channels_last():
    def layers(x, layout):
        def steps(n):
            return [1, n, n, 1] if layout == "NHWC" else [1, 1, n, n]

        x = tf.nn.conv2d(x, normal(3, 2, 4, 4), steps(2), "SAME", layout)
        x = tf.nn.depthwise_conv2d(x, normal(3, 3, 4, 1), steps(1), "SAME", layout)
        x = batch_norm(tf.nn.bias_add(x, Y[0], layout), False, data_format=layout)[0]
        x = batch_norm(x, True, data_format=layout)[0]
        x = tf.nn.max_pool2d(x, 2, 1, "SAME", layout) + tf.nn.avg_pool2d(x, 3, 1, "SAME", layout)
        shape = [2, 10, 8, 8] if layout == "NHWC" else [2, 8, 10, 8]
        x = tf.nn.conv2d_transpose(x, normal(3, 3, 8, 4), shape, 2, data_format=layout)
        return tf.nn.depth_to_space(x, 2, layout)

    planes = IMAGE.transpose(0, 3, 1, 2)
    program = tk.compile(traced(lambda x: layers(x, "NCHW"), [planes]), backend="reference")
    assert_agree(program(planes).transpose(0, 2, 3, 1), layers(IMAGE, "NHWC"))


@pytest.mark.parametrize("open_axes", [(), (0, 1, 2)], ids=["fixed", "open"])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_space_to_batch_becomes_a_dilated_convolution(padding, open_axes):
    def dilated(x):
        def around(x, filters, rates, op):
            return tf.nn.with_space_to_batch(
                x, rates, padding, lambda x, _, inner: op(x, filters, inner), filters.shape
            )

        return [
            tf.nn.atrous_conv2d(x, normal(3, 3, 4, 2), 2, padding),
            around(
                x,
                normal(2, 3, 4, 2),
                [3, 2],
                lambda x, w, p: tf.nn.depthwise_conv2d(x, w, [1] * 4, p),
            ),
            around(
                tf.reduce_sum(x, 2), normal(3, 4, 2), [4], lambda x, w, p: tf.nn.conv1d(x, w, 1, p)
            ),
        ]

    function = traced(dilated, [IMAGE], open_axes)
    assert [op.type for op in function.graph.get_operations()].count("SpaceToBatchND") == 3
    graph = tk.load(function)
    convs = [op for op in graph._module.body.ops if op.kind.name == "conv"]
    assert [op.dilations for op in convs] == [(2, 2), (3, 2), (4,)]
    assert not {"transpose", "pad"} & set(kinds(graph))
    assert_agree(tk.compile(graph, backend="reference")(IMAGE), dilated(IMAGE))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_fake_quant_rounds_ties_up_once_it_is_integers(backend):
    def rounded(x):
        return tf.quantization.fake_quant_with_min_max_args(x, -1, 62.75)

    ties = np.arange(-12, 20, dtype=np.float32) / 8
    graph = tk.optimize(tk.load(traced(rounded, [ties])))
    assert "quantize" in kinds(graph)
    assert_agree(tk.compile(graph, backend=backend, threads=1)(ties), rounded(ties), 0)


def test_the_place_of_a_pooled_nan_is_in_the_image():
    x = np.float32([np.nan, 1, -np.inf, -np.inf, -np.inf, 2, np.nan]).reshape(1, 1, 7, 1)
    pool = traced(lambda x: tf.nn.max_pool_with_argmax(x, 3, 1, "SAME"), [x])
    largest, places = tk.compile(pool, backend="reference")(x)
    assert places.ravel().tolist() == [0, 0, 1, 2, 5, 6, 6]
    np.testing.assert_array_equal(largest, x.take(places))


def test_random_numbers_have_their_distributions():
    def draws():
        chances = tf.math.log([[0.1, 0.6, 0.3]])
        return [
            tf.random.uniform([4000], seed=1),
            tf.random.normal([4000], 2, 3, seed=2),
            tf.random.uniform([4000], 3, 6, "int32", seed=3),
            tf.random.categorical(chances, 4000, seed=4),
        ]

    flat, bell, whole, classes = tk.compile(traced(draws, []), backend="reference")()
    assert 0 <= flat.min() < 0.01 and 0.99 < flat.max() < 1 and (flat + 1 - 1 == flat).all()
    assert abs(bell.mean() - 2) < 0.2 and abs(bell.std() - 3) < 0.2
    assert set(whole) == {3, 4, 5}
    np.testing.assert_allclose(np.bincount(classes[0]) / 4000, [0.1, 0.6, 0.3], atol=0.03)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_random_integers_fill_the_widest_range(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    draws = traced(lambda: tf.random.uniform([4000], low, high, dtype, seed=1), [])
    quartiles = np.quantile(tk.compile(draws, backend="reference")() / high, [0.25, 0.5, 0.75])
    np.testing.assert_allclose(quartiles, [-0.5, 0, 0.5], atol=0.06)


def joined_blanks(x):
    types = {"element_shape": [-1, 4], "element_dtype": "float32"}
    blank = raw.TensorListReserve(num_elements=2, **types)
    return raw.TensorListConcatV2(input_handle=blank, leading_dims=[3, 1], **types)[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (joined_blanks, "never written"),
        (
            lambda x: tf.nn.max_pool_with_argmax(
                tf.cast(x, "int32")[None, ..., None], 2, 1, "SAME"
            ),
            "int32 is not supported",
        ),
        (lambda x: raw.Cast(x=tf.cast(x, "half"), DstT="bfloat16", Truncate=True), "truncating"),
        (lambda x: tf.linalg.diag(x, k=1), "only the main diagonal"),
        (
            lambda x: tf.image.non_max_suppression_with_scores(x, x[:, 0], 2, soft_nms_sigma=0.5),
            "soft",
        ),
        (
            lambda x: raw.ScatterNd(
                indices=[[9]], updates=x[:1], shape=[2, 4], bad_indices_policy="IGNORE"
            ),
            "ignoring indices",
        ),
        (lambda x: tf.random.stateless_normal([2], [1, 2], dtype="float64"), "only float32"),
        (lambda x: tf.signal.rfft(x), "output_0.* is not a tensor of real numbers"),
        (lambda x: tf.abs(tf.tanh(tf.signal.rfft(x))), "Tanh .*only tensors of real numbers"),
    ],
)
def test_what_is_not_supported_is_refused(function, message):
    with pytest.raises(tk.KilnError, match=message):
        tk.load(traced(function, [X]))
