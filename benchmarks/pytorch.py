"""PyTorch models through `torch.export` and `torch.compile`, beside eager mode and Inductor.

python -m benchmarks.pytorch [--models NAME,...] [--threads 1,2] [--no-inductor] [--freeze-inductor]
"""

import argparse
import functools
import os
import sys
import warnings

import platformdirs

import tensorkiln as tk
from benchmarks import turns
from benchmarks.report import mean_and_worst, notes_of, print_table, progress, threads_label
from tensorkiln.errors import KilnError
from tensorkiln.tools.compare import compare

OURS, PEERS = ("export", "compile"), ("eager", "inductor")
TOLERANCE = 1e-4


def convnext():
    import transformers

    from benchmarks import zoo

    # The usual scale of 1e-6 would hide a wrong block behind its residual connection.
    config = transformers.ConvNextConfig(
        hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2], layer_scale_init_value=1.0
    )
    config.num_labels = 1000
    return zoo.Model(transformers.ConvNextForImageClassification(config), zoo.image())


def llama():
    import transformers

    from benchmarks import zoo

    config = transformers.LlamaConfig(
        vocab_size=20000,
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    inputs = {"input_ids": zoo.tokens()["input_ids"]}
    return zoo.Model(transformers.LlamaForCausalLM(config), inputs, {0: zoo.BATCH, 1: zoo.SEQUENCE})


def builders():
    from benchmarks import zoo

    return {"convnext": convnext, "llama": llama, **zoo.BUILDERS}


def engines(model, threads, inductor):
    """A call for each engine, and any problem met in making them."""
    import torch

    module, example, shapes = model.for_export()
    inputs = list(model.inputs.values())
    program = tk.compile(
        torch.export.export(module, example, dynamic_shapes=shapes), threads=threads
    )
    calls = {
        "export": functools.partial(program, *(x.numpy() for x in inputs)),
        "compile": functools.partial(torch.compile(module, backend="tensorkiln"), *inputs),
        "eager": functools.partial(module, *inputs),
    }
    if inductor:
        calls["inductor"] = functools.partial(torch.compile(module), *inputs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "tensorkiln leaves")
        calls["compile"]()
    problems = [str(w.message) for w in caught if str(w.message).startswith("tensorkiln")]
    return calls, problems + [f"{op} ran on the host" for op in program.host_ops]


def contest(name, build, threads, options):
    import torch

    progress(f"{name} from PyTorch, {threads_label(threads)}")
    torch.compiler.reset()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, freezing = build(), getattr(options, "freeze_inductor", False)
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        calls, problems = engines(model, threads, not getattr(options, "no_inductor", False))
        outputs = {
            engine: {"output": torch.as_tensor(call()).numpy()} for engine, call in calls.items()
        }
        seconds = turns.in_this_process(calls, options, at_least=1)
    found = {route: compare(outputs[route], outputs["eager"], TOLERANCE) for route in OURS}
    problems += [f"{route}: {x.problem}" for route, x in found.items() if x.problem]
    return {
        "model": name,
        "threads": threads,
        "seconds": seconds,
        "errors": {route: x.error for route, x in found.items()},
        "problem": "; ".join(problems) or None,
    }


def print_rows(title, rows):
    names = list(rows[0]["seconds"])
    table = [["Model", *(f"{name} ms" for name in names), *(f"{route} error" for route in OURS)]]
    for row in rows:
        times = [f"{seconds * 1e3:.4g}" for seconds in row["seconds"].values()]
        table.append([row["model"], *times, *(f"{error:.0e}" for error in row["errors"].values())])
    notes = []
    for route in OURS:
        for peer in (name for name in PEERS if name in names):
            ratios = {row["model"]: row["seconds"][peer] / row["seconds"][route] for row in rows}
            notes.append(f"- {route} against {peer}: {mean_and_worst(ratios)}.")
    print_table(title, table, notes + notes_of(rows))


def measure(options):
    # Inductor's compiles take minutes, and its own cache is in a temporary folder.
    cache = platformdirs.user_cache_path("tensorkiln-inductor")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    known = builders()
    chosen = [name for name in known if not options.models or name in options.models]
    if not chosen:
        raise KilnError(f"choose --models from {', '.join(known)}")
    results = []
    for threads in options.threads:
        rows = [contest(name, known[name], threads, options) for name in chosen]
        print_rows(f"From PyTorch, {threads_label(threads)}", rows)
        results += rows
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--models", type=lambda text: text.split(","), help="only these, as in llama,resnet50")
    add("--threads", type=lambda text: list(map(int, text.split(","))), default=[1, 2])
    add("--seconds", type=float, default=5, help="for each engine on each model (%(default)s)")
    add("--rounds", type=int, default=5, help="turns to split that time into (%(default)s)")
    add("--no-inductor", action="store_true", help="skip Inductor, whose compiles are slow")
    add("--freeze-inductor", action="store_true", help="let Inductor take weights as constants")
    return any(row["problem"] for row in measure(parser.parse_args()))


if __name__ == "__main__":
    try:
        sys.exit(int(main()))
    except KilnError as error:
        sys.exit(f"error: {error}")
