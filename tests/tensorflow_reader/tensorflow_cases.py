"""A function of TensorFlow's ops, with its inputs, for each rule."""

import numpy as np
from tensorflow_support import ints, normal, raw, tf, uniform

X, Y, POSITIVE = normal(3, 4), normal(1, 4), uniform(3, 4)
CUBE, IMAGE, VOLUME = normal(2, 3, 4), normal(2, 9, 8, 4), normal(1, 5, 6, 4, 2)
SPECIAL = np.array([0, -0.0, 1.5, -2.5, 0.5, np.inf, -np.inf, np.nan], np.float32)
WHOLE, DIVISORS = ints([[7, -7, 6, 0], [-9, 9, 1, -1]]), ints([2, 3, -4, -5])
CORNERS = uniform(12, 2) * 0.5
BOXES, SCORES = np.concatenate([CORNERS, CORNERS + 0.3 + uniform(12, 1) * 0.4], 1), uniform(12)
SEGMENTS = ints([0, 0, 2])


def each(names, call):
    return lambda *inputs: [call(getattr(raw, name), *inputs) for name in names.split()]


def unary(names):
    return each(names, lambda op, x: op(x=x))


def binary(names):
    return each(names, lambda op, x, y: op(x=x, y=y))


def parts(z):
    return [tf.math.real(z), tf.math.imag(z)]


def resizes(name, corners=((False, False), (True, False), (False, True))):
    return lambda x: [
        getattr(raw, name)(
            images=x, size=size, align_corners=a, **{"half_pixel_centers": c} if c else {}
        )
        for size in ([13, 5], [18, 16], [1, 8])
        for a, c in corners
    ]


def batch_norm(x, training, **options):
    scale, offset, mean, variance = uniform(4, 4)
    return raw.FusedBatchNormV3(
        x=x,
        scale=scale,
        offset=offset,
        mean=mean,
        variance=variance,
        is_training=training,
        **options,
    )[:3]


def lstm_weights():
    peepholes = dict(zip(("wci", "wcf", "wco"), normal(3, 2), strict=True))
    return {
        "cs_prev": normal(3, 2),
        "h_prev": uniform(3, 2),
        "w": normal(6, 8),
        "b": normal(8),
        **peepholes,
    }


def combined(boxes, scores, **options):
    return list(tf.image.combined_non_max_suppression(boxes, scores, 3, 11, 0.4, 0.3, **options))


