"""Whether two sets of outputs agree."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.backends.arguments import is_float, quoted
from tensorkiln.ir import Array
from tensorkiln.ir.types import F64, flattened, format_shape

TOLERANCE = 2e-3
LEAST_TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2}
# Masks add -10,000 or less, beside which no other error would show.
MASKED = -5e3
_MASK_GAP = 100


class Comparison(NamedTuple):
    """`error` is the largest over all outputs. `problem` tells of the first that disagrees."""

    error: float
    problem: str | None = None


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference as a share of the largest magnitude. Integers must be equal.

    Elements that a mask has put far below the others are measured apart from them.
    """
    if not is_float(expected.dtype):
        return 0.0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(F64), expected.astype(F64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    actual, expected = actual[finite], expected[finite]
    masked = expected < MASKED
    if masked.any() and -expected[masked].max() > _MASK_GAP * _largest(expected[~masked]):
        return max(_share(actual[part], expected[part]) for part in (masked, ~masked))
    return _share(actual, expected)


def _largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def _share(actual: Array, expected: Array) -> float:
    difference = _largest(actual - expected)
    return math.inf if math.isnan(difference) else difference / (_largest(expected) or 1)


def distance(actual: Array, expected: Array) -> float:
    """The relative error of floats, or the share of other elements that differ."""
    if actual.shape != expected.shape:
        return math.inf
    if is_float(expected.dtype) or is_float(actual.dtype):
        return relative_error(actual, expected.astype(F64))
    return int(np.count_nonzero(actual != expected)) / (expected.size or 1)


class Gap(NamedTuple):
    """Of the elements that are finite in either of two arrays, `flipped` are so in only one.

    It is a share. `rest` is the `distance` of the elements that are finite in both.
    """

    flipped: float = 0.0
    rest: float = 0.0


def gap(actual: Array, expected: Array) -> Gap:
    if actual.shape != expected.shape or not (is_float(actual.dtype) and is_float(expected.dtype)):
        return Gap(0.0, distance(actual, expected))
    ours, theirs = np.isfinite(actual), np.isfinite(expected)
    flipped = int((ours ^ theirs).sum()) / (int((ours | theirs).sum()) or 1)
    return Gap(flipped, distance(actual[ours & theirs], expected[ours & theirs]))


def compare(
    actual: Mapping[str, Any],
    expected: Mapping[str, Any],
    tolerance: float = TOLERANCE,
    *,
    quantized: bool = False,
) -> Comparison:
    """If `quantized`, integers of 8 and 16 bits stand for real numbers, and are judged as such."""
    actual, expected = flattened(actual), flattened(expected)
    if list(actual) != list(expected):
        return Comparison(math.inf, f"the outputs are {quoted(actual)}, not {quoted(expected)}")
    largest, problem = 0.0, None
    for name, wanted in expected.items():
        given, due = (f"{a.dtype.name}{format_shape(a.shape)}" for a in (actual[name], wanted))
        if given != due:
            return Comparison(math.inf, f"the output {name!r} is {given}, not {due}")
        is_scaled = quantized and wanted.dtype.kind in "iu" and wanted.itemsize <= 2
        error = relative_error(actual[name], wanted.astype(F64) if is_scaled else wanted)
        largest = max(largest, error)
        if not problem and error > max(tolerance, LEAST_TOLERANCE.get(wanted.dtype.name, 0)):
            amount = f" by {error:.2g} of its largest magnitude" if error < math.inf else ""
            problem = f"the output {name!r} differs{amount}"
    return Comparison(largest, problem)
