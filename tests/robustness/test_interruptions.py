"""Ctrl-C ends any long work soon, and neither it nor a full disk leaves or harms a file."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_support import parse_model
from robustness_support import EXAMPLES, X, Y, onnx_model

import tensorkiln as tk
from benchmarks import scaling
from tensorkiln.tools.child import Child, Crash

resource = pytest.importorskip("resource", reason="needs POSIX signals and limits")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextlib.contextmanager
def interrupted_after(seconds):
    """Times are the processor's, which other processes do not stretch."""
    # Python drops an interrupt that lands in a collector's callback, and JAX installs one.
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
        gc.callbacks.extend(callbacks)
    assert time.process_time() - start < seconds + 1.5


def loop(count, x, step, y):
    """In ONNX's text. `step` computes `next` from `now`."""
    header = f"(int64 i{y}, bool on{y}, float[n, n] now{y}) => (on{y}, next{y})"
    step = (
        step.replace("now", f"now{y}").replace("next", f"next{y}") if "Loop" not in step else step
    )
    return f"{y} = Loop({count}, go, {x}) <body = body{y} {header} {{ {step} }}>"


INNER = loop("few", "nowy", "next = Sin(now)", "z") + " nexty = Neg(z)"


@pytest.mark.parametrize(
    ("step", "side", "backend"),
    [
        ("next = Sin(now)", 1, "cpu"),
        ("next = Sin(now)", 1, "reference"),
        ("p = MatMul(now, now) next = Tanh(p)", 600, "cpu"),
        (INNER, 40, "cpu"),
    ],
    ids=["quick rounds", "on the host", "slow rounds", "short inner loops"],
)
def test_ctrl_c_ends_a_loop_that_never_would(step, side, backend):
    inputs = "float[n, n] x, int64 many, int64 few, bool go"
    model = parse_model(f"g ({inputs}) => (y) {{ {loop('many', 'x', step, 'y')} }}")
    program, x = tk.compile(model, backend=backend, threads=2), np.eye(side, dtype=np.float32)
    assert backend == "reference" or program.host_ops == []
    with interrupted_after(0.1):
        program(x, 2**62, 4000, True)
    expected = tk.compile(model, backend="reference")(x, 2, 3, True)
    np.testing.assert_allclose(program(x, 2, 3, True), expected, atol=1e-5)


@pytest.mark.parametrize("seconds", [0.02, 0.15, 0.4])
def test_ctrl_c_ends_a_compile_and_spoils_no_other(tmp_path, monkeypatch, seconds):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KILN_CACHE_SIZE")
    tk.compile(onnx_model(), threads=1)
    model, before = scaling.model_of(scaling.unrolled_recurrence, 600), contents(tmp_path)
    with interrupted_after(seconds):
        tk.compile(model)
    assert contents(tmp_path) == before
    np.testing.assert_allclose(tk.compile(onnx_model(), threads=2)(X), Y, atol=1e-6)


SIGNALLING = """
import os, signal, sys
from tensorkiln import cli, progress

signal.signal(signal.SIGINT, signal.default_int_handler)
number, report = int(sys.argv.pop(1)), progress.report

def signal_once_written(stage, share=None):
    if stage == "Checking":
        os.kill(os.getpid(), number)
    report(stage, share)

progress.report = signal_once_written
cli.main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_command_and_keeps_the_old_file(tmp_path, number):
    (tmp_path / "out.onnx").write_text("old")
    arguments = [str(int(number)), "convert", EXAMPLES / "shapes.onnx", "-o", "out.onnx"]
    command = [sys.executable, "-c", SIGNALLING, *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (128 + number, "")
    assert "Traceback" not in done.stderr
    assert contents(tmp_path) == {tmp_path / "out.onnx": b"old"}


def test_a_child_leaves_ctrl_c_to_its_parent_who_ends_it():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with contextlib.closing(Child()) as child:
            os.kill(child.call(os.getpid), signal.SIGINT)
            assert child.call(abs, -1) == 1
            start = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                child.call(time.sleep, 100)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert time.monotonic() - start < 50


def test_a_child_that_dies_is_told_of():
    with contextlib.closing(Child()) as child, pytest.raises(Crash):
        child.call(os._exit, 1)


@contextlib.contextmanager
def room_for(count):
    """A write past this many bytes of any file fails, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def model(kiln):
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    made = parse_model("g (float[8, 64] x) => (y) { z = MatMul(x, w) y = Erf(z) }")
    made.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(made, "m.onnx")
    os.mkdir("samples")
    np.savez("samples/a.npz", x=weights[:8])
    return "m.onnx"


WRITING = {
    "run -i samples/a.npz -o out.npz": "out.npz",
    "run -i samples/a.npz -o out.npy": "out.npy",
    "convert -o out.onnx": "out.onnx",
    "convert -o out.mlir --no-check": "out.mlir",
    "convert -o out.tflite --no-check": "out.tflite",
    "convert -o out.tflite --no-check --target micro --split": "out.",
    "quantize -o out.onnx --calibration samples --report r.json --save-statistics s.json": "",
    "compile -o out.o": "out.o",
    "compile -o out.o --weights-file": "out.o",
}


@pytest.mark.parametrize("line", WRITING)
def test_a_full_disk(kiln, tmp_path, model, line):
    inputs = contents(tmp_path)
    assert kiln(line, model).code == 0
    sizes = {path: len(data) for path, data in contents(tmp_path).items() if path not in inputs}
    for path in sizes:
        path.write_text("/* Generated by tensorkiln, long ago. */")
    before = contents(tmp_path)
    # The disk fills up at the start, and at the last byte of the largest file.
    for count in (1, max(sizes.values()) - 1):
        with room_for(count):
            code, out, err = kiln(line, model)
        assert (code, out) == (1, "")
        assert f"error: cannot write {WRITING[line]}" in err
        assert contents(tmp_path) == before


def test_a_full_disk_does_not_stop_a_compile_or_harm_the_cache(tmp_path, monkeypatch, model):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KILN_CACHE_SIZE")
    tk.compile(onnx_model())
    before, x = contents(tmp_path), np.load("samples/a.npz")["x"]
    expected = tk.compile(model, backend="reference")(x)
    with room_for(100):
        np.testing.assert_allclose(tk.compile(model)(x), expected, atol=1e-4)
    assert contents(tmp_path) == before
    # Now there is room for the small entries, which point to a large one.
    for _ in range(2):
        with room_for(5000):
            np.testing.assert_allclose(tk.compile(model)(x), expected, atol=1e-4)
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_behind_standard_output():
    command = [sys.executable, "-m", "tensorkiln", "cache", "--json"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr == "error: cannot write the output: No space left on device\n"


def test_a_reader_that_has_gone_gets_no_traceback(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "tensorkiln", "cache"]
    with open(writing, "w") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
