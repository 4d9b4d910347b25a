"""A closed region as XLA programs: one for each set of sizes, all sharing the device's weights."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from tensorkiln import ops
from tensorkiln.backends.arguments import check_buffer
from tensorkiln.backends.host import HostTime
from tensorkiln.backends.signature import concrete_shape
from tensorkiln.backends.xla import (  # noqa: F401 (importing them fills the table of rules)
    arithmetic,
    callbacks,
    collectives,
    control,
    movement,
    processes,
)
from tensorkiln.backends.xla.lowering import Lowering, Tracer
from tensorkiln.backends.xla.places import Place
from tensorkiln.errors import KilnError, RunError, UnsupportedError
from tensorkiln.ir import Array, Op, Region, Symbol, Type, Value
from tensorkiln.ir.traverse import free_symbols, symbols_in
from tensorkiln.ops.sharding import sharded

# A larger constant is an argument. In the program's text it would be copied for each set of sizes.
_LARGEST_LITERAL = 64
_KEPT_PLANS = 64
# XLA ends the process when a CPU device has waited 40 s for the others, as for a slow host call.
_PATIENCE = dict.fromkeys(
    [f"xla_cpu_collective_call_{event}_seconds" for event in ("terminate_timeout", "warn_stuck")],
    10**7,
)


class Layout(NamedTuple):
    """How a tensor lies on devices. JAX takes only equal tiles, so the last may be padded."""

    sharding: Any
    shape: tuple[int, ...]
    padded: tuple[int, ...]

    def pad(self, array: Array) -> Array:
        if self.padded == self.shape:
            return array
        return np.pad(array, [(0, a - b) for a, b in zip(self.padded, self.shape, strict=True)])

    def put(self, array: Array) -> Any:
        """Each device is sent only its own tile."""
        array = self.pad(array)
        return jax.make_array_from_callback(
            self.padded, self.sharding, lambda tile: array[(*tile, ...)], array.dtype
        )

    def unpadded(self, x: Tracer) -> Tracer:
        return x if self.padded == self.shape else lax.slice(x, [0] * x.ndim, self.shape)


class Resident(NamedTuple):
    """A weight, or state between two calls."""

    array: Any
    layout: Layout

    def on_host(self) -> Array:
        whole = processes.gathered(self.array)
        unpadded: Any = (*map(slice, self.layout.shape), ...)
        return np.array(whole[unpadded])


class XlaCode:
    """The last `state` parameters and results stay on the devices between calls."""

    def __init__(
        self,
        region: Region,
        results: Sequence[tuple[str, Type]],
        place: Place,
        precision: str,
        state: int = 0,
    ) -> None:
        self.region, self.results, self.place = region, tuple(results), place
        self.precision, self.state = precision, state
        free = free_symbols(Op(ops.if_, [], {}, [region]))
        self.symbols = tuple(sorted({*free, *symbols_in(tuple(x.type for x in region.params))}))
        self._marks = {op.operands[0]: op for op in reversed(region.ops) if op.kind is sharded}
        self.weights: dict[Value, Resident] = {}
        with jax.enable_x64(True):
            for op in region.walk():
                if op.kind is ops.constant and (
                    op.value.size > _LARGEST_LITERAL or op.result in self._marks
                ):
                    layout = self.layout(op.result, op.value.shape)
                    self.weights[op.result] = Resident(layout.put(op.value), layout)
        self._plan = functools.lru_cache(_KEPT_PLANS)(functools.partial(XlaPlan, self))
        self._lock = threading.Lock()

    def layout(self, value: Value, shape: tuple[int, ...]) -> Layout:
        mark = self._marks.get(value)
        sharding = mark and self.place.sharding(mark.tiles, mark.devices)
        if mark is None or sharding is None or 0 in shape:
            return Layout(self.place.whole, shape, shape)
        padded = tuple(size + -size % count for size, count in zip(shape, mark.tiles, strict=False))
        return Layout(sharding, shape, padded)

    def plan(self, sizes: Mapping[Symbol, int]) -> XlaPlan:
        with self._lock:
            return self._plan(tuple([sizes[symbol] for symbol in self.symbols]))


class XlaPlan:
    def __init__(self, code: XlaCode, values: tuple[int, ...]) -> None:
        self.code, sizes = code, dict(zip(code.symbols, values, strict=True))
        self.layouts = [
            code.layout(x, concrete_shape("an input", x.type, sizes)) for x in code.region.params
        ]
        self.shapes = [concrete_shape(f"the tensor {n!r}", t, sizes) for n, t in code.results]
        self.count = len(code.results) - code.state
        self.kept = self.layouts[len(self.layouts) - code.state :]
        self.weights = [weight.array for weight in code.weights.values()]
        self.shared = code.place.spans_processes
        self.direct = not (code.state or self.shared) and all(
            layout.padded == layout.shape for layout in self.layouts
        )
        lowering = Lowering(sizes, code.place, code.precision)
        self.sites = lowering.sites
        # This setting belongs to the thread, and is put back on the way out.
        with jax.enable_x64(True), jax.disable_jit(False):
            if self.shared:
                processes.expect_same_program(code.region, sizes)
            self.compiled = self._compile(lowering)

    def _compile(self, low: Lowering) -> Any:
        region, place, residents = self.code.region, self.code.place, self.code.weights

        def program(weights: Sequence[Tracer], *arguments: Tracer) -> Any:
            for (value, resident), x in zip(residents.items(), weights, strict=True):
                low.values[value] = resident.layout.unpadded(x)
            results = low.run(region, list(map(Layout.unpadded, self.layouts, arguments)))
            state = [
                jax.numpy.pad(x, np.subtract(layout.padded, x.shape)[:, None] * [0, 1])
                if layout.padded != x.shape
                else x
                for x, layout in zip(results[self.count :], self.kept, strict=True)
            ]
            low.values.clear()
            return results[: self.count], state, low.fault if low.sites else None

        types = [
            jax.ShapeDtypeStruct(layout.padded, x.dtype)
            for x, layout in zip(region.params, self.layouts, strict=True)
        ]
        # A process can read only what its own devices hold.
        outputs = place.whole if self.shared else None
        jitted = jax.jit(
            program,
            in_shardings=(
                [resident.layout.sharding for resident in residents.values()],
                *(layout.sharding for layout in self.layouts),
            ),
            out_shardings=(outputs, [layout.sharding for layout in self.kept], place.whole),
        )
        options = _PATIENCE if place.devices[0].platform == "cpu" else None
        try:
            return jitted.lower(self.weights, *types).compile(options)
        except jax.errors.JaxRuntimeError as error:
            raise UnsupportedError(f"XLA cannot compile the model: {error}") from error

    def _placed(self, given: Any, layout: Layout) -> Any:
        if type(given) is Resident:
            return given.array if given.layout == layout else layout.put(given.on_host())
        return layout.put(given) if self.shared else layout.pad(given)

    def _execute(self, arrays: tuple[Any, ...]) -> tuple[list[Array], list[Resident]]:
        """The arrays are read-only views of XLA's buffers."""
        # jaxlib 0.10 may remember, by an array's identity, that the user's own JAX narrowed it to
        # 32 bits. On several devices that ends the process.
        arrays = tuple([x.view() if type(x) is np.ndarray else x for x in arrays])
        try:
            with jax.enable_x64(True):
                given = arrays if self.direct else map(self._placed, arrays, self.layouts)
                outputs, state, fault = self.compiled(self.weights, *given)
            if fault is not None:
                site, detail = np.asarray(fault).tolist()
                if site:
                    raise self.sites[site - 1](detail)
            if not outputs:
                jax.block_until_ready(state)
            return list(map(np.asarray, outputs)), list(map(Resident, state, self.kept))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> KilnError | MemoryError:
        if "RESOURCE_EXHAUSTED" in str(error):
            return MemoryError(str(error))
        if self.shared:
            return processes.lost_touch(error)
        return RunError(f"XLA failed to run the model: {error}")

    def run(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        outputs, state = self._execute(arrays)
        return (*[np.array(x, order="C") for x in outputs], *state)

    def run_into(self, arrays: tuple[Any, ...], buffers: Sequence[Array | None]) -> tuple[Any, ...]:
        for (name, type), shape, buffer in zip(
            self.code.results, self.shapes, buffers, strict=True
        ):
            if buffer is not None:
                check_buffer(name, buffer, shape, type.dtype)
        outputs, state = self._execute(arrays)
        for at, (x, buffer) in enumerate(zip(outputs, buffers, strict=False)):
            outputs[at] = np.empty(x.shape, x.dtype) if buffer is None else buffer
            np.copyto(outputs[at], x)
        return (*outputs, *state)

    def profile(self, arrays: tuple[Any, ...]) -> list[Any]:
        return self.profiled(arrays)[1]

    def profiled(self, arrays: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Any]]:
        """One row for the whole program, with XLA's count of a device's operations."""
        start = time.perf_counter()
        results = self.run(arrays)
        seconds = time.perf_counter() - start
        flops = max(int((self.compiled.cost_analysis() or {}).get("flops", 0)), 0)
        return results, [HostTime("xla", "xla", "", seconds, flops * len(self.code.place.devices))]
