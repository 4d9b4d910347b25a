"""What a rule sees of a TFLite op, and the table of rules."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tensorkiln import ops
from tensorkiln.formats.common.context import Context
from tensorkiln.formats.tflite import rules
from tensorkiln.formats.tflite.schema import OPTION_ENUMS, camel_case, enum_names
from tensorkiln.formats.tflite.source import DECODING_ERRORS, SourceOp
from tensorkiln.formats.tflite.tensors import Grid, SourceTensor
from tensorkiln.ir import Dim, Value
from tensorkiln.ir.limits import MOST_AXES
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops import Builder

if TYPE_CHECKING:
    from tensorkiln.formats.tflite.importer import Importer

_Function = TypeVar("_Function", bound=Callable[..., Any])

ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "NONE": lambda b, x: x,
    "RELU": lambda b, x: b.maximum(x, 0),
    "RELU_N1_TO_1": lambda b, x: b.clamp(x, -1, 1),
    "RELU6": lambda b, x: b.clamp(x, 0, 6),
    "TANH": lambda b, x: b.tanh(x),
}


class Rule(NamedTuple):
    function: Callable[..., Any]
    stored: bool
    moves: bool
    operands: Sequence[inspect.Parameter]

    def check_inputs(self, node: Node) -> None:
        """The function's own signature says which inputs may be left out."""
        inputs = node.source.inputs
        named = [x for x in self.operands if x.kind is not x.VAR_POSITIONAL]
        if len(inputs) > len(named) == len(self.operands):
            raise node.error(f"it has {len(inputs)} inputs, but takes at most {len(named)}")
        for position in range(max(len(inputs), sum(x.default is x.empty for x in named))):
            operand = self.operands[min(position, len(self.operands) - 1)]
            if position >= len(inputs) or not operand.annotation.endswith(("None", "Any")):
                node.input(position)


_RULES: dict[tuple[str, bool], Rule] = {}


def reads(
    *names: str, stored: bool = False, moves: bool = False, custom: bool = False
) -> Callable[[_Function], _Function]:
    """Makes `function(node, builder, *inputs)` the meaning of builtin ops, or of `custom` ones.

    The function sees real numbers: quantized inputs are dequantized, and its results quantized.
    With `stored` it takes and gives the integers themselves. One that only `moves` elements does
    so too, and is applied to each part of complex tensors.
    """

    def enter(function: _Function) -> _Function:
        operands = list(inspect.signature(function).parameters.values())[2:]
        rule = Rule(function, stored or moves, moves, operands)
        _RULES.update({(name, custom): rule for name in names})
        return function

    return enter


@functools.cache
def rule_table() -> Mapping[tuple[str, bool], Rule]:
    """Every rule, by the op's name and whether it is custom."""
    for module in pkgutil.iter_modules(rules.__path__):
        importlib.import_module(f"{rules.__name__}.{module.name}")
    return _RULES


def real(b: Builder, x: Value, grid: Grid | None) -> Value:
    """The numbers that a tensor's stored integers stand for."""
    if grid is None:
        return x
    blocks = (*x.shape[:-1], x.shape[-1] // grid.block, grid.block) if grid.block else x.shape
    scale, zero_point = b.constant(grid.scale), b.constant(grid.zero_point)
    return b.reshape(b.emit(ops.dequantize, b.reshape(x, blocks), scale, zero_point), x.shape)


def stored(b: Builder, x: Value, tensor: SourceTensor) -> Value:
    """Real numbers as a tensor holds them."""
    if x.dtype not in FLOATS:
        return x
    if (grid := tensor.grid) is None:
        return b.cast(x, tensor.dtype) if tensor.dtype in FLOATS else x
    zero_point = b.constant(grid.zero_point, tensor.dtype)
    return b.emit(ops.quantize, b.widen(x), b.constant(grid.scale), zero_point)


class _NoOptions:
    """LiteRT zeroes the options of an op that has no table of them."""

    def __getattr__(self, name: str) -> int:
        return 0


class Node(Context):
    """`options` is the op's table, with the schema's field names."""

    def __init__(self, source: SourceOp, importer: Importer) -> None:
        super().__init__(importer.b, source.label)
        self.source, self.importer, self.name = source, importer, source.name
        self.options: Any = source.options or _NoOptions()
        self.output_count = len(source.outputs)
        self.is_recurrent = self.name.endswith(("LSTM", "RNN", "SVDF"))

    @property
    def output(self) -> SourceTensor:
        return self.source.outputs[0]

    def input(self, position: int) -> SourceTensor:
        inputs = self.source.inputs
        if position >= len(inputs) or (tensor := inputs[position]) is None:
            raise self.error(f"its input {position} is missing")
        return tensor

    def sizes(self, value: Value, *, signed: bool = True) -> list[Dim]:
        self.check_list(self.static_size(value.size), value.rank)
        return super().sizes(value, signed=signed)

    def static_ints(self, value: Value) -> list[int]:
        self.check_list(self.static(value).size, value.rank)
        return super().static_ints(value)

    def check_list(self, count: int, rank: int = 1) -> None:
        """Such an operand has an entry for each output, or for each axis, or a table's two."""
        if count > max(self.output_count, MOST_AXES * (1 + (rank > 1))):
            raise self.error(f"{count} sizes or axes are more than a tensor can have")

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """A custom op's options by name if they are a FlexBuffers map, or else their bytes."""
        from flatbuffers import flexbuffers

        if not (packed := self.source.custom_options):
            return {}
        try:
            root = flexbuffers.GetRoot(packed)
            found = root.Value if root.IsMap else None
        except (*DECODING_ERRORS, RecursionError):
            found = None
        if found is None:
            return {"custom_options": packed}
        return {key: tuple(item) if type(item) is list else item for key, item in found.items()}

    def choice(self, field: str, options: Mapping[str, Any]) -> Any:
        """What `options` holds for the name of a field's value."""
        number = getattr(self.options, camel_case(field))
        if (name := enum_names(OPTION_ENUMS[field]).get(number, str(number))) not in options:
            raise self.unsupported(f"its {field} {name} is not supported")
        return options[name]

    def activated(self, x: Value) -> Value:
        """Outside recurrent layers LiteRT ignores a fused TANH, which no model can mean."""
        known = {name: f for name, f in ACTIVATIONS.items() if self.is_recurrent or name != "TANH"}
        apply = self.choice("fused_activation_function", known)
        result: Value = apply(self.b, x)
        return result
