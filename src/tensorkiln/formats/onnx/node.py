"""What a rule sees of an ONNX node, and the table of rules."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats import needs
from tensorkiln.formats.onnx import rules, tensors
from tensorkiln.formats.onnx.source import SourceNode
from tensorkiln.ir import Array, Dim, DType, Value, dims
from tensorkiln.ops.emitter import Assumption

if TYPE_CHECKING:
    from tensorkiln.formats.onnx.importer import Importer, Scope

_REMOTE = 10**6
_REQUIRED: Any = object()
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    since: int
    until: int | None
    containers: bool
    narrow: bool

    @functools.cached_property
    def arity(self) -> tuple[int, int | None]:
        """How many inputs it needs, and how many it can take."""
        parameters = list(inspect.signature(self.function).parameters.values())[2:]
        named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        return sum(p.default is p.empty for p in named), None if variadic else len(named)


_RULES: dict[tuple[str, str], list[Rule]] = {}


def reads(
    *op_types: str,
    since: int = 1,
    until: int | None = None,
    domain: str = "",
    containers: bool = False,
    narrow: bool = False,
) -> Callable[[_Function], _Function]:
    """Makes `function(node, builder, *inputs)` the meaning of ops, for opsets `since` to `until`.

    An input that may be left out needs the default None. The function gives one value, or one for
    each output, with None for any that is not wanted. With `containers` it takes sequences and
    optionals. With `narrow` it takes constants of under a byte and 8-bit floats, widened.
    """

    def enter(function: _Function) -> _Function:
        for op_type in op_types:
            rule = Rule(function, since, until, containers, narrow)
            _RULES.setdefault((domain, op_type), []).append(rule)
        return function

    return enter


@functools.cache
def rule_table() -> Mapping[tuple[str, str], Sequence[Rule]]:
    """Every rule, by domain and op type."""
    for module in pkgutil.iter_modules(rules.__path__):
        importlib.import_module(f"{rules.__name__}.{module.name}")
    return _RULES


def find_rule(domain: str, op_type: str, opset: int) -> Rule | None:
    for rule in rule_table().get((domain, op_type), ()):
        if rule.since <= opset <= (rule.until or opset):
            return rule
    return None


class Node:
    """Attributes are numbers, strings, arrays, graphs, or tuples of them."""

    def __init__(
        self, source: SourceNode, inputs: list[Any], importer: Importer, scope: Scope
    ) -> None:
        self.source, self.inputs, self.importer, self.scope = source, inputs, importer, scope
        self.op_type = source.op_type
        self.label = scope.label or source.label
        self.opset = scope.opset(source.domain)
        self.attributes = scope.attributes(source)
        self.output_count = len(source.outputs)

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        if name not in self.attributes and default is _REQUIRED:
            raise self.error(f"the attribute '{name}' is missing")
        return self.attributes.get(name, default)

    def one_of(self, name: str, options: Collection[Any], default: Any = _REQUIRED) -> Any:
        if (key := self.attr(name, default)) not in options:
            raise self.error(f"{name} is {key!r}, not one of {', '.join(map(str, options))}")
        return key

    def choice(self, name: str, options: Mapping[Any, Any], default: Any = _REQUIRED) -> Any:
        """What `options` holds for an attribute's value."""
        return options[self.one_of(name, options, default)]

    def dtype(self, name: str, default: DType = _REQUIRED) -> DType:
        """An attribute that names an element type."""
        code = self.attr(name, _REQUIRED if default is _REQUIRED else 0)
        if not code and default is not _REQUIRED:
            return default
        return tensors.supported(tensors.stored_dtype(code), f"{self.label}: '{name}'")

    def stored_dtype(self, position: int) -> DType:
        """An input's dtype in the file, which for a `narrow` rule may not be that of its value."""
        dtype: DType = self.inputs[position].dtype
        return self.importer.narrow.get(self.inputs[position], dtype)

    def axis(self, name: str = "axis", *, default: int = _REQUIRED, rank: int | None = None) -> int:
        """An attribute as an axis that is not negative: of the first input, unless `rank`."""
        return self.axes([self.attr(name, default)], rank)[0]

    def axes(self, axes: Iterable[int], rank: int | None = None) -> list[int]:
        """The same distinct axes, none of them negative."""
        given, count = list(axes), self.inputs[0].rank if rank is None else rank
        for axis in given:
            if not -count <= axis < count:
                raise self.error(f"axis {axis} is out of range for a tensor of rank {count}")
        found = [axis % count for axis in given]
        if len(set(found)) < len(found):
            raise self.error(f"the axes {given} name one axis twice")
        return found

    def wants(self, position: int) -> bool:
        """Whether anything uses this output."""
        outputs = self.source.outputs
        return position < len(outputs) and outputs[position] in self.scope.used

    # What must be known at import. Where the model's inputs decide it, these end the reading with
    # a pending module, and the rule runs again once the inputs are known.

    def static(self, value: Value) -> Array:
        if value.constant is not None:
            return value.constant
        what = f"{self.label}: '{value.name}'" if value.name else f"{self.label}: an operand"
        return needs.resolve(self.importer.b.open_regions, [value], (), what)[0][0]

    def static_ints(self, value: Value) -> list[int]:
        return [int(item) for item in self.static(value).flat]

    def static_lists(self, *values: Value | None) -> list[list[int] | None]:
        """Several optional lists, asked for together so that one reread serves them all."""
        unknown = [value for value in values if value is not None and value.constant is None]
        if unknown:
            needs.resolve(self.importer.b.open_regions, unknown, (), f"{self.label}: an operand")
        return [None if value is None else self.static_ints(value) for value in values]

    def static_int(self, value: Value) -> int:
        return int(self._only(self.static_ints(value)))

    def static_size(self, size: Dim) -> int:
        if isinstance(size, int):
            return size
        regions, what = self.importer.b.open_regions, f"{self.label}: the size {size}"
        return dims.evaluate(size, needs.resolve(regions, [], size.symbols, what)[1])

    # What may vary from run to run.

    def sizes(self, value: Value, *, signed: bool = True) -> list[Dim]:
        """The elements of an integer tensor as dimensions. Only their number must be static."""
        b = self.importer.b
        if not isinstance(value.size, int):
            value = b.reshape(value, [self.static_size(value.size)])
        return b.to_sizes(value, signed=signed)

    def size(self, value: Value, *, signed: bool = True) -> Dim:
        size: Dim = self._only(self.sizes(value, signed=signed))
        return size

    def assume_at_least(self, a: Dim, b: Dim) -> bool:
        """Whether `a >= b` may be relied on: proved, or checked so that failing means a reread."""
        if dims.at_least(a, b):
            return True
        if dims.at_least(b, a + 1) or not self.importer.can_reread(a, b):
            return False
        with self.importer.b.within(self.importer.b.open_regions[0]):
            message = f"{a} was taken to be at least {b}"
            # A written file does not spend nodes on testing a limit of millions.
            remote = isinstance(a, int) and a >= _REMOTE
            self.importer.b.require_at_least(a, b, message if remote else Assumption(message))
        return True

    def error(self, message: str) -> ModelError:
        return ModelError(f"{self.label}: {message}")

    def unsupported(self, message: str) -> UnsupportedError:
        return UnsupportedError(f"{self.label}: {message}")

    def _only(self, items: Sequence[Any]) -> Any:
        if len(items) != 1:
            raise self.error(f"an input holds {len(items)} numbers in place of one")
        return items[0]
