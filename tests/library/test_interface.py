"""The C interface, as programs in C and C++ meet it."""

import ctypes
import shutil

import numpy as np
import pytest
from library_support import PLATFORMS, STRICT, Linked, execute, graph_of, needs, run_c
from native_support import random_array, tensor, weights

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.backends.cpu.library import build
from tensorkiln.ir import Check, Symbol, dims
from tensorkiln.ir.types import BF16, BOOL, F16, F32, I8, I32, I64

PRELUDE = """
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "net.h"
"""


def program(body, before=""):
    return f"{PRELUDE}{before}\nint main(void) {{\n{body}\nreturn 0;\n}}\n"


def scaled(*factors, shape=(3,), **names):
    return graph_of(
        lambda b, x: b.mul(x, b.constant(np.array(factors, F32))), tensor(*shape), **names
    )


def test_the_plain_interface(tmp_path):
    report = tk.compile_library(
        scaled(1, 2, 3, inputs=["input"], outputs=["output"]), tmp_path / "net.o"
    )
    header = (tmp_path / "net.h").read_text()
    assert "int net_run(void *workspace, const float *input, float *output);" in header
    assert f"#define NET_WORKSPACE_BYTES {report['workspace_bytes']}\n" in header
    assert 'input: "input", float32[3]' in header
    body = """
    static _Alignas(64) char workspace[NET_WORKSPACE_BYTES + 64];
    float x[2 * NET_INPUT0_ELEMENTS] = {5, 6, 7}, y[NET_OUTPUT0_ELEMENTS];
    assert(net_workspace_bytes() == NET_WORKSPACE_BYTES);
    assert(net_run(NULL, x, y) == NET_ERROR_WORKSPACE);
    assert(net_run(workspace + 32, x, y) == NET_ERROR_WORKSPACE);
    assert(net_run(workspace, NULL, y) == NET_ERROR_TENSOR);
    assert(net_run(workspace, x, (float *)((char *)y + 1)) == NET_ERROR_TENSOR);
    assert(net_run(workspace, x, x + 2) == NET_ERROR_TENSOR);
    float *end = (float *)(workspace + NET_WORKSPACE_BYTES);
    assert(net_run(workspace, x, end - 1) == NET_ERROR_TENSOR);
    assert(net_run(workspace, x, end) == NET_OK);
    assert(net_run(workspace, x, x + 3) == NET_OK);
    printf("%g %g %g: %s", x[3], x[4], x[5], net_status_text(NET_ERROR_INDEX));
    """
    assert run_c(tmp_path, program(body), "net.o") == "5 12 21: an index is out of range"


@pytest.mark.parametrize("suffix", [".o", ".so"])
@pytest.mark.parametrize(("compiler", "name"), [("cc", "main.c"), ("c++", "main.cc")])
def test_two_models_link_into_one_program(tmp_path, suffix, compiler, name):
    needs("cc")
    tk.compile_library(scaled(1, 2, 3), tmp_path / f"net{suffix}")
    tk.compile_library(scaled(10, 20, 30), tmp_path / f"Other-1.v2{suffix}")
    body = """
    void *workspace = aligned_alloc(64, NET_WORKSPACE_BYTES + OTHER_1_V2_WORKSPACE_BYTES);
    float x[] = {1, 1, 1}, y[3], z[3];
    assert(net_run(workspace, x, y) == 0 && Other_1_v2_run(workspace, y, z) == 0);
    printf("%g %g %g", z[0], z[1], z[2]);
    """
    source = program(body, '#include "Other-1.v2.h"\n#include "net.h"')
    files = [tmp_path / f"{stem}{suffix}" for stem in ("net", "Other-1.v2")]
    assert run_c(tmp_path, source, *files, compiler=compiler, name=name) == "10 40 90"


