"""Each rule against PyTorch itself. A family of expressions is exported as one program."""
# ruff: noqa: E501

import pytest

import tensorkiln as tk

# x, y: float [3, 4]; i, j: int64 and int32 [3, 4]; u: uint8; m: bool; k: indices below 3;
# im: [2, 4, 7, 6]; vol: [1, 2, 4, 5, 3]; q: [2, 4, 5, 6]; w: [6, 2, 3, 3].
FAMILIES = {
    "unary": """x.abs().log2(); x.abs().log10(); x.rsqrt(); i.sqrt(); (x * 3).trunc(); (x * 3).round()
        x.sign(); i.floor(); x.erfc(); x.exp2(); i.reciprocal(); (x / 0).isinf(); x.log().isnan()
        x.round(decimals=1); ~m; ~i; x.logical_not(); x.signbit(); (i * 50.5).to(torch.int8)
        x.view(torch.int32); x.asinh(); x.expm1()""",
    "promotion": """i + 0.5; i / j; u + j; u - 1; m + m; m * m; m + 1; j + torch.tensor(2); i == 1.0
        x * torch.tensor(2.0, dtype=torch.float64); (x.half() * 0.1).float(); i < x; 2 ** x; 1 - x
        i ** 2; torch.add(x, i, alpha=3); torch.where(m, i, 0.5); torch.cat([i, x]); i.clamp(0.5, 2)
        m.sum(); u.cumsum(1); x.clamp(y, y + 1); x.masked_fill(m, 2); torch.maximum(i, x)""",
    "division": """i // j; i % j; i.fmod(j); x // y; x % y; torch.div(i, j, rounding_mode="trunc")
        torch.div(x, 0.3, rounding_mode="trunc"); torch.atan2(x, y); i & 5; i ^ j; i << 2; u >> 1
        x.copysign(y); x.hypot(y); x.log().fmax(y); m.logical_xor(i)""",
    "activations": """F.relu6(x * 5); F.leaky_relu(x); F.silu(x); F.mish(x); F.hardswish(x * 3); F.elu(x)
        F.selu(x); F.celu(x, 2); F.softplus(x, 2, 1); F.gelu(x); F.gelu(x, approximate="tanh")
        F.hardsigmoid(x); x.softmax(0); x.log_softmax(-1); F.prelu(im, x[0]); F.glu(x); F.logsigmoid(x)""",
    "views": """x.T; x[1:, ::2]; x[-1]; x[:, -9:9]; x[2:1]; x.flip(0, 1); x.repeat(2, 1, 2); x.split(3, 1)
        x[None].expand(2, -1, -1); im.flatten(1, 2); x.unbind(0); x.diagonal(1); x.diagonal(-1, 1, 0)
        im.unfold(2, 3, 2); x.T.as_strided((2, 2), (1, 3), 1); x.roll(1, 1); x.tril(); x[:1].squeeze()
        torch.stack([x, y], -1); F.pixel_shuffle(im, 2); x.slice_scatter(y[:, :2], 1, 0, 4, 2)
        x.select_scatter(y[0], 0, -2); x.diagonal_scatter(y[:, 0]); F.pad(x, (1, -1, 2, 0), value=3)
        F.pad(im, (2, 1, 0, 3), "reflect"); F.pad(im, (2, -1, 1, 3), "replicate")
        F.pad(im, (1, 1, 2, 0), "circular"); F.unfold(im, 3, 1, 1, 2)
        F.fold(im.flatten(2), (8, 7), 2); x.as_strided_scatter(y[0], (4,), (2,), 1); x[:0].view(4, 0)""",
    "creation": """torch.arange(5) + x[0, 0]; torch.arange(0.5, 2, 0.4); torch.arange(7, 0, -2); torch.eye(3)
        torch.full((2,), 7); torch.ones_like(m); x.new_zeros(2, 0); torch.linspace(0, 1, 5)
        torch.randperm(6).sort()[0]; torch.rand(9) < 1; F.dropout(x, 1.0); F.one_hot(k, 3)""",
    "reductions": """x.sum(); x.mean((0, 1), True); x.prod(1); x.amax(0); x.max(1); x.min(); m.any(0); m.all()
        x.argmax(); i.argmin(1, True); x.var(1); x.std(correction=0); torch.var_mean(x, 0); x.norm(3, 1)
        x.logsumexp(1); x.cumprod(0); x.cummax(1); x.topk(2); i.sort(stable=True, descending=True)
        torch.cdist(x, y, 1); torch.pdist(x); F.normalize(x); x[0, 0].sum(0); torch.bucketize(x, y[0].sort()[0])
        F.cross_entropy(x, k[:, 0])""",
    "indexing": """x[k]; im[:, k, :, k]; im[:, k, k[0]]; x[m]; x.gather(0, k); x.index_select(1, k[0]); m.nonzero()
        F.embedding(k, x); x.scatter(0, k[:1], y); x.scatter(0, k, 2.0); x.scatter_add(0, k, y)
        x.scatter_reduce(0, k, y, "mean", include_self=False); x.scatter_reduce(0, k, y, "amax")
        x.index_put((k[0],), y[0], True); x.index_put((m,), y[0, 0]); x.index_add(1, k[0], y)
        x.masked_scatter(m, y); x.masked_select(m); F.embedding_bag(k, x); F.embedding_bag(k, x, mode="max", padding_idx=1)""",
    "products": """x @ y.T; im @ q[:, :, :, :].mT; x @ y[0]; x[0] @ y[0]; F.linear(im, q[0, 0], q[0, 0, :, 0])
        torch.addmm(x[:, :3], x, y.T, beta=0.5, alpha=2); torch.einsum("ab,cb->ca", x, y)
        attend(q, im, im); attend(q, im, im, is_causal=True, scale=0.3); attend(q, im, im, im[0, 0, :, :5].T > 1)
        attend(q, im[:, :2], im[:, 2:], im[0, :, :, :5].mT, enable_gqa=True); attend(x, y, y)
        F.bilinear(x, y, q[0, :, :4, :4], x[0])""",
    "convolution": """F.conv2d(im, w, w[:, 0, 0, 0], 2, 1, groups=2); F.conv2d(im[0], w, None, 1, "same", 2, 2)
        F.conv1d(im[:, :2, 0], w[:, :, 0]); F.conv_transpose2d(im, w[:4], None, 2, 1, 1, 2)
        F.conv3d(vol, w[:, :, None])""",
    "pooling": """F.max_pool2d(im, 3, 2, 1); F.max_pool2d(im, 2, ceil_mode=True, return_indices=True)
        F.max_pool2d(im[0], 2, 1, 1, 2, return_indices=True); F.max_pool1d(x, 3, 2, 1); F.max_pool3d(vol, 2)
        F.avg_pool2d(im, 3, 2, 1, True); F.avg_pool2d(im, 3, 3, 1, True, False); F.avg_pool1d(x, 2)
        F.avg_pool3d(vol, 2, divisor_override=3); F.adaptive_avg_pool2d(im, 1); F.adaptive_avg_pool2d(im, (3, 4))
        F.adaptive_avg_pool2d(im, (7, 2)); F.adaptive_max_pool2d(im, (2, 4)); F.adaptive_avg_pool1d(x, 7)""",
    "norms": """F.layer_norm(im, (7, 6), im[0, 0], im[1, 1]); F.layer_norm(x, (4,)); F.rms_norm(x, (4,), y[0])
        F.group_norm(im, 2, x[0], y[0]); F.instance_norm(im, weight=x[0]); torch.native_layer_norm(x, (4,), None, None, 0.1)
        F.batch_norm(im, x[0], x[1].abs(), y[0], y[1]); F.batch_norm(im, None, None, y[0], training=True)
        F.instance_norm(im, x[0].clone(), x[1].abs())""",
    "images": """F.interpolate(im, scale_factor=2); F.interpolate(im, (9, 4)); F.interpolate(im, scale_factor=1.7)
        F.interpolate(im, (9, 4), mode="nearest-exact"); F.interpolate(im, scale_factor=1.7, mode="bilinear")
        F.interpolate(im, (9, 1), mode="bilinear", align_corners=True); F.interpolate(im, (3, 11), mode="bicubic")
        F.interpolate(im, (3, 4), mode="bilinear", antialias=True); F.interpolate(im, (3, 9), mode="bicubic", antialias=True)
        F.interpolate(vol, scale_factor=2, mode="trilinear"); F.interpolate(im[0], 4, mode="linear")
        F.grid_sample(im, q[..., :2], align_corners=False); F.grid_sample(im, q[..., :2], "bicubic", "reflection", True)""",
    "corners": """torch.linspace(0.5, 7.9, 4, dtype=torch.int32); torch.linspace(2, 9, 1); torch.linspace(-1, 1, 6)
        torch.arange(0.9, 4, 1.5, dtype=torch.int32); (x * 1e30).hypot(y * 1e30); (x / 0).hypot(y.log())
        (x * 0).hypot(y * 0); (-x.abs() / 0) ** -0.5; (x * 200).sum(0, dtype=torch.int8)
        (x * 200).cumsum(1, dtype=torch.int8); F.adaptive_avg_pool2d(im, (0, 2))
        F.avg_pool2d(im.half().abs() * 9000, 4, divisor_override=64); F.interpolate(x[None], scale_factor=41)
        F.interpolate(im, scale_factor=1.1); F.interpolate(im, scale_factor=2.1); F.interpolate(im[0], scale_factor=1.1)
        F.interpolate(im, scale_factor=(1.1, 30.0)); F.interpolate(im, scale_factor=1.1, mode="bicubic", antialias=True)
        F.max_pool2d(im.log(), 2, 2, 1, return_indices=True)""",
    "fourier": """torch.fft.rfft(im).abs(); torch.view_as_real(torch.fft.fft2(x, norm="ortho")); torch.fft.rfft2(im).real
        torch.fft.irfft2(torch.fft.rfft2(im) * 2j, (7, 6)); torch.fft.ifft(torch.polar(x, y) + 1).imag""",
}


