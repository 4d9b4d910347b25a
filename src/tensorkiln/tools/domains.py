"""The values that a model can take at each input, as told by what it does with them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln import ops
from tensorkiln.backends.arguments import is_float
from tensorkiln.formats.grids import moved_operands
from tensorkiln.ir import Array, DType, Module, Op, TensorType, Value
from tensorkiln.ir.types import BOOL, F32
from tensorkiln.quantization.grids import Grid

# These keep an index an index, or move a few out of range: those inputs are then refused.
_CARRYING = (ops.cast, ops.add, ops.sub)
_GATHERS = (ops.gather, ops.gather_elements, ops.scatter_elements)
_LONGEST_PATH = 12


@dataclass(frozen=True)
class Domain:
    """`count` is the size of the smallest table that the input indexes.

    `tested` is a number that the model compares the input with, such as a sample rate.
    """

    count: int | None = None
    tested: float | None = None
    is_mask: bool = False
    grid: Grid | None = None

    def draw(
        self, dtype: DType, shape: tuple[int, ...], random: np.random.Generator, signed: bool
    ) -> Array:
        if self.is_mask and shape:
            return _padding_mask(shape, random).astype(dtype)
        if self.count:
            most = self.count if is_float(dtype) else min(self.count, np.iinfo(dtype).max + 1)
            return np.asarray(random.integers(0, most, shape)).astype(dtype)
        if self.tested is not None and np.prod(shape) == 1:
            return np.full(shape, self.tested).astype(dtype)
        if self.grid and is_float(dtype):
            limits = np.iinfo(self.grid.dtype)
            levels = np.asarray(random.integers(limits.min, limits.max + 1, shape))
            return self.grid.real(levels).astype(dtype)
        if is_float(dtype):
            if np.prod(shape) <= 1:
                # Often a rate or a factor, with which the work grows without bound near 0 and 1.
                return np.asarray(random.uniform(0.5, 0.8, shape)).astype(dtype)
            floats = random.standard_normal(shape, F32) if signed else random.random(shape, F32)
            return floats.astype(dtype)
        if not shape:
            return np.ones(shape, dtype)
        if self.grid or dtype.name in ("int8", "uint8"):
            # Pixels, or quantized numbers.
            return random.integers(0, 256**dtype.itemsize, shape).astype(dtype)
        return random.integers(0, 2, shape).astype(dtype)


def _padding_mask(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Each row keeps at least its first half, so that no softmax is left with nothing."""
    length = shape[-1]
    kept = random.integers(-(-length // 2), length + 1, (*shape[:-1], 1))
    return np.asarray(np.arange(length) < kept)


def domains_of(module: Module, grids: Mapping[str, Grid]) -> dict[str, Domain]:
    """`grids` are by input name."""
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in module.body.walk():
        for value in op.operands:
            users[value].append(op)
    params = dict(zip(module.input_names, module.body.params, strict=False))
    domains = {}
    for name, dtype, _ in module.inputs:
        is_tensor = name in params and isinstance(params[name].type, TensorType)
        uses = list(_uses(params[name], users)) if is_tensor else []
        counts = [count for use in uses if (count := _table_size(*use))]
        tested = [
            x.item() for use in uses if (x := _compared_with(*use)) is not None and x.size == 1
        ]
        domains[name] = Domain(
            count=min(counts) if counts and dtype != BOOL and name not in grids else None,
            tested=None if is_float(dtype) else next(filter(None, tested), None),
            is_mask="mask" in name.lower() and "pad" not in name.lower(),
            grid=grids.get(name),
        )
    return domains


def _uses(start: Value, users: Mapping[Value, list[Op]]) -> Iterator[tuple[Op, Value]]:
    """Each op that reads the input's elements, and the value as which it reads them."""
    reached, values = {start}, [start]
    for _ in range(_LONGEST_PATH):
        following = []
        for value in values:
            for op in users.get(value, ()):
                yield op, value
                # A float that has been through sums is a coordinate, not a row of a table.
                carries = op.kind is ops.cast or (
                    op.kind in _CARRYING and not is_float(value.dtype)
                )
                if (carries or value in moved_operands(op)) and op.result not in reached:
                    reached.add(op.result)
                    following.append(op.result)
        values = following


def _table_size(op: Op, value: Value) -> int | None:
    size = None
    if op.kind in _GATHERS and op.operands[1] is value:
        size = op.operands[0].shape[op.axis]
    elif op.kind in (ops.gather_nd, ops.scatter_nd) and op.operands[1] is value:
        depth = value.shape[-1]
        assert isinstance(depth, int)
        axes = op.operands[0].shape[op.attrs.get("batch_axes", 0) :][:depth]
        fixed = [n for n in axes if isinstance(n, int)]
        size = min(fixed, default=None) if len(fixed) == len(axes) else None
    elif (classes := _compared_with(op, value)) is not None and classes.size > 1:
        is_one_hot = np.array_equal(classes.ravel(), np.arange(classes.size))
        size = classes.size if is_one_hot else None
    return size if isinstance(size, int) else None


def _compared_with(op: Op, value: Value) -> Array | None:
    if op.kind not in (ops.equal, ops.not_equal):
        return None
    return next((x.constant for x in op.operands if x is not value), None)
