"""Calibration data: checked once, and kept on disk so that it can be read again."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tensorkiln.errors import InputError, KilnError
from tensorkiln.ir import Array, DType, Module
from tensorkiln.ir.graph import TensorSpec
from tensorkiln.ir.types import FLOATS, format_shape

Inputs: TypeAlias = dict[str, Array]


class Run(Protocol):
    def run(self, inputs: Inputs) -> dict[str, Any]: ...

    def reset(self) -> None: ...


class Runtime(NamedTuple):
    """What this package needs of the layers above it."""

    compile: Callable[[Module], Run]
    # Arrays in the order and dtypes of these inputs, or an `InputError`.
    convert: Callable[[Mapping[str, Any], Sequence[TensorSpec]], Inputs]


class Batch(NamedTuple):
    """`label` is how messages name it."""

    label: str
    inputs: Inputs


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except KilnError as error:
        raise InputError(f"{label}: {error}") from None


class Batches:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._index: list[tuple[str, int, dict[str, tuple[DType, tuple[int, ...]]]]] = []

    def __len__(self) -> int:
        return len(self._index)

    def add(self, batch: Batch) -> None:
        types = {name: (array.dtype, array.shape) for name, array in batch.inputs.items()}
        self._index.append((batch.label, self._file.seek(0, 2), types))
        for array in batch.inputs.values():
            self._file.write(array.tobytes())

    def __getitem__(self, position: int) -> Batch:
        label, offset, types = self._index[position]
        self._file.seek(offset)
        inputs = {name: np.empty(shape, dtype) for name, (dtype, shape) in types.items()}
        for array in inputs.values():
            self._file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return Batch(label, inputs)

    def spread(self, most: int | None = None) -> range:
        """The positions of at most that many batches."""
        return range(0, len(self), -(-len(self) // (most or len(self))))


def _checked(item: Any, label: str, specs: Sequence[TensorSpec], runtime: Runtime) -> Batch:
    if isinstance(item, Batch):
        label, item = item
    if not isinstance(item, Mapping):
        example = ", ".join(f"{spec.name!r}: array" for spec in specs)
        raise InputError(f"{label} is a {type(item).__name__}, not a dict like {{{example}}}")
    with blaming(label):
        inputs = runtime.convert(item, specs)
    for spec, array in zip(specs, inputs.values(), strict=True):
        wanted = array.shape if spec.shape is None else spec.shape
        sizes = itertools.zip_longest(wanted, array.shape)
        if len(wanted) != array.ndim or any(isinstance(a, int) and a != b for a, b in sizes):
            raise InputError(
                f"{label}: the input {spec.name!r} has the shape {format_shape(array.shape)}, "
                f"but the model takes {format_shape(wanted)}"
            )
        if array.dtype in FLOATS and np.isnan(array).any():
            raise InputError(f"{label}: the input {spec.name!r} holds NaN")
    return Batch(label, inputs)


@contextlib.contextmanager
def stored(
    source: Iterable[Any] | None, specs: Sequence[TensorSpec], runtime: Runtime
) -> Iterator[Batches | None]:
    """`source` is read once, and may reuse its buffers."""
    if source is None:
        yield None
        return
    names = ", ".join(repr(spec.name) for spec in specs)
    if isinstance(source, (Mapping, str, bytes, np.ndarray)) or not (
        isinstance(source, Iterable) or hasattr(source, "__getitem__")
    ):
        raise InputError(
            f"calibration must be a list or generator of dicts with the keys {names}, "
            f"not a {type(source).__name__}"
        )
    with tempfile.TemporaryFile() as file:
        batches = Batches(file)
        for position, item in enumerate(source):
            batch = _checked(item, f"calibration batch {position}", specs, runtime)
            try:
                batches.add(batch)
            except OSError as error:
                raise KilnError(
                    f"cannot keep the calibration data in {tempfile.gettempdir()}: "
                    f"{error.strerror}. Give fewer batches, or set TMPDIR"
                ) from None
        if not len(batches):
            raise InputError(f"the calibration data is empty: give at least one batch of {names}")
        yield batches
