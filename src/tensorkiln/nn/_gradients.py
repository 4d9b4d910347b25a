"""Cutting a gradient off, and giving a function one of the user's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln.array._math import without_gradient
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Value
from tensorkiln.ir.types import FLOATS
from tensorkiln.ops import derivatives
from tensorkiln.tracing.context import builder, users_line
from tensorkiln.tracing.control import without_effects
from tensorkiln.tracing.operands import value_of
from tensorkiln.tracing.structure import flatten, mapped, rebuild
from tensorkiln.tracing.tape import GradientTape
from tensorkiln.tracing.tensor import Tensor
from tensorkiln.tracing.traced import is_array


def stop_gradient(x: Any) -> Any:
    """The same tensors, through which no gradient passes."""

    def stopped(leaf: Any) -> Tensor:
        tensor = Tensor(value_of(leaf))
        return without_gradient(tensor) if tensor.dtype in FLOATS else tensor

    return mapped(stopped, x)


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for a function that returns `(results, pullback)`.

    `pullback` takes a gradient for each result, and returns one for each tensor among the
    positional arguments, or None for zeros. It is traced, and may use any tensor of the function.
    """

    @functools.wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        b, (leaves, layout) = builder(), flatten(positional)
        leaves = [Tensor(value_of(leaf)) if is_array(leaf) else leaf for leaf in leaves]
        inputs = [value_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        marks = [(tape, len(tape._ops)) for tape in b.tapes]
        with GradientTape() as reader:
            returned = function(*rebuild(layout, leaves), **named)
        title = f"{users_line()}: {getattr(function, '__name__', 'the function')}"
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise KilnError(f"{title} must return its results and a function for their gradients")
        if b.tapes and (variables := reader.watched_variables()):
            raise KilnError(
                f"{title} reads the variable {variables[0].name!r}, which would get no gradient: "
                "pass it as a positional argument"
            )
        results, structure = flatten(returned[0])
        outputs = [value_of(result) for result in results]
        if any(tape._bypasses(mark, inputs, outputs) for tape, mark in marks):
            raise KilnError(
                f"{title} uses a watched tensor that would get no gradient: pass it as a "
                "positional argument, or through stop_gradient"
            )
        if b.tapes or not b.eager:
            with without_effects():
                with b.nested() as pullback:
                    upstream = [Tensor(b.parameter(value.type)) for value in outputs]
                    pullback.results = _fitted(title, returned[1](*upstream), inputs)
                outputs = list(derivatives.with_gradient(b, outputs, inputs, pullback))
        return rebuild(structure, map(Tensor, outputs))

    return call


def _fitted(title: str, given: Any, inputs: Sequence[Value]) -> list[Value]:
    b, (gradients, _) = builder(), flatten(given)
    if len(gradients) != len(inputs):
        raise KilnError(
            f"{title} takes {len(inputs)} tensors, but its gradient function returns "
            f"{len(gradients)}: return one for each, or None"
        )
    fitted = []
    for gradient, x in zip(gradients, inputs, strict=True):
        value = value_of(0 if gradient is None else gradient, x.dtype)
        try:
            fitted.append(b.broadcast(value, x.shape))
        except ShapeError:
            raise ShapeError(
                f"{title} takes {x.type}, but its gradient function returns {value.type} for "
                "that: sum over the axes along which it was broadcast"
            ) from None
    return fitted
