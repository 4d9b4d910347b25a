from functools import partial

import numpy as np
import pytest
from pass_support import after, assert_rewrites, build, counts, kinds, only, run, tensor, weights

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.ir import dims
from tensorkiln.ir.types import F32, I8, I64, U8
from tensorkiln.passes.layout import assign_layout, minimise_transposes
from tensorkiln.passes.space_to_depth import space_to_depth

P = [0, 3, 1, 2]
to_last = partial(assign_layout, channels_last=True)


def moved(module):
    return [op.result.size for op in module.body.walk() if op.kind is ops.transpose]


def conv(b, x, features, k=3, **options):
    spatial = x.rank - 2
    filters = weights(b, features, x.shape[1], *[k] * spatial)
    y = b.conv(x, filters, pads=[(k // 2, k // 2)] * spatial, **options)
    return b.add(y, b.along(weights(b, features), 1, x.rank))


@pytest.mark.parametrize(
    ("before", "wanted"),
    [
        ("%a = transpose(%t) {perm=(0, 2, 3, 1)}  %y = exp(%a)", "%y = exp(%x)"),
        ("%y = transpose(%t) {perm=(0, 3, 1, 2)}", "%y = transpose(%x) {perm=(0, 2, 3, 1)}"),
        (
            """%z = constant() {value=float32[] (0.0)}
            %a = pad(%t, %z) {pads=((0, 0), (0, 0), (1, 2), (3, 4))}
            %y = transpose(%a) {perm=(0, 2, 3, 1)}""",
            """%z = constant() {value=float32[] (0.0)}
            %y = pad(%x, %z) {pads=((0, 0), (1, 2), (3, 4), (0, 0))}""",
        ),
        (
            "%y = mean(%t) {axes=(2, 3), keepdims=false}",
            "%y = mean(%x) {axes=(1, 2), keepdims=false}",
        ),
        (
            "%y = mean(%t) {axes=(2), keepdims=false}",
            "%a = mean(%x) {axes=(1), keepdims=false}  %y = transpose(%a) {perm=(0, 2, 1)}",
        ),
    ],
)
def test_sinking(before, wanted):
    start = "module(%x: float32[2, 3, 4, 5]) {"
    before = f"{start} %t = transpose(%x) {{perm=(0, 3, 1, 2)}} {before} return %y }}"
    assert_rewrites(minimise_transposes, before, f"{start} {wanted} return %y }}")


def test_a_network_fed_channels_last_has_no_transpose():
    def function(b, x):
        x = b.pad(b.transpose(x, P), [(0, 0), (0, 0), (3, 3), (3, 3)])
        x = b.conv(x, weights(b, 4, 3, 7, 7), strides=[2, 2])
        statistics = [weights(b, 1, 4, 1, 1, low=0.5) for _ in range(4)]
        x = b.maximum(b.emit(ops.batch_norm, x, *statistics, epsilon=1e-3), 0)
        pads = [(0, 0), (0, 0), (1, 1), (1, 1)]
        x = b.reduce_window("max", x, [1, 1, 3, 3], [1, 1, 2, 2], [1] * 4, pads)
        return b.mean(b.add(conv(b, x, 6), conv(b, x, 6, k=1)), [2, 3])

    result = after(to_last, build(function, tensor("n", 224, 224, 3)))
    assert moved(result) == []
    assert only(result, ops.reduce_window).window == (1, 3, 3, 1)


def squeeze_and_excite(b, x):
    return b.mul(x, b.logistic(conv(b, b.mean(x, range(2, x.rank), keepdims=True), 4, k=1)))


def group_norm(b, x):
    groups = b.reshape(x, [x.shape[0], 2, 2 * dims.product(x.shape[2:])])
    scale, bias = weights(b, 1, 2, 1), b.constant(0, F32)
    return b.reshape(b.emit(ops.layer_norm, groups, scale, bias, axes=[2], epsilon=0.1), x.shape)


def quantized(b, x):
    scale, zero = b.along(weights(b, 4, low=0.5), 1, x.rank), b.constant(0, I8)
    return b.emit(ops.dequantize, b.emit(ops.quantize, x, scale, zero), scale, zero)


def resize(b, x):
    method = ops.resizing.Method(mode="linear")._asdict()
    shape, unset = [*x.shape[:2], *(2 * size for size in x.shape[2:])], [None] * x.rank
    return b.emit(ops.resize, x, shape=shape, scales=unset, crops=unset, **method)


def conv_transpose(b, x):
    n = x.rank - 2
    geometry = {"strides": [2] * n, "dilations": [1] * n, "pads": [(0, 1)] * n, "groups": 1}
    return b.emit(
        ops.conv_transpose, x, weights(b, 4, 3, *[2] * n), channels_last=False, **geometry
    )


def average_pool(b, x):
    ones, pads = [1] * x.rank, [(0, 0), (0, 0), *[(1, 0)] * (x.rank - 2)]
    window, counted = [1, 1, *[2] * (x.rank - 2)], [(0, 0)] * x.rank
    geometry = {"window": window, "strides": ones, "dilations": ones, "pads": pads}
    return b.emit(ops.average_pool, x, counted=counted, **geometry)


@pytest.mark.parametrize("sizes", [[6], [6, "w"], [3, 4, 2]], ids=["1d", "2d", "3d"])
@pytest.mark.parametrize(
    "between",
    [
        lambda b, x: b.concat([x, b.tanh(b.slice_axis(x, 1, 1, 2))], 1),
        lambda b, x: b.gather(x, b.constant([2, 0, 1, 1], I64), 2),
        lambda b, x: b.softmax(x, [1]),
        lambda b, x: b.emit(ops.response_norm, x, axis=1, size=3, alpha=0.1, beta=0.7, bias=1.0),
        *[squeeze_and_excite, group_norm, quantized, resize, conv_transpose, average_pool],
    ],
)
def test_no_transposes_between_layers(between, sizes):
    module = build(lambda b, x: conv(b, between(b, conv(b, x, 4)), 2), tensor("n", 3, *sizes))
    result = after(to_last, module)
    assert counts(result)["transpose"] == 2
    assert (kinds(result)[0], kinds(result)[-1]) == ("transpose", "transpose")
    assert moved(after(partial(assign_layout, channels_last=False), result)) == []


def test_a_channel_shuffle_moves_only_channels():
    def function(b, x):
        groups = b.reshape(conv(b, x, 6), [1, 2, 3, 5, 5])
        return conv(b, b.reshape(b.swap_axes(groups, 1, 2), [1, 6, 5, 5]), 1)

    result = after(to_last, build(function, tensor(1, 1, 5, 5)))
    assert only(result, ops.transpose).perm == (0, 1, 2, 4, 3)


def test_a_flatten_reorders_the_matrix_after_it():
    def function(b, x):
        y = b.pad(conv(b, x, 4), [(0, 0), (0, 0), (0, 1), (0, 0)], 1)
        return b.matmul(b.reshape(y, [x.shape[0], 36]), weights(b, 36, 5))

    assert moved(after(to_last, build(function, tensor("n", 1, 2, 3)))) == []


def test_transposes_go_where_the_data_is_smallest():
    def function(b, x):
        return resize(b, conv(b, resize(b, x), 2, strides=[2, 2]))

    assert moved(after(to_last, build(function, tensor(1, 3, 8, 8)))) == [3 * 64, 2 * 64]


def test_branches_share_one_transpose():
    def function(b, x):
        y = b.add(conv(b, b.tanh(x), 2), conv(b, b.exp(x), 2))
        return b.tanh(y), b.neg(y)

    assert moved(after(to_last, build(function, tensor(1, 3, 8, 8)))) == [3 * 64, 2 * 64]


def test_convolutions_in_a_loop_change_too():
    def function(b, x):
        return b.scan(2, [x], lambda _, s: [b.tanh(conv(b, b.tanh(conv(b, s, 4)), 3))])

    result = after(to_last, build(function, tensor(1, 3, 4, 4)))
    assert all(op.channels_last for op in result.body.walk() if op.kind is ops.conv)
    assert counts(result)["transpose"] == 2


def fold_blocks(region):
    space_to_depth(region, lambda op: True)


def stem(b, x, k=7, stride=2, pads=(3, 3), features=64, **options):
    filters = weights(b, features, x.shape[-1] // options.get("groups", 1), k, k)
    return b.conv(x, filters, strides=[stride] * 2, pads=[pads] * 2, channels_last=True, **options)


def test_space_to_depth_of_a_resnet_stem():
    op = only(after(fold_blocks, build(stem, tensor(2, 224, 224, 3))), ops.conv)
    assert [x.shape for x in op.operands] == [(2, 112, 112, 12), (64, 12, 4, 4)]
    assert (op.pads, op.strides, op.result.shape) == (((2, 1), (2, 1)), (1, 1), (2, 112, 112, 64))


def test_space_to_depth_along_one_axis():
    def function(b, x):
        filters = b.constant([[[[1, 10, 100], [0, 0, 0]]]], F32)
        return b.conv(x, filters, strides=[2, 2], pads=[(0, 0), (1, 1)], channels_last=True)

    x = np.float32([[1, 2, 3, 4], [0, 0, 0, 0]]).reshape(1, 2, 4, 1)
    result = after(fold_blocks, build(function, tensor(1, 2, 4, 1)), [x])
    assert only(result, ops.conv).strides == (1, 1)
    assert run(result, [x])[0].ravel().tolist() == [210, 432]


def test_the_filter_gradient_of_a_strided_stem_has_the_filters_own_shape():
    def function(b, x, filters):
        return b.conv(x, filters, strides=[2, 2], pads=[(0, 0), (1, 1)], channels_last=True)

    graph = tk.Graph(build(function, tensor(1, 2, 4, 1), tensor(1, 1, 2, 3)))
    x = np.float32([[1, 2, 3, 4], [0, 0, 0, 0]]).reshape(1, 2, 4, 1)
    program = tk.compile(tk.gradients(graph, of="y0", wrt=["x1"]))
    assert program(x, np.ones((1, 1, 2, 3), F32)).tolist() == [[[[2, 4, 6], [0, 0, 0]]]]


@pytest.mark.parametrize("stride", [2, 3])
@pytest.mark.parametrize("k", [1, 2, 3, 5])
@pytest.mark.parametrize("pads", [(0, 0), (1, 0), (2, 3)])
def test_space_to_depth_through_casts_pads_and_the_layout(stride, k, pads):
    def function(b, x):
        x = b.pad(b.transpose(b.cast(x, F32), [0, 2, 3, 1]), [(0, 0), (1, 0), (0, 2), (0, 0)])
        return stem(b, x, k, stride, pads, features=2)

    result = after(fold_blocks, build(function, tensor(1, 3, 6, 12, dtype=U8)))
    assert only(result, ops.conv).strides == (1, 1)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (stem, (9, 8, 8, 3)),
        (stem, ("n", 8, 8, 3)),
        (stem, (1, 8, 8, 9)),
        (stem, (1, 8, 9, 3)),
        (partial(stem, stride=1), (1, 8, 8, 3)),
        (partial(stem, groups=2), (1, 8, 8, 2)),
        (partial(stem, dilations=[2, 2]), (1, 8, 8, 3)),
        (lambda b, x: stem(b, b.tanh(x)), (1, 8, 8, 3)),
        (lambda b, x: stem(b, b.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], 1)), (1, 8, 8, 3)),
        (lambda b, x: [stem(b, x), b.tanh(x)], (1, 8, 8, 3)),
    ],
)
def test_space_to_depth_leaves_others_alone(function, shape):
    module = build(function, tensor(*shape))
    assert kinds(after(fold_blocks, module)) == kinds(module)


def test_space_to_depth_only_where_it_pays():
    module = build(stem, tensor(1, 8, 8, 3))
    assert kinds(after(partial(space_to_depth, pays=lambda op: False), module)) == ["conv"]


@pytest.mark.parametrize(("first_axis", "transposes"), [(1, 2), (2, 4)])
def test_layouts_pass_a_rounding_whose_parts_they_keep(first_axis, transposes):
    def layers(b, x):
        attrs = {"first_axis": first_axis, "asymmetric": True}
        return conv(b, b.emit(ops.round_dynamically, conv(b, x, 4), **attrs), 4)

    assert len(moved(after(to_last, build(layers, tensor(2, 3, 5, 6))))) == transposes
