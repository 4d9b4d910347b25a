"""The object that users call: it checks arguments once for each signature, and keeps the plan."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tensorkiln.backends import arguments
from tensorkiln.backends.signature import Signature, UnmetAssumption, check_shape
from tensorkiln.errors import InputError, KilnError, ModelError, RunError
from tensorkiln.ir import Array, ListType, Symbol
from tensorkiln.ir.graph import Facts, Pending, TensorSpec

KEPT_PLANS = 1024
KEPT_SPECIALISATIONS = 16

# NumPy's flags for C-contiguous and aligned.
_DENSE = 0x101


class Plan(Protocol):
    """A compiled module with its sizes fixed. Arguments are dense, and of the right types."""

    def run(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]: ...

    def run_into(
        self, arrays: tuple[Any, ...], buffers: Sequence[Array | None]
    ) -> tuple[Any, ...]: ...

    def profile(self, arrays: tuple[Any, ...]) -> list[Any]:
        """The time of each kernel and host op in one run."""


class Compiled(Protocol):
    signature: Signature
    host_ops: Sequence[str]

    def plan(self, sizes: Mapping[Symbol, int]) -> Plan: ...


# The model under some facts: compiled, or still pending on more.
Variant = Compiled | Pending


class Program:
    """A compiled model. Several threads may call it at once."""

    def __init__(
        self,
        variant: Variant,
        specialise: Callable[[Facts], Variant],
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
    ) -> None:
        self._general, self._specialise = variant, specialise
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)
        self._input_names = tuple(spec.name for spec in inputs)
        self._output_names = tuple(spec.name for spec in outputs)
        types = () if isinstance(variant, Pending) else variant.signature.inputs
        self._lists = {name for name, type in types if isinstance(type, ListType)}
        self._plans: dict[Any, Plan] = {}
        self._specialisations: dict[Hashable, Variant] = {}
        # The inputs whose values, and not only shapes, choose a plan. It only ever grows, so keys
        # made before and after differ in length.
        self._watched: tuple[int, ...] = ()
        self._lock = threading.Lock()
        self._specialising = threading.Lock()
        _programs.add(self)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input, in the source's order."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output, in the source's order."""
        return self._outputs

    @property
    def host_ops(self) -> list[str]:
        """The ops that run outside native code, in every specialisation made so far."""
        found: list[str] = []
        for variant in [self._general, *self._specialisations.copy().values()]:
            if not isinstance(variant, Pending):
                seen = set(found)
                found += [op for op in variant.host_ops if op not in seen]
        return found

    def __call__(self, *arrays: Any) -> Any:
        """Takes the inputs in order. One output is an array; several are a tuple."""
        try:
            plan, arrays = self._prepare(arrays)
            results = plan.run(arrays)
        except MemoryError as error:
            raise _out_of_memory(error) from None
        return results[0] if len(results) == 1 else results

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Takes and gives arrays by name. `out` holds buffers for any of the outputs."""
        names = self._input_names
        if type(inputs) is dict and len(inputs) == len(names):
            try:
                given = tuple([inputs[name] for name in names])
            except KeyError:
                given = arguments.in_order(inputs, names)
        else:
            given = arguments.in_order(inputs, names)
        try:
            plan, arrays = self._prepare(given)
            if out is None:
                results = plan.run(arrays)
            else:
                # Both what was given and what it became: a conversion may be a view or a copy.
                arguments.output_buffers(out, self._output_names, inputs)
                passed = dict(zip(names, arrays, strict=True))
                buffers = arguments.output_buffers(out, self._output_names, passed)
                results = plan.run_into(arrays, buffers)
        except MemoryError as error:
            raise _out_of_memory(error) from None
        return dict(zip(self._output_names, results))  # noqa: B905 (strict doubles the cost)

    def reset(self) -> None:
        """Forgets the state that lasts from call to call. An ONNX model has none."""

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self._inputs, self._outputs))
        return f"<tensorkiln.Program ({inputs}) -> ({outputs})>"

    def _prepare(self, given: tuple[Any, ...]) -> tuple[Plan, tuple[Any, ...]]:
        """Only arguments that needed no conversion ever match the key of a plan."""
        try:
            key: list[Any] = [(type(a), a.dtype, a.shape, a.flags.num & _DENSE) for a in given]
            if self._watched:
                key += [given[position].tobytes() for position in self._watched]
            return self._plans[tuple(key)], given
        except (AttributeError, LookupError, TypeError):
            pass
        arrays = self._convert(given)
        return self._plans.get(self._key(arrays)) or self._new_plan(arrays), arrays

    def _key(self, arrays: tuple[Any, ...]) -> Hashable:
        types = [
            (np.ndarray, a.dtype, a.shape, _DENSE) if type(a) is np.ndarray else None
            for a in arrays
        ]
        return (*types, *(arrays[position].tobytes() for position in self._watched))

    def _convert(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(given) == 1 and isinstance(given[0], Mapping):
            raise InputError("to pass inputs by name, use program.run(inputs)")
        if len(given) != len(self._inputs):
            raise InputError(
                f"the model takes {len(self._inputs)} inputs "
                f"({arguments.quoted(self._input_names)}), not {len(given)}"
            )
        return tuple(
            (arguments.as_list if name in self._lists else arguments.as_tensor)(name, item, dtype)
            for (name, dtype, _), item in zip(self._inputs, given, strict=True)
        )

    def _new_plan(self, arrays: tuple[Any, ...]) -> Plan:
        named = dict(zip(self._input_names, arrays, strict=True))
        variant, facts = self._complete(self._general, Facts({}, {}), named)
        try:
            plan, watched = _bind(variant, arrays)
        except UnmetAssumption as unmet:
            shapes = {name: a.shape for name, a in named.items() if name not in self._lists}
            values = {
                self._input_names[position]: arrays[position]
                for position in _read_positions(variant)
            }
            facts = Facts(shapes, {**facts.values, **values})
            try:
                variant, facts = self._complete(self._specialised(facts), facts, named)
                plan, watched = _bind(variant, arrays)
            except KilnError:
                raise InputError(str(unmet)) from None
        watched += [self._input_names.index(name) for name in facts.values]
        with self._lock:
            self._watched += tuple(sorted(set(watched) - set(self._watched)))
            _keep(self._plans, self._key(arrays), plan, KEPT_PLANS)
        return plan

    def _complete(
        self, variant: Variant, facts: Facts, named: Mapping[str, Any]
    ) -> tuple[Compiled, Facts]:
        """Tells a pending module just what it asks of the arguments, until it asks no more."""
        while isinstance(variant, Pending):
            for name, _, shape in variant.inputs:
                if shape is not None:
                    check_shape(name, shape, named[name].shape)
            needs, shapes = variant.needs, dict(facts.shapes)
            for name in needs.ranks | needs.values | {name for name, _ in needs.sizes}:
                actual = named[name].shape
                known = shapes.get(name, (None,) * len(actual))
                shapes[name] = tuple(
                    size if name in needs.values or (name, axis) in needs.sizes else known[axis]
                    for axis, size in enumerate(actual)
                )
            values = {**facts.values, **{name: named[name] for name in needs.values}}
            assert shapes != facts.shapes or len(values) > len(facts.values), f"{needs} are known"
            facts = Facts(shapes, values)
            try:
                variant = self._specialised(facts)
            except ModelError as error:
                raise InputError(f"the model cannot take these inputs: {error}") from None
        return variant, facts

    def _specialised(self, facts: Facts) -> Variant:
        values = sorted((name, array.tobytes()) for name, array in facts.values.items())
        key = (tuple(sorted(facts.shapes.items())), tuple(values))
        with self._specialising:
            variant = self._specialisations.pop(key, None)
            if variant is None:
                copies = {name: array.copy() for name, array in facts.values.items()}
                variant = self._specialise(Facts(facts.shapes, copies))
            if _keep(self._specialisations, key, variant, KEPT_SPECIALISATIONS):
                with self._lock:
                    self._plans.clear()  # They would keep the dropped code and weights alive.
        return variant


def _read_positions(variant: Compiled) -> list[int]:
    return [position for position, _ in variant.signature.reads]


def _bind(variant: Compiled, arrays: tuple[Any, ...]) -> tuple[Plan, list[int]]:
    return variant.plan(variant.signature.bind(arrays)), _read_positions(variant)


def _keep(kept: dict[Hashable, Any], key: Hashable, item: Any, limit: int) -> bool:
    """Adds an item, and tells whether the oldest had to go."""
    kept[key] = item
    if full := len(kept) > limit:
        del kept[next(iter(kept))]
    return full


def _out_of_memory(error: MemoryError) -> RunError:
    return RunError(f"not enough memory for these inputs: {error or 'try smaller ones'}")


_programs: weakref.WeakSet[Program] = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that held a lock during a fork does not exist in the child to release it."""
    for program in _programs:
        program._lock, program._specialising = threading.Lock(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
