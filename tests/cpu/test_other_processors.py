"""Real code for processors that this machine may not be: compiled for all, and run for Arm."""

import re
import subprocess
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from library_support import needs
from native_support import assert_agrees, module_of, random_array, tensor, weights

from tensorkiln import ops
from tensorkiln.backends.cpu import jit
from tensorkiln.backends.cpu.abi import Frame
from tensorkiln.backends.cpu.compiler import compile_region
from tensorkiln.backends.cpu.lower import lower
from tensorkiln.backends.cpu.options import Options
from tensorkiln.backends.cpu.target import describe
from tensorkiln.interpret import Interpreter
from tensorkiln.ir.traverse import copy_module
from tensorkiln.ir.types import BF16, F16, F32, F64

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PROCESSORS = {
    "sse2": describe(X86, "x86-64", ""),
    "avx2": describe(X86, "haswell", "+avx,+avx2,+fma,+f16c"),
    "avx512": describe(X86, "znver4", "+avx,+avx512vl,+avx512bf16,+f16c"),
    "neon": describe(ARM, "generic", "+neon"),
    "neon bf16": describe(ARM, "neoverse-v1", "+neon,+bf16"),
}
C_LIBRARY = {"memcpy", "memset", "sinf", "floorf", "rintf"}


def network(b, image, tokens):
    """Something for each kind of kernel."""

    def conv(x, *filters, **attrs):
        pads = [(filters[2] // 2,) * 2] * 2
        y = b.conv(x, b.mul(weights(b, *filters), 0.1), pads=pads, channels_last=True, **attrs)
        return b.maximum(b.add(y, weights(b, filters[0])), 0)

    x = conv(conv(image, 48, 3, 3, 3, strides=(2, 2)), 50, 48, 3, 3)
    x = conv(conv(conv(x, 70, 50, 1, 1), 70, 1, 3, 3, groups=70), 2, 70, 1, 1)
    rows = b.emit(ops.gelu, b.matmul(tokens, b.mul(weights(b, 24, 36), 0.2)), approximate=False)
    mask = b.less_equal(b.along(b.iota(rows.shape[0]), 1, 2), b.along(b.iota(rows.shape[0]), 0, 2))
    mixed = b.emit(
        ops.attention, rows, rows, rows, mask, scale=0.2, fill=-np.inf, nan_to_zero=False
    )
    halves = [b.cast(b.cast(b.cast(tokens, F64), dtype), F32) for dtype in (F16, BF16)]
    waves = b.add(b.emit(ops.sin, tokens), b.floor(b.emit(ops.round_, tokens)))
    return [b.mean(x, [1]), b.softmax(mixed, [1]), b.add(*halves), waves]


def compiled(processor, precision="float32", threads=1):
    module = module_of(network, tensor(1, 90, 83, 3), tensor("n", 24))
    lowered, options = copy_module(module), Options(PROCESSORS[processor], threads, precision)
    lower(lowered, options)
    return module, compile_region(lowered.body, options)


def assembly(monkeypatch, processor, precision):
    listings = []

    def listing(text, target):
        listings.append(jit.machine(target).emit_assembly(llvm.parse_assembly(text)))
        return b""

    monkeypatch.setattr(jit, "assemble", listing)
    compiled(processor, precision, threads=2)
    return "\n".join(listings)


@pytest.mark.parametrize(
    ("processor", "precision", "instruction"),
    [
        ("sse2", "float32", r"mulps\s+%xmm"),
        ("avx2", "float32", r"vfmadd231ps\s+%ymm"),
        ("avx512", "float32", r"vfmadd231ps\s+%zmm"),
        ("avx512", "bf16", r"vdpbf16ps\s+%zmm"),
        ("neon", "float32", r"fmla\s+v\d+\.4s"),
    ],
)
def test_code_is_vectorised_and_needs_only_the_c_library(
    monkeypatch, processor, precision, instruction
):
    text = assembly(monkeypatch, processor, precision)
    assert len(re.findall(instruction, text)) > 50
    called = set(re.findall(r"^\s(?:callq|bl)\s+([\w.]+)", text, re.MULTILINE))
    assert called - set(re.findall(r"^([\w.]+):", text, re.MULTILINE)) <= C_LIBRARY


@pytest.mark.parametrize(
    ("processor", "precision", "tolerance"),
    [("neon", "float32", 2e-5), ("neon bf16", "bf16", 2e-2)],
)
def test_arm_code_under_emulation(tmp_path, processor, precision, tolerance):
    needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    module, artifact = compiled(processor, precision)
    objects = [tmp_path / f"{number}.o" for number in range(len(artifact.objects))]
    for path, code in zip(objects, artifact.objects, strict=True):
        path.write_bytes(code)
    artifact.weights.tofile(tmp_path / "weights")
    layout = {field.name: field.value for field in Frame} | {
        "FRAME_WORDS": artifact.manifest["frame_words"]
    }
    command = [
        "aarch64-linux-gnu-gcc",
        "-static",
        Path(__file__).with_name("run_object.c"),
        *objects,
        "-lm",
    ]
    subprocess.run([*command, *(f"-D{k}={v}" for k, v in layout.items())], cwd=tmp_path, check=True)
    for count in (1, 37):
        rng = np.random.default_rng(count)
        inputs = [random_array(rng, (1, 90, 83, 3)), random_array(rng, (count, 24))]
        expected = Interpreter().call(module.body, inputs)
        files = [tmp_path / f"tensor{i}" for i in range(len(inputs) + len(expected))]
        for array, file in zip([*inputs, *map(np.zeros_like, expected)], files, strict=True):
            array.tofile(file)
        run = ["qemu-aarch64", "-cpu", "max", "./a.out", "weights", str(count), "--", *files]
        subprocess.run(run, cwd=tmp_path, check=True)
        for file, wanted in zip(files[len(inputs) :], expected, strict=True):
            assert_agrees(np.fromfile(file, F32).reshape(wanted.shape), wanted, tolerance)