def test_a_shared_library_shows_only_its_own_functions(tmp_path):
    needs("cc", "nm")
    tk.compile_library(scaled(1, 2, 3), tmp_path / "net.so")
    lines = execute("nm", "-D", "--defined-only", "net.so", cwd=tmp_path).splitlines()
    functions = ["close", "open", "reset", "run", "run_with", "workspace_bytes"]
    assert [line.split()[-1] for line in lines] == [f"net_{name}" for name in functions]
    assert ctypes.CDLL(str(tmp_path / "net.so")).net_workspace_bytes() % 64 == 0


def test_a_shared_library_for_another_processor(tmp_path, monkeypatch):
    needs("aarch64-linux-gnu-gcc")
    monkeypatch.delenv("CC", raising=False)
    tk.compile_library(scaled(1, 2, 3), tmp_path / "net.so", triple="aarch64-linux-gnu")
    assert (tmp_path / "net.so").read_bytes()[16:20] == b"\x03\x00\xb7\x00"  # ET_DYN, EM_AARCH64


def windows(b, x, y):
    rows = b.conv(x, weights(b, 2, 1, 3), strides=(2,), channels_last=True)
    b.region.checks.append(Check(y.shape[0] % 2, 0, "the count is odd"))
    return [b.softmax(rows, [1]), b.neg(y)]


def test_sizes_come_in_order_of_first_appearance_and_are_checked(tmp_path):
    graph = graph_of(windows, tensor("z", "a", 1), tensor("m", "z"))
    assert tk.compile_library(graph, tmp_path / "net.o")["workspace_bytes"] is None
    header = (tmp_path / "net.h").read_text()
    assert "size_t net_workspace_bytes(int64_t z, int64_t a, int64_t m);" in header
    body = """
    int64_t shape[3], huge = 1LL << 40;
    assert(net_output_shape(2, 9, 4, 0, shape) == 0);
    printf("%d %d %d", (int)shape[0], (int)shape[1], (int)shape[2]);
    assert(net_output_shape(2, 9, 4, 2, shape) == NET_ERROR_TENSOR);
    int64_t bad[][3] = {{-1, 9, 4}, {2, 9, 3}, {2, 0, 4}, {huge, huge, 2}, {2, INT64_MAX, 2},
                        {1LL << 32, 9, 1LL << 32}, {INT64_MIN, 9, 2}};
    void *workspace = aligned_alloc(64, net_workspace_bytes(0, 9, 4));
    for (int i = 0; i < 7; i++) {
        int64_t z = bad[i][0], a = bad[i][1], m = bad[i][2];
        assert(net_workspace_bytes(z, a, m) == 0);
        assert(net_output_shape(z, a, m, 0, shape) == NET_ERROR_SIZE);
        assert(net_run(workspace, z, a, m, NULL, NULL, NULL, NULL) == NET_ERROR_SIZE);
    }
    assert(net_run(workspace, 0, 9, 4, NULL, NULL, NULL, NULL) == NET_OK);
    """
    assert run_c(tmp_path, program(body), "net.o") == "2 4 2"
    rng = np.random.default_rng(0)
    samples = [
        [random_array(rng, (z, a, 1)), random_array(rng, (4, z))] for z, a in [(2, 9), (5, 300)]
    ]
    Linked(graph, tmp_path).check(*samples)


def test_sizes_that_32_bits_cannot_address_are_refused(tmp_path):
    needs("wasm-ld", "node")
    tk.compile_library(scaled(2, shape=("n", 4)), tmp_path / "net.wasm")
    script = """
    const module = new WebAssembly.Module(require("fs").readFileSync("net.wasm"));
    const net = new WebAssembly.Instance(module).exports;
    const fits = [2n ** 26n, 2n ** 27n, 2n ** 32n + 1n].map((n) => net.net_workspace_bytes(n) > 0);
    console.log(WebAssembly.Module.imports(module).length, ...fits);
    """
    assert execute("node", "-e", script, cwd=tmp_path).split() == ["0", "true", "false", "false"]
    with pytest.raises(tk.KilnError, match="wasm32 allows"):
        tk.compile_library(scaled(2, shape=(2**27, 4)), tmp_path / "net.wasm")


