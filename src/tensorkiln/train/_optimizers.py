"""Optimisers. Their state is in variables, so a traced step is one native program."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import tensorkiln.array as xp
from tensorkiln.errors import KilnError
from tensorkiln.ir import DType
from tensorkiln.ir.types import F32, F64, FLOATS, HALVES
from tensorkiln.tracing import GradientTape, Variable
from tensorkiln.tracing.tensor import Tensor

Variables = Iterable[Variable] | Mapping[str, Variable]
# From a variable, its value and its gradient to its next value.
Update = Callable[[Variable, Tensor, Tensor], Tensor]


def _number(name: str, given: Any, below: float = math.inf) -> float:
    if (
        isinstance(given, bool)
        or not isinstance(given, numbers.Real)
        or not 0 <= float(given) < below
    ):
        limits = (
            "of at least 0" if below == math.inf else f"from 0 up to, but not including, {below}"
        )
        raise KilnError(f"{name} must be a number {limits}, not {given!r}")
    return float(given)


def _working_dtype(variable: Variable) -> DType:
    """In sixteen bits, squares of gradients would vanish."""
    return F32 if variable.dtype in HALVES else variable.dtype


def _distinct(given: Any) -> tuple[Variable, ...]:
    if isinstance(given, Mapping):
        given = given.values()
    listed = list(given) if isinstance(given, Iterable) and not hasattr(given, "dtype") else [given]
    for item in listed:
        if not isinstance(item, Variable) or item.dtype not in FLOATS:
            found = item.dtype.name if isinstance(item, Variable) else type(item).__name__
            raise KilnError(
                f"an optimiser takes float variables, such as model.variables, not {found}"
            )
    if not listed:
        raise KilnError("an optimiser needs at least one variable")
    return tuple({id(variable): variable for variable in listed}.values())


class Optimizer:
    # With slots, `optimizer.lr = 0.1` is an error and not a setting that nothing reads.
    __slots__ = ("__weakref__", "_decay", "_names", "_rate", "_variables")

    def __init__(self, variables: Variables, learning_rate: float, weight_decay: float) -> None:
        self._names = dict(variables) if isinstance(variables, Mapping) else {}
        self._variables = _distinct(variables)
        rate = np.float64(_number("learning_rate", learning_rate))
        self._rate = Variable(rate, name="learning_rate", trainable=False)
        self._decay = _number("weight_decay", weight_decay)

    @property
    def variables(self) -> tuple[Variable, ...]:
        return self._variables

    @property
    def learning_rate(self) -> Tensor:
        """Set it to a number or a tensor at any time. A traced step is not compiled again."""
        return self._rate.read()

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        self._rate.assign(rate if isinstance(rate, Tensor) else _number("learning_rate", rate))

    def minimize(self, loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Takes one step down the gradient of `loss(*args, **kwargs)`, and gives what that gave.

        If that is a tuple, its first item is the loss. Only trainable variables change.
        """
        if not callable(loss) or isinstance(loss, Tensor):
            raise KilnError("minimize takes a function that computes the loss, not the loss itself")
        with GradientTape() as tape:
            result = loss(*args, **kwargs)
        target = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(target, Tensor):
            # The tape would add up all the tensors of a list or a dict.
            raise KilnError(
                f"the loss is a tensor, not {type(target).__name__}: compute it with "
                "tensorkiln.array, and return it alone or first in a tuple"
            )
        self.apply(tape.gradient(target, list(self._variables)))
        return result

    def apply(self, gradients: Sequence[Any] | Mapping[str, Any]) -> None:
        """Takes a gradient for each variable, in their order. One that is None changes nothing.

        If the variables were given in a dict, the gradients may be in one with the same keys.
        """
        if not isinstance(gradients, Iterable):
            raise KilnError(f"apply takes a list or a dict of gradients, not {gradients!r}")
        given = self._in_order(gradients) if isinstance(gradients, Mapping) else list(gradients)
        if len(given) != len(self._variables):
            raise KilnError(
                f"{len(given)} gradients were given for {len(self._variables)} variables"
            )
        pairs = zip(self._variables, given, strict=True)
        found = {x: xp.asarray(g, dtype=_working_dtype(x)) for x, g in pairs if g is not None}
        if not found:
            raise KilnError(
                "the loss depends on none of the optimiser's trainable variables: compute it from "
                "them, with tensorkiln.array and tensorkiln.nn rather than NumPy"
            )
        for variable, gradient in found.items():
            if gradient.shape != variable.shape:
                raise KilnError(
                    f"the gradient of {variable.name!r} has the shape {gradient.shape}, not "
                    f"{variable.shape}: give the gradients in the order of optimizer.variables"
                )
        update = self._begin_step(found)
        for variable, gradient in found.items():
            weights = update(variable, xp.astype(variable, gradient.dtype), gradient)
            variable.assign(xp.astype(weights, variable.dtype))

    def _in_order(self, gradients: Mapping[str, Any]) -> list[Any]:
        if unknown := [name for name in gradients if name not in self._names]:
            raise KilnError(
                f"the optimiser has no variable {unknown[0]!r}: use the keys of the dict that it "
                "was made with, or give a list"
            )
        found = {self._names[name]: gradient for name, gradient in gradients.items()}
        return [found.get(variable) for variable in self._variables]

    def _slots(self, name: str) -> dict[Variable, Variable]:
        return {
            x: Variable(
                np.zeros(x._array.shape, _working_dtype(x)),
                name=f"{x.name}/{name}",
                trainable=False,
            )
            for x in self._variables
        }

    def _begin_step(self, moving: Container[Variable]) -> Update:
        """The update of the variables that have a gradient in this step."""
        raise NotImplementedError


