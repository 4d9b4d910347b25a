"""Made-up inputs, for timing a model or checking it when the user gives none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.backends.arguments import is_float
from tensorkiln.backends.program import Program
from tensorkiln.backends.signature import concrete_shape
from tensorkiln.errors import InputError, KilnError, RunError
from tensorkiln.ir import Array, DType, TensorType
from tensorkiln.ir.graph import TensorSpec

# A later guess with more elements than this is not worth its time.
_LARGEST_GUESS = 2**22


def run_on_samples(
    program: Program,
    given: Mapping[str, Array],
    *,
    batch: int = 1,
    length: int = 128,
    varied: bool = False,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The first inputs that the program takes, and its outputs. Raises its first refusal if none.

    Integers are ones, or if `varied` zeros and ones: those suit masks and nearly every table.
    Varied bytes, which are pixels or quantized numbers, take every value.
    """
    missing = [spec for spec in program.inputs if spec.name not in given]
    if unranked := [spec.name for spec in missing if spec.shape is None]:
        raise InputError(f"the shape of the input {unranked[0]!r} is unknown")
    known = {
        size: actual
        for name, _, shape in program.inputs
        if name in given
        for size, actual in zip(shape or (), given[name].shape, strict=False)
    }
    refusals: list[KilnError] = []
    for shapes in dict.fromkeys(_guesses(missing, known, batch, length)):
        if refusals and sum(map(math.prod, shapes)) > _LARGEST_GUESS:
            continue
        random = np.random.default_rng(0)
        inputs = dict(given) | {
            spec.name: _sample(spec.name, spec.dtype, shape, random, varied)
            for spec, shape in zip(missing, shapes, strict=True)
        }
        try:
            return inputs, program.run(inputs)
        except (InputError, RunError) as error:
            refusals.append(error)
    raise refusals[0]


def _guesses(
    specs: Sequence[TensorSpec], known: Mapping[int | str, int], batch: int, length: int
) -> Iterator[tuple[tuple[int, ...], ...]]:
    """An open size is a batch or a length. A state's batch need not be its first axis."""
    shapes = [spec.shape or () for spec in specs]
    names = {size for shape in shapes for size in shape if isinstance(size, str)}
    leading = {shape[0] for shape in shapes if len(shape) > 1}
    later = names.difference(*shapes[:1])
    for long, batches in itertools.product(
        (length, 4 * length, 128 * length), (leading, leading | later, ())
    ):
        sizes: dict[int | str, int] = {
            name: known.get(name, batch if name in batches else long) for name in names
        }
        yield tuple(tuple(int(sizes.get(size, size)) for size in shape) for shape in shapes)


def _sample(
    name: str, dtype: DType, shape: tuple[int, ...], random: np.random.Generator, varied: bool
) -> Array:
    concrete_shape(f"the input {name!r}", TensorType(dtype, shape), {})
    if is_float(dtype):
        return random.random(shape, np.float32).astype(dtype)
    if varied and shape and dtype.name in ("int8", "uint8"):
        return random.integers(0, 256, shape).astype(dtype)
    return random.integers(0, 2, shape).astype(dtype) if varied and shape else np.ones(shape, dtype)