@pytest.mark.parametrize("platform", ["here", "wasm", "cortex-m4"])
def test_loops_branches_and_their_faults(tmp_path, platform):
    def flow(b, x, divisor, broken):
        (total,) = b.scan(5, [x], lambda step, so_far: [b.add(b.mul(so_far, 2), b.cast(step, I32))])
        with b.nested() as then:
            then.checks.append(Check(0, 1, "this branch cannot work"))
            then.results = [total]
        with b.nested() as otherwise:
            otherwise.results = [b.div(total, divisor)]
        return b.cond(broken, then, otherwise)

    graph = graph_of(flow, tensor(3, dtype=I32), tensor(3, dtype=I32), tensor(dtype=BOOL))
    linked, x = Linked(graph, tmp_path, platform), np.array([1, 2, 3], I32)
    linked.check([x, x, np.array(False)])
    calls = [([x, x, np.array(True)], [x]), ([x, x - 2, np.array(False)], [x])]
    assert [answer.status for answer in linked.answers(calls)] == [4, 6]


def test_a_size_may_be_read_from_an_input_unless_memory_depends_on_it(tmp_path):
    def window(b, x, position, counts=False):
        start = Symbol("start", signed=True)
        b.emit_all(ops.read_sizes, position, defines=[start])
        start = dims.clamp(start.dim, 0, 6)
        return b.slice(x, [0], [start]) if counts else b.slice(x, [start], [4])

    types = tensor(10), tensor(1, dtype=I64)
    x = np.arange(10, dtype=F32)
    Linked(graph_of(window, *types), tmp_path).check(*([x, np.array([n])] for n in (-5, 3, 2**62)))
    graph = graph_of(lambda b, *xs: window(b, *xs, counts=True), *types)
    with pytest.raises(tk.KilnError, match="depend on the values in 'x1'"):
        tk.compile_library(graph, tmp_path / "net.o")


def stateful_graph():
    def accumulate(b, index, total, count):
        total = b.add(total, b.gather(b.constant(np.array([1, 10], F32)), index, 0))
        return [b.mul(total, b.cast(count, F32)), total, b.add(count, 1)]

    types = tensor(2, dtype=I64), tensor(2), tensor(dtype=I32)
    return graph_of(accumulate, *types, state=(np.array([100, 0], F32), np.array(1, I32)))


def test_state_lives_in_a_context(tmp_path):
    tk.compile_library(stateful_graph(), tmp_path / "net.o")
    assert "THIS MODEL HAS STATE" in " ".join((tmp_path / "net.h").read_text().split())
    body = """
    static _Alignas(64) char workspace[NET_WORKSPACE_BYTES];
    net_context first = {{0}}, second;
    int64_t good[] = {0, 1}, bad[] = {0, 2};
    float y[2];
    #define SHOW(call) assert(call == 0), printf("%g,%g ", y[0], y[1])
    assert(net_run_with(&first, workspace, good, y) == NET_ERROR_CONTEXT);
    assert(net_run_with(NULL, workspace, good, y) == NET_ERROR_CONTEXT);
    assert(net_open(&first, 1, y, 8) == NET_ERROR_WEIGHTS);
    assert(net_open(&first, 0, NULL, 0) == 0 && net_open(&second, 0, NULL, 0) == 0);
    SHOW(net_run_with(&first, workspace, good, y));
    assert(net_run_with(&first, workspace, bad, y) == NET_ERROR_INDEX);
    SHOW(net_run_with(&second, workspace, good, y));
    SHOW(net_run(workspace, good, y));
    SHOW(net_run_with(&first, workspace, good, y));
    assert(net_reset(&first) == 0);
    SHOW(net_run_with(&first, workspace, good, y));
    assert(net_close(&first) == 0 && net_close(&first) == NET_ERROR_CONTEXT);
    assert(net_run_with(&first, workspace, good, y) == NET_ERROR_CONTEXT);
    """
    assert run_c(tmp_path, program(body), "net.o") == "101,10 101,10 101,10 204,40 101,10 "


