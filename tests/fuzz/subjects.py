"""What is fuzzed. A case is bytes and a seed, so that it can be sent, shrunk and kept as a file."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from fuzz import derived, mutation, properties
from fuzz.graphs import random_module
from fuzz.shrinking import smaller_graphs
from pass_support import parse

from tensorkiln.ir.text import format_module


class Subject(NamedTuple):
    make: Callable  # from a seed
    check: Callable  # of the bytes and the seed
    smaller: Callable  # of the bytes
    suffix: str
    cases_per_round: int


def _graph(seed):
    return format_module(random_module(seed), full=True).encode()


def _holds(function, data, seed):
    with np.errstate(all="ignore"):
        function(parse(data.decode()), seed)


def _of_graphs(function, count):
    return Subject(_graph, partial(_holds, function), smaller_graphs, ".ir", count)


SUBJECTS = {
    "passes": _of_graphs(properties.passes, 8),
    "text": _of_graphs(properties.text, 1),
    "native": _of_graphs(properties.native, 3),
    "targets": _of_graphs(properties.targets, 3),
    "xla": _of_graphs(properties.xla, 1),
    "gradients": _of_graphs(derived.gradients, 2),
    "quantized": _of_graphs(derived.quantized, 2),
    "onnx": _of_graphs(properties.onnx, 4),
    "tflite": _of_graphs(properties.tflite, 4),
    "stablehlo": _of_graphs(properties.stablehlo, 2),
    "damaged_text": Subject(
        mutation.damaged_text, mutation.read_text, mutation.smaller_texts, ".txt", 10
    ),
    "damaged_tflite": Subject(
        mutation.damaged_tflite, mutation.read_tflite, mutation.smaller_tflites, ".tflite", 5
    ),
}


def kept_case(path):
    """The subject, bytes and seed of a file named SUBJECT-SEED, then any description."""
    name, seed, *_ = path.stem.split("-")
    return name, path.read_bytes(), int(seed)