CASES = {
    "unary": (
        unary(
            "Abs Asinh Atan Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Neg Rint Round "
            "Sigmoid Sign Sin Sinh Square Tanh ZerosLike OnesLike"
        ),
        X,
    ),
    "unary on fractions": (
        unary("Acos Asin Atanh Inv Log Log1p Reciprocal Rsqrt Sqrt Tan"),
        POSITIVE,
    ),
    "acosh": (unary("Acosh"), POSITIVE + 1),
    "special values": (unary("IsNan IsInf IsFinite Round Rint"), SPECIAL),
    "activations": (
        each("Relu Relu6 Elu Selu Softplus Softsign LeakyRelu", lambda op, x: op(features=x)),
        X * 5,
    ),
    "binary": (
        binary(
            "Add AddV2 Sub Mul RealDiv Div FloorDiv FloorMod Mod TruncateDiv Maximum Minimum "
            "SquaredDifference Atan2"
        ),
        X,
        Y,
    ),
    "guarded by zero": (
        binary("DivNoNan MulNoNan Xdivy Xlogy Xlog1py Pow"),
        np.float32([0, 0, 2, 3]),
        np.float32([0, 1, 0, 2]),
    ),
    "comparisons": (binary("Equal NotEqual Less LessEqual Greater GreaterEqual"), WHOLE, DIVISORS),
    "integers": (
        binary("Div FloorDiv FloorMod Mod TruncateDiv TruncateMod BitwiseAnd BitwiseOr BitwiseXor"),
        WHOLE,
        DIVISORS,
    ),
    "shifts": (
        lambda x: [raw.LeftShift(x=x, y=[0, 1, 2, 3]), raw.RightShift(x=x, y=[0, 1, 2, 40]), ~x],
        WHOLE,
    ),
    "logic": (
        lambda x, y: [x & y, x | y, ~x, tf.reduce_any(x, 0), tf.reduce_all(x, 1)],
        X > 0,
        Y > 0,
    ),
    "select": (lambda x: [tf.where(x > 0, x, Y), raw.Select(condition=x[:, 0] > 0, x=x, y=-x)], X),
    "clip and sum": (
        lambda x: [
            raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.3),
            tf.add_n([x, x * x, -x]),
            tf.nn.l2_loss(x),
            raw.ApproximateEqual(x=x, y=x * 1.01, tolerance=0.005),
        ],
        X,
    ),
    "casts": (
        lambda x: (
            [tf.cast(x, t) for t in ("int32", "bool", "float16", "float64", "bfloat16")]
            + [tf.bitcast(x, t) for t in ("int32", "uint8")]
        ),
        X * 9,
    ),
    "casts that wrap": (
        lambda x: [tf.cast(x, t) for t in ("uint8", "int8", "int16", "uint16", "uint32")],
        np.float32([-1.5, 255.9, 256, 300, -200, 70000]),
    ),
    "sums beyond float16": (
        lambda x: [
            tf.nn.l2_loss(x[:2]),
            tf.sparse.segment_mean(x, np.arange(512), np.zeros(512, np.int32)),
        ],
        np.full(512, 200, np.float16),
    ),
    "bucketize": (lambda x: raw.Bucketize(input=x, boundaries=[-1.0, 0.0, 0.5]), X),
    "gelu and swish": (lambda x: [tf.nn.gelu(x), tf.nn.gelu(x, True), tf.nn.silu(x)], X),
    "fake quant": (
        lambda x: [
            tf.quantization.fake_quant_with_min_max_args(x, -1.1, 0.7, 4),
            tf.quantization.fake_quant_with_min_max_vars(x, 0.1, 1.3, narrow_range=True),
            tf.quantization.fake_quant_with_min_max_vars_per_channel(
                x, -uniform(4), uniform(4) * 2
            ),
        ],
        X,
    ),
    "quantize and dequantize": (
        lambda x: [
            tf.quantization.quantize_and_dequantize_v2(x, -1.0, 0.7, range_given=True),
            tf.quantization.quantize_and_dequantize_v2(x, 0.0, 1.3, False, 4, True, "HALF_UP"),
            tf.quantization.quantize_and_dequantize_v2(x, Y[0], Y[0], narrow_range=True, axis=1),
            tf.quantization.quantize_and_dequantize_v2(x, 0.0, 1.0, False, narrow_range=True),
            raw.QuantizeAndDequantizeV3(input=x, input_min=-0.3, input_max=2.0, num_bits=5),
        ],
        X,
    ),
    "shapes": (
        lambda x: [
            raw.Shape(input=x),
            raw.Size(input=x, out_type="int64"),
            raw.Rank(input=x),
            *raw.ShapeN(input=[x, x[0]]),
            tf.shape(x) // 2,
            tf.shape(x) % 2,
            tf.broadcast_dynamic_shape(tf.shape(x), [5, 1, 1, 1]),
        ],
        CUBE,
    ),
    "reshape": (
        lambda x: [
            tf.reshape(x, [-1, 2]),
            tf.reshape(x, [tf.shape(x)[0], -1]),
            tf.squeeze(x[:, :1], 1),
            tf.squeeze(x[None]),
            tf.expand_dims(x, -1),
            tf.ensure_shape(x, [2, None, 4]),
        ],
        CUBE,
    ),
    "joining": (
        lambda x: [
            tf.concat([x, x], -1),
            raw.Concat(concat_dim=0, values=[x, x]),
            tf.stack([x, -x], -2),
            *tf.unstack(x, 4, -1),
            *tf.split(x, 2, 2),
            *tf.split(x, [1, -1], 2),
        ],
        CUBE,
    ),
    "strided slice": (
        lambda x: [
            x[1],
            x[-1, ::-1],
            x[..., None, 1:3],
            x[:, 5:],
            x[::-1, -9:2, 3:0:-2],
            x[None, ..., -2],
            tf.slice(x, [1, 0, 1], [-1, 2, 3]),
        ],
        CUBE,
    ),
    "slice by data": (
        lambda x, i: [
            x[i],
            x[:, i:],
            x[..., : i + 1],
            x[:, -i],
            tf.slice(x, [0, i, 0], [1, 2, 4]),
            tf.reshape(x, [i + 1, -1]),
        ],
        CUBE,
        ints(1),
    ),
    "slice update": (
        lambda x: raw.TensorStridedSliceUpdate(
            input=x, begin=[0, 1], end=[2, 3], strides=[1, 2], value=normal(2, 1, 4)
        ),
        CUBE,
    ),
    "pads": (
        lambda x: (
            [tf.pad(x, [[1, 2], [0, 3]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]
            + [tf.pad(x, [[0, 1], [1, 0]], constant_values=7)]
        ),
        X,
    ),
    "moves": (
        lambda x: [
            tf.transpose(x, [2, 0, 1]),
            tf.reverse(x, [0, -1]),
            raw.Reverse(tensor=x, dims=[False, True, True]),
            tf.tile(x, [2, 1, 3]),
            tf.broadcast_to(x[:, :1], [2, 2, 5, 4]),
            tf.roll(x, [1, -5], [0, 2]),
        ],
        CUBE,
    ),
    "roll by data": (lambda x, n: tf.roll(x, n, 1), X, ints(-6)),
    "space": (
        lambda x: [
            tf.nn.space_to_depth(x[:, 1:], 2),
            tf.nn.depth_to_space(x, 2),
            tf.space_to_batch(x, [2, 3], [[1, 0], [0, 1]]),
            tf.batch_to_space(x, [2], [[1, 2]]),
            raw.BatchToSpace(
                input=raw.SpaceToBatch(input=x, paddings=[[1, 0], [0, 0]], block_size=2),
                crops=[[0, 1], [1, 1]],
                block_size=2,
            ),
        ],
        IMAGE,
    ),
    "ranges": (
        lambda x, n: [
            tf.range(n),
            tf.range(9, n, -2),
            tf.range(0.5, 3.0, 0.7),
            tf.fill([n, 2], x[0, 0]),
            raw.LinSpace(start=x[0, 0], stop=2.0, num=n),
            tf.linspace(0.0, x[0], 3),
            raw.Empty(shape=[n], dtype="int32", init=True),
        ],
        X,
        ints(4),
    ),
    "diagonals": (
        lambda x: [
            tf.linalg.diag(x),
            tf.linalg.diag(x, num_cols=6, num_rows=4, padding_value=2),
            tf.linalg.diag_part(x),
            tf.linalg.set_diag(x, x[..., 0]),
            raw.Diag(diagonal=x[0]),
            raw.DiagPart(input=x[0, :, :3]),
            tf.eye(tf.shape(x)[0]),
        ],
        CUBE,
    ),
    "bands": (
        lambda x, n: [
            tf.linalg.band_part(x, -1, 0),
            tf.linalg.band_part(x, 1, 2),
            tf.linalg.band_part(x, n, -n),
        ],
        CUBE,
        ints(1),
    ),
    "reductions": (
        lambda x: [
            getattr(raw, name)(input=x, axis=axes, keep_dims=keep)
            for name in ("Sum", "Prod", "Max", "Min", "Mean", "EuclideanNorm")
            for axes, keep in (([0, -1], True), (1, False))
        ],
        CUBE,
    ),
    "integer mean": (lambda x: [tf.reduce_mean(x, 1), tf.reduce_sum(x)], WHOLE),
    "extremes": (
        lambda x: [
            tf.argmax(x, -1),
            tf.argmin(x, 0, "int32"),
            *tf.math.top_k(x, 2),
            tf.argsort(x),
            tf.sort(x, 0),
            raw.NthElement(input=x, n=1),
            tf.math.in_top_k([0, 1, 9], x, 2),
        ],
        X,
    ),
    "cumulative": (
        lambda x: [
            f(x, 1, exclusive, reverse)
            for f in (tf.cumsum, tf.math.cumprod)
            for exclusive in (False, True)
            for reverse in (False, True)
        ],
        X,
    ),
    "gathers": (
        lambda x, i: [
            tf.gather(x, i, axis=-1),
            tf.gather(x, i, batch_dims=1),
            tf.gather(x, i, axis=2, batch_dims=1),
            raw.Gather(params=x, indices=i % 2),
            tf.gather_nd(x, i),
            tf.gather_nd(x, i, 1),
        ],
        CUBE,
        ints([[1, 2], [0, 1]]),
    ),
    "scatters": (
        lambda x, i: (
            [
                getattr(tf, f"tensor_scatter_nd_{kind}")(x, i, normal(2, 4))
                for kind in ("update", "add", "sub", "max", "min")
            ]
            + [tf.scatter_nd(i, x[:2], [5, 4]), raw.InplaceAdd(x=x + 0, i=i[:, 0], v=normal(2, 4))]
        ),
        X,
        ints([[2], [0]]),
    ),
    "one hot": (lambda i: [tf.one_hot(i, 8), tf.one_hot(i, 3, 5, -1, axis=0)], WHOLE),
    "sparse to dense": (
        lambda i: raw.SparseToDense(
            sparse_indices=i, output_shape=[3, 3], sparse_values=[1.0, 2.0], default_value=-1.0
        ),
        ints([[0, 1], [2, 0]]),
    ),
    "reverse sequence": (lambda x, n: tf.reverse_sequence(x, n, 1, 0), CUBE, ints([3, 2])),
    "segments": (
        lambda x, i: (
            [
                getattr(tf.math, f"segment_{kind}")(x, i)
                for kind in ("sum", "prod", "max", "min", "mean")
            ]
            + [
                getattr(tf.math, f"unsorted_segment_{kind}")(x, i - 1, 2)[1]
                for kind in ("sum", "prod", "max", "min")
            ]
        ),
        X,
        SEGMENTS,
    ),
    "extremes of segments": (
        lambda x, bytes: [
            tf.math.segment_max(x, [0, 2, 2]),
            tf.math.segment_min(-x, [0, 2, 2]),
            tf.math.segment_max(bytes, np.zeros(256, np.int32)),
        ],
        np.float32([-np.inf, -1, -2]),
        np.ones(256, np.int8),
    ),
    "a long shape from data": (
        lambda x, shape: tf.reshape(x, tf.ensure_shape(shape, [6])),
        IMAGE,
        ints([2, 3, 1, -1, 2, 4]),
    ),
    "zeros cancel in a reshape": (lambda x: tf.reshape(x, [0, -1]), np.zeros((2, 0, 3), "float32")),
    "sparse segments": (
        lambda x, i: [
            tf.sparse.segment_sum(x, [2, 0, 0], i),
            tf.sparse.segment_mean(x, [2, 0, 1], i, 5),
            tf.sparse.segment_sqrt_n(x, [2, 0, 1], i),
        ],
        X,
        SEGMENTS,
    ),
    "bincount": (
        lambda i: [
            tf.math.bincount(i, maxlength=8),
            tf.math.bincount(i, normal(2, 4), axis=-1),
            tf.math.bincount(i, binary_output=True),
        ],
        abs(WHOLE),
    ),
    "sizes from data": (
        lambda x: [
            tf.where(x > 0),
            tf.boolean_mask(x, x[:, 0] > 0),
            *tf.unique_with_counts(tf.reshape(tf.round(x), [-1])),
            *tf.dynamic_partition(x, tf.cast(x > 0, "int32"), 2),
        ],
        X,
    ),
    "sets": (
        lambda i: [
            *raw.ListDiff(x=i, y=[0, 3]),
            tf.math.invert_permutation(i),
            tf.dynamic_stitch([i[:1], i[1:]], [X[:1], X]),
        ],
        ints([2, 0, 3, 1]),
    ),
    "search": (lambda x: [tf.searchsorted(np.sort(X), x, side) for side in ("left", "right")], X),
    "search for special values": (
        lambda x: [tf.searchsorted([-1.0, 0.0, 2.0], x, side) for side in ("left", "right")],
        SPECIAL,
    ),
    "products": (
        lambda x: [
            tf.matmul(x[0], x[1], transpose_a=True),
            tf.matmul(x, x, adjoint_b=True),
            tf.matmul(x, normal(4, 2)),
            tf.einsum("bij,bkj->bik", x, x),
            tf.einsum("...j,jkl->...kl", x, normal(4, 2, 3)),
            tf.tensordot(x, X, [[1], [0]]),
        ],
        CUBE,
    ),
    "softmax": (
        lambda x: [
            tf.nn.softmax(x),
            tf.nn.log_softmax(x, 0),
            tf.nn.softmax_cross_entropy_with_logits(POSITIVE, x),
            *raw.SoftmaxCrossEntropyWithLogits(features=x[:, :1], labels=POSITIVE),
            *raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=SEGMENTS),
        ],
        X,
    ),
    "conv": (
        lambda x: [
            tf.nn.conv2d(x, normal(3, 2, 4, 5), [1, 2, 3, 1], "SAME"),
            tf.nn.conv2d(x, normal(3, 3, 2, 6), 1, "VALID"),
            tf.nn.conv2d(x, normal(2, 3, 4, 2), 1, [[0, 0], [1, 2], [0, 3], [0, 0]], dilations=2),
            tf.nn.conv1d(x[:, 0], normal(3, 4, 2), 2, "SAME"),
            tf.nn.conv2d(x[None], normal(1, 1, 4, 2), 1, "SAME"),
        ],
        IMAGE,
    ),
    "conv 3d": (
        lambda x: [
            tf.nn.conv3d(x, normal(2, 3, 2, 2, 3), [1, 1, 2, 1, 1], "SAME"),
            tf.nn.conv3d_transpose(x, normal(2, 3, 2, 3, 2), [1, 10, 6, 8, 3], [1, 2, 1, 2, 1]),
            tf.nn.max_pool3d(x, 2, 2, "SAME"),
            tf.nn.avg_pool3d(x, 3, 1, "SAME"),
        ],
        VOLUME,
    ),
    "depthwise": (
        lambda x: [
            tf.nn.depthwise_conv2d(x, normal(3, 3, 4, 2), [1, 2, 2, 1], "SAME"),
            tf.nn.separable_conv2d(
                x, normal(3, 3, 4, 1), normal(1, 1, 4, 3), [1] * 4, "SAME", dilations=[2, 2]
            ),
        ],
        IMAGE,
    ),
    "transposed conv": (
        lambda x: [
            tf.nn.conv2d_transpose(x, normal(3, 4, 2, 4), [2, 17, 16, 2], 2),
            tf.nn.conv2d_transpose(x, normal(3, 2, 3, 4), [2, 20, 25, 3], [2, 3], "VALID"),
            tf.nn.depthwise_conv2d_backprop_input(
                [2, 18, 15, 2], normal(3, 3, 2, 2), x, [1, 2, 2, 1], "SAME"
            ),
        ],
        IMAGE,
    ),
    "pools": (
        lambda x: (
            [
                f(x, [3, 2], 2, padding)
                for f in (tf.nn.max_pool2d, tf.nn.avg_pool2d)
                for padding in ("SAME", "VALID")
            ]
            + [
                raw.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], strides=[1, 1, 2, 1], padding="SAME"),
                *tf.nn.max_pool_with_argmax(x, 3, 2, "SAME"),
                *tf.nn.max_pool_with_argmax(x, 2, 2, "VALID", include_batch_in_index=True),
            ]
        ),
        IMAGE,
    ),
    "patches": (
        lambda x: [
            tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
            tf.nn.dilation2d(x, normal(2, 3, 4), [1, 1, 2, 1], "SAME", "NHWC", [1, 2, 1, 1]),
        ],
        IMAGE,
    ),
    "norms": (
        lambda x: [
            batch_norm(x, False)[0],
            *batch_norm(x, True),
            *batch_norm(x, True, exponential_avg_factor=0.3),
            tf.nn.lrn(x, 1, 2.0, 0.3, 0.7),
            tf.nn.bias_add(x, Y[0]),
            tf.image.adjust_contrast(x, 1.5),
        ],
        IMAGE,
    ),
    "fused cells": (
        lambda x: [
            *raw.LSTMBlockCell(x=x[0], **lstm_weights(), use_peephole=True, cell_clip=0.8),
            raw.BlockLSTM(seq_len_max=1, x=x, **lstm_weights()).h,
            raw.BlockLSTMV2(seq_len_max=2, x=x, **lstm_weights()).cs,
            *raw.GRUBlockCell(
                x=x[0],
                h_prev=normal(3, 2),
                w_ru=normal(6, 4),
                w_c=normal(6, 2),
                b_ru=normal(4),
                b_c=normal(2),
            ),
        ],
        CUBE,
    ),
    "bilinear": (resizes("ResizeBilinear"), IMAGE),
    "bilinear bytes": (
        lambda x: tf.image.resize(x, [5, 11]),
        (uniform(1, 4, 6, 3) * 255).astype(np.uint8),
    ),
    "nearest": (resizes("ResizeNearestNeighbor"), IMAGE),
    "bicubic": (resizes("ResizeBicubic"), IMAGE),
    "area": (resizes("ResizeArea", [(False, False), (True, False)]), IMAGE),
    "antialiased": (
        lambda x: [
            tf.image.resize(x, [4, 11], method, antialias=True)
            for method in (
                "bilinear",
                "bicubic",
                "lanczos3",
                "lanczos5",
                "gaussian",
                "mitchellcubic",
            )
        ],
        IMAGE,
    ),
    "crops": (
        lambda x, boxes: [
            tf.image.crop_and_resize(x, boxes, np.arange(12) % 2, size, method, -3)
            for size in ([3, 4], [1, 2])
            for method in ("bilinear", "nearest")
        ],
        IMAGE,
        BOXES,
    ),
    "suppression": (
        lambda b, s: [
            raw.NonMaxSuppression(boxes=b, scores=s, max_output_size=2),
            tf.image.non_max_suppression(b, s, 9, 0.4, 0.3),
            *raw.NonMaxSuppressionV4(
                boxes=b,
                scores=s,
                max_output_size=10,
                iou_threshold=0.4,
                score_threshold=0.2,
                pad_to_max_output_size=True,
            ),
            *tf.image.non_max_suppression_with_scores(b, s, 9),
        ],
        BOXES,
        SCORES,
    ),
    "suppression by class": (
        lambda b, s: (
            combined(b[:, :, :1], s) + combined(b, s, clip_boxes=False, pad_per_class=True)
        ),
        np.stack([np.stack([np.roll(BOXES, i + j, 0) for i in range(3)], 1) for j in range(2)]),
        uniform(2, 12, 3),
    ),
    "suppression of no boxes": (
        lambda b: combined(b[None, :, None], b[None]),
        np.zeros((0, 4), np.float32),
    ),
    "fourier": (
        lambda x: [
            *parts(z := tf.signal.rfft(x, [6])),
            tf.signal.irfft(z * tf.math.conj(z)),
            tf.abs(z + z),
            *parts(tf.signal.ifft2d(tf.signal.fft(tf.complex(x, -x * x)))),
            tf.signal.irfft2d(tf.signal.rfft2d(x)[:, :, :2], [3, 2]),
            tf.math.angle(tf.cast(x, "complex64")),
        ],
        CUBE,
    ),
    "stateless random": (
        lambda x, seed: [
            tf.random.stateless_uniform(tf.shape(x), seed),
            tf.random.stateless_normal([7], tf.cast(seed, "int64") * 2**33),
            raw.StatelessRandomUniform(shape=[2], seed=seed),
        ],
        X[:, :3],
        ints([5, -9]),
    ),
    "dequantize": (
        lambda x: [
            x
            + raw.Dequantize(
                input=tf.constant(np.array(levels, dtype[1:]), dtype),
                min_range=-0.37,
                max_range=1.9,
                mode=mode,
                narrow_range=narrow,
            )
            for levels, dtype in (([0, 3, 128, 255], "quint8"), ([-128, -1, 5, 127], "qint8"))
            for mode, narrow in (("MIN_COMBINED", False), ("MIN_FIRST", False), ("SCALED", True))
        ],
        X,
    ),
    "padded conv": (
        lambda x: [
            op(
                input=x,
                paddings=[[0, 0], [1, 2], [2, 0], [0, 0]],
                filter=normal(3, 2, 4, 5),
                strides=[1, 2, 1, 1],
                padding="SAME",
                **options,
            )
            for op, options in (
                (raw.FusedPadConv2D, {"mode": "REFLECT"}),
                (raw.FusedResizeAndPadConv2D, {"mode": "SYMMETRIC", "size": [12, 5]}),
            )
        ],
        # TensorFlow's kernel gives a small batch the first image's result throughout.
        IMAGE[:1],
    ),
    "geometry": (
        lambda x, i: [
            tf.linalg.cross(x, x * x),
            raw.ConjugateTranspose(x=x, perm=[1, 0]),
            tf.unravel_index(i, [2, 3, 4]),
            tf.unravel_index(i[0], [5, 6]),
            raw.ToBool(input=x),
        ],
        X[:, :3],
        ints([23, 0, 7]),
    ),
    "no segments": (lambda x: tf.math.segment_sum(x[:0], ints([])), X),
    "complex arithmetic": (
        lambda x: [
            *parts((z := tf.complex(x, x * x)) / (1 - z)),
            *parts(tf.reduce_mean(tf.exp(-z), 0)),
            tf.signal.dct(x),
            raw.Cast(x=z, DstT="float32", Truncate=True),
        ],
        X,
    ),
    "stft": (lambda x: tf.abs(tf.signal.stft(x, 20, 8, pad_end=True)), normal(2, 70)),
    "audio": (
        lambda x: [
            raw.AudioSpectrogram(input=x, window_size=100, stride=60),
            raw.Mfcc(
                spectrogram=raw.AudioSpectrogram(
                    input=x, window_size=200, stride=80, magnitude_squared=True
                ),
                sample_rate=16000,
                filterbank_channel_count=20,
            ),
        ],
        normal(400, 2),
    ),
}