@pytest.mark.parametrize("platform", ["wasm", "cortex-m4"])
def test_state_needs_no_more_of_the_c_library(tmp_path, platform):
    Linked(stateful_graph(), tmp_path, platform).check([np.array([1, 0])])


THREADED = """
static net_context shared;
static float x[64 * 96], alone[64 * 96];

static void *caller(void *context) {
    void *workspace = aligned_alloc(64, net_workspace_bytes(64));
    float y[64 * 96];
    for (int round = 0; round < 4; round++) {
        memset(y, 0, sizeof y);
        int status = context ? net_run_with(context, workspace, 64, x, y)
                             : net_run(workspace, 64, x, y);
        assert(status == 0 && !memcmp(y, alone, sizeof y));
        if (round == 1) usleep(30000); /* Long enough for the pool to fall asleep. */
    }
    return NULL;
}

static int thread_count(void) {
    char line[256];
    int count = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "Threads: %d", &count);
    fclose(status);
    return count;
}
"""


@pytest.mark.parametrize("platform", ["here", "neon"])
def test_threads_live_in_a_context_and_callers_may_overlap(tmp_path, platform):
    options, compiler, emulator = PLATFORMS[platform]
    needs(compiler[0], *emulator[:1])
    graph = graph_of(
        lambda b, x: b.matmul(
            b.emit(ops.tanh, b.matmul(x, weights(b, 96, 160))), weights(b, 160, 96)
        ),
        tensor("n", 96),
    )
    tk.compile_library(graph, tmp_path / "net.o", threads=3, **options)
    x = random_array(np.random.default_rng(0), (64, 96)) / 10
    x.tofile(tmp_path / "x")
    body = """
    pthread_t callers[4];
    int before = thread_count();
    assert(fread(x, sizeof x, 1, fopen("x", "rb")));
    assert(net_run(aligned_alloc(64, net_workspace_bytes(64)), 64, x, alone) == 0);
    assert(net_open(&shared, 0, NULL, 0) == 0 && thread_count() == before + NET_THREADS - 1);
    net_context moved = shared;
    assert(net_reset(&moved) == NET_ERROR_CONTEXT);
    caller(&shared);
    for (int i = 0; i < 4; i++) pthread_create(callers + i, NULL, caller, i % 2 ? &shared : NULL);
    for (int i = 0; i < 4; i++) pthread_join(callers[i], NULL);
    assert(net_close(&shared) == 0);
    for (int i = 0; i < 8; i++) assert(!net_open(&shared, i, NULL, 0) && !net_close(&shared));
    for (int i = 0; i < 1000 && thread_count() > before; i++) usleep(10000);
    assert(thread_count() == before);
    fwrite(alone, sizeof alone, 1, fopen("y", "wb"));
    """
    (tmp_path / "main.c").write_text(program(body, THREADED))
    execute(*compiler, *STRICT, "main.c", "net.o", "-pthread", "-lm", "-o", "main", cwd=tmp_path)
    execute(*emulator, "./main", cwd=tmp_path)
    expected = tk.compile(graph, backend="reference")(x)
    np.testing.assert_allclose(np.fromfile(tmp_path / "y", F32), expected.ravel(), atol=1e-3)


