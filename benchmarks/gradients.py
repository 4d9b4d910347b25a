"""The input gradients of ResNet-50 and ViT, loaded from ONNX, against PyTorch's."""

import functools
import statistics

import numpy as np

import tensorkiln as tk
from benchmarks import cases
from benchmarks.report import notes_of, print_table, progress, threads_label
from tensorkiln.tools.timing import time_calls

SOURCES = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
MOST_ERROR = 0.02


def torch_gradient(model, pixels):
    import torch

    x = torch.from_numpy(pixels).requires_grad_()
    return torch.autograd.grad(model(pixel_values=x)[0].sum(), x)[0].numpy()


def compared(case, threads, seconds):
    import torch
    import transformers

    progress(f"gradient of {case.name}, {threads_label(threads)}")
    torch.set_num_threads(threads)
    model = transformers.AutoModelForImageClassification.from_pretrained(SOURCES[case.name])
    pixels = case.inputs["pixel_values"]
    graph = tk.gradients(tk.load(case.path), of="output", wrt=["pixel_values"])
    program = tk.compile(graph, threads=threads)
    calls = {
        "tensorkiln": functools.partial(program, pixels),
        "torch": functools.partial(torch_gradient, model.eval().requires_grad_(False), pixels),
    }
    ours, theirs = (call() for call in calls.values())
    error = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    times = {name: statistics.median(time_calls(call, seconds)) for name, call in calls.items()}
    problem = None if error <= MOST_ERROR else f"the gradient differs by {error:.1%} in norm"
    if program.host_ops:
        problem = f"{', '.join(program.host_ops)} ran on the host"
    row = {"model": case.name, "threads": threads, "seconds": times, "error": error}
    return row | {"ratio": times["torch"] / times["tensorkiln"], "problem": problem}


def measure(options):
    models = cases.exported(options.zoo, cases.chosen(list(SOURCES), options))
    rows = [compared(case, n, options.seconds) for n in options.threads for case in models]
    table = [["Model", "Threads", "tensorkiln ms", "PyTorch ms", "Ratio", "Error in norm"]]
    for row in rows:
        times = [f"{seconds * 1e3:.4g}" for seconds in row["seconds"].values()]
        figures = f"{row['ratio']:.2f}x", f"{row['error']:.1e}"
        table.append([row["model"], str(row["threads"]), *times, *figures])
    print_table("Input gradients, forward pass included", table, notes_of(rows))
    return rows
