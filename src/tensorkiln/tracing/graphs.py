"""Calling a `Graph` on tensors."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln.backends import arguments
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.ir import DType, ListType, Module, Value
from tensorkiln.pipeline import Graph
from tensorkiln.tracing.compiled import Compiled
from tensorkiln.tracing.context import builder, contents, hold
from tensorkiln.tracing.dtypes import category
from tensorkiln.tracing.inlining import inline
from tensorkiln.tracing.operands import is_symbolic, value_of
from tensorkiln.tracing.tensor import Tensor
from tensorkiln.tracing.variables import Variable

_compiled: weakref.WeakKeyDictionary[Module, Compiled] = weakref.WeakKeyDictionary()


def call_graph(graph: Graph, inputs: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """One output is a tensor; several are a tuple."""
    module = graph._module
    if module.state:
        raise UnsupportedError(
            "the model has state, which a Graph cannot keep: call tk.function(graph) in its place"
        )
    return one_or_all(call_module(module, in_order(module, inputs, named)))


def with_state(graph: Graph) -> Callable[..., Any]:
    """A function that applies the graph, with variables of its own for the graph's state."""
    module, count = graph._module, len(graph.outputs)
    names = module.input_names[len(graph.inputs) :] if module.state else []
    pairs = zip(module.state, names, strict=True)
    state = [Variable(array, name=name, trainable=False) for array, name in pairs]

    def model(*inputs: Any, **named: Any) -> Any:
        results = call_module(module, [*in_order(module, inputs, named), *state])
        for variable, value in zip(state, results[count:], strict=True):
            variable.assign(value)
        return one_or_all(results[:count])

    return model


def call_module(module: Module, inputs: Sequence[Any]) -> list[Tensor]:
    """In a trace its ops join the caller's. Eagerly it is compiled, once."""
    b, specs = builder(), module.inputs
    if any(isinstance(x.type, ListType) for x in (*module.body.params, *module.body.results)):
        raise UnsupportedError("the model takes or gives a list: use tk.compile to run it")
    values = [_argument(name, x, dtype) for (name, dtype, _), x in zip(specs, inputs, strict=False)]
    values += map(value_of, inputs[len(specs) :])
    if not b.eager:
        return [Tensor(value) for value in inline(b, module, values)]
    if module not in _compiled:
        # A copy, or the entry would keep its own key alive.
        _compiled[module] = Compiled(dataclasses.replace(module), {})
    compiled = _compiled[module]
    results = [hold(array) for array in compiled.run(*map(contents, values))]  # type: ignore[arg-type]
    compiled.record(b, values, results)
    return [Tensor(value) for value in results]


def one_or_all(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def in_order(module: Module, inputs: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
    names = [spec.name for spec in module.inputs]
    if len(inputs) == 1 and isinstance(inputs[0], Mapping) and not named:
        return arguments.in_order(inputs[0], names)
    if len(inputs) > len(names):
        given = f"{len(names)} inputs ({arguments.quoted(names)}), not {len(inputs)}"
        raise InputError(f"the model takes {given}")
    if twice := [name for name in names[: len(inputs)] if name in named]:
        raise InputError(f"input {arguments.quoted(twice)} is given twice")
    return arguments.in_order({**dict(zip(names, inputs, strict=False)), **named}, names)


def _argument(name: str, given: Any, dtype: DType) -> Value:
    if not is_symbolic(given):
        return value_of(arguments.as_tensor(name, given, dtype))
    value = value_of(given)
    if category(value.dtype) > category(dtype):
        raise InputError(
            f"input {name!r} must be {dtype.name}, not {value.dtype.name}: "
            "convert it with astype if that is what you mean"
        )
    return builder().cast(value, dtype)
