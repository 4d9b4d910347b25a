"""`torch.compile(model, backend="tensorkiln")`, which PyTorch finds through an entry point."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from tensorkiln import pipeline
from tensorkiln.backends.arguments import quoted
from tensorkiln.errors import KilnError
from tensorkiln.formats.torch import decompositions, sizes, tensors
from tensorkiln.formats.torch.call import example
from tensorkiln.formats.torch.partition import Partition
from tensorkiln.formats.torch.pieces import Piece, can_cross
from tensorkiln.formats.torch.watching import Watch

__all__ = ["backend"]

# A compile was wasted if its weights changed within this many calls. Too many such compiles make
# those weights ordinary inputs, as do too many models that share one traced graph.
_WORTHWHILE_CALLS = 100
_MOST_WASTED_COMPILES = 3
_MOST_MODELS = 128


class _Settings(NamedTuple):
    threads: int | None = None
    precision: str | None = None
    freeze: bool = True


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`options` may hold "threads" and "precision", as `tensorkiln.compile` takes them, and
    "freeze": False, which has the weights read afresh on every call."""
    settings = _checked_settings(mode, options or {})
    compile = functools.partial(_compile_graph, settings)
    return aot_autograd(
        inference_compiler=functools.partial(compile, "inference"),
        fw_compiler=functools.partial(compile, "forward"),
        bw_compiler=functools.partial(compile, "backward"),
        decompositions=decompositions.for_compile(),
    )(graph, example_inputs)


def _checked_settings(mode: str | None, options: Mapping[str, Any]) -> _Settings:
    known = f"tensorkiln's options are {quoted(_Settings._fields)}"
    if mode is not None:
        raise KilnError(f"there is no mode {mode!r}: leave it out; {known}")
    if unknown := [name for name in options if name not in _Settings._fields]:
        raise KilnError(f"there is no option {quoted(unknown)}: {known}")
    settings = _Settings(**options)
    if not isinstance(settings.freeze, bool):
        raise KilnError(f"freeze must be True or False, not {settings.freeze!r}")
    pipeline.checked_options("cpu", settings.threads, settings.precision)
    return settings._replace(threads=settings.threads or torch.get_num_threads())


def _compile_graph(settings: _Settings, role: str, traced: Any, _: Sequence[Any]) -> Any:
    partition = Partition(traced)
    if names := partition.left_ops():
        message = f"tensorkiln leaves these ops to PyTorch: {', '.join(names)}"
        warnings.warn(message, stacklevel=1)
    weights = _weights(traced, role) if settings.freeze and role != "backward" else ()
    module = partition.module(lambda piece: _Runner(piece, weights, settings).run)
    return make_boxed_func(module.forward)


def _weights(traced: Any, role: str) -> set[Any]:
    """The parameters and buffers that neither the graph nor an optimizer is about to change."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    placeholders = traced.graph.find_nodes(op="placeholder")
    # Any tokens for effects come before the inputs.
    placeholders = placeholders[len(metadata.tokens) :]
    pairs = enumerate(zip(placeholders, metadata.input_info, strict=False))
    return {
        node
        for at, (node, use) in pairs
        if at in metadata.static_input_indices
        and can_cross(example(node))
        and all(isinstance(size, int) for size in example(node).shape)
        and not (use.mutates_data or (use.requires_grad and role == "forward"))
    }


class _Version:
    """A piece compiled with the arguments at some positions as constants."""

    def __init__(self, piece: Piece, constants: Mapping[int, Any], settings: _Settings) -> None:
        self.watch, self.calls = Watch(list(constants.values())), 0
        self.references: list[Any] = []
        graph = pipeline.Graph(piece.module(constants))
        self.program = pipeline.compile(
            graph, threads=settings.threads, precision=settings.precision
        )
        self.takes = [
            (at, _as_array(example(node)))
            for at, node in enumerate(piece.inputs)
            if at not in constants
        ]
        self.gives = [tensors.inverse(tensors.memory_order(example(x))) for x in piece.outputs]

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        self.calls += 1
        results = self.program(*[convert(arguments[at]) for at, convert in self.takes])
        pairs = zip(results if len(self.gives) > 1 else [results], self.gives, strict=True)
        return [tensors.to_tensor(array.transpose(order)) for array, order in pairs]


def _as_array(traced: Any) -> Callable[[Any], Any]:
    if not isinstance(traced, torch.Tensor):
        return functools.partial(np.array, dtype=sizes.dtype_of(traced))
    order = tensors.memory_order(traced)
    return lambda tensor: tensors.to_array(tensor).transpose(order)


class _Runner:
    """Runs a piece. Modules of one class share a graph, so each set of weights has a version.

    `frozen` holds the positions of the weights. `wasted` counts compiles by the position to blame.
    """

    def __init__(self, piece: Piece, weights: Collection[Any], settings: _Settings) -> None:
        self.piece, self.settings = piece, settings
        self.frozen = [at for at, node in enumerate(piece.inputs) if node in weights]
        self.versions: dict[tuple[int, ...], _Version] = {}
        self.wasted: Counter[int] = Counter()
        self.lock = threading.Lock()

    def run(self, *arguments: Any) -> list[Any]:
        weights = [arguments[at] for at in self.frozen]
        version = self.versions.get(tuple(map(id, weights)))
        if version is None or not version.watch.is_quiet(weights):
            with self.lock:
                version = self._current(arguments)
        return version.run(arguments)

    def _current(self, arguments: Sequence[Any]) -> _Version:
        weights = [arguments[at] for at in self.frozen]
        key = tuple(map(id, weights))
        if version := self.versions.get(key):
            if not (changed := version.watch.changed(weights)):
                return version
            del self.versions[key]
            if version.calls < _WORTHWHILE_CALLS:
                self.wasted.update(self.frozen[at] for at in changed)
        del version  # It holds a copy of the weights.
        kept = [at for at in self.frozen if self.wasted[at] < _MOST_WASTED_COMPILES]
        kept = kept if len(self.versions) < _MOST_MODELS else []
        if kept != self.frozen:
            self.versions.clear()
            self.frozen = kept
        constants = {at: arguments[at] for at in kept}
        key, version = (
            tuple(map(id, constants.values())),
            _Version(self.piece, constants, self.settings),
        )
        for at, tensor in constants.items():
            forget = functools.partial(self._forget, key, at)
            version.references.append(weakref.ref(tensor, forget))
        self.versions[key] = version
        return version

    def _forget(self, key: tuple[int, ...], position: int, _: Any) -> None:
        """A weight has died, and another tensor may take its id."""
        version = self.versions.pop(key, None)
        if version and version.calls < _WORTHWHILE_CALLS:
            self.wasted[position] += 1
