"""A TFLite model as plain data, between lowering and the flatbuffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.ir import Array, DType
from tensorkiln.ir.types import F32, I64
from tensorkiln.quantization.grids import Grid

# The name of an operator that stands for an op with no form. It is an error only if it is used.
MISSING = "MISSING"
ACTIVATION = "fused_activation_function"


@dataclass(frozen=True, eq=False)
class Quantization:
    """One scale and zero point, or one for each place along `axis`.

    With `block`, a matrix has a float16 scale for each run of that many elements in a row.
    """

    scale: Array
    zero_point: Array
    axis: int = 0
    block: int | None = None

    @classmethod
    def of(cls, grid: Grid) -> Quantization:
        return cls(np.array([grid.scale], F32), np.array([grid.zero_point], I64))


@dataclass(eq=False)
class Tensor:
    """A size of -1 is known only at run time. `data` holds a constant's contents.

    `sample` is the shape when every free size of the inputs has its default, which is what the
    file's `shape` field holds. `name` is a wish: the serializer makes names unique. A `packed`
    constant is int8 here, and four bits in the file.
    """

    dtype: DType
    shape: tuple[int, ...]
    name: str | None = None
    data: Array | None = None
    quantization: Quantization | None = None
    sample: tuple[int, ...] | None = None
    packed: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dynamic(self) -> bool:
        return -1 in self.shape

    @property
    def grid(self) -> Grid | None:
        """Its quantization, if that is one for the whole tensor."""
        given = self.quantization
        if given is None or given.scale.size > 1 or given.block:
            return None
        return Grid(float(given.scale[0]), int(given.zero_point[0]), self.dtype)

    def on(self, grid: Grid) -> Tensor:
        """A new tensor of its shape on this grid. A constant's numbers are rounded to that."""
        made = Tensor(grid.dtype, self.shape, None, None, Quantization.of(grid), self.sample)
        if self.data is not None:
            own = self.grid
            made.name, made.data = self.name, grid.levels(own.real(self.data) if own else self.data)
        return made


@dataclass(eq=False)
class Operator:
    """`name` is a builtin's, as in the schema ("CONV_2D"), or "CUSTOM" with a `custom_code`.

    `options` has the fields of the op's options table in snake case, with enumerations by name:
    `{"padding": "SAME", "stride_w": 2, "fused_activation_function": "RELU"}`. An input that is
    left out is None. `subgraphs` are (then, else) for IF and (condition, body) for WHILE.
    `source` names the node of the source model. A QUANTIZE with `ties_up` was trained that way.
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
    ties_up: bool = False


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
