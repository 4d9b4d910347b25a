"""A target's acceptance test, which serves the report, the choice of forms and the export check."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkiln.formats.tflite.schema import LAYERS, option_defaults
from tensorkiln.formats.tflite.writing.graph import Operator, Tensor

_SCALED_TYPES = ("int8", "uint8", "int16")
# The ops that can mix integer weights with float activations, and where they always have weights.
_WEIGHTS = {
    **dict.fromkeys((*LAYERS, "BATCH_MATMUL", "SVDF"), 1),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"), 1),
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"), 2),
}


def op_name(operator: Operator) -> str:
    return operator.custom_code or operator.name


def dtype_name(tensor: Tensor) -> str:
    if tensor.packed:
        return "int4"
    return {"O": "resource", "S": "string"}.get(tensor.dtype.kind, tensor.dtype.name)


def is_hybrid(operator: Operator) -> bool:
    """Whether it multiplies float activations by integer weights."""
    weights = [x for at, x in enumerate(operator.inputs) if at == _WEIGHTS.get(operator.name)]
    is_float = any(x.dtype.kind == "f" for x in operator.outputs)
    return is_float and any(x and x.dtype.kind in "iu" for x in weights)


@dataclass(frozen=True)
class Rule:
    """One form of an op that a target takes. The fields are the keys of a profile's file."""

    dtypes: Sequence[str] | None = None
    input_dtypes: Mapping[int, Sequence[str]] = field(default_factory=dict)
    quantized: bool = False
    hybrid: bool = True
    per_channel: bool = True
    centred_inputs: Sequence[int] = ()
    dynamic_shapes: bool = True
    min_rank: int = 0
    max_rank: int | None = None
    input_ranks: Mapping[int, Sequence[int]] = field(default_factory=dict)
    max_version: int | None = None
    max_inputs: int | None = None
    max_outputs: int | None = None
    constant_inputs: Sequence[int] = ()
    input_values: Mapping[int, Sequence[Any]] = field(default_factory=dict)
    required_inputs: Sequence[int] = ()
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def objections(self, operator: Operator, constants: Collection[Tensor]) -> list[str]:
        inputs = {at: tensor for at, tensor in enumerate(operator.inputs) if tensor is not None}
        varying = {at: x for at, x in inputs.items() if x.data is None and x not in constants}
        free = {at: x for at, x in varying.items() if at not in self.constant_inputs}
        found = [
            *self._about_types(operator, inputs, free),
            *self._about_shapes(operator, inputs, free),
            *self._about_settings(operator),
            *(f"input {at} is not a constant" for at in varying if at not in free),
            *(f"input {at} is left out" for at in self.required_inputs if at not in inputs),
        ]
        return list(dict.fromkeys(found))

    def _about_types(
        self, operator: Operator, inputs: Mapping[int, Tensor], varying: Mapping[int, Tensor]
    ) -> Iterator[str]:
        general = [tensor for at, tensor in varying.items() if at not in self.input_dtypes]
        for tensor in (*general, *operator.outputs):
            dtype = dtype_name(tensor)
            if self.dtypes is not None and dtype not in self.dtypes:
                yield f"it has {dtype} tensors, not {_either(self.dtypes)}"
            elif self.quantized and dtype in _SCALED_TYPES and tensor.quantization is None:
                yield f"it has {dtype} tensors with no scale"
        for at, allowed in self.input_dtypes.items():
            if at in inputs and dtype_name(inputs[at]) not in allowed:
                yield f"input {at} is {dtype_name(inputs[at])}, not {_either(allowed)}"
        if not self.hybrid and is_hybrid(operator):
            yield "it has integer weights with float activations"
        for at, tensor in inputs.items():
            if (grid := tensor.quantization) is None:
                continue
            if not self.per_channel and np.size(grid.scale) > 1:
                yield f"input {at} has more than one scale"
            if at in self.centred_inputs and np.any(grid.zero_point):
                yield f"input {at} has a zero point other than 0"

    def _about_shapes(
        self, operator: Operator, inputs: Mapping[int, Tensor], varying: Mapping[int, Tensor]
    ) -> Iterator[str]:
        tensors = (*varying.values(), *operator.outputs)
        ranks = [tensor.rank for tensor in tensors]
        if self.max_rank is not None and max(ranks, default=0) > self.max_rank:
            yield f"it has a tensor of rank {max(ranks)}, above {self.max_rank}"
        if ranks and min(ranks) < self.min_rank:
            yield f"it has a tensor of rank {min(ranks)}, below {self.min_rank}"
        for at, allowed in self.input_ranks.items():
            if at in inputs and inputs[at].rank not in allowed:
                yield f"input {at} has rank {inputs[at].rank}, not {_either(allowed)}"
        if not self.dynamic_shapes and any(tensor.dynamic for tensor in tensors):
            yield "its shapes are not fixed (--shape fixes those of the inputs)"

    def _about_settings(self, operator: Operator) -> Iterator[str]:
        if self.max_version is not None and operator.version > self.max_version:
            yield f"it needs version {operator.version} of the op, above {self.max_version}"
        for side, count, limit in (
            ("inputs", len(operator.inputs), self.max_inputs),
            ("outputs", len(operator.outputs), self.max_outputs),
        ):
            if limit is not None and count > limit:
                yield f"it has {count} {side}, above {limit}"
        for at, allowed in self.input_values.items():
            tensor = operator.inputs[at] if at < len(operator.inputs) else None
            if tensor and (tensor.data is None or not np.isin(tensor.data, allowed).all()):
                yield f"input {at} is not a constant that holds only {_either(allowed)}"
        for name, allowed in self.options.items():
            setting = operator.options.get(name, option_defaults()[name])
            if setting not in allowed:
                yield f"{name} is {setting}, not {_either(allowed)}"


@dataclass(frozen=True)
class Profile:
    """With `fallback` the target is a delegate: LiteRT's own kernels run what it rejects."""

    name: str
    device: str
    builtins: Mapping[str, Sequence[Rule]]
    custom: Mapping[str, Sequence[Rule]]
    fallback: bool = False
    split_by_type: bool = False

    def rejection(self, operator: Operator, constants: Collection[Tensor] = ()) -> str | None:
        """Why the target does not run it. `constants` are tensors computed once, from weights."""
        is_custom = operator.name == "CUSTOM"
        rules = (self.custom if is_custom else self.builtins).get(op_name(operator))
        if not rules:
            return f"the target has no such {'custom op' if is_custom else 'op'}"
        nearest = min((rule.objections(operator, constants) for rule in rules), key=len)
        return "; ".join(nearest) or None

    def accepts(self, operator: Operator) -> bool:
        return self.rejection(operator) is None


def _either(items: Sequence[Any]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} or {last}" if others else last
