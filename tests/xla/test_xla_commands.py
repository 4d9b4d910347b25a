"""`--backend` and `--replicas`."""

import numpy as np
import pytest
from xla_support import assert_close, normal, traced

import tensorkiln as tk
from tensorkiln import array as xp

W, X = normal(6, 4), normal(5, 6)


@pytest.fixture
def kiln(kiln, tmp_path):
    tk.save(traced(lambda x: xp.tanh(x @ W), X, x=("batch", 6)), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=X)
    return kiln


@pytest.mark.parametrize("flags", ["--backend xla", "--replicas 4 --shape x=5x6"])
def test_run(kiln, flags):
    assert kiln(f"run model.onnx -i in.npz -o out.npy --json {flags}").json["host_ops"] == []
    assert_close(np.load("out.npy"), np.tanh(X @ W))


def test_bench(kiln):
    command = "bench model.onnx -i in.npz --backend xla --replicas 2 --seconds 0 --profile"
    report = kiln(command, "--json").json
    assert (report["backend"], report["replicas"], report["share_of_peak"]) == ("xla", 2, None)
    assert report["gflops"] > 0
    assert "xla, replicas: 2" in kiln(command).out


def test_replicas_need_xla_and_devices(kiln):
    code, _, message = kiln("run model.onnx -i in.npz --backend cpu --replicas 2")
    assert (code, "needs --backend xla" in message) == (2, True)
    code, _, message = kiln("run model.onnx -i in.npz --replicas 5")
    assert (code, "5 devices, but JAX has 4" in message) == (1, True)
