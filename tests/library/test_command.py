"""`kiln compile` and `compile_library`: their files, and what they refuse."""

import os

import pytest
from library_support import EXAMPLES, graph_of, needs
from native_support import tensor
from onnx import TensorProto, helper, save

import tensorkiln as tk
from tensorkiln.backends.cpu.target import host_target


@pytest.fixture
def kiln(kiln, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    write_model(tmp_path / "m.onnx", helper.make_node("Relu", ["x"], ["y"]))
    return kiln


def write_model(path, *nodes, shape=("n", 4), result=TensorProto.FLOAT):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", result, None)
    save(helper.make_model(helper.make_graph(nodes, "g", [x], [y])), path)


def files(folder):
    return sorted(path.name for path in folder.iterdir())


def test_an_object_needs_no_toolchain(kiln, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    outcome = kiln("compile m.onnx -o net.o --triple aarch64-linux-gnu")
    assert outcome.out.startswith("Wrote net.o and net.h, for aarch64-unknown-linux-gnu")
    assert files(tmp_path) == ["m.onnx", "net.h", "net.o"]
    assert "NET_WORKSPACE_BYTES" not in (tmp_path / "net.h").read_text()
    report = kiln("compile m.onnx -o net.O --shape x=2x4 --cpu cortex-m4 --json").json
    assert (report["triple"], report["cpu"]) == ("thumbv7em-unknown-none-eabihf", "cortex-m4")
    assert f"NET_WORKSPACE_BYTES {report['workspace_bytes']}" in (tmp_path / "net.h").read_text()


def test_the_same_model_gives_the_same_bytes(tmp_path):
    contents = []
    for _ in range(2):
        tk.compile_library(EXAMPLES / "shapes.onnx", tmp_path / "net.o", cpu="sse2")
        contents.append([(tmp_path / name).read_bytes() for name in ("net.o", "net.h")])
    assert contents[0] == contents[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-o net.a", "must end in .o or .obj or .so or .wasm"),
        ("-o missing/net.o", "there is no folder"),
        ("-o net.o --triple riscv64-linux-gnu", "give one like x86_64-linux-gnu"),
        ("-o net.o --triple x86_64-linux-gnux32", "cannot compile for the triple"),
        ("-o net.o --triple aarch64-plan9", "cannot compile for the triple"),
        ("-o net.o --triple arm-linux-gnueabihf", "cannot compile for the triple"),
        ("-o net.o --triple thumbv7m-none-eabihf", "no floating-point unit"),
        ("-o net.o --cpu pentium", "there is no cpu 'pentium'"),
        ("-o net.o --triple aarch64-linux-gnu --cpu avx2", "choose one of armv8-a"),
        ("-o net.o --triple wasm32 --cpu native", "is this machine's"),
        ("-o net.wasm --triple x86_64-linux-gnu", "end the name in .o or .so"),
        ("-o net.wasm --cpu avx2", "has no cpu"),
        ("-o net.so --cpu cortex-m4", "end the name in .o"),
        ("-o net.wasm --threads 2", "has no POSIX threads"),
    ],
)
def test_bad_options_get_a_message_and_write_nothing(kiln, tmp_path, options, words):
    outcome = kiln(f"compile m.onnx {options}")
    assert outcome.code == 1
    assert words in outcome.err
    assert files(tmp_path) == ["m.onnx"]


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"cpu": 4}, {"cpu": ""}, {"triple": b"x"}, {"weights_file": "no"}]
)
def test_bad_arguments_in_python(tmp_path, options):
    with pytest.raises(tk.KilnError):
        tk.compile_library(graph_of(lambda b, x: b.neg(x), tensor(3)), tmp_path / "n.o", **options)
    assert files(tmp_path) == []


def test_host_ops_are_refused_and_listed(kiln, tmp_path):
    noise = helper.make_node("RandomUniformLike", ["x"], ["noise"], name="shake")
    found = helper.make_node("NonZero", ["noise"], ["y"], name="find")
    write_model(tmp_path / "m.onnx", noise, found, result=TensorProto.INT64)
    outcome = kiln("compile m.onnx -o net.o")
    assert outcome.code == 1
    assert all(words in outcome.err for words in ("host ops", "shake", "nonzero (", "find"))
    assert files(tmp_path) == ["m.onnx"]


def test_unknown_ops_and_unknown_ranks_are_refused(kiln, tmp_path):
    write_model(tmp_path / "m.onnx", helper.make_node("Relu", ["x"], ["y"]), shape=None)
    assert "give it with shapes= or --shape" in kiln("compile m.onnx -o net.o").err
    assert kiln("compile m.onnx -o net.o --shape x=n,3").code == 0
    write_model(tmp_path / "m.onnx", helper.make_node("Mystery", ["x"], ["y"]))
    assert "Mystery" in kiln("compile m.onnx -o net.o").err


def test_a_header_of_the_users_own_is_kept(kiln, tmp_path):
    (tmp_path / "main.h").write_text("int mine;\n")
    assert "did not generate" in kiln("compile m.onnx -o main.o").err
    assert (tmp_path / "main.h").read_text() == "int mine;\n"


@pytest.mark.parametrize(
    ("name", "advice"), [("net.so", "install gcc"), ("net.wasm", "install lld")]
)
def test_a_missing_linker_is_named(kiln, monkeypatch, name, advice):
    monkeypatch.setenv("PATH", "")
    assert advice in kiln(f"compile m.onnx -o {name}").err


@pytest.mark.parametrize("system", ["linux-android", "freebsd"])
def test_this_machines_compiler_does_not_link_for_another_system(kiln, tmp_path, system):
    outcome = kiln(f"compile m.onnx -o net.so --triple {host_target().architecture}-{system}")
    assert "set CC to one for" in outcome.err
    assert files(tmp_path) == ["m.onnx"]


def test_cc_is_obeyed_and_its_failure_leaves_the_old_files(kiln, tmp_path, monkeypatch):
    needs("sh", "cc")
    script = tmp_path / "my cc"
    script.write_text(
        '#!/bin/sh\n[ "$1" = --fail ] && echo "no luck" >&2 && exit 3\nexec cc "$@"\n'
    )
    os.chmod(script, 0o755)
    monkeypatch.setenv("CC", str(script))
    assert kiln("compile m.onnx -o net.so").code == 0
    before = {name: (tmp_path / name).read_bytes() for name in files(tmp_path)}
    monkeypatch.setenv("CC", f"'{script}' --fail")
    assert "no luck" in kiln("compile m.onnx -o net.so --shape x=2x4").err
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "'no-such-compiler', which was not found" in kiln("compile m.onnx -o net.so").err
    assert {name: (tmp_path / name).read_bytes() for name in files(tmp_path)} == before
