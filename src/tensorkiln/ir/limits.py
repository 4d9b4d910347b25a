"""The limits on what a model may ask for. Each has a variable of the environment that sets it."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, cast

from tensorkiln.errors import KilnError, LimitError
from tensorkiln.ir.dims import Dim
from tensorkiln.ir.types import DType, format_shape

# Sizes that are read from data are clamped to this, so that sums of a few of them cannot overflow.
LARGEST_SIZE = 2**60
# No address space is larger, and products of sizes below this do not overflow in native code.
LARGEST_BYTES = 2**56
# NumPy's limit, so no variable moves it. The work on a shape grows faster than its length.
MOST_AXES = 64


class Limit(NamedTuple):
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable, "").strip()
        if not text:
            return self.default
        if self.unit == "bytes":
            return min(byte_count(self.variable, text), LARGEST_BYTES)
        return whole_number(self.variable, text)

    def check(self, what: str, amount: int) -> None:
        """`what` is a subject and its verb."""
        if amount > (most := self.value):
            raise LimitError(
                f"{what} {amount:,} {self.unit}, which is over the limit of {most:,}. "
                f"If that is intended, raise {self.variable}"
            )


TENSOR_BYTES = Limit("KILN_MAX_TENSOR_BYTES", 32 * 10**9, "bytes")
NODES = Limit("KILN_MAX_NODES", 10**6, "nodes")
NESTING = Limit("KILN_MAX_NESTING", 48, "levels")
LIMITS = (TENSOR_BYTES, NODES, NESTING)


def check_tensor(what: str, dtype: DType, shape: Sequence[Dim]) -> None:
    """A shape with an open size passes: it is checked when that is known."""
    if len(shape) > MOST_AXES:
        raise LimitError(f"{what} has {len(shape):,} axes, which is over the limit of {MOST_AXES}")
    if all(isinstance(size, int) for size in shape):
        count = math.prod(cast("Sequence[int]", shape)) * dtype.itemsize
        if count > TENSOR_BYTES.value:
            TENSOR_BYTES.check(f"{what}, {dtype.name}{format_shape(tuple(shape))}, takes", count)


# Passes make tensors that are never stored, such as the terms of a sum. Readers should not.
is_reading = ContextVar("is_reading", default=False)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Meanwhile, every tensor that is added to a graph is held to the limit."""
    token = is_reading.set(True)
    try:
        yield
    finally:
        is_reading.reset(token)


def out_of_memory(error: BaseException) -> LimitError:
    detail = f" ({error})" if str(error) else ""
    return LimitError(
        f"not enough memory{detail}: the process is at the limit of what the system gives it"
    )


@contextlib.contextmanager
def system_limits() -> Iterator[None]:
    """The end of the memory or of Python's stack is told as our own limits are."""
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(error) from None
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise out_of_memory(error) from None
    except RecursionError as error:
        raise LimitError(
            "the model is nested too deeply for Python's recursion limit, "
            "which sys.setrecursionlimit raises"
        ) from error


def whole_number(variable: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,30}", text):
        raise KilnError(f"{variable} is {text!r}: it must be a whole number")
    return int(text)


@functools.cache
def byte_count(variable: str, text: str) -> int:
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise KilnError(f"{variable} is {text!r}: use a size such as 500MB or 8GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
