"""A graph whose weights are variables."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import fnmatch
import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from tensorkiln.autodiff.transform import prepare
from tensorkiln.autodiff.weights import Weights, bind
from tensorkiln.errors import KilnError, UnsupportedError
from tensorkiln.ir import Array, Module
from tensorkiln.ir.graph import Facts, TensorSpec
from tensorkiln.pipeline import Graph, for_export, module_of, with_custom_ops
from tensorkiln.tracing import Variable
from tensorkiln.tracing.graphs import call_module, in_order, one_or_all


class Model:
    """A graph to train. Call it on tensors or arrays, eagerly or inside `tensorkiln.function`.

    `trainable` lists the names of the weights to train, or patterns such as `"classifier.*"`.
    By default those are all of the model's parameters. The others stay constants. A model that
    has state starts each call as after `reset`.
    """

    def __init__(self, graph: Graph, trainable: Sequence[str] | str | None = None) -> None:
        self._source = source = with_custom_ops(module_of(graph, "Model"))
        if source.pending:
            for_export(source, "train the model", passes_through=False)
        weights = Weights(source)
        self._known = set(weights.arrays)
        self._variables = {
            name: Variable(weights.arrays[name], name=name) for name in _chosen(weights, trainable)
        }
        self._lifted = self._for_training(weights)

    @property
    def variables(self) -> Mapping[str, Variable]:
        """By the source's names, and in the source's shapes."""
        return MappingProxyType(self._variables)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._source.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._source.outputs

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Takes inputs in order or by name. One output is a tensor; several are a tuple."""
        given = in_order(self._source, inputs, named)
        return one_or_all(call_module(self._lifted, [*given, *self._variables.values()]))

    def graph(self) -> Graph:
        """The model with the values that its variables have now, to save or compile."""
        # Copies, since constants that share an array count as one weight.
        arrays = {name: variable._array.copy() for name, variable in self._variables.items()}
        return Graph(_frozen(self._source, self._known, arrays, Facts({}, {})))

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        """Modules never change, so only the variables are copied."""
        twin = object.__new__(type(self))
        shared = {id(module): module for module in (self._source, self._lifted)}
        memo.update(shared | {id(self): twin})
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        count = sum(variable._array.size for variable in self._variables.values())
        return f"<tensorkiln.train.Model: {count:,} numbers in {len(self._variables)} variables>"

    def _for_training(self, weights: Weights) -> Module:
        def reread(facts: Facts) -> Module:
            shapes = {k: shape for k, shape in facts.shapes.items() if k not in self._variables}
            return self._for_training(Weights(self._source, Facts(shapes, facts.values)))

        arrays = {name: variable._array for name, variable in self._variables.items()}
        module = _lifted(weights, self._known, arrays)
        _without_state(module)
        prepare(module.body)
        module.reread = self._source.reread and reread
        return module


def _without_state(module: Module) -> None:
    """The state's first values become constants, and its next ones are dropped."""
    inputs, outputs, state = len(module.inputs), len(module.outputs), module.state
    module.state = ()
    del module.body.results[outputs:], module.output_names[outputs:]
    bind(module, dict(zip(module.input_names[inputs:], state, strict=True)))


def _lifted(weights: Weights, known: set[str], arrays: Mapping[str, Array]) -> Module:
    """For other shapes, a model may do without some weights, as when a branch is dropped."""
    missing = {name: array for name, array in arrays.items() if name not in weights.arrays}
    changed = (weights.arrays.get(name, x).shape != x.shape for name, x in arrays.items())
    if (missing and not known.issuperset(weights.learnable())) or any(changed):
        raise UnsupportedError(
            "the model has other weights for these shapes: load it with shapes=, then train it"
        )
    weights.arrays |= missing
    return weights.lifted(list(arrays))


def _frozen(source: Module, known: set[str], arrays: Mapping[str, Array], facts: Facts) -> Module:
    weights = Weights(source, facts)
    if weights.module.pending:
        module = dataclasses.replace(weights.module)
    else:
        module = _lifted(weights, known, arrays)
        bind(module, arrays)
    module.reread = source.reread and functools.partial(_frozen, source, known, arrays)
    return module


def _chosen(weights: Weights, trainable: Sequence[str] | str | None) -> list[str]:
    """An exact name may be any float constant. A pattern finds only those that are parameters."""
    learnable = weights.learnable()
    if trainable is None:
        if not learnable:
            raise KilnError(
                "the model has no float weights to train: if it is quantized, train its float form"
            )
        return learnable
    patterns = [trainable] if isinstance(trainable, str) else trainable
    if not isinstance(patterns, (list, tuple)) or not all(isinstance(x, str) for x in patterns):
        raise KilnError(f"trainable must be a list of names or patterns, not {trainable!r}")
    if not patterns:
        raise KilnError("trainable is empty: name some weights, or leave it out to train them all")
    found: set[str] = set()
    for pattern in patterns:
        matches = [name for name in learnable if fnmatch.fnmatchcase(name, pattern)]
        if pattern not in weights.arrays and not matches:
            like = difflib.get_close_matches(pattern, learnable) or learnable[-3:]
            raise KilnError(
                f"no weight matches {pattern!r}: the model has {len(learnable)}, such as "
                f"{', '.join(map(repr, like))}. Model(graph).variables lists them all"
            )
        found.update([pattern] if pattern in weights.arrays else matches)
    return [name for name in weights.arrays if name in found]
