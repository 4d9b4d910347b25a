"""The XLA back end: its answers, its overhead over JAX, and the effect of embedding pipelining."""

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensorkiln as tk
import tensorkiln.array as xp
from benchmarks import cases, turns
from benchmarks.report import notes_of, print_table, progress
from tensorkiln import nn, parallel
from tensorkiln.tools import engines
from tensorkiln.tools.compare import compare, relative_error
from tensorkiln.tools.timing import time_calls

CPU_DEVICES = 4
# A model, its batch, and the replicas that share that.
CONTESTS = [("resnet50", 1, 1), ("minilm", 1, 1), ("minilm", 8, 1), ("minilm", 8, 2)]
# It divides by neither 2 nor 4.
UNEVEN_BATCH = 7
TABLE, LOOKUPS, HIDDEN, STEPS = (200_000, 64), (512, 26), 256, 50


def batched(case, count):
    """Rows that differ, so that one in the wrong place shows."""
    return {
        name: np.concatenate([np.roll(x, at, -1) for at in range(count)])
        for name, x in case.inputs.items()
    }


def print_rows(title, heads, rows, cells):
    print_table(title, [heads, *map(cells, rows)], notes_of(rows))
    return rows


def zoo_answers(options):
    rows = []
    for case in cases.zoo(options):
        progress(f"{case.name} on XLA")
        program = tk.compile(case.path, backend="xla")
        expected = engines.ENGINES["onnxruntime"](engines.Setup(case.path, 1))(case.inputs)
        error, problem = compare(program.run(case.inputs), expected, case.tolerance)
        seconds = statistics.median(time_calls(lambda p=program, c=case: p.run(c.inputs), 0))
        rows.append({"model": case.name, "seconds": seconds, "error": error, "problem": problem})

    def cells(row):
        return [row["model"], f"{1e3 * row['seconds']:.4g}", f"{row['error']:.0e}"]

    return print_rows("The zoo on XLA", ["Model", "ms", "Error"], rows, cells)


def spread_answers(options, devices):
    (case,), rows = cases.exported(options.zoo, ["minilm"]), []
    graph, inputs = tk.load(case.path), batched(case, UNEVEN_BATCH)
    alone = tk.compile(graph, backend="xla")
    expected, whole = alone.run(inputs), sum(parallel.device_bytes(alone))
    for spread in (tk.replicate, tk.shard):
        for count in (n for n in (2, 4) if n <= devices):
            progress(f"minilm, {spread.__name__} over {count}")
            program = tk.compile(spread(graph, count), backend="xla")
            error, problem = compare(program.run(inputs), expected, case.tolerance)
            row = {"model": f"minilm, {spread.__name__}", "devices": count, "error": error}
            share = max(parallel.device_bytes(program)) / whole
            rows.append(row | {"share": share, "problem": problem})

    def cells(row):
        return [row["model"], str(row["devices"]), f"{row['error']:.0e}", f"{row['share']:.1%}"]

    heads = ["Model", "Devices", "Error", "Weights on the fullest"]
    return print_rows("Several devices against one", heads, rows, cells)