class SGD(Optimizer):
    """Gradient descent, as PyTorch's: `weight_decay` times the weights is added to the gradient."""

    __slots__ = ("_momentum", "_nesterov", "_velocities")

    def __init__(
        self,
        variables: Variables,
        learning_rate: float = 0.01,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(variables, learning_rate, weight_decay)
        self._momentum, self._nesterov = _number("momentum", momentum, below=1), nesterov
        if nesterov and not momentum:
            raise KilnError("nesterov needs a momentum above 0")
        self._velocities = self._slots("velocity") if momentum else {}

    def _begin_step(self, moving: Container[Variable]) -> Update:
        rate = self._rate.read()

        def update(variable: Variable, weights: Tensor, gradient: Tensor) -> Tensor:
            if self._decay:
                gradient = gradient + self._decay * weights
            if (slot := self._velocities.get(variable)) is not None:
                velocity = slot.assign(self._momentum * slot + gradient)
                gradient = gradient + self._momentum * velocity if self._nesterov else velocity
            return weights - xp.astype(rate, weights.dtype) * gradient

        return update


class Adam(Optimizer):
    """Adam. `weight_decay` shrinks the weights directly, as in AdamW."""

    __slots__ = ("_betas", "_epsilon", "_means", "_squares", "_steps")

    def __init__(
        self,
        variables: Variables,
        learning_rate: float = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(variables, learning_rate, weight_decay)
        if not isinstance(betas, (tuple, list)) or len(betas) != 2:
            raise KilnError(f"betas must be two numbers, not {betas!r}")
        self._betas = [_number("each of betas", beta, below=1) for beta in betas]
        self._epsilon = _number("epsilon", epsilon)
        self._means, self._squares = self._slots("mean"), self._slots("square")
        # As in PyTorch, each variable counts only the steps in which it had a gradient.
        self._steps = Variable(np.zeros(len(self._variables), F64), name="steps", trainable=False)

    def _begin_step(self, moving: Container[Variable]) -> Update:
        (first, second), places = self._betas, {x: at for at, x in enumerate(self._variables)}
        steps = xp.maximum(self._steps.assign_add([x in moving for x in self._variables]), 1)
        # The corrections for starting at zero go into scalars, which leaves one division a weight.
        root = xp.sqrt(1 - second**steps)
        rates, epsilons = self._rate * root / (1 - first**steps), self._epsilon * root
        share = 1 - self._rate * self._decay

        def update(variable: Variable, weights: Tensor, gradient: Tensor) -> Tensor:
            scalars = rates[places[variable]], epsilons[places[variable]], share
            rate, epsilon, kept = (xp.astype(x, weights.dtype) for x in scalars)
            means, squares = self._means[variable], self._squares[variable]
            mean = means.assign(first * means + (1 - first) * gradient)
            square = squares.assign(second * squares + (1 - second) * (gradient * gradient))
            weights = weights * kept if self._decay else weights
            return weights - rate * mean / (xp.sqrt(square) + epsilon)

        return update
