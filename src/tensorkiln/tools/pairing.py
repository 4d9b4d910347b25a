"""Which input and output of one model is which of another, and how their numbers translate."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.backends.arguments import as_tensor, is_float, quoted
from tensorkiln.errors import KilnError
from tensorkiln.ir.graph import TensorSpec
from tensorkiln.quantization.grids import Grid
from tensorkiln.tools.compare import distance
from tensorkiln.tools.runners import Model
from tensorkiln.tools.runtimes import Arrays
from tensorkiln.tools.tensors import real

Order = tuple[int, ...]


class Pairing:
    """Of a first model with a second, which may have other names, layouts and dtypes.

    `moved` has the order in which the second holds the axes of the first's inputs and outputs.
    Where it is given, nothing else may differ. `notes` tells of all that was guessed.
    """

    def __init__(
        self, first: Model, second: Model, moved: Mapping[str, Sequence[int]] | None = None
    ) -> None:
        self.first, self.second, self.strict = first, second, moved is not None
        self.moved = {name: tuple(order) for name, order in (moved or {}).items()}
        self.notes: list[str] = []
        self.inputs = self._paired_inputs()
        self._outputs: dict[str, str] | None = None
        self._translated: list[tuple[Arrays, Arrays]] = []

    def _paired_inputs(self) -> dict[str, TensorSpec]:
        ours, theirs = ({x.name: x for x in m.module.inputs} for m in (self.first, self.second))
        pairs = _by_name(ours, theirs)
        left = [n for n in ours if n not in pairs and n not in self.first.state]
        right = [n for n in theirs if n not in pairs.values() and n not in self.second.state]
        for name in list(left) if len(left) == len(right) and not self.strict else ():
            if fitting := [n for n in right if _best_order(ours[name], theirs[n]) is not None]:
                same = [
                    n for n in fitting if is_float(ours[name].dtype) == is_float(theirs[n].dtype)
                ]
                pairs[name] = (same or fitting)[0]
                left.remove(name)
                right.remove(pairs[name])
                self.notes.append(f"the input {name!r} is taken to be {pairs[name]!r}")
        if left or right:
            listed = (", ".join(map(str, m.graph.inputs)) for m in (self.first, self.second))
            raise KilnError("the models' inputs do not match: ({}) and ({})".format(*listed))
        for name, other in pairs.items() if not self.strict else ():
            if (order := _best_order(ours[name], theirs[other])) is None:
                raise KilnError(
                    f"the models' inputs do not match: {ours[name]} and {theirs[other]}"
                )
            if order != tuple(sorted(order)):
                self.moved[name] = order
                self.notes.append(f"the input {name!r} is given with its axes as {list(order)}")
        return {name: theirs[other] for name, other in pairs.items()}

    def specs(self) -> list[TensorSpec]:
        """The first model's inputs, with every size that either model fixes."""
        specs, fixed = [], dict[int | str, int]()
        for name, dtype, shape in self.first.module.inputs:
            if (other := self.inputs.get(name)) and other.shape is not None:
                order = np.argsort(self.moved.get(name, range(len(other.shape))))
                theirs = tuple(other.shape[axis] for axis in order)
                shape = theirs if shape is None else shape
                pairs = zip(shape, theirs, strict=False)
                fixed |= {a: b for a, b in pairs if isinstance(a, str) and isinstance(b, int)}
            specs.append(TensorSpec(name, dtype, shape))
        return [
            x._replace(shape=x.shape and tuple(fixed.get(n, n) for n in x.shape)) for x in specs
        ]

    def first_state(self) -> Arrays:
        """For the first model's inputs that are state in the second, whose runtime keeps it."""
        state = self.second.state
        return {name: state[x.name] for name, x in self.inputs.items() if x.name in state}

    def grids(self) -> dict[str, Grid]:
        """The second model's, by the names of the first's inputs."""
        grids = self.second.grids
        return {
            name: grids[other.name] for name, other in self.inputs.items() if other.name in grids
        }

    def for_second(self, inputs: Arrays) -> Arrays:
        """The same dict each time, so that a runner knows it again."""
        if self.second is self.first:
            return inputs
        for known, translated in self._translated:
            if known is inputs:
                return translated
        translated = dict(self.second.state)
        for name, (other, dtype, _) in self.inputs.items():
            array = inputs[name]
            ours, theirs = self.first.grids.get(name), self.second.grids.get(other)
            if (ours, array.dtype) != (theirs, dtype):
                array = real(array, ours) if is_float(dtype) or theirs else array
                if theirs and dtype == theirs.dtype and is_float(array.dtype):
                    array = theirs.levels(array)
            if name in self.moved:
                array = array.transpose(self.moved[name])
            translated[other] = as_tensor(
                other, array.astype(dtype) if is_float(dtype) else array, dtype
            )
        self._translated.append((inputs, translated))
        return translated

    def outputs(self, expected: Arrays, actual: Arrays) -> dict[str, str]:
        """The second model's name for each. Where names do not tell, the closest is taken."""
        if self._outputs is None:
            pairs = _by_name(expected, actual)
            states = (
                m.module.output_names[len(m.graph.outputs) :] for m in (self.first, self.second)
            )
            ours, theirs = states
            left = [n for n in expected if n not in pairs and n not in ours]
            right = [n for n in actual if n not in pairs.values() and n not in theirs]
            options = [] if self.strict else [(a, b) for a in left for b in right]
            options.sort(key=lambda p: distance(*self.aligned(p[0], p[1], expected, actual)[::-1]))
            for name, other in options:
                if name not in pairs and other not in pairs.values():
                    pairs[name] = other
                    self.notes.append(f"the output {name!r} is taken to be {other!r}")
            self._outputs = pairs
        return self._outputs

    def unpaired(self, expected: Arrays, actual: Arrays) -> str | None:
        """A runtime does not show the state, and two models need not keep theirs alike."""
        pairs = _by_name(expected, actual) | self.outputs(expected, actual)
        states = [m.module.output_names[len(m.graph.outputs) :] for m in (self.first, self.second)]
        paired = {*pairs, *pairs.values(), *states[0], *states[1]}
        if paired.issuperset(expected) and paired.issuperset(actual):
            return None
        return f"the outputs are {quoted(actual)}, not {quoted(expected)}"

    def aligned(self, name: str, other: str, expected: Arrays, actual: Arrays) -> tuple[Any, Any]:
        """Two outputs in the first's layout, and as real numbers if their grids differ."""
        wanted, given = expected[name], actual[other]
        ours, theirs = self.first.grids.get(name), self.second.grids.get(other)
        if not self.strict and (ours, wanted.dtype) != (theirs, given.dtype):
            wanted, given = real(wanted, ours), real(given, theirs)
        if self.strict or self.second is self.first:
            order = self.moved.get(name, ())
            fits = order and len(order) == given.ndim
            return wanted, given.transpose(np.argsort(order)) if fits else given
        views = [given.transpose(order) for order in _orders(given.ndim)]
        views = [view for view in views if view.shape == wanted.shape] or [given]
        # Sizes that happen to be equal say nothing of the layout.
        return wanted, min(views, key=lambda x: distance(x, wanted)) if self.moved else views[0]


