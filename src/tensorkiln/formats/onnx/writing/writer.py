"""The table of writing rules, and what a rule writes with."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from onnx import defs

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.onnx.writing.graph import Graph, Node, Tensor, element_type
from tensorkiln.formats.onnx.writing.sizes import Sizes
from tensorkiln.ir import Array, DType, Op, OpKind, Region, Value
from tensorkiln.ir.traverse import use_counts
from tensorkiln.ir.types import BF16, BOOL, F16, F32, FLOATS, I8, I16, I32, I64, U8, U16, U32, U64
from tensorkiln.ops.folding import SMALL

Input: TypeAlias = Tensor | Value | Array | None
Written: TypeAlias = Tensor | Sequence[Tensor] | None
_Function = TypeVar("_Function", bound=Callable[["Writer", Op], Written])

# What to compute in when an op does not take a dtype. Integers wrap alike in a wider one.
_WIDER = {BF16: F32, F16: F32, BOOL: U8, U8: I32, I8: I32, I16: I32, U16: I32, U32: I64, U64: I64}
# The specification allows these, but ONNX Runtime, which most files are written for, does not.
_SELDOM_RUN = frozenset([I16, U16, U32, U64])
_NO_BYTES = frozenset(["Where", "Pow", "Neg", "ReduceSum", "ReduceProd", "CumSum", "MatMul"])


class Rule(NamedTuple):
    function: Callable[[Writer, Op], Written]
    when: Callable[[Op, int], bool]


RULES: dict[OpKind, list[Rule]] = {}


def writes(
    *kinds: OpKind, when: Callable[[Op, int], bool] = lambda op, opset: True, first: bool = False
) -> Callable[[_Function], _Function]:
    """A composite for which no rule's `when(op, opset)` holds is decomposed.

    A rule that goes `first` looks for a pattern ending in the op, and gives None to pass.
    """

    def enter(function: _Function) -> _Function:
        for kind in kinds:
            rules = RULES.setdefault(kind, [])
            rules.insert(0 if first else len(rules), Rule(function, when))
        return function

    return enter


@functools.cache
def _allowed(op_type: str, opset: int, position: int) -> frozenset[str]:
    inputs = defs.get_schema(op_type, opset).inputs
    return frozenset(inputs[min(position, len(inputs) - 1)].types)


def _type_name(dtype: DType) -> str:
    return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(dtype.name, dtype.name) })"


class Writer:
    """Writes every op in order. A pattern reads past its parts, which are then pruned as dead."""

    def __init__(self, body: Region, opset: int) -> None:
        self.opset, self.uses = opset, use_counts(body)
        self.graph, self.region = Graph(), body
        self.tensors: dict[Value, Tensor] = {}
        self.label = ""
        self.sizes = Sizes(self)
        # What has been made, in this graph or in one that encloses it.
        self.made: ChainMap[Hashable, Any] = ChainMap()
        self._constants: dict[Hashable, Tensor] = {}

    def write_ops(self, region: Region) -> None:
        outer = self.region, self.label, self.sizes.near
        for op in region.ops:
            self.region, self.label, self.sizes.near = region, op.label, op.operands
            rules = (rule for rule in RULES.get(op.kind, ()) if rule.when(op, self.opset))
            attempts = (rule.function(self, op) for rule in rules)
            if (found := next((item for item in attempts if item is not None), None)) is None:
                raise self.unsupported(f"ONNX has no form of this {op.kind.name}")
            tensors = [found] if isinstance(found, Tensor) else found
            self.define(op.results, tensors, op)
        self.region, self.label, self.sizes.near = outer

    def define(self, values: Sequence[Value], tensors: Sequence[Tensor], op: Op | None) -> None:
        """The values' shapes bind the symbols that `op` defines, or all of them for inputs."""
        for value, tensor in zip(values, tensors, strict=True):
            self.tensors[value], tensor.hint = tensor, tensor.hint or value.name
            if op is None or op.defines:
                self.sizes.bind(value, op.defines if op else None)

    @contextmanager
    def nested(self) -> Iterator[Graph]:
        outer = self.graph, self.made
        self.graph, self.made = Graph(), self.made.new_child()
        yield self.graph
        self.graph, self.made = outer

    def only(self, value: Value, *kinds: OpKind) -> Op | None:
        """The op that makes `value` for one use only, so that a pattern may absorb it."""
        return value.producer(*kinds) if self.uses[value] == 1 else None

    # Tensors.

    def tensor(self, item: Tensor | Value | Array) -> Tensor:
        if isinstance(item, Value):
            return self.tensors[item]
        return item if isinstance(item, Tensor) else self.constant(item)

    def constant(self, value: Any, dtype: DType | None = None, hint: str | None = None) -> Tensor:
        array = np.asarray(value, dtype)
        place = (array.__array_interface__["data"], array.strides)
        key = (array.dtype, array.shape, array.tobytes() if array.size <= SMALL else place)
        return self._constants.setdefault(key, Tensor(array.dtype, hint, array))

    def ints(self, values: Any) -> Tensor:
        return self.constant(values, I64)

    # Nodes.

    def node(
        self, op_type: str, *inputs: Input, dtype: DType | None = None, **attributes: Any
    ) -> Tensor:
        """The result has the dtype of the first input, unless given."""
        first = next(item for item in inputs if item is not None) if dtype is None else None
        (result,) = self.nodes(
            op_type, inputs, [first.dtype if first is not None else dtype], **attributes
        )
        return result

    def nodes(
        self, op_type: str, inputs: Sequence[Input], dtypes: Sequence[Any], **attributes: Any
    ) -> Sequence[Tensor]:
        """An equal node that is already there is used again. An attribute of None is left out."""
        tensors = tuple(None if item is None else self.tensor(item) for item in inputs)
        given = {name: _frozen(item) for name, item in attributes.items() if item is not None}
        key = (op_type, tensors, len(dtypes), tuple(given.items()))
        if key not in self.made:
            self.made[key] = self.fresh(op_type, tensors, dtypes, given)
        outputs: Sequence[Tensor] = self.made[key]
        return outputs

    def fresh(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        dtypes: Sequence[DType],
        attributes: dict[str, Any],
    ) -> Sequence[Tensor]:
        self._require(op_type, inputs)
        if BF16 in dtypes:
            self.need(16 if op_type in ("If", "Loop", "Scan") else 13, "bfloat16")
        # The IR may hold a whole number, such as an epsilon of 0, where ONNX takes only a float.
        known = defs.get_schema(op_type, self.opset).attributes
        attributes = {
            name: float(item) if known[name].type == defs.OpSchema.AttrType.FLOAT else item
            for name, item in attributes.items()
        }
        self.graph.nodes.append(Node(op_type, inputs, list(map(Tensor, dtypes)), attributes))
        return self.graph.nodes[-1].outputs

    def compute(
        self, op_type: str, *inputs: Input, dtype: DType | None = None, **attributes: Any
    ) -> Tensor:
        """As `node`, in a wider dtype if the op does not take that of its operands."""
        first = int(op_type == "Where")
        tensors = [None if item is None else self.tensor(item) for item in inputs]
        operand = tensors[first]
        assert operand is not None
        wide = self.usable_dtype(op_type, operand.dtype, first)
        shared = 1 if op_type.startswith(("Reduce", "Cum")) else len(tensors)
        tensors[first:shared] = [item and self.cast(item, wide) for item in tensors[first:shared]]
        result = self.node(op_type, *tensors, dtype=wide if dtype is None else dtype, **attributes)
        return self.cast(result, operand.dtype) if dtype is None else result

    def usable_dtype(self, op_type: str, dtype: DType, position: int = 0) -> DType:
        def suits(wide: DType) -> bool:
            if op_type in _NO_BYTES and wide.itemsize == 1 and (op_type, wide) != ("Where", U8):
                return False
            # Signed 64-bit integers wrap as unsigned ones do, but do not compare or divide so.
            seldom = wide in _SELDOM_RUN and (wide != U64 or op_type in _NO_BYTES)
            return not seldom and self.takes(op_type, wide, position)

        wide = dtype
        while not suits(wide) and wide in _WIDER:
            if wide == U64 and op_type not in _NO_BYTES:
                break
            wide = _WIDER[wide]
        return wide if self.takes(op_type, wide, position) else dtype

    def takes(self, op_type: str, dtype: DType, position: int = 0, opset: int = 0) -> bool:
        opset = opset or self.opset
        return defs.has(op_type, opset) and _type_name(dtype) in _allowed(op_type, opset, position)

    def cast(self, item: Tensor | Value, dtype: DType) -> Tensor:
        tensor = self.tensor(item)
        if tensor.dtype == dtype:
            return tensor
        if tensor.array is not None and tensor.array.size <= SMALL:
            return self.constant(tensor.array.astype(dtype))
        return self.node("Cast", tensor, dtype=dtype, to=element_type(dtype))

    def indices(self, value: Value) -> Tensor:
        """For an op that takes int32 or int64."""
        return self.tensor(value) if value.dtype == I32 else self.cast(value, I64)

    def with_axes(self, op_type: str, x: Input, axes: Sequence[int], **attributes: Any) -> Tensor:
        """An op whose `axes` were an attribute before they became an input."""
        make = self.compute if op_type.startswith("Reduce") else self.node
        if "axes" in defs.get_schema(op_type, self.opset).attributes:
            return make(op_type, x, axes=axes, **attributes)
        return make(op_type, x, self.ints(axes), **attributes)

    def extreme(self, op_type: str, x: Tensor, y: Tensor) -> Tensor:
        """Min or Max, which took only floats before opset 12."""
        if self.opset >= 12 or x.dtype in FLOATS:
            return self.compute(op_type, x, y)
        sides = (x, y) if op_type == "Min" else (y, x)
        return self.compute("Where", self.compute("Less", x, y, dtype=BOOL), *sides)

    def transpose(self, x: Tensor | Value, perm: Sequence[int]) -> Tensor:
        if list(perm) == sorted(perm):
            return self.tensor(x)
        return self.node("Transpose", x, perm=perm)

    # What an opset cannot say.

    def need(self, opset: int, what: str) -> None:
        if self.opset < opset:
            raise NeedsOpset(opset, f"{self.label}: {what} needs opset {opset} or newer")

    def unsupported(self, message: str) -> UnsupportedError:
        return UnsupportedError(f"{self.label}: {message}")

    def _require(self, op_type: str, inputs: Sequence[Tensor | None]) -> None:
        def fits(opset: int) -> bool:
            if not defs.has(op_type, opset):
                return False
            return all(
                x is None
                or any(_type_name(x.dtype) in name for name in _allowed(op_type, opset, i))
                for i, x in enumerate(inputs)
            )

        if not fits(self.opset):
            names = dict.fromkeys(x.dtype.name for x in inputs if x)
            what = f"{op_type} of {' and '.join(names)}" if names else op_type
            later = filter(fits, range(self.opset, defs.onnx_opset_version() + 1))
            self.need(next(later, 0), what)
            raise self.unsupported(f"no ONNX opset has {what}")


class NeedsOpset(UnsupportedError):
    def __init__(self, opset: int, message: str) -> None:
        super().__init__(message)
        self.opset = opset


def _frozen(item: Any) -> Any:
    return tuple(item) if isinstance(item, (list, range)) else item
