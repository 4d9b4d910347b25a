"""A TFLite model as plain data, between lowering and the flatbuffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorkiln.ir import Array, DType

# The name of an operator that stands for an op with no form. It is an error only if it is used.
MISSING = "MISSING"


@dataclass(frozen=True, eq=False)
class Quantization:
    """One scale and zero point, or one for each place along `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0


@dataclass(eq=False)
class Tensor:
    """A size of -1 is known only at run time. `data` holds a constant's contents.

    `sample` is the shape when every free size of the inputs has its default, which is what the
    file's `shape` field holds. `name` is a wish: the serializer makes names unique.
    """

    dtype: DType
    shape: tuple[int, ...]
    name: str | None = None
    data: Array | None = None
    quantization: Quantization | None = None
    sample: tuple[int, ...] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dynamic(self) -> bool:
        return -1 in self.shape


@dataclass(eq=False)
class Operator:
    """`name` is a builtin's, as in the schema ("CONV_2D"), or "CUSTOM" with a `custom_code`.

    `options` has the fields of the op's options table in snake case, with enumerations by name:
    `{"padding": "SAME", "stride_w": 2, "fused_activation_function": "RELU"}`. An input that is
    left out is None. `subgraphs` are (then, else) for IF and (condition, body) for WHILE.
    `source` names the node of the source model.
    """

    name: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    subgraphs: tuple[Subgraph, ...] = ()
    version: int = 1
    custom_code: str | None = None
    custom_options: bytes = b""


@dataclass(eq=False)
class Subgraph:
    """Operators in the order that they run. Only constants are shared between subgraphs."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)

    def walk(self) -> Iterator[Operator]:
        """Every operator, each before those nested in it."""
        for operator in self.operators:
            yield operator
            for subgraph in operator.subgraphs:
                yield from subgraph.walk()


@dataclass(eq=False)
class Model:
    """The names are the signature's, one for each input and output of `main`."""

    main: Subgraph
    input_names: list[str]
    output_names: list[str]
    signature: str = "serving_default"
    # The inputs and outputs that are the source's transposed, and by what.
    moved: dict[str, tuple[int, ...]] = field(default_factory=dict)


# Whether a target runs this operator.
Accepts: TypeAlias = Callable[[Operator], bool]