def _by_name(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """TensorFlow's converters add a prefix and a port to names."""

    def stem(name: str) -> str:
        return name.removeprefix("serving_default_").removesuffix(":0")

    pairs = {name: name for name in ours if name in theirs}
    stems = {stem(name): name for name in theirs if name not in pairs}
    for name in ours:
        if name not in pairs and stem(name) in stems:
            pairs[name] = stems.pop(stem(name))
    return pairs


def _orders(rank: int) -> Iterator[Order]:
    """As they are, with the channels moved to the end, and with them moved back."""
    yield tuple(range(rank))
    if rank > 2:
        yield 0, *range(2, rank), 1
        yield 0, rank - 1, *range(1, rank - 1)


def _best_order(ours: TensorSpec, theirs: TensorSpec) -> Order | None:
    """The order under which most sizes are the same. None if they clash under every one."""
    if ours.shape is None or theirs.shape is None:
        return ()
    if len(ours.shape) != len(theirs.shape):
        return None
    scores = {}
    for order in _orders(len(ours.shape)):
        pairs = [(ours.shape[axis], size) for axis, size in zip(order, theirs.shape, strict=True)]
        if all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in pairs):
            scores[order] = sum(a == b for a, b in pairs)
    return max(scores, key=scores.__getitem__, default=None)
