"""The `kiln` command, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_support import assert_same, make_model, normal, op_model, parse_model, run_ort
from PIL import Image

from tensorkiln import pipeline, progress
from tensorkiln.cli import display
from tensorkiln.cli.options import parse_shapes
from tensorkiln.ir.traverse import copy_module
from tensorkiln.tools.compare import compare
from tensorkiln.tools.files import read_npz, write_outputs

ROOT = Path(__file__).parents[2]
SHAPES, TRIANGLE = ROOT / "examples/shapes.onnx", ROOT / "examples/triangle.png"
X = normal(2, 3)


@pytest.fixture
def kiln(kiln):
    """Its folder holds sub.onnx and its inputs."""
    onnx.save(parse_model("g (float[n, 3] a, float[3] b) => (y) { y = Sub(a, b) }"), "sub.onnx")
    np.savez("in.npz", a=X, b=X[0])
    return kiln


def test_run_writes_outputs_and_reports_them(kiln):
    report = kiln("run sub.onnx --input in.npz --output out.npz --json").json
    assert_same([np.load("out.npz")["y"]], [X - X[0]])
    assert report["host_ops"] == []
    assert report["outputs"][0]["values"] == (X - X[0]).tolist()
    assert kiln("run sub.onnx -i in.npz --backend reference").out.startswith(
        "y  float32[2, 3]  0 0"
    )


def test_inputs_come_in_several_forms(kiln):
    np.save("lr=3.npy", np.asfortranarray(X, ">f8"))
    np.savez_compressed("unnamed.npz", X, X[0])
    for inputs in ("-i a=lr=3.npy -i b=in.npz", "-i unnamed.npz"):
        assert kiln(f"run sub.onnx {inputs} -o y.npy --backend reference").code == 0
        assert_same([np.load("y.npy")], [X - X[0]])


def test_any_name_survives_an_npz_file(kiln):
    names = [
        "file",
        "allow_pickle",
        "a",
        "a.npy",
        "/b/../c:0",
        "d\\e",
        "f=g",
        "\N{SNOWMAN} h",
        "i/",
    ]
    arrays = {name: normal(2, seed=seed) for seed, name in enumerate(names)}
    nodes = [helper.make_node("Neg", [name], [f"{name}'"]) for name in names]
    onnx.save(make_model(nodes, arrays, [f"{name}'" for name in names])[0], "odd.onnx")
    write_outputs(Path("odd.npz"), arrays)
    assert np.load("odd.npz").files == names
    assert kiln("run odd.onnx -i odd.npz -o out.npz --backend reference").code == 0
    assert_same([np.load("out.npz")[f"{name}'"] for name in names], [-a for a in arrays.values()])


def test_bfloat16_is_read_as_numpy_saves_it_and_written_as_float32(kiln):
    x = X.astype(ml_dtypes.bfloat16)
    onnx.save(op_model("Neg", x)[0], "half.onnx")
    np.save("x.npy", x)
    assert kiln("run half.onnx -i x.npy -o out.npz --backend reference").code == 0
    assert_same(list(read_npz(Path("out.npz")).values()), [-x.astype(np.float32)])


PIXELS = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)


def through_identity(kiln, declared, options="", image="photo.png"):
    onnx.save(parse_model(f"g ({declared} x) => (y) {{ y = Identity(x) }}"), "same.onnx")
    outcome = kiln(f"run same.onnx -i x={image} -o y.npy --backend reference {options}")
    assert outcome.code == 0 and "is read as" in outcome.err
    return np.load("y.npy")


@pytest.mark.parametrize(
    ("declared", "options", "expected"),
    [
        ("float[n, 3, h, w]", "", PIXELS.transpose(2, 0, 1)[None] / 255),
        ("float[1, 5, 6, 3]", "--white 255 --bgr", PIXELS[None, ..., ::-1]),
        ("float[5, 6, 3]", "--mean 0.1,0.2,0.3 --std 2", (PIXELS / 255 - [0.1, 0.2, 0.3]) / 2),
        ("uint8[h, w, 3]", "", PIXELS),
        ("int8[h, w, 3]", "", PIXELS.astype(int) - 128),
    ],
)
def test_images_take_the_inputs_layout(kiln, declared, options, expected):
    Image.fromarray(PIXELS).save("photo.png")
    np.testing.assert_allclose(through_identity(kiln, declared, options), expected, atol=1e-5)


def test_images_are_read_as_a_viewer_shows_them(kiln):
    grey, exif = PIXELS[..., 0], Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save("turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(grey).convert("P").save("palette.gif")
    Image.fromarray(np.dstack([0 * grey, 255 - grey])).save("ink.png")
    for image in ("turned.png", "deep.png", "palette.gif", "ink.png"):
        assert np.array_equal(through_identity(kiln, "uint8[h, w]", image=image), grey)
    assert through_identity(kiln, "float[1, 3, 8, 9]", image="deep.png").shape == (1, 3, 8, 9)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "absent.onnx: no such file"),
        ("run in.npz", "in.npz"),
        ("run sub.onnx", "give the inputs with --input"),
        ("run sub.onnx -i absent.npz", "absent.npz: No such file"),
        ("run sub.onnx -i cut.npz", "cannot read the input cut.npz"),
        ("run sub.onnx -i objects.npz", "cannot read the input objects.npz"),
        ("run sub.onnx -i a=sub.onnx", "not an .npz file, an .npy file or an image"),
        ("run sub.onnx -i a=spoilt.png", "cannot read the input spoilt.png"),
        ("run sub.onnx -i in.npz --mean 0.5", "are for images, and no input is one"),
        ("run list.onnx -i x.npy", "'xs' is a sequence"),
        ("check list.onnx", "'xs' is a sequence"),
        ("run sub.onnx -i c=x.npy", "no input 'c'; the inputs are 'a', 'b'"),
        ("run sub.onnx -i x.npy", "say which input x.npy is for"),
        ("run sub.onnx -i a=x.npy", "no value was given for 'b'"),
        ("run sub.onnx -i a=x.npy -i in.npz", "'a' is given twice"),
        ("run sub.onnx -i a=x.npy -i b=x.npy -o out.npz", "'b' must have the shape [3]"),
        ("run sub.onnx -i in.npz --shape a=4x3", "'a' must have the shape [4, 3]"),
        ("run sub.onnx -i in.npz -o nowhere/out.npz", "there is no folder nowhere"),
        ("run sub.onnx -i in.npz -o sub.onnx", "must end in .npz or .npy"),
        ("run sub.onnx --plugin absent.py", "plugin absent.py: no such file"),
        ("run sub.onnx --plugin bad.py", "bad.py, line 2: NameError"),
        ("convert sub.onnx -o out.pb", "must end in .onnx or .tflite"),
        ("convert sub.onnx -o out.tflite --opset 17", "--opset) is for .onnx"),
        ("convert sub.onnx -o out.onnx --channels-last", "--channels-last) is for .tflite"),
        ("convert sub.onnx -o out.tflite --split", "--split needs a --target"),
        ("inspect sub.onnx --target tpu", "not one of gpu, litert, micro, xnnpack"),
        ("inspect sub.onnx --signature first", "ONNX has none"),
        ("convert sub.onnx -o out.onnx --opset 999", "999"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_file(kiln, line, message):
    np.save("x.npy", X)
    np.savez("objects.npz", a=np.array([None]))
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:200])
    # A download that stopped in a file that was given its full length beforehand.
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300), np.uint8)).save("a.png")
    Path("spoilt.png").write_bytes(Path("a.png").read_bytes()[:100].ljust(90_000, b"\0"))
    onnx.save(parse_model("g (seq(float[3]) xs) => (y) { y = SequenceLength(xs) }"), "list.onnx")
    Path("bad.py").write_text("pass\noops\n")
    before = set(Path().iterdir())
    code, out, err = kiln(line)
    assert (code, out, err.count("\n")) == (1, "", 0) and message in err
    assert set(Path().iterdir()) - {Path("__pycache__")} == before


@pytest.mark.parametrize(
    "options",
    ["--shape 1x3", "--shape a=1xx3", "--shape a=2.5", "--threads 0", "--std 0", "--mean a", "-z"],
)
def test_bad_usage_exits_with_two(kiln, options):
    assert kiln(f"run sub.onnx {options}").code == 2


def test_shapes_may_be_spelled_as_people_do():
    for text in ("1x3x?", "1X3X-1", "1,3,?", "[1, 3, -1]", "(1, 3, ?,)", "1 x 3 x ?", "1*3*?"):
        assert parse_shapes([f"a=b:0={text}"]) == {"a=b:0": (1, 3, None)}
    assert parse_shapes(["a=batchx8", "b=max_len,", "c="]) == {
        "a": ("batch", 8),
        "b": ("max_len",),
        "c": (),
    }


def test_a_plugin_defines_unknown_ops(kiln):
    model, _ = op_model("Affine", X, opset=7, alpha=2.0, beta=1.0)
    onnx.save(model, "old.onnx")
    np.save("x.npy", X)
    assert "Affine" in kiln("run old.onnx -i never-read.npy").err
    assert (
        kiln("run old.onnx -i x.npy -o y.npy --plugin", ROOT / "examples/legacy_ops.py").code == 0
    )
    assert_same([np.load("y.npy")], [X * 2 + 1])


def test_images_that_share_a_batch_need_one_size(kiln):
    onnx.save(parse_model("g (float[2, 3, h, w] x) => (y) { y = Neg(x) }"), "pairs.onnx")
    Path("photos").mkdir()
    for height in (4, 5):
        Image.fromarray(PIXELS[:height]).save(f"photos/{height}.png")
    line = "quantize pairs.onnx -o small.onnx --calibration photos"
    assert "differ in size: give one size with --size" in kiln(line).err
    assert kiln(f"{line} --size 8").code == 0


def test_calibration_skips_labels_among_photos_and_a_picture_among_arrays(kiln):
    for folder in ("photos", "arrays"):
        Path(folder).mkdir()
        Image.fromarray(PIXELS).save(f"{folder}/a.png")
    np.save("photos/labels.npy", [2])
    np.savez("photos/more.npz", image=normal(1, 1, 32, 32))
    np.savez("arrays/in.npz", a=X, b=X[0])
    for model, folder, stray, used in [
        (SHAPES, "photos", "labels.npy", 2),
        ("sub.onnx", "arrays", "a.png", 1),
    ]:
        outcome = kiln(f"quantize -o q.onnx --no-refine --json --calibration {folder}", model)
        assert outcome.json["calibration_files"] == used
        assert f"Skipped {Path(folder, stray)}:" in outcome.err


def test_a_model_that_is_quantized_in_place_is_measured_first(kiln):
    Path("m.onnx").write_bytes(SHAPES.read_bytes())
    report = kiln("quantize m.onnx -o m.onnx --mode float16 --json").json
    assert report["source_bytes"] == SHAPES.stat().st_size > report["bytes"]


def test_convert_checks_what_it_writes(kiln):
    report = kiln("convert --json --opset 17 -o out.onnx", SHAPES).json
    assert report["checked"] and report["error"] < 1e-5
    onnx.checker.check_model("out.onnx", full_check=True)
    feeds = {"image": normal(3, 1, 32, 32)}
    assert_same(run_ort("out.onnx", feeds), run_ort(SHAPES, feeds))


def test_convert_keeps_the_old_file_if_the_new_one_is_wrong(kiln, monkeypatch):
    wrong = parse_model("g (float[n, 3] a, float[3] b) => (y) { y = Add(a, b) }")
    module = pipeline.load(wrong)._module
    monkeypatch.setattr(pipeline.saving, "for_export", lambda *_: copy_module(module))
    Path("out.onnx").write_text("precious")
    outcome = kiln("convert sub.onnx -o out.onnx")
    assert outcome.code == 1 and "the output 'y' differs" in outcome.err
    assert Path("out.onnx").read_text() == "precious"
    assert "not checked" in kiln("convert sub.onnx -o out.onnx --no-check").out


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("(float[?, ?] x, float[1, ?, 1] s) => (y) { z = Transpose(x) y = MatMul(z, s) }", ""),
        ("(float[n] x) => (y) <int64[1] s = {7}> { y = Reshape(x, s) }", "refuses made-up"),
        ("(float[9] x) => (y) { y = RandomNormalLike(x) }", "draws random numbers"),
    ],
)
def test_convert_looks_for_inputs_and_warns_if_it_cannot_check(kiln, text, warning):
    onnx.save(parse_model(f"g {text}"), "hard.onnx")
    outcome = kiln("convert hard.onnx -o out.onnx --json")
    assert outcome.json["checked"] == (not warning) and warning in outcome.err


def test_what_agreeing_means():
    def problem(actual, expected):
        return compare({"y": np.array(actual)}, {"y": np.array(expected)}, 1e-3).problem

    assert problem([100.05, 0.05, np.nan, np.inf], [100, 0, np.nan, np.inf]) is None
    assert "by 0.002" in problem([100, 0.2], [100.0, 0])
    for actual, expected in [([np.nan], [1.0]), ([1.0], [np.nan]), ([10**6], [10**6 + 1])]:
        assert "differs" in problem(actual, expected)
    assert "int64[1], not float64[1]" in problem([1], [1.0])


def test_bench_reports_latency_kernels_and_peers(kiln):
    options = "--seconds 0.01 --threads 1 --shape image=2x1x32x32 --profile"
    report = kiln(f"bench --json --against onnxruntime {options}", SHAPES).json
    assert report["inputs"] == {"image": [2, 1, 32, 32]}
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p90_ms"]
    assert report["share_of_peak"] == pytest.approx(report["gflops"] / report["peak_gflops"])
    assert sum(kernel["share"] for kernel in report["kernels"]) == pytest.approx(1)
    assert any("Conv" in kernel["layer"] and kernel["gflops"] for kernel in report["kernels"])
    peer = report["peers"]["onnxruntime"]
    assert peer["ratio"] == pytest.approx(peer["median_ms"] / report["median_ms"])
    assert peer["disagreement"] is None


def test_a_profile_shows_host_ops(kiln):
    onnx.save(parse_model("g (float[n] x) => (y) { a = NonZero(x) y = Neg(a) }"), "host.onnx")
    out = kiln("bench host.onnx --seconds 0 --profile").out
    assert "latency" in out and any(
        "host" in line and "NonZero" in line for line in out.split("\n")
    )


def test_cache_shows_and_clears(kiln, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", "store")
    monkeypatch.setenv("KILN_CACHE_SIZE", "5MB")
    kiln("run sub.onnx -i in.npz")
    full = kiln("cache --json").json
    assert full["bytes"] == sum(path.stat().st_size for path in Path("store").iterdir()) > 0
    assert "5.0 MB" in kiln("cache").out
    cleared = kiln("cache clear --json").json
    assert (cleared["entries"], cleared["freed_bytes"]) == (0, full["bytes"])


@pytest.mark.parametrize("terminal", [False, True])
def test_long_work_shows_progress_on_standard_error(terminal, monkeypatch, capsys):
    monkeypatch.setattr(display, "_QUIET_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with display.showing_progress():
        progress.report("Reading")
        progress.report("Compiling", 0.5)
    out, err = capsys.readouterr()
    assert out == "" and "Compiling" in err


def test_the_example_runs_with_an_empty_path():
    command = [sys.executable, "-m", "tensorkiln", "run", SHAPES, "-i", TRIANGLE, "--json"]
    report = json.loads(subprocess.check_output(command, env={"PATH": "", "KILN_CACHE_SIZE": "0"}))
    assert report["outputs"][0]["argmax"] == [0, 2]


def test_the_benchmark_times_a_folder(kiln):
    Path("in.npz").rename("sub.npz")
    options = ["--folder", Path.cwd(), "--json", Path.cwd() / "results.json", "--threads", "1"]
    command = [sys.executable, "-m", "benchmarks", *options, "--seconds", "0.01", "--rounds", "2"]
    assert "geometric mean" in subprocess.check_output(command, cwd=ROOT, text=True)
    (row,) = json.loads(Path("results.json").read_text())["folder"]
    ours = row["seconds"].pop("tensorkiln")
    assert row["ratio"] == min(row["seconds"].values()) / ours and row["problem"] is None
