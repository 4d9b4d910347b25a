"""Made-up inputs, for timing a model or checking it when the user gives none."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.backends.arguments import is_float
from tensorkiln.backends.signature import concrete_shape
from tensorkiln.errors import InputError
from tensorkiln.ir import Array, TensorType
from tensorkiln.ir.graph import TensorSpec
from tensorkiln.ir.types import F64


def sample_inputs(
    specs: Sequence[TensorSpec], *, batch: int = 1, length: int = 128, varied: bool = False
) -> dict[str, Array]:
    """A named size is `batch` if it is some input's first of several, and otherwise `length`.

    Integers are ones, or if `varied` zeros and ones: those suit masks and nearly every table.
    """
    if unranked := [spec.name for spec in specs if spec.shape is None]:
        raise InputError(
            f"the shape of the input {unranked[0]!r} is unknown: give --shape or --input"
        )
    leading = {spec.shape[0] for spec in specs if spec.shape and len(spec.shape) > 1}
    random = np.random.default_rng(0)
    inputs = {}
    for name, dtype, declared in specs:
        shape = [
            size if isinstance(size, int) else batch if size in leading else length
            for size in declared or ()
        ]
        concrete_shape(f"the input {name!r}", TensorType(F64, tuple(shape)), {})
        if is_float(dtype):
            values: Array = random.random(shape, np.float32)
        else:
            values = random.integers(0, 2, shape) if varied and shape else np.ones(shape)
        inputs[name] = np.asarray(values).astype(dtype)
    return inputs
