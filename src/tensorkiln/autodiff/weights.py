"""A model's weights as parameters, and back.

Reading folds what is done to constants, so `fc.weight` may be gone and only its transpose be left,
or a table may be there twice. Reading again with the folds recorded shows what stems from what.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import Array, Module, Op, Region, TensorType, Value
from tensorkiln.ir.graph import Facts
from tensorkiln.ir.traverse import copy_module, remove_dead_ops
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops import Builder, folding, quantized
from tensorkiln.passes.matching import PRODUCTS

# From this position on, operands are statistics, masks or grids, which a gradient must not train.
_SETTINGS = {
    ops.batch_norm: 3,
    ops.attention: 3,
    **dict.fromkeys((ops.quantize, ops.dequantize, quantized.fake_quant, ops.resize), 1),
}
_ONLY_SETTINGS = (ops.select, ops.less, ops.less_equal, ops.equal, ops.not_equal, ops.pow_)
# Outside of a product, a constant that reaches this is there to mask.
_LARGEST_WEIGHT = 1e4


class Weights:
    """The float constants of a module by name, those that reading has folded away too."""

    def __init__(self, module: Module, facts: Facts | None = None) -> None:
        with folding.recorded_folds() as folds:
            self.module = module.reread(facts or Facts({}, {})) if module.reread else module
        self.arrays: dict[str, Array] = {}
        # Arrays are known by their identity, which copies of a module keep.
        self._folds = _leading_to(self.module.body, folds)
        self._made = {id(array) for _, arrays in self._folds for array in arrays}
        self._name_all()

    def _uses(self) -> Iterator[tuple[Op, int, Value]]:
        for op in (*(op for op, _ in self._folds), *self.module.body.walk()):
            for position, value in enumerate(op.operands):
                if value.constant is not None and value.dtype in FLOATS:
                    yield op, position, value

    def _name_all(self) -> None:
        """A constant with no name in the source is called after the first op that uses it."""
        seen, taken = set[int](), Counter[str]()
        for op, position, value in sorted(self._uses(), key=lambda use: use[2].name is None):
            array = value.constant
            assert array is not None
            if id(array) in seen or (value.name is None and id(array) in self._made):
                continue
            seen.add(id(array))
            name = value.name or f"{op.label}:{position}"
            taken[name] += 1
            self.arrays[name if taken[name] == 1 else f"{name}#{taken[name]}"] = array

    def stored(self) -> dict[str, Array]:
        """Those that the source holds, without what reading has computed from them."""
        return {name: array for name, array in self.arrays.items() if id(array) not in self._made}

    def learnable(self) -> list[str]:
        """The names of those that look like parameters: no scalars, statistics, masks or grids."""
        used, biases, factors = set[int](), set[int](), set[int]()
        folded = {op for op, _ in self._folds}
        for op, position, value in self._uses():
            if op in folded:
                continue
            if op.kind not in _ONLY_SETTINGS and position < _SETTINGS.get(op.kind, position + 1):
                used.add(id(value.constant))
                if op.kind is ops.add and any(map(_is_product, op.operands)):
                    biases.add(id(value.constant))
                if op.kind in PRODUCTS:
                    factors.add(id(value.constant))
        for op, arrays in reversed(self._folds):
            for marked in (used, biases, factors):
                if not marked.isdisjoint(map(id, arrays)):
                    marked.update(id(value.constant) for value in op.operands)

        def is_parameter(array: Array) -> bool:
            if array.ndim > 1 and array.size and id(array) in factors:
                return True
            several = array.size > 1 or bool(array.shape and array.size and id(array) in biases)
            return several and max(float(array.max()), -float(array.min())) < _LARGEST_WEIGHT

        stored = self.stored().items()
        return [name for name, array in stored if id(array) in used and is_parameter(array)]

    def lifted(self, names: Sequence[str]) -> Module:
        """A copy that takes these weights as inputs, after its own."""
        module, b = copy_module(self.module), Builder()
        values: dict[int, Value] = {}
        for name in names:
            array = self.arrays[name]
            values[id(array)] = b.parameter(TensorType(array.dtype, array.shape), name)
        for op, arrays in self._folds:
            if any(id(value.constant) in values for value in op.operands):
                b.origin, b.device = op.origin, op.device
                operands = [values.get(id(x.constant)) or _copied(b, x) for x in op.operands]
                for array, value in zip(
                    arrays, b.emit_all(op.kind, *operands, **op.attrs), strict=True
                ):
                    values.setdefault(id(array), value)
        body, at = module.body, len(module.inputs)
        substitute(body, lambda x: x if x.constant is None else values.get(id(x.constant), x))
        body.params[at:at], module.input_names[at:at] = b.region.params, names
        body.ops[:0] = b.region.ops
        remove_dead_ops(body)
        module.reread = None
        return module


def _is_product(value: Value) -> bool:
    while view := value.producer(ops.reshape):
        value = view.operands[0]
    return value.producer(*PRODUCTS) is not None


def _copied(b: Builder, constant: Value) -> Value:
    copy = b.constant(constant.constant)
    copy.name = constant.name
    return copy


def _leading_to(region: Region, folds: Sequence[folding.Fold]) -> list[folding.Fold]:
    """The folds that made the region's float constants from other constants."""
    needed = {id(op.value) for op in region.walk() if op.kind is ops.constant}
    kept = []
    for op, arrays in reversed(folds):
        made = [id(array) for array in arrays if array.dtype in FLOATS]
        operands = {id(value.constant) for value in op.operands}
        if not needed.isdisjoint(made) and operands.isdisjoint(made):
            needed |= operands
            kept.append((op, arrays))
    return kept[::-1]


def substitute(region: Region, change: Callable[[Value], Value]) -> None:
    """Changes every use of a value, in place."""
    region.results = list(map(change, region.results))
    for op in region.ops:
        op.operands = list(map(change, op.operands))
        for nested in op.regions:
            substitute(nested, change)


def bind(module: Module, arrays: Mapping[str, Array]) -> None:
    """Makes constants of the inputs that `lifted` added, in place."""
    body, b, end = module.body, Builder(), len(module.inputs)
    start, constants = end - len(arrays), {}
    for name, param in zip(module.input_names[start:end], body.params[start:end], strict=True):
        constants[param] = b.constant(np.asarray(arrays[name]))
        constants[param].name = name
    del body.params[start:end], module.input_names[start:end]
    substitute(body, lambda value: constants.get(value, value))
    body.ops[:0] = b.region.ops
