"""One-node models of the neural-network ops, which both the reader and the writer are tried on."""

import itertools

import numpy as np
from onnx_support import Const, Sym, normal, op_model

CASES = {}
MICROSOFT = {"domain": "com.microsoft"}


def case(op_type, *inputs, tolerance=1e-5, **options):
    number = sum(name.startswith(f"{op_type}-") for name in CASES)
    CASES[f"{op_type}-{number}"] = (lambda: op_model(op_type, *inputs, **options), tolerance)


def free(x, *fixed):
    """With symbolic sizes on all but the `fixed` axes."""
    return Sym(x, *(n if i in fixed else f"n{i}_{n}" for i, n in enumerate(x.shape)))


def both(x, *fixed):
    return x, free(x, *fixed)


def weights(*shape, seed=1):
    return Const(normal(*shape, seed=seed) / 2)


def integers(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max + 1 if high is None else high
    return np.asarray(np.random.default_rng(shape).integers(low, high, shape), dtype)


def convolutions():
    for x in both(normal(2, 4, 9, 8), 1):
        for pads in ("SAME_UPPER", "SAME_LOWER", "VALID"):
            case("Conv", x, weights(6, 4, 3, 2), weights(6), auto_pad=pads, strides=[2, 3])
            case("ConvTranspose", x, weights(4, 3, 3, 4), auto_pad=pads, strides=[2, 3])
        case("Conv", x, weights(6, 2, 3, 2), group=2, pads=[0, 1, 2, 3], dilations=[2, 1])
        case("ConvTranspose", x, weights(4, 3, 3, 3), strides=[2, 2], output_shape=[18, 16])
        case("ConvTranspose", x, normal(4, 1, 4, 4), weights(4), strides=[2, 2], group=4)
    rng = np.random.default_rng(0)
    for rank, symbolic in itertools.product((1, 1, 1, 2, 2, 2, 3), (False, True)):
        kernel, strides, dilations = (rng.integers(1, top, rank).tolist() for top in (6, 5, 4))
        x = normal(2, 4, *rng.integers(5, 8, rank))
        case(
            "ConvTranspose",
            free(x, 1) if symbolic else x,
            weights(4, 3, *kernel),
            weights(6),
            group=2,
            strides=strides,
            dilations=dilations,
            pads=rng.integers(0, 3, 2 * rank).tolist(),
            output_padding=[int(rng.integers(stride)) for stride in strides],
        )
    offsets, mask = normal(2, 24, 4, 7) * 2, normal(2, 12, 4, 7)
    geometry = {"group": 2, "offset_group": 2, "pads": [1, 0, 1, 1], "strides": [2, 1], "opset": 22}
    x = free(normal(2, 4, 7, 7), 1, 2, 3)
    case("DeformConv", x, weights(6, 2, 3, 2), offsets, weights(6), mask, **geometry)
    geometry = {"pads": [1, 0, 1, 1], "strides": [2, 1], "dilations": [1, 2]}
    case("Col2Im", free(normal(2, 12, 15), 1, 2), Const([5, 6]), Const([3, 2]), **geometry)


def pools():
    for x in (*both(normal(2, 3, 8, 9), 1), free(normal(1, 3, 5, 6), 1)):
        for op_type, more in [
            ("MaxPool", {}),
            ("MaxPool", {"outputs": 2, "storage_order": 1}),
            ("AveragePool", {}),
            ("AveragePool", {"count_include_pad": 1}),
            ("LpPool", {"p": 3}),
        ]:
            window = {"kernel_shape": [3, 2], "strides": [2, 2], **more}
            case(op_type, x, pads=[1, 1, 1, 1], ceil_mode=1, **window)
            case(op_type, x, auto_pad="SAME_LOWER", **window)
            case(op_type, x, pads=[0, 1, 1, 0], dilations=[1, 3], ceil_mode=1, **window)
    for op_type in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        case(op_type, free(normal(2, 3, 4, 5, 2)))
    case("MaxPool", integers(np.int8, 1, 2, 7), kernel_shape=[3], pads=[1, 1], outputs=2)
    places = np.array([[[[1, 7], [8, 14]]]])
    case("MaxUnpool", normal(1, 1, 2, 2), places, kernel_shape=[2, 2], strides=[2, 2])
    boxes = np.array([[0, 1, 13, 9], [3, 3, 3.5, 4], [-6, 4, 30, 28], [5, 5, 2, 2]], np.float32)
    x, owners = free(normal(2, 3, 8, 9)), Sym(np.array([1, 0, 1, 0]), "boxes")
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    for mode, samples, opset in [("avg", 0, 16), ("avg", 2, 10), ("max", 2, 16), ("max", 0, 10)]:
        options = {"mode": mode, "sampling_ratio": samples, "opset": opset, **bins}
        case("RoiAlign", x, Sym(boxes, "boxes", 4), owners, **options)
    boxes = np.column_stack([owners.array.astype(np.float32), boxes])
    case("MaxRoiPool", x, boxes, pooled_shape=[2, 3], spatial_scale=0.5)


def norms():
    x, vectors = free(normal(2, 6, 4, 5), 1), [weights(6, seed=seed) for seed in range(3)]
    variance = Const(np.abs(normal(6)))
    case("BatchNormalization", x, *vectors, variance, opset=9)
    case("BatchNormalization", x, *vectors, variance, training_mode=1, outputs=3)
    case("BatchNormalization", normal(3, 6), *vectors, variance)
    each = [Const(np.abs(normal(6, 4, 5, seed=seed))) for seed in range(4)]
    case("BatchNormalization", x.array, *each, spatial=0, opset=7)
    case("InstanceNormalization", x, *vectors[:2], epsilon=0.1)
    case("GroupNormalization", x, *vectors[:2], num_groups=3)
    case("LayerNormalization", x, weights(5))
    case("LayerNormalization", x, weights(4, 5), weights(5), axis=2, outputs=3)
    halves = [Const(normal(5, dtype=np.float16, seed=seed)) for seed in (1, 2)]
    case("LayerNormalization", normal(3, 5, dtype=np.float16), *halves, tolerance=2e-3)
    case("RMSNormalization", x, weights(5), opset=23)
    case("SimplifiedLayerNormalization", x, weights(5), axis=-1, epsilon=1e-6)
    case("LRN", x, size=3, alpha=0.5, beta=0.6, bias=2.0)
    case("LpNormalization", x, axis=1, p=1)
    case("LpNormalization", np.array([[0, 0], [3, 4]], np.float32))
    case("MeanVarianceNormalization", x)


def resizes():
    transforms = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric"]
    methods = [{"mode": "linear"}, {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5}]
    methods += [{"nearest_mode": mode} for mode in ("floor", "ceil", "round_prefer_ceil")] + [{}]
    targets = itertools.cycle(
        [
            (None, Const([1, 1, 2.0, 3])),
            (None, None, Const([2, 3, 1, 13])),
            (None, Const([1, 1, 0.6, 1.5])),
            (None, None, np.array([2, 3, 11, 5])),
            (None, np.array([1, 1, 1.7, 0.5], np.float32)),
        ]
    )
    image = normal(2, 3, 7, 8)
    for transform, method in itertools.product([*transforms, "align_corners"], methods):
        for x in both(image, 0, 1):
            case("Resize", x, *next(targets), coordinate_transformation_mode=transform, **method)
    for x, mode in itertools.product(both(image, 0, 1), ("linear", "cubic")):
        case("Resize", x, None, None, Const([2, 3, 3, 11]), mode=mode, antialias=1)
        case("Resize", x, None, Const([0.3, 0.6]), axes=[3, 2], mode=mode, antialias=1)
        policy = "not_larger" if mode == "linear" else "not_smaller"
        options = {"axes": [2, 3], "mode": mode, "keep_aspect_ratio_policy": policy}
        case("Resize", x, None, None, Const([4, 6]), **options)
    crop = np.array([0, 0, 0.2, -0.3, 1, 1, 1.3, 0.8], np.float32)
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    for roi in (crop, Const(crop)):
        case("Resize", image, roi, None, Const([2, 3, 5, 4]), mode="linear", **options)
    empty, options = (
        Const([], np.float32),
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
    )
    case("Resize", image, empty, empty, Const([2, 3, 5, 11]), opset=11, **options)
    case("Resize", integers(np.uint8, 1, 2, 3, 4), None, Const([1, 1, 2.5, 2]))
    for mode in ("nearest", "linear"):
        case("Resize", free(image), Const([1, 1, 0.6, 2.5]), mode=mode, opset=10)
        case("Upsample", free(image), Const([1, 1, 2, 2.5]), mode=mode, opset=9)
        case("Upsample", image, scales=[1.0, 1.0, 2.0, 3.0], mode=mode, opset=7)


def warps():
    x, grid = free(normal(2, 3, 5, 6)), Sym(normal(2, 4, 7, 2) * 1.5, "n0_2", "h", "w", 2)
    for mode, padding, corners in itertools.product(
        ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        case("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=corners)
    case("GridSample", x, grid, mode="bilinear", opset=16)
    case("GridSample", normal(1, 2, 3, 4, 5), normal(1, 2, 3, 2, 3))
    case("AffineGrid", normal(2, 2, 3), np.array([2, 1, 4, 5]), align_corners=1)
    case("AffineGrid", normal(2, 3, 4), Const([2, 1, 3, 4, 5]))
    case("CenterCropPad", x, Const([2, 9]), axes=[-2, 3])
    boxes, scores = free(normal(2, 40, 4), 2), Sym(normal(2, 3, 40), "n0_2", 3, "n1_40")
    case("NonMaxSuppression", boxes, scores, Const([7]), Const([0.1]), Const([0.2]))
    case("NonMaxSuppression", np.abs(boxes.array), scores, np.array([99]), center_point_box=1)


def recurrences():
    x, lengths = Sym(normal(5, 3, 4), "steps", "batch", 4), np.array([5, 0, 2], np.int32)
    for (op_type, gates, more), direction in itertools.product(
        [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {})],
        ("forward", "reverse", "bidirectional"),
    ):
        ways, states = 1 + (direction == "bidirectional"), 1 + (op_type == "LSTM")
        matrices = weights(ways, gates * 6, 4), weights(ways, gates * 6, 6)
        starts = [normal(ways, 3, 6, seed=seed) for seed in range(states)]
        options = {"hidden_size": 6, "direction": direction, "outputs": 1 + states, **more}
        case(op_type, x, *matrices, **options)
        case(
            op_type, normal(1, 3, 4), *matrices, weights(ways, gates * 12), None, *starts, **options
        )
        starts += [weights(ways, 18)] * (op_type == "LSTM")
        case(
            op_type, x, *matrices, weights(ways, gates * 12), lengths, *starts, clip=0.7, **options
        )
    matrices, options = (weights(1, 24, 4), weights(1, 24, 6)), {"hidden_size": 6, "outputs": 3}
    case("LSTM", x, *matrices, input_forget=1, **options)
    for names, alphas, betas in [
        (["HardSigmoid", "Softsign", "LeakyRelu"], [0.3, 0.1], [0.4]),
        (["Sigmoid", "ScaledTanh", "Affine"], [0.9, 0.5], [1.2, 0.1]),
        (["Softplus", "Elu", "ScaledTanh"], [0.8, 0.2], [0.5]),
    ]:
        options |= {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
        case("LSTM", x, *matrices, **options)


def spectra():
    for length, parts in [(12, 1), (16, 2), (1024, 1), (600, 2), (521, 1)]:
        x = normal(2, length, parts)
        case("DFT", x, onesided=int(parts == 1), tolerance=2e-4)
        case("DFT", free(x, 2), inverse=1, tolerance=2e-4)
    case("DFT", normal(2, 9, 3, 2), Const(16), axis=1, opset=17)
    case("DFT", normal(2, 9, 3, 1), np.array(4), Const(-3))
    case("DFT", normal(2, 9, 2), inverse=1, onesided=1)
    case("STFT", free(normal(2, 100, 1), 2), Const(7), weights(16))
    case("STFT", normal(1, 3000, 1), Const(256), None, Const(1024), onesided=0)
    for op_type, periodic in itertools.product(("Hann", "Hamming", "Blackman"), (0, 1)):
        case(f"{op_type}Window", np.array(11), periodic=periodic)
    case("MelWeightMatrix", *map(Const, (20, 256, 16000, 30.0, 7600.0)))


def algebra():
    for equation, shapes in {
        "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
        "...ij,...jk": [(2, 1, 3, 4), (1, 5, 4, 2)],
        "ij,kl,jk->li": [(2, 3), (4, 5), (3, 4)],
        "iij->ji": [(3, 3, 2)],
        "i,j": [(3,), (4,)],
        "cb,ba": [(3, 4), (4, 2)],
        "abc,cd->": [(2, 3, 4), (4, 5)],
        " i j , j -> i ": [(3, 4), (1,)],
    }.items():
        inputs = [Sym(normal(*s), *(n if n == 1 else f"n{n}" for n in s)) for s in shapes]
        case("Einsum", *inputs, equation=equation)
    case("Det", free(normal(3, 5, 5), 1, 2))
    case("Det", np.array([[0, 1, 2], [0, 3, 4], [0, 5, 7]], np.float32))
    scores, labels = free(normal(4, 5, 3), 1), integers(np.int64, 4, 3, low=0, high=5)
    for reduction in ("none", "sum", "mean"):
        options = {"reduction": reduction, "ignore_index": 2}
        case("NegativeLogLikelihoodLoss", scores, labels, Const(np.abs(normal(5))), **options)
        case("SoftmaxCrossEntropyLoss", scores, labels, outputs=2, reduction=reduction)


def attentions():
    q = Sym(normal(2, 4, 3, 8), "batch", 4, "new", 8)
    k, v = (Sym(normal(2, 2, 3, 8, seed=seed), "batch", 2, "new", 8) for seed in (1, 2))
    past = [Sym(normal(2, 2, 5, 8, seed=seed), "batch", 2, "past", 8) for seed in (1, 2)]
    case("Attention", q, k, v, None, *past, is_causal=1, outputs=3, opset=23)
    case("Attention", q, k, v, normal(2, 4, 3, 3), scale=0.3, opset=23)
    case("Attention", q, k, v, np.tri(3, dtype=bool), softcap=1.5, opset=23)
    case("Attention", q, k, v, None, None, None, np.array([3, 2]), opset=24)
    flat = [normal(2, 5, 16, seed=seed) for seed in range(3)]
    case("Attention", *flat, q_num_heads=2, kv_num_heads=2, opset=23)
    places = integers(np.int64, 2, 3, low=0, high=9)
    case("RotaryEmbedding", q, weights(9, 4), weights(9, 4, seed=2), places, opset=23)
    options = {"num_heads": 2, "interleaved": 1, "rotary_embedding_dim": 4}
    case("RotaryEmbedding", flat[0], normal(2, 5, 2), normal(2, 5, 2, seed=1), opset=23, **options)
    tables = weights(12, 4), weights(12, 4, seed=2)
    case("RotaryEmbedding", q, places, *tables, **MICROSOFT)
    case("RotaryEmbedding", flat[0], np.array([3]), *tables, interleaved=1, **MICROSOFT)

    x, two = Sym(flat[0], "batch", "tokens", 16), {"num_heads": 2, **MICROSOFT}
    ones = np.array([[1, 1, 1, 1, 0], [0, 1, 1, 0, 0]], np.int32)
    ends = np.array([4, 5, 1, 0], np.int32)
    for mask in (None, ones, ends[:2], np.stack([np.tri(5, dtype=np.int32)] * 2)):
        case("Attention", x, weights(16, 48), weights(48), mask, **two)
    projection = weights(16, 48), weights(48)
    case("Attention", x.array, *projection, ends, **two)
    case(
        "Attention", x, *projection, None, normal(2, 2, 2, 3, 8), unidirectional=1, outputs=2, **two
    )
    sizes = {"qkv_hidden_sizes": [12, 12, 24], **two}
    case("Attention", x, *projection, ones, None, normal(1, 2, 5, 5), **sizes)
    case("MultiHeadAttention", x, *flat[1:], weights(48), ones, normal(2, 2, 5, 5), **two)
    case("MultiHeadAttention", x, *past, **two)
    for few, cache in itertools.product((1, 2), ([], past)):
        inputs = flat[0][:, :few], *flat[1:], None, None, None, *cache
        case("MultiHeadAttention", *inputs, unidirectional=1, outputs=3, **two)
    case(
        "MultiHeadAttention",
        x,
        *flat[1:],
        None,
        None,
        None,
        *past,
        unidirectional=1,
        outputs=3,
        **two,
    )

    grouped = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **MICROSOFT}
    for (new, old, lengths), more in itertools.product(
        [(4, 0, [4, 4]), (1, 5, [6, 3]), (3, 2, [5])],
        [{}, {"do_rotary": 1, "local_window_size": 2}, {"softcap": 2.0, "smooth_softmax": 1}],
    ):
        batch = len(lengths)
        packed = Sym(normal(batch, new, 128), "batch", "new", 128)
        apart = [normal(batch, new, width, seed=i) for i, width in enumerate((64, 32, 32))]
        cache = [Sym(normal(batch, 2, old, 16, seed=i), "batch", 2, "old", 16) for i in (1, 2)]
        sizes = np.array(lengths, np.int32) - 1, np.array(new + old, np.int32)
        tables = [weights(12, 8, seed=seed) for seed in (1, 2) if "do_rotary" in more]
        inputs = apart if more else [packed, None, None]
        case("GroupQueryAttention", *inputs, *cache, *sizes, *tables, **grouped, **more)
        if tables:
            places = integers(np.int64, batch, new, low=0, high=8)
            case("GroupQueryAttention", *inputs, *cache, *sizes, *tables, places, **grouped, **more)


def fused():
    x, vectors = free(normal(2, 3, 8), 2), [weights(8, seed=seed) for seed in range(3)]
    for op_type, inputs in [("Gelu", 0), ("QuickGelu", 0), ("BiasGelu", 1), ("FastGelu", 1)]:
        case(op_type, x, *vectors[:inputs], **MICROSOFT)
    case("SkipLayerNormalization", x, normal(3, 8), *vectors, **MICROSOFT)
    case("SkipSimplifiedLayerNormalization", x, normal(2, 3, 8, seed=1), *vectors[:2], **MICROSOFT)
    tokens, mask = integers(np.int32, 2, 4, low=0, high=9), np.tri(2, 4, 1, np.int32)
    tables = weights(9, 8), weights(6, 8), weights(2, 8)
    case(
        "EmbedLayerNormalization", tokens, mask, *tables, *vectors[:2], mask, outputs=3, **MICROSOFT
    )
    case("FusedMatMul", x, normal(3, 2, 4), transA=1, transBatchB=1, alpha=0.5, **MICROSOFT)
    options = {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1, "beta": 2.0}
    case("FusedGemm", normal(3, 5), weights(8, 5), vectors[0], **options, **MICROSOFT)
    unused = np.float32([np.nan])
    case("FusedGemm", normal(3, 5), weights(8, 5), unused, **options | {"beta": 0.0}, **MICROSOFT)
    inputs = normal(1, 3, 5, 5), weights(8, 3, 3, 3), vectors[0], normal(1, 8, 3, 3)
    case("FusedConv", *inputs, activation="Relu", **MICROSOFT)
    case("FusedConv", *inputs[:3], activation="Clip", activation_params=[0.0, 0.6], **MICROSOFT)


def grid(scale, zero, dtype=np.uint8):
    return Const(scale, np.float32), Const(zero, dtype)


def quantized():
    x, steps = free(normal(2, 3, 10) * 40, 1, 2), free(integers(np.int8, 2, 3, 10), 1, 2)
    blocks = grid(np.abs(normal(2, 3, 3)) + 0.1, integers(np.int8, 2, 3, 3), np.int8)
    for op_type, tensor in [("QuantizeLinear", x), ("DequantizeLinear", steps)]:
        case(op_type, tensor, *grid(0.5, -3, np.int8), opset=10)
        case(op_type, tensor, *grid([0.1, 0.3, 2], [-5, 0, 9], np.int8), opset=13)
        case(op_type, tensor, *blocks, axis=2, block_size=4)
    case("QuantizeLinear", np.array([0.5, 1.5, 2.5, -1e9, 1e9], np.float32), Const(1.0))
    case("DequantizeLinear", integers(np.int32, 7), Const(1e-3))
    for tensor in (x, np.zeros(3, np.float32), np.abs(normal(5))):
        case("DynamicQuantizeLinear", tensor, outputs=3)
    image, filters = free(integers(np.uint8, 2, 4, 6, 5), 1), Const(integers(np.uint8, 6, 2, 3, 3))
    window = {"group": 2, "pads": [1, 0, 1, 2]}
    case("ConvInteger", image, filters, Const(7, np.uint8), Const(120, np.uint8), **window)
    scales, bias = np.abs(normal(6)) / 90, Const(integers(np.int32, 6, low=-999, high=999))
    operands = image, *grid(0.02, 130), filters, *grid(scales, [128] * 6), *grid(0.07, 110), bias
    case("QLinearConv", *operands, **window)
    left, right = free(integers(np.uint8, 2, 3, 900), 2), Const(integers(np.uint8, 900, 6))
    case("MatMulInteger", left, right, Const(3, np.uint8), Const(integers(np.uint8, 6)))
    case("MatMulInteger", np.full((1, 900), 255, np.uint8), np.full((900, 1), 253, np.uint8))
    one, other = grid(0.02, 130), grid(scales, [128] * 6)
    case("QLinearMatMul", left, *one, right, *other, *grid(0.4, 110))
    case("QGemm", left.array[0], *one, right, *other, bias, *grid(0.4, 110), **MICROSOFT)
    case("QGemm", left.array[0], *one, right, *other, alpha=0.5, **MICROSOFT)
    case(
        "MatMulIntegerToFloat",
        left,
        right,
        one[0],
        other[0],
        one[1],
        other[1],
        weights(6),
        **MICROSOFT,
    )
    case("DynamicQuantizeMatMul", normal(2, 3, 900), right, *other, weights(6), **MICROSOFT)
    operands = integers(np.uint8, 2, 4, 16), Const(integers(np.uint8, 16, 48)), weights(48)
    scalars = Const(0.01), Const(0.004), None, Const(125, np.uint8), Const(128, np.uint8)
    case("QAttention", *operands, *scalars, num_heads=2, **MICROSOFT)
    tokens, mask = integers(np.int32, 2, 4, low=0, high=9), np.tri(2, 4, 1, np.int32)
    tables = [Const(integers(np.uint8, *s)) for s in [(9, 8), (6, 8), (2, 8), (8,), (8,)]]
    steps, zeros = zip(*(grid(0.01 * i, 90 + 9 * i) for i in range(1, 6)), strict=True)
    operands = tokens, mask, *tables, mask, *steps, *zeros
    case("QEmbedLayerNormalization", *operands, outputs=2, **MICROSOFT)
    first, second = (image.array, *grid(0.0213, 130)), (integers(np.uint8, 5), *grid(0.0371, 90))
    for op_type, operands, options in [
        ("QLinearAdd", (*first, *second), {}),
        ("QLinearMul", (*first, *second), {}),
        ("QLinearSigmoid", first, {}),
        ("QLinearLeakyRelu", first, {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", first, {"channels_last": 1}),
        ("QLinearAveragePool", first, {"kernel_shape": [3, 2]}),
        ("QLinearWhere", (normal(6, 5) > 0, *first, *second), {}),
    ]:
        case(op_type, *operands, *grid(0.0457, 100), **options, **MICROSOFT)
    steps = integers(np.uint8, 4, 3, 5)
    case(
        "QLinearConv",
        steps[None],
        *one,
        Const(integers(np.uint8, 6, 5, 2, 2)),
        *grid(0.003, 128),
        *grid(0.07, 110),
        channels_last=1,
        **MICROSOFT,
    )
    case("TransposeMatMul", normal(2, 3, 4), normal(2, 5, 4), transB=1, alpha=0.5, **MICROSOFT)
    matrices = (Const(integers(np.int8, 2, depth, 24) // 2) for depth in (7, 6))
    columns = grid(np.abs(normal(2, 24)) / 300 + 0.002, np.zeros((2, 24)), np.int8)
    operands = normal(5, 2, 7), *matrices, weights(2, 48), *[None] * 4, *columns, *columns
    options = {"hidden_size": 6, "direction": "bidirectional", "outputs": 3, **MICROSOFT}
    # ONNX Runtime rounds the activations to eight bits at each step.
    case("DynamicQuantizeLSTM", *operands, tolerance=1e-2, **options)
    case("QLinearConcat", *grid(0.0457, 100), *first, *first, axis=-1, **MICROSOFT)
    for bits, zeros in [(4, None), (4, integers(np.uint8, 6, 2)), (4, normal(6, 3)), (8, None)]:
        packed = Const(integers(np.uint8, 6, 3, 2 * bits)), weights(6, 3)
        options = {"K": 40, "N": 6, "bits": bits, "block_size": 16, **MICROSOFT}
        zeros = None if zeros is None else Const(zeros)
        case("MatMulNBits", free(normal(2, 3, 40), 2), *packed, zeros, None, weights(6), **options)
    table, rows = Const(integers(np.uint8, 7, 16)), np.array([[1, -2], [6, 0]])
    case("GatherBlockQuantized", table, rows, weights(7, 2), block_size=16, **MICROSOFT)


for family in (convolutions, pools, norms, resizes, warps, recurrences):
    family()
for family in (spectra, algebra, attentions, fused, quantized):
    family()
