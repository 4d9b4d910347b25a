"""Running the blocks of a source module against the table of rules."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorkiln import ops
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.common.context import Complex
from tensorkiln.formats.stablehlo.source import Block, Declared, Grid, Node, SourceModule
from tensorkiln.ir import Dim, Shape, Value
from tensorkiln.ops import Builder
from tensorkiln.ops.custom import CustomCall, CustomRule, emit_custom, qualified_name


class Rule(NamedTuple):
    """`form` says what the function takes.

    "pointwise": real tensors that broadcast; "numbers": real tensors; "moves": tensors whose
    elements it only rearranges; "anything": also tuples, complex numbers and tokens (None).
    """

    function: Callable[..., Any]
    form: str


Function = TypeVar("Function", bound=Callable[..., Any])

# By op, by "@target" for a custom call, and by "composite name".
RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}


def reads(*names: str, form: str = "numbers") -> Callable[[Function], Function]:
    """Enters a function `(node, importer, *operands)`."""

    def enter(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(function, form)))
        return function

    return enter


class Importer(Builder):
    """A builder that remembers what folding would hide about the values that it has made."""

    def __init__(self, source: SourceModule, custom: Mapping[str, CustomRule]) -> None:
        super().__init__()
        self.source, self.custom = source, custom
        self.values: dict[int, Any] = {}
        self.unstretched: dict[Value, Value] = {}
        # The axis along which a value counts from zero.
        self.iotas: dict[Value, int] = {}
        # The operands of divisions and equalities of sizes, by their results.
        self.divisions: dict[Dim, tuple[Dim, Dim]] = {}
        self.equalities: dict[Value, tuple[Dim, Dim]] = {}
        # Counters of loops with their limits, and the updates of one row that they place.
        self.counters: dict[Value, Dim] = {}
        self.row_updates: dict[Value, tuple[Value, Value, Value]] = {}
        self._on_scalars = True

    # Broadcasts, which StableHLO spells out, are taken off again where an op needs none.

    def compact(self, x: Value) -> Value:
        return self.unstretched.get(x, x)

    def stretch(self, x: Value, shape: Sequence[Dim]) -> Value:
        x = self.compact(x)
        result = self.broadcast(x, shape)
        if result is not x:
            self.unstretched[result] = x
        return result

    def counted_axis(self, x: Value) -> int | None:
        """The axis along which `x` counts from zero, if it is an iota."""
        row = self.compact(x)
        axis = self.iotas.get(row)
        return axis if axis is not None and row.shape[axis] == x.shape[axis] else None

    def number(self, x: Value) -> Any:
        """The scalar that a constant is made of, or None."""
        array = self.compact(x).constant
        return array.item() if array is not None and array.size == 1 else None

    def size_in(self, x: Value) -> Dim | None:
        """The one integer in `x`, if constants and shapes fix it."""
        known = self.known_sizes(x) if x.size == 1 else None
        return known[0] if known else None

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        inner = x.producer(ops.reshape)
        return super().reshape(
            inner.operands[0] if inner and inner.operands[0].size == x.size else x, shape
        )

    def pointwise(self, function: Callable[..., Value], *operands: Value) -> Value:
        """`function` of operands that have one shape, or are scalars."""
        parts = [self.compact(x) for x in operands]
        shape: list[Dim] = []
        for axis, sizes in enumerate(zip(*(x.shape for x in operands if x.rank), strict=True)):
            own = [x.shape[axis] for x in parts if x.rank and x.shape[axis] != 1]
            shape.append(min(own or sizes, key=lambda n: (not isinstance(n, int), len(str(n)))))
        parts = [self.conform(x, _where_long(x.shape, shape)) for x in parts]
        return self.stretch(function(*parts), shape)

    # Blocks.

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.params, arguments, strict=True))
        origin = self.origin
        for node in block.nodes:
            self.origin = origin if origin and not (node.location or node.line) else node.label
            results = self._results(node, [self.values[x] for x in node.operands])
            self.values.update(zip(node.results, results, strict=True))
        self.origin = origin
        return [self.values[x] for x in block.results]

    def call(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        return self.run(self.body_of(name), arguments)

    def body_of(self, name: str) -> Block:
        if name not in self.source.functions:
            raise ModelError(f"{self.origin}: the function '{name}' has no body")
        return self.source.functions[name].body

    def each(self, block: Block, *operands: Value) -> list[Value]:
        """A block that is written for scalars, run on all elements of tensors at once.

        Like a rule, it takes and gives quantized values as the numbers that they stand for.
        """
        shape = next((x.shape for x in operands if x.rank), ())
        arguments = [
            self.quantized(x, type) if type.grid else self.cast(x, type.dtype)
            for x, type in zip(operands, block.types, strict=True)
        ]
        before, self._on_scalars = self._on_scalars, False
        results = self.run(block, arguments)
        self._on_scalars = before
        return [self.stretch(x, shape) for x in self._as_numbers(results, block.result_types)]

    def unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self.origin}: {reason}")

    def unknown_ops(self, block: Block) -> frozenset[str]:
        found, blocks, seen = set(), [block], set[str]()
        while blocks:
            for node in blocks.pop().walk():
                if qualified_name(*_custom_name(node)) in self.custom:
                    continue
                if _rule(node) is None:
                    found.add(qualified_name(*_custom_name(node)))
                callees = (set(node.callees) & self.source.functions.keys()) - seen
                seen |= callees
                blocks += map(self.body_of, callees)
        return frozenset(found)

    # Ops.

    def _results(self, node: Node, operands: list[Any]) -> list[Any]:
        rule, custom = _rule(node), self.custom.get(qualified_name(*_custom_name(node)))
        if custom or not rule:
            return self._as_custom(node, operands, custom)
        if not self._on_scalars and rule.form != "pointwise" and node.name not in _ON_ANY_SHAPE:
            if len(operands) == 1 and node.name in _VIEWS and node.shape == ():
                return operands
            raise self.unsupported(
                "the body of a map, reduction, scatter or sort must be elementwise"
            )
        if node.types and all(map(_is_empty, node.types)):
            return [self.constant(np.empty(type.shape, type.dtype)) for type in node.types]
        try:
            results = self._apply(rule, node, operands)
        except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
            # MLIR does not verify custom calls, composites or sizes that it cannot see.
            raise ModelError(f"{self.origin}: its attributes do not fit ({error!r})") from error
        return self._as_declared(node, results)

    def _as_declared(self, node: Node, results: list[Any]) -> list[Any]:
        if len(results) != len(node.types):
            raise ModelError(f"{self.origin}: gives {len(results)} results, not {len(node.types)}")
        for position, (x, type) in enumerate(zip(results, node.types, strict=True)):
            if not isinstance(x, Value) or type.shape is None:
                continue
            if x.dtype != type.dtype:
                raise ModelError(f"{self.origin}: gives {x.type}, but is declared {type.element}")
            if self._on_scalars and x.shape != type.shape:
                own = (*x.shape, *[0] * len(type.shape))
                shape = [a if b is None else b for a, b in zip(own, type.shape, strict=False)]
                results[position] = self.conform(x, shape)
        return results

    def _apply(self, rule: Rule, node: Node, operands: list[Any]) -> list[Any]:
        if rule.form == "anything":
            return _listed(rule.function(node, self, *operands))
        if any(type.is_complex for type in (*node.operand_types, *node.types)):
            return self._on_complex(rule, node, operands)
        if rule.form == "moves":
            return _listed(rule.function(node, self, *operands))
        operands = self._as_numbers(operands, node.operand_types)
        if any(type.grid for type in node.types):
            real = tuple(Declared(t.grid.expressed, t.shape) if t.grid else t for t in node.types)
            stand_in = dataclasses.replace(
                node, types=real, operand_types=(Declared(""),) * len(operands)
            )
            pairs = zip(self._apply(rule, stand_in, operands), node.types, strict=True)
            return [self.quantized(x, type) if type.grid else x for x, type in pairs]
        if narrow := [type.element for type in node.types if type.is_narrow]:
            raise self.unsupported(
                f"{narrow[0]} may be stored, moved and widened, but not computed"
            )
        if rule.form == "pointwise":
            return [self.pointwise(lambda *xs: rule.function(node, self, *xs), *operands)]
        return _listed(rule.function(node, self, *operands))

    def _on_complex(self, rule: Rule, node: Node, operands: list[Any]) -> list[Any]:
        if node.name in COMPLEX_RULES:
            return _listed(COMPLEX_RULES[node.name](node, self, *operands))
        if rule.form != "moves":
            raise self.unsupported("it is not supported on complex numbers")
        return self.on_parts(node, *operands)

    def on_parts(self, node: Node, *operands: Any) -> list[Any]:
        """An op that treats the real and imaginary parts alike."""
        sides = ([x[i] if isinstance(x, Complex) else x for x in operands] for i in (0, 1))
        return list(map(Complex, *(self.on_reals(node, *side) for side in sides)))

    def on_reals(self, node: Node, *operands: Value) -> list[Any]:
        def real(types: Iterable[Declared]) -> tuple[Declared, ...]:
            return tuple(t._replace(element=t.element[8:-1]) if t.is_complex else t for t in types)

        stand_in = dataclasses.replace(
            node,
            types=real(node.types),
            operand_types=real(node.operand_types),
            blocks=tuple(dataclasses.replace(x, types=real(x.types)) for x in node.blocks),
        )
        return self._apply(RULES[node.name], stand_in, list(operands))

    def _grid(self, grid: Grid, x: Value, storage: Any) -> list[Value]:
        shape = () if grid.axis is None else [-1 if i == grid.axis else 1 for i in range(x.rank)]
        scales = self.constant(grid.scales.reshape(shape), Declared(grid.expressed).dtype)
        return [scales, self.constant(grid.zero_points.reshape(shape), storage)]

    def _as_numbers(self, values: Sequence[Value], types: Sequence[Declared]) -> list[Value]:
        return [
            self.emit(ops.dequantize, x, *self._grid(type.grid, x, x.dtype)) if type.grid else x
            for x, type in zip(values, types, strict=True)
        ]

    def quantized(self, x: Value, type: Declared) -> Value:
        assert type.grid is not None
        result = self.emit(ops.quantize, x, *self._grid(type.grid, x, type.dtype))
        limits = type.grid.limits
        if limits is None and type.is_narrow:
            half = 2 ** (int(type.element[-1]) - 1)
            limits = (0, 2 * half - 1) if type.dtype.kind == "u" else (-half, half - 1)
        return self.clamp(result, *limits) if limits else result

    def _as_custom(self, node: Node, operands: list[Any], rule: CustomRule | None) -> list[Any]:
        tensors = [type for type in node.types if type.element != "token"]
        present = [x for x in operands if x is not None]
        if any(type.shape is None or type.is_complex for type in tensors) or not all(
            isinstance(x, Value) for x in present
        ):
            raise self.unsupported("a custom op takes and gives only real tensors")
        types = [(type.dtype, type.shape or ()) for type in tensors]
        domain, name = _custom_name(node)
        call = CustomCall(name, domain, present, _custom_attributes(node), types)
        results: list[Any]
        if rule:
            made = rule(self, call)
            results = [made] if isinstance(made, Value) else list(made)
        else:
            pure = node.name == "custom_call" and not node.attrs.get("has_side_effect")
            results = list(emit_custom(self, call, types, pure=pure))
        for position, type in enumerate(node.types):
            if type.element == "token":
                results.insert(position, None)
        return self._as_declared(node, results)


_ON_ANY_SHAPE = ("constant", "chlo.constant", "func.call", "composite", "bitcast_convert")
_VIEWS = ("reshape", "broadcast_in_dim", "transpose")


def _where_long(own: Shape, shape: Sequence[Dim]) -> list[Dim]:
    return [1 if a == 1 else b for a, b in zip(own, shape, strict=False)]


def _is_empty(type: Declared) -> bool:
    shape = type.shape or ()
    return 0 in shape and None not in shape and not type.is_complex


def _listed(results: Any) -> list[Any]:
    """A tuple is one value; several are a list."""
    return results if isinstance(results, list) else [results]


def _rule(node: Node) -> Rule | None:
    if node.name == "custom_call":
        return RULES.get(f"@{node['call_target_name']}")
    known = RULES.get(f"composite {node['name']}") if node.name == "composite" else None
    return known or RULES.get(node.name)


def _custom_name(node: Node) -> tuple[str, str]:
    """The domain and the name by which users define the op."""
    if node.name in ("custom_call", "composite"):
        domain, _, name = str(
            node.attrs.get("call_target_name") or node.attrs.get("name")
        ).rpartition("::")
        return domain, name
    dialect, _, name = node.name.rpartition(".")
    return dialect or "stablehlo", name


def _custom_attributes(node: Node) -> dict[str, Any]:
    if node.name not in ("custom_call", "composite"):
        return node.attrs
    keys = ("composite_attributes", "mhlo.backend_config", "backend_config")
    given: Any = next(filter(None, map(node.attrs.get, keys)), {})
    return given if isinstance(given, dict) else {"backend_config": given}


def leaves(item: Any) -> Iterator[Value]:
    """The tensors in a value, or in a list of values."""
    if isinstance(item, Value):
        yield item
    elif item is not None:
        for part in item:
            yield from leaves(part)


def rebuilt(item: Any, tensors: Iterator[Value]) -> Any:
    """`item` with the next of `tensors` in place of each of its own."""
    if isinstance(item, Value):
        return next(tensors)
    if item is None:
        return None
    parts = [rebuilt(part, tensors) for part in item]
    return Complex(*parts) if isinstance(item, Complex) else type(item)(parts)