def operands(torch):
    torch.manual_seed(0)
    shapes = {"x": (3, 4), "y": (3, 4), "im": (2, 4, 7, 6), "vol": (1, 2, 4, 5, 3)}
    shapes |= {"q": (2, 4, 5, 6), "w": (6, 2, 3, 3)}
    named = {name: torch.randn(shape) for name, shape in shapes.items()}
    i, k = torch.randint(-9, 9, (3, 4)), torch.randint(0, 3, (3, 4))
    return named | {"i": i, "j": (k * 4 - 3).int(), "u": k.byte(), "m": i > 0, "k": k}


def expressions(text):
    return [part.strip() for line in text.splitlines() for part in line.split(";")]


def evaluate(torch, sources, named):
    functional = torch.nn.functional
    scope = {"torch": torch, "F": functional, "attend": functional.scaled_dot_product_attention}
    return {f"e{at}": eval(source, scope | named) for at, source in enumerate(sources)}


@pytest.mark.parametrize("family", FAMILIES)
def test_ops_agree_with_pytorch(torch, export, agree, family):
    named, sources = operands(torch), expressions(FAMILIES[family])
    exported = export(
        lambda *xs: evaluate(torch, sources, dict(zip(named, xs, strict=True))), *named.values()
    )
    program = tk.compile(exported, backend="reference")
    results = program.run(
        {s.name: x.numpy() for s, x in zip(program.inputs, named.values(), strict=True)}
    )
    wrong = {}
    for source, (name, expected) in zip(
        sources, evaluate(torch, sources, named).items(), strict=True
    ):
        try:
            agree([x.copy() for key, x in results.items() if key.split("_")[0] == name], expected)
        except AssertionError as error:
            wrong[source] = str(error)[:120]
    assert not wrong, wrong


def test_every_core_op_has_a_rule_or_a_decomposition(torch):
    from tensorkiln.formats.torch.call import COMPLEX_RULES, rule_for
    from tensorkiln.formats.torch.decompositions import for_export

    table, missing = for_export([]), []
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            known = op in table or rule_for(op) or rule_for(op, COMPLEX_RULES)
            if torch.Tag.core in op.tags and not op._schema.is_mutable and not known:
                missing.append(name)
    assert not missing


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}),
        ("LSTM", {"proj_size": 2}),
        ("GRU", {"batch_first": True}),
        ("RNN", {"bias": False, "nonlinearity": "relu"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_recurrent_layers(torch, agree, kind, options):
    layer, x = getattr(torch.nn, kind)(4, 5, **options).eval(), torch.randn(3, 2, 4)
    graph = tk.load(torch.export.export(layer, (x,)))
    agree(tk.compile(graph, backend="reference")(x.numpy()), layer(x))
    assert ("matmul" in str(graph)) == ("proj_size" in options)
