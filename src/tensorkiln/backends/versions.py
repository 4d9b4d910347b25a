"""The compiled versions of one model: the general one, and those made for particular inputs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from tensorkiln.backends.signature import Signature, UnmetAssumption, check_shape
from tensorkiln.backends.state import State, StatefulPlan
from tensorkiln.errors import InputError, KilnError, ModelError
from tensorkiln.ir import Array, ListType, Module, Symbol
from tensorkiln.ir.graph import Facts, Pending, TensorSpec
from tensorkiln.ir.traverse import copy_module

KEPT_SPECIALISATIONS = 16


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
Version = Compiled | Pending


class Versions:
    """`dropped` counts the specialisations that have made way for newer ones."""

    def __init__(
        self,
        general: Version,
        inputs: Sequence[TensorSpec],
        reread: Callable[[Facts], Module],
        build: Callable[[Module], Compiled],
    ) -> None:
        self.general, self.inputs, self.reread, self.build = general, inputs, reread, build
        self.names = [spec.name for spec in inputs]
        self.special: dict[Hashable, Version] = {}
        self.dropped = 0
        self.lock = threading.Lock()
        self.state = State()
        if isinstance(general, Pending):
            # A tensor of unknown rank is the first thing that a pending module asks about.
            self.lists = {spec.name for spec in inputs if spec.shape is None} - general.needs.ranks
        else:
            self.lists = {name for name, t in general.signature.inputs if isinstance(t, ListType)}

    def host_ops(self) -> list[str]:
        found: list[str] = []
        for version in [self.general, *self.special.copy().values()]:
            if not isinstance(version, Pending):
                seen = set(found)
                found += [op for op in version.host_ops if op not in seen]
        return found

    def plan(self, arrays: tuple[Any, ...]) -> tuple[Plan, set[int]]:
        """Also gives the positions of the inputs whose values the plan depends on."""
        known = Facts({}, {})
        try:
            compiled, known = self._complete(self.general, known, arrays)
            return self._bound(compiled, known, arrays)
        except UnmetAssumption as unmet:
            pairs = zip(self.names, arrays, strict=True)
            shapes = {name: array.shape for name, array in pairs if name not in self.lists}
            read = {self.names[position]: arrays[position] for position in unmet.read_inputs}
            loose = Facts(self._loose_shapes(arrays), known.values)
            for facts in (loose, Facts(shapes, {**known.values, **read})):
                with contextlib.suppress(KilnError):
                    return self._plan_under(facts, arrays)
            raise InputError(str(unmet)) from None

    def plan_with_ones(self, arrays: tuple[Any, ...]) -> tuple[Plan, set[int]] | None:
        """For a check that failed in mid-run: a version that knows which open sizes are one."""
        has_ones = any(
            actual == 1 and not isinstance(declared, int)
            for (name, _, shape), array in zip(self.inputs, arrays, strict=True)
            if name not in self.lists
            for declared, actual in zip(shape or [None] * array.ndim, array.shape, strict=True)
        )
        return self._plan_under(Facts(self._loose_shapes(arrays), {}), arrays) if has_ones else None

    def _plan_under(self, facts: Facts, arrays: tuple[Any, ...]) -> tuple[Plan, set[int]]:
        return self._bound(*self._complete(self._specialised(facts, arrays), facts, arrays), arrays)

    def _bound(
        self, compiled: Compiled, facts: Facts, arrays: tuple[Any, ...]
    ) -> tuple[Plan, set[int]]:
        deciding = {position for position, _ in compiled.signature.reads}
        deciding.update(map(self.names.index, facts.values))
        plan = compiled.plan(compiled.signature.bind(arrays))
        if initial := compiled.signature.state:
            plan = StatefulPlan(plan, self.state, initial)
        return plan, deciding

    def _complete(
        self, version: Version, facts: Facts, arrays: tuple[Any, ...]
    ) -> tuple[Compiled, Facts]:
        """Tells a pending module just what it asks of the arguments, until it asks no more."""
        while isinstance(version, Pending):
            named = dict(zip(self.names, arrays, strict=True))
            for name, _, shape in version.inputs:
                if shape is not None:
                    check_shape(name, shape, named[name].shape)
            needs, shapes = version.needs, dict(facts.shapes)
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
                version = self._specialised(facts, arrays)
            except ModelError as error:
                raise InputError(f"the model cannot take these inputs: {error}") from None
        return version, facts

    def _loose_shapes(self, arrays: tuple[Any, ...]) -> dict[str, tuple[int | str | None, ...]]:
        """Fixes only the ones and splits only the names that clash, to serve other sizes too."""
        labels: dict[str, dict[int, str]] = {}

        def size(declared: int | str | None, actual: int) -> int | str | None:
            if actual == 1 or not isinstance(declared, str):
                return 1 if actual == 1 else None
            group = labels.setdefault(declared, {})
            return group.setdefault(actual, declared + "'" * len(group))

        return {
            name: tuple(map(size, declared or [None] * array.ndim, array.shape))
            for (name, _, declared), array in zip(self.inputs, arrays, strict=True)
            if name not in self.lists
        }

    def _specialised(self, facts: Facts, arrays: tuple[Any, ...]) -> Version:
        values = sorted((name, array.tobytes()) for name, array in facts.values.items())
        key = (tuple(sorted(facts.shapes.items())), tuple(values))
        with self.lock:
            version = self.special.pop(key, None) or self._new_version(facts, arrays)
            self.special[key] = version
            if len(self.special) > KEPT_SPECIALISATIONS:
                del self.special[next(iter(self.special))]
                self.dropped += 1
        return version

    def _new_version(self, facts: Facts, arrays: tuple[Any, ...]) -> Version:
        copies = {name: array.copy() for name, array in facts.values.items()}
        module = self.reread(Facts(facts.shapes, copies))
        if module.pending:
            return module.pending
        # Inputs that it would refuse must not cost a compile.
        Signature.split_from(copy_module(module)).bind(arrays)
        return self.build(module)