@pytest.mark.parametrize("asked", [True, False])
def test_weights_in_a_file_are_checked_when_they_are_opened(tmp_path, monkeypatch, asked):
    if not asked:
        monkeypatch.setattr(build, "MOST_WEIGHTS_INSIDE", 10)
    tk.compile_library(scaled(4, 5, 6), tmp_path / "net.o", weights_file=asked)
    shutil.move(tmp_path / "net.weights", tmp_path / "stale")
    report = tk.compile_library(scaled(1, 2, 3), tmp_path / "net.o", weights_file=asked)
    assert report["weights_file"] == str(tmp_path / "net.weights")
    assert "net_run(" not in (tmp_path / "net.h").read_text()
    body = """
    static _Alignas(64) char workspace[NET_WORKSPACE_BYTES], file[NET_WEIGHTS_BYTES + 64];
    net_context context;
    float x[] = {5, 6, 7}, y[3];
    assert(net_open(&context, 1, NULL, NET_WEIGHTS_BYTES) == NET_ERROR_WEIGHTS);
    size_t count = fread(file, 1, sizeof file, fopen("stale", "rb"));
    assert(count == NET_WEIGHTS_BYTES && net_open(&context, 1, file, count) == NET_ERROR_WEIGHTS);
    assert(net_run_with(&context, workspace, x, y) == NET_ERROR_CONTEXT);
    count = fread(file, 1, sizeof file, fopen("net.weights", "rb"));
    assert(net_open(&context, 1, file, count - 1) == NET_ERROR_WEIGHTS);
    assert(net_open(&context, 1, file, count) == 0 && net_run_with(&context, workspace, x, y) == 0);
    printf("%g %g %g", y[0], y[1], y[2]);
    """
    assert run_c(tmp_path, program(body), "net.o") == "5 12 21"


def test_weights_are_read_only_and_aligned(tmp_path):
    needs("readelf")
    tk.compile_library(scaled(1, 2, 3), tmp_path / "net.o", cpu="cortex-m4")
    lines = execute("readelf", "-SW", "net.o", cwd=tmp_path).splitlines()
    (fields,) = [line.split() for line in lines if ".rodata.net_weights" in line]
    assert (fields[-4], fields[-1]) == ("A", "64")


ODD_NAMES = [
    *("*/ #error", "/*", "a\nb\\", "??/", "???=", "int", "class", "errno", "linux", "NULL"),
    *("size_t", "workspace", "a.b", "a:b", "a_b_2", "A_B", "0", "", "__x", "é\u202e模型", '"\0'),
    *("NET_OK", "int_", "output_shape", "x" * 5000, "/*/", "**//"),
]


@pytest.mark.parametrize(
    ("compiler", "standard"), [("cc", "c99"), ("cc", "gnu17"), ("c++", "c++11"), ("c++", "gnu++20")]
)
def test_any_name_stays_text_in_the_header(tmp_path, compiler, standard):
    needs(compiler)
    dtypes = [F16, BF16, BOOL, I8]
    types = [tensor(name or "n", dtype=dtypes[at % 4]) for at, name in enumerate(ODD_NAMES)]
    graph = graph_of(lambda b, *xs: list(xs[:3]), *types, inputs=ODD_NAMES, outputs=ODD_NAMES[:3])
    report = tk.compile_library(graph, tmp_path / "3 模型*.o", weights_file=True)
    assert report["prefix"] == "net_3_u6a21u578b"
    header = (tmp_path / "3 模型*.h").read_text("ascii")
    assert '"a.b", float16[' in header
    (tmp_path / "main.c").write_text(f"#include <errno.h>\n#include <stdio.h>\n{header}")
    execute(compiler, *STRICT, "-pedantic", f"-std={standard}", "-c", "main.c", cwd=tmp_path)


def test_the_header_gives_the_grids_of_quantized_tensors(tmp_path):
    def requantize(b, x):
        real = b.emit(
            ops.dequantize, b.reshape(x, (2, 2)), b.constant(F32.type(0.1)), b.constant(I8.type(-3))
        )
        return b.reshape(
            b.emit(ops.quantize, real, b.constant(F32.type(2)), b.constant(I8.type(7))), (4,)
        )

    tk.compile_library(graph_of(requantize, tensor(4, dtype=I8)), tmp_path / "net.o")
    body = """
    assert(NET_INPUT0_SCALE == 0.1f && NET_INPUT0_ZERO_POINT == -3);
    assert(NET_OUTPUT0_SCALE == 2 && NET_OUTPUT0_ZERO_POINT == 7);
    """
    run_c(tmp_path, program(body))


def test_a_model_with_no_inputs_and_one_that_returns_its_input(tmp_path):
    Linked(graph_of(lambda b: weights(b, 5)), tmp_path).check([])
    Linked(graph_of(lambda b, x: [x, x], tensor(2)), tmp_path).check([np.array([1, 2], F32)])
