"""A whole training step beside PyTorch eager: forward, backward and the optimiser's update."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import tensorkiln as tk
import tensorkiln.array as xp
from benchmarks import turns
from benchmarks.report import notes_of, print_table, progress, threads_label
from tensorkiln import nn, train

COMPARED_STEPS, MOST_ERROR = 5, 2e-3
CHANNELS, IMAGES = (3, 32, 64, 128), (32, 3, 32, 32)
WORDS, WIDTH, HEADS, LAYERS, TEXTS = 1000, 128, 4, 2, (16, 64)


class Task(NamedTuple):
    """`loss(layers, weights, inputs, labels)` is written once, for both engines."""

    loss: Callable
    weights: dict
    batch: tuple
    optimizer: str
    statistics: dict


def drawn(random, *shape):
    return (random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def affine(name, weight):
    return {name: weight, f"{name}.bias": np.zeros(len(weight), np.float32)}


def cnn(random):
    """Three convolutions with batch norm, on images like CIFAR's."""

    def loss(f, w, x, labels):
        for i in range(3):
            x = f.conv(x, w[f"conv{i}"], stride=1 + (i == 2), padding=1)
            norm = (w[f"norm{i}{part}"] for part in (".mean", ".variance", "", ".bias"))
            x = f.relu(f.batch_norm(x, *norm, training=True))
            x = f.max_pool(x, 2) if i < 2 else x
        logits = f.linear(f.reshape(x, (x.shape[0], -1)), w["head"], w["head.bias"])
        return f.cross_entropy(logits, labels)

    weights, running = affine("head", drawn(random, 10, CHANNELS[-1] * 16)), {}
    for i, features in enumerate(CHANNELS[1:]):
        ones = np.ones(features, np.float32)
        weights |= {f"conv{i}": drawn(random, features, CHANNELS[i], 3, 3)}
        weights |= affine(f"norm{i}", ones)
        running |= {f"norm{i}.mean": 0 * ones, f"norm{i}.variance": ones}
    batch = random.standard_normal(IMAGES, np.float32), random.integers(0, 10, IMAGES[0])
    return Task(loss, weights, batch, "sgd", running)


def transformer(random):
    """A decoder like GPT-2."""

    def loss(f, w, ids, labels):
        def layer(function, name, x):
            return function(x, w[name], w[f"{name}.bias"])

        x = f.embedding(ids, w["words"]) + w["positions"]
        for i in range(LAYERS):
            mixed = layer(f.linear, f"qkv{i}", layer(f.layer_norm, f"first{i}", x))
            heads = f.permute(f.reshape(mixed, (*TEXTS, 3, HEADS, -1)), (2, 0, 3, 1, 4))
            seen = f.permute(f.causal_attention(*f.unstack(heads)), (0, 2, 1, 3))
            x = x + layer(f.linear, f"out{i}", f.reshape(seen, x.shape))
            wide = layer(f.linear, f"up{i}", layer(f.layer_norm, f"second{i}", x))
            x = x + layer(f.linear, f"down{i}", f.gelu(wide))
        logits = layer(f.linear, "head", layer(f.layer_norm, "last", x))
        return f.cross_entropy(f.reshape(logits, (-1, WORDS)), f.reshape(labels, (-1,)))

    ones = np.ones(WIDTH, np.float32)
    weights = {"words": drawn(random, WORDS, WIDTH), "positions": drawn(random, TEXTS[1], WIDTH)}
    weights |= affine("last", ones) | affine("head", drawn(random, WORDS, WIDTH))
    for i in range(LAYERS):
        weights |= affine(f"first{i}", ones) | affine(f"second{i}", ones)
        for name, (rows, columns) in {
            "qkv": (3, 1),
            "out": (1, 1),
            "up": (4, 1),
            "down": (1, 4),
        }.items():
            weights |= affine(f"{name}{i}", drawn(random, rows * WIDTH, columns * WIDTH))
    return Task(loss, weights, tuple(random.integers(0, WORDS, (2, *TEXTS))), "adam", {})


TASKS = {"cnn": cnn, "transformer": transformer}


def our_step(task, threads):
    layers = SimpleNamespace(
        **{name: getattr(nn, name) for name in nn.__all__},
        reshape=xp.reshape,
        permute=xp.permute_dims,
        unstack=xp.unstack,
        causal_attention=lambda *heads: nn.attention(*heads, causal=True),
    )
    weights = {name: tk.Variable(array) for name, array in task.weights.items()}
    running = {name: tk.Variable(x, trainable=False) for name, x in task.statistics.items()}
    if task.optimizer == "sgd":
        optimizer = train.SGD(weights, 0.002, momentum=0.9, weight_decay=1e-4)
    else:
        optimizer = train.Adam(weights, 0.001, weight_decay=0.01)

    @tk.function(threads=threads)
    def step(inputs, labels):
        return optimizer.minimize(task.loss, layers, weights | running, inputs, labels)

    return lambda: float(step(*task.batch))


def torch_step(task, threads):
    import torch
    from torch.nn import functional as f

    torch.set_num_threads(threads)
    same = ("batch_norm", "relu", "gelu", "linear", "embedding", "cross_entropy")
    layers = SimpleNamespace(
        **{name: getattr(f, name) for name in same},
        conv=f.conv2d,
        max_pool=f.max_pool2d,
        layer_norm=lambda x, scale, bias: f.layer_norm(x, scale.shape, scale, bias),
        reshape=torch.reshape,
        permute=torch.permute,
        unstack=torch.unbind,
        causal_attention=lambda *heads: f.scaled_dot_product_attention(*heads, is_causal=True),
    )
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in task.weights.items()}
    running = {name: torch.tensor(x) for name, x in task.statistics.items()}
    batch = list(map(torch.tensor, task.batch))
    # `fused` is PyTorch's fastest form of each optimiser.
    if task.optimizer == "sgd":
        optimizer = torch.optim.SGD(weights.values(), 0.002, 0.9, weight_decay=1e-4, fused=True)
    else:
        optimizer = torch.optim.AdamW(weights.values(), 0.001, weight_decay=0.01, fused=True)

    def step():
        optimizer.zero_grad()
        loss = task.loss(layers, weights | running, *batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def contest(name, threads, options):
    progress(f"training {name}, {threads_label(threads)}")
    task = TASKS[name](np.random.default_rng(0))
    steps = {"tensorkiln": our_step(task, threads), "torch": torch_step(task, threads)}
    ours, theirs = (np.array([step() for _ in range(COMPARED_STEPS)]) for step in steps.values())
    error = float(np.abs(ours / theirs - 1).max())
    seconds = turns.in_this_process(steps, options)
    problem = None if error <= MOST_ERROR else f"the losses are {ours}, but PyTorch's are {theirs}"
    row = {"model": name, "threads": threads, "seconds": seconds, "error": error}
    return row | {"ratio": seconds["torch"] / seconds["tensorkiln"], "problem": problem}


def measure(options):
    rows = [contest(name, threads, options) for threads in options.threads for name in TASKS]
    table = [["Model", "Threads", "tensorkiln ms", "PyTorch ms", "Ratio", "Error of the loss"]]
    for row in rows:
        times = [f"{seconds * 1e3:.4g}" for seconds in row["seconds"].values()]
        figures = f"{row['ratio']:.2f}x", f"{row['error']:.0e}"
        table.append([row["model"], str(row["threads"]), *times, *figures])
    print_table("One training step", table, notes_of(rows))
    return rows