def by_hand(case, replicas):
    """Like a program, it takes and gives NumPy arrays, and keeps its weights on the devices."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from benchmarks import jax_models

    mesh = Mesh(jax.devices()[:replicas], "batch")
    whole, rows = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("batch",)))
    weights = jax.device_put(jax_models.stored_weights(case.path), whole)
    model = getattr(jax_models, case.name)
    jitted = jax.jit(lambda w, inputs: model(w, **inputs), in_shardings=(whole, rows))

    def run(inputs):
        with jax.default_matmul_precision("float32"):
            return np.asarray(jitted(weights, inputs))

    return run


def contest(name, batch, replicas, options):
    progress(f"{name} beside JAX, batch {batch} on {replicas}")
    (case,) = cases.exported(options.zoo, [name])
    graph, inputs = tk.load(case.path), batched(case, batch)
    program = tk.compile(tk.replicate(graph, replicas) if replicas > 1 else graph, backend="xla")
    theirs = by_hand(case, replicas)
    (found,) = program.run(inputs).values()
    error = relative_error(found, theirs(inputs))
    calls = {"tensorkiln": lambda: program.run(inputs), "jax": lambda: theirs(inputs)}
    row = {"model": name, "batch": batch, "devices": replicas, "error": error}
    row["problem"] = f"it is {error:.2g} from JAX" if error > case.tolerance else None
    seconds = turns.in_this_process(calls, options, at_least=1)
    return row | {"seconds": seconds, "overhead": seconds["tensorkiln"] / seconds["jax"] - 1}


def overheads(options, devices):
    rows = [contest(*how, options) for how in CONTESTS if how[-1] <= devices]

    def cells(row):
        times = (f"{1e3 * seconds:.4g}" for seconds in row["seconds"].values())
        counts = map(str, (row["batch"], row["devices"]))
        return [row["model"], *counts, *times, f"{row['overhead']:+.0%}"]

    heads = ["Model", "Batch", "Devices", "tensorkiln ms", "JAX ms", "Overhead"]
    return print_rows("Beside JAX written by hand", heads, rows, cells)


def recommender():
    """A loop of training steps: a table of embeddings under two dense layers."""
    random, (batch, features) = np.random.default_rng(0), LOOKUPS
    shapes = [TABLE, (features * TABLE[1], HIDDEN), (HIDDEN, 1)]
    weights = [tk.Variable(random.standard_normal(s, np.float32) / 32) for s in shapes]
    table, first, second = weights

    @tk.function
    def train(ids, labels):
        def step(at, total):
            with tk.GradientTape() as tape:
                hidden = nn.relu(xp.reshape(table[ids[at]], (batch, -1)) @ first)
                loss = xp.mean((hidden @ second - labels[at]) ** 2)
            for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
                weight.assign_sub(0.1 * gradient)
            return at + 1, total + loss

        return tk.while_loop(lambda at, _: at < STEPS, step, (0, np.float32(0)))[1] / STEPS

    # A few ids are very common, as in real logs, so neighbouring steps share rows.
    ids = random.zipf(1.2, (STEPS, *LOOKUPS)) % TABLE[0]
    data = ids, (ids[..., :1] % 2).astype(np.float32)
    return train.graph(*data), data


def pipelining(options):
    progress("embedding pipelining")
    graph, data = recommender()
    graphs = {"plain": graph, "pipelined": parallel.pipeline_embeddings(graph)}
    programs = {name: tk.compile(x, backend="xla") for name, x in graphs.items()}
    losses = {name: float(program(*data)) for name, program in programs.items()}
    calls = {name: lambda p=program: p(*data) for name, program in programs.items()}
    seconds = turns.in_this_process(calls, options, at_least=1)
    rows = [
        {"model": name, "seconds": seconds[name] / STEPS, "loss": losses[name], "problem": None}
        | {"ratio": seconds["plain"] / seconds[name]}
        for name in graphs
    ]

    def cells(row):
        figures = f"{1e3 * row['seconds']:.3g}", f"{row['ratio']:.2f}x", f"{row['loss']:.4f}"
        return [row["model"], *figures]

    heads = ["Loop", "ms a step", "Speed", "Mean loss"]
    return print_rows("Embedding pipelining", heads, rows, cells)


def measure_here(options):
    flag = f"--xla_force_host_platform_device_count={CPU_DEVICES}"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"
    import jax

    devices = jax.device_count()
    print(f"jax {jax.__version__}, {devices} devices: {jax.devices()[0].device_kind}", flush=True)
    answers = zoo_answers(options) + spread_answers(options, devices)
    return answers + overheads(options, devices) + pipelining(options)


def measure(options):
    """In a process of its own, since JAX counts its devices once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_here, options).result()
