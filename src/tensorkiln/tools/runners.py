"""A model, and the ways to run it: in the interpreter, natively, and in its own runtime."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorkiln import ops, pipeline
from tensorkiln.backends.program import Program
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.reading import OutputsNeeded
from tensorkiln.formats.sources import format_of
from tensorkiln.ir import Array, Module, Op, OpKind
from tensorkiln.ir.types import HALVES
from tensorkiln.pipeline import Graph, Selection
from tensorkiln.quantization.grids import Grid
from tensorkiln.rewrite.fuel import Fuel, supplying
from tensorkiln.tools import tensors
from tensorkiln.tools.runtimes import RUNTIMES, Arrays, Call, Runtime, Workers

_QUANTIZING = (
    *(ops.quantize, ops.dequantize, ops.fake_quant, ops.round_dynamically),
    *(ops.integer_conv, ops.integer_matmul),
)


class Model:
    """Its state is among the inputs and outputs of `module`, as a written file has it."""

    def __init__(self, graph: Graph, path: Path | None = None, selection: Selection | None = None):
        self.graph, self.path, self.selection = graph, path, selection or Selection()
        self.module = _with_state_exposed(graph._module)
        first = graph._module.state
        self.state = dict(zip(self.module.input_names[len(graph.inputs) :], first, strict=False))

    @classmethod
    def load(cls, path: Path, selection: Selection, shapes: pipeline.Shapes | None = None) -> Model:
        """A graph that does not say what its outputs are gets the likely ones."""
        try:
            return cls(selection.load(path, shapes), path, selection)
        except OutputsNeeded as error:
            if not error.likely:
                raise
            return cls.load(path, selection._replace(outputs=error.likely), shapes)

    def settled(self, inputs: Mapping[str, Array]) -> Model:
        """With a body that takes these inputs."""
        module = tensors.settled(self.module, inputs)
        return self if module is self.module else Model(Graph(module))

    @functools.cached_property
    def kinds(self) -> set[OpKind]:
        return {op.kind for op in self.module.body.walk()}

    @property
    def is_quantized(self) -> bool:
        return not self.kinds.isdisjoint(_QUANTIZING)

    @functools.cached_property
    def halves(self) -> set[str]:
        """The 16-bit floats that it computes in, or keeps weights in."""
        dtypes = {x.dtype for op in self.module.body.walk() for x in op.operands}
        return {dtype.name for dtype in dtypes if dtype in HALVES}

    @functools.cached_property
    def grids(self) -> dict[str, Grid]:
        """Of inner tensors, inputs and outputs, by name."""
        module, found = self.module, tensors.grids_of(self.module.body)
        named = [(x.name, x) for x in found if x.name]
        named += zip(module.input_names, module.body.params, strict=False)
        named += zip(module.output_names, module.body.results, strict=False)
        return {name: found[x] for name, x in named if x in found}

    @functools.cached_property
    def _random_outputs(self) -> set[str]:
        body = self.module.body
        drawn = tensors.downstream(body, (), _draws)
        pairs = zip(self.module.output_names, body.results, strict=False)
        return {name for name, result in pairs if result in drawn}

    def is_random(self, output: str) -> bool:
        """`output` may be an item of a list."""
        return not self._random_outputs.isdisjoint([output, output.rpartition("[")[0]])


def _draws(op: Op) -> bool:
    nested = (inner for region in op.regions for inner in region.walk())
    return any(each.kind is ops.random.random for each in (op, *nested))


def _with_state_exposed(module: Module) -> Module:
    reread = module.reread
    if not module.state:
        return module
    return dataclasses.replace(
        module, state=(), reread=reread and (lambda facts: _with_state_exposed(reread(facts)))
    )


class Runner(abc.ABC):
    """Inputs are never changed, so the outputs for each set of them are kept."""

    title: str

    def __init__(self, model: Model) -> None:
        self.model = model
        self._kept: list[tuple[Arrays, Arrays]] = []

    def run(self, inputs: Arrays) -> Arrays:
        for known, outputs in self._kept:
            if known is inputs:
                return outputs
        self._kept.append((inputs, self._run(inputs)))
        return self._kept[-1][1]

    @abc.abstractmethod
    def _run(self, inputs: Arrays) -> Arrays: ...

    def inner_tensors(self, inputs: Arrays) -> list[tensors.Seen]:
        """As real numbers, where they are quantized."""
        return tensors.recorded(self.model.settled(inputs).module, inputs)

    def in_other_mode(self, inputs: Arrays) -> Arrays | None:
        """The outputs of a second implementation that is as right as this one."""
        return None


class Reference(Runner):
    """The graph as it was read. It has no fuel, so that no pass takes part in its own check."""

    title = "the reference back end"

    @functools.cached_property
    def program(self) -> Program:
        return pipeline.compile(Graph(self.model.module), backend="reference")

    def _run(self, inputs: Arrays) -> Arrays:
        with supplying(Fuel(0)):
            return self.program.run(inputs)


class Native(Runner):
    title = "native code"

    def __init__(self, model: Model, threads: int | None, fuel: Fuel | None = None) -> None:
        super().__init__(model)
        self.threads, self.fuel = threads, fuel

    @functools.cached_property
    def program(self) -> Program:
        # A graph that is as it was loaded may be found in the cache, as it would be for a user.
        graph = Graph(self.model.module) if self.model.state or self.fuel else self.model.graph
        if self.fuel is None:
            return pipeline.compile(graph, threads=self.threads)
        with supplying(self.fuel):
            return pipeline.compile(graph, threads=self.threads)

    def _run(self, inputs: Arrays) -> Arrays:
        return self.program.run(inputs)

    def inner_tensors(self, inputs: Arrays) -> list[tensors.Seen]:
        """Making them outputs keeps them from being fused away, which may hide a fault."""
        module = self.model.settled(inputs).module
        body, grids = module.body, tensors.grids_of(module.body)
        shown = [x for x in tensors.computed(body) if x.name or x in body.results]
        # Each holds the names of all the inputs, and so is none of them.
        names = [f"{module.input_names}{position}" for position in range(len(shown))]
        exposed = Module(dataclasses.replace(body, results=shown), module.input_names, names)
        arrays = pipeline.compile(Graph(exposed), threads=self.threads).run(inputs).values()
        return [
            tensors.Seen(x.name, tensors.real(array, grids.get(x)))
            for x, array in zip(shown, arrays, strict=True)
        ]


class Foreign(Runner):
    """The format's own runtime, which keeps the state to itself. It may raise `Refusal`."""

    def __init__(self, model: Model, workers: Workers, *, plain: bool) -> None:
        super().__init__(model)
        assert model.path is not None
        self.path, self.workers, self.plain = model.path, workers, plain
        self.runtime: Runtime = RUNTIMES[format_of(model.path)]
        self.title = self.runtime.title
        if not self.runtime.installed:
            raise UnsupportedError(f"{self.title} is not installed")
        if model.selection.cuts and not self.runtime.cuts:
            raise UnsupportedError(f"{self.title} runs only whole models")

    def _call(self, inputs: Arrays, plain: bool, inner: Sequence[str] = ()) -> Arrays:
        graph, selection = self.model.graph, self.model.selection
        call = Call(
            self.path,
            {spec.name: inputs[spec.name] for spec in graph.inputs},
            [spec.name for spec in graph.outputs],
            selection.signature,
            selection.trust_code,
            selection.cuts,
            plain,
            inner,
        )
        return self.workers.run(self.runtime, call)

    def _run(self, inputs: Arrays) -> Arrays:
        return self._call(inputs, self.plain)

    def in_other_mode(self, inputs: Arrays) -> Arrays | None:
        return self._call(inputs, not self.plain) if self.runtime.has_plain_mode else None

    def inner_tensors(self, inputs: Arrays) -> list[tensors.Seen]:
        if not self.runtime.shows_inner:
            return super().inner_tensors(inputs)
        model = self.model.settled(inputs)
        names = [x.name for x in tensors.computed(model.module.body) if x.name]
        found = self._call(inputs, self.plain, names)
        return [
            tensors.Seen(name, tensors.real(array, model.grids.get(name)))
            for name, array in found.items()
            if not isinstance(array, list)
        ]
