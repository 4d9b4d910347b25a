"""Turning what callers pass into arrays that compiled code can take."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir import Array, DType
from tensorkiln.ir.types import F32, F64, format_shape


class WrongBuffer(InputError):
    """A buffer given for an output is not of the output's type."""


def quoted(names: Collection[Any]) -> str:
    return ", ".join(map(repr, names)) or "none"


def is_float(dtype: DType) -> bool:
    """By name, since the package that defines bfloat16 is slow to import."""
    return dtype.kind == "f" or dtype.name == "bfloat16"


def in_order(given: Mapping[str, Any], names: Sequence[str]) -> tuple[Any, ...]:
    if not isinstance(given, Mapping):
        raise InputError(
            f"run takes a dict of arrays by name, not {type(given).__name__}; "
            f"the inputs are {quoted(names)}. To pass them in order, call the program itself"
        )
    problems = []
    if unknown := [name for name in given if name not in names]:
        problems.append(f"the model has no input {quoted(unknown)}")
    if missing := [name for name in names if name not in given]:
        problems.append(f"no value was given for {quoted(missing)}")
    if problems:
        raise InputError(f"{', and '.join(problems)}; the inputs are {quoted(names)}")
    return tuple([given[name] for name in names])


def as_tensor(name: str, given: Any, dtype: DType) -> Array:
    """`given` as a dense, aligned array of `dtype`, which is `given` itself where it can be."""
    if type(given).__name__ == "MaskedArray" and given.mask.any():
        raise InputError(f"input {name!r} has masked elements: fill them first")
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {name!r} cannot be read as an array: {error}") from None
    if array.dtype != dtype:
        array = _converted(name, array, dtype, typed=not isinstance(given, (list, tuple, float)))
    return dense(array)


def dense(array: Array) -> Array:
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _converted(name: str, array: Array, dtype: DType, *, typed: bool) -> Array:
    """Python's own numbers are not `typed`: they state no precision that rounding would lose."""
    wrong = f"input {name!r} must be {dtype.name}, not {array.dtype.name}"
    from_float = is_float(array.dtype)
    if not from_float and array.dtype.kind not in "iub":
        raise InputError(f"{wrong}: pass an array or nested lists of numbers")
    if from_float and not is_float(dtype) and (typed or array.size):
        raise InputError(f"{wrong}: convert it with astype if that is what you mean")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if from_float and (not typed or (array.dtype.name == F64.name and dtype == F32)):
            changed = np.isinf(result) & ~np.isinf(array)
        else:
            # A round trip alone misses a sign that wraps there and back.
            changed = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
            changed &= array == array
    if changed.any():
        raise InputError(
            f"{wrong}, and converting it would change the value {array[changed].flat[0]}: "
            "convert it with astype if that is what you mean"
        )
    return result


def as_list(name: str, given: Any, dtype: DType) -> list[Array]:
    if not isinstance(given, (list, tuple)):
        raise InputError(f"input {name!r} must be a list of arrays, not {type(given).__name__}")
    return [as_tensor(name, item, dtype) for item in given]


def output_buffers(
    out: Mapping[str, Any], names: Sequence[str], input_names: Sequence[str], inputs: Sequence[Any]
) -> list[Array | None]:
    """The buffer for each output, if any, once it is known to be safe to write to."""
    if type(out) is not dict and not isinstance(out, Mapping):
        raise InputError(f"out must be a dict of arrays by name; the outputs are {quoted(names)}")
    for name, buffer in out.items():
        if name not in names:
            raise InputError(f"the model has no output {name!r}; the outputs are {quoted(names)}")
        if not isinstance(buffer, np.ndarray) or not buffer.flags.carray:
            raise InputError(f"out[{name!r}] must be a writable, C-contiguous, aligned array")
        for position, given in enumerate(inputs):
            if _overlap(buffer, given):
                raise InputError(
                    f"out[{name!r}] shares memory with input {input_names[position]!r}"
                )
        for other, earlier in out.items():
            if other == name:
                break
            if _overlap(buffer, earlier):
                raise InputError(f"out[{name!r}] shares memory with out[{other!r}]")
    return [out.get(name) for name in names]


def _overlap(buffer: Array, given: Any) -> bool:
    if isinstance(given, np.ndarray):
        if buffer.flags.owndata and given.flags.owndata:
            return buffer is given
        return np.shares_memory(buffer, given)
    return isinstance(given, (list, tuple)) and any(_overlap(buffer, item) for item in given)


def check_buffer(name: str, buffer: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    if buffer.shape != shape or buffer.dtype != dtype:
        raise WrongBuffer(
            f"out[{name!r}] must be {dtype.name}{format_shape(shape)}, "
            f"not {buffer.dtype}{format_shape(buffer.shape)}"
        )
    return buffer
