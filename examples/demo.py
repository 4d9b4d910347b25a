"""Compiles a small trained network, checks its answers and prints its speed."""

import statistics
import sys
import time
import timeit
from pathlib import Path

import numpy as np
from shapes import draw

import tensorkiln as tk

MODEL = Path(__file__).with_name("shapes.onnx")


def seconds_per_call(program, images):
    calls, _ = timeit.Timer(lambda: program(images)).autorange()
    return statistics.median(timeit.repeat(lambda: program(images), number=calls, repeat=3)) / calls


def main():
    start = time.perf_counter()
    program = tk.compile(MODEL)
    print(f"Compiled {MODEL.name} in {time.perf_counter() - start:.2f} s: {program}")

    images, labels = draw(1000, seed=0)
    probabilities = program(images)
    reference = tk.compile(MODEL, backend="reference")
    error = np.abs(probabilities - reference(images)).max()
    correct = (probabilities.argmax(axis=1) == labels).sum()
    print(f"It names {correct} of {len(labels)} new drawings correctly.")
    print(f"Its largest difference from the NumPy reference is {error:.1e}.")
    if not error < 1e-4:
        sys.exit("That is too large: the native code is wrong.")

    for batch in (1, 64):
        ours, numpy = (seconds_per_call(p, images[:batch]) for p in (program, reference))
        print(
            f"Batch of {batch}: {ours * 1e6:,.0f} us a call, {batch / ours:,.0f} images a second "
            f"(the NumPy reference takes {numpy * 1e6:,.0f} us)."
        )


if __name__ == "__main__":
    main()
