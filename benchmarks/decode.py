"""Greedy decoding, one token at a time, with a key-value cache that grows."""

import numpy as np

from benchmarks.latency import ENGINES, contest
from benchmarks.report import cell, notes_of, print_table
from tensorkiln.tools.engines import Setup

TOKENS = 64


def generate(run, inputs):
    tokens = []
    for _ in range(TOKENS):
        outputs = run(inputs)
        logits = outputs.pop("logits")
        tokens.append(logits[0, -1].argmax())
        inputs = {name.replace("present", "past"): array for name, array in outputs.items()}
        inputs["input_ids"] = np.array([[tokens[-1]]], np.int64)
    return {"tokens": np.array(tokens), "logits": logits}


def measure(case, options):
    rows, table = [], [["Threads", *ENGINES, "Ratio"]]
    for threads in options.threads:
        setup = Setup(case.path, threads, precision=options.precision, feeds_back=True)
        rows.append(row := contest(case, setup, options, generate))
        row["tokens_per_second"] = {name: TOKENS / s for name, s in row["seconds"].items()}
        rates = [cell(row["tokens_per_second"], name, "{:.1f}") for name in ENGINES]
        table.append([str(threads), *rates, cell(row, "ratio", "{:.2f}x")])
    print_table(f"{case.name}, tokens per second over {TOKENS} tokens", table, notes_of(rows))
    return rows
