"""The builder that tensor functions append to: one that traces, or one that runs each op at once.

Tensor functions and gradient rules only ever see a builder, so they serve both ways of working.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln import ops
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Array, Dim, Op, OpKind, Region, TensorType, Value
from tensorkiln.ir.names import Names
from tensorkiln.ir.traverse import captures, free_symbols, reads
from tensorkiln.ops import Builder, resources
from tensorkiln.tracing.placement import Placement

if TYPE_CHECKING:
    from tensorkiln.tracing.scopes import Scope
    from tensorkiln.tracing.tape import GradientTape
    from tensorkiln.tracing.variables import Variable

# A constant that is never folded, since a gradient may be taken with respect to it.
held = OpKind("held", ops.constant.infer, ops.constant.evaluate)

_LIBRARIES = ("tensorkiln", "numpy", "contextlib")


def hold(array: Array, value: Value | None = None) -> Value:
    """A value with these contents, which nothing may write to. It keeps no earlier value alive."""
    type, op = TensorType(array.dtype, array.shape), Op(held, (), {"value": array})
    if value is None:
        return Value(type, op)
    value.type, value.op = type, op
    return value


def contents(value: Value) -> Array | None:
    """The elements, if they follow from constants alone."""
    if op := value.producer(held, ops.constant):
        array: Array = op.attrs["value"]
        return array
    needed: list[Op] = []
    seen: set[Value] = set()
    waiting = [(value, False)]
    while waiting:
        item, ready = waiting.pop()
        if item.op is None or item.op.effect or item.op.defines or free_symbols(item.op):
            return None
        if ready:
            needed.append(item.op)
        elif item not in seen:
            seen.update(item.op.results)
            waiting += [(item, True), *((operand, False) for operand in reads(item.op))]
    return np.asarray(Interpreter().run(Region(ops=needed, results=[value]), [])[0])


def line_of(frame: FrameType, number: int) -> str | None:
    """None for a frame that is not the user's."""
    if frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return None
    return f"{os.path.basename(frame.f_code.co_filename)}:{number}"


def users_line() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if line := line_of(frame, frame.f_lineno):
            return line
        frame = frame.f_back
    return None


class Recorder(Builder):
    """A builder that shows its ops to the open tapes. Unless told, they stem from a user's line."""

    def __init__(self, region: Region | None = None) -> None:
        super().__init__(region)
        self.root = self.region
        self.tapes: list[GradientTape] = []
        self.scopes: list[Scope] = []
        self.numpy_keeps_dtypes = True

    @property
    def origin(self) -> str | None:
        return self.given_origin or users_line()

    @origin.setter
    def origin(self, origin: str | None) -> None:
        self.given_origin = origin

    @property
    def eager(self) -> bool:
        return False

    def adopt(self, region: Region) -> None:
        """Takes over the ops and checks of a region that was built by `nested`."""
        self.region.ops += region.ops
        self.region.checks += region.checks
        for op in region.ops:
            self.record(op)

    def record(self, op: Op) -> None:
        for tape in self.tapes:
            tape._record(op, self.region)

    def imported(self, value: Value) -> Value:
        """An eager value, as it is known here."""
        return value

    def unfolded(self, value: Value) -> None:
        """Keeps ops on `value` from being folded away."""


class Eager(Recorder):
    """Runs each op of its outermost region in the interpreter, and holds the results."""

    @property
    def eager(self) -> bool:
        return self.region is self.root

    def emit_all(
        self, kind: OpKind, /, *operands: Value, regions: Sequence[Region] = (), **attrs: Any
    ) -> Sequence[Value]:
        if not self.eager:
            return super().emit_all(kind, *operands, regions=regions, **attrs)
        if kind is ops.constant:
            return [hold(attrs["value"])]
        with self.nested() as region:
            results = super().emit_all(kind, *operands, regions=regions, **attrs)
        self.adopt(region)
        return results

    def adopt(self, region: Region) -> None:
        if not self.eager:
            return super().adopt(region)
        made = (value for op in region.ops for value in op.results)
        region.results = [value for value in made if isinstance(value.type, TensorType)]
        interpreter = Interpreter()
        for value in captures(Op(held, (), {}, [region])):
            interpreter.values[value] = contents(value)
        for value, array in zip(region.results, interpreter.run(region, []), strict=True):
            hold(array, value)
        for op in region.ops:
            self.record(op)
        return None

    def known_sizes(self, value: Value) -> list[Dim] | None:
        if value.producer(held) and value.dtype.kind in "iub":
            return [int(item) for item in value.op.value.flat]  # type: ignore[union-attr]
        return super().known_sizes(value)


class Trace(Recorder):
    """Names and places ops by the current scope. `captured` maps eager values to constants."""

    def __init__(self, region: Region | None = None) -> None:
        super().__init__(region)
        self.names, self.placement = Names(), Placement()
        self.captured: dict[Value, Value] = {}
        self.handles: dict[Variable, Value] = {}
        self.variables: dict[Value, Variable] = {}
        self.created: list[Variable] = []
        self.renamed: set[Value] = set()
        self._unfolded: list[Op] = []
        self._waits: dict[Value, frozenset[Value]] = {}

    def emit_all(
        self, kind: OpKind, /, *operands: Value, regions: Sequence[Region] = (), **attrs: Any
    ) -> Sequence[Value]:
        if kind in (ops.constant, ops.sizes, resources.variable):
            return super().emit_all(kind, *operands, **attrs)
        scope = self.scopes[-1] if self.scopes else None
        if awaited := [x._in(self) for x in scope._after] if scope else []:
            operands = self._waiting(operands, awaited)
        results = super().emit_all(kind, *operands, regions=regions, **attrs)
        op = self.region.ops[-1] if self.region.ops else None
        if op and op.kind is kind and op.results == tuple(results):
            if not self.given_origin:
                self.name(op, self.prefix + kind.name)
            if scope:
                self.placement.place(op, scope._device, scope._colocate_with)
            if awaited:
                self._waits.update(dict.fromkeys(results, frozenset(awaited)))
            self.record(op)
        return results

    @property
    def prefix(self) -> str:
        return self.scopes[-1]._prefix if self.scopes else ""

    def name(self, op: Op, wanted: str) -> None:
        name = self.names.take(wanted)
        op.origin = f"{name} at {users_line()}"
        for at, value in enumerate(op.results):
            value.name = f"{name}:{at}" if at else name

    def _waiting(self, operands: Sequence[Value], awaited: Sequence[Value]) -> tuple[Value, ...]:
        """The operands, one of which waits for all of `awaited`."""
        changed = list(operands)
        if not any(self._waits.get(value, frozenset()).issuperset(awaited) for value in operands):
            for at, value in enumerate(operands):
                if isinstance(value.type, TensorType) and value.constant is None:
                    (changed[at],) = super().emit_all(resources.after, value, *awaited)
                    self.record(self.region.ops[-1])
                    break
        return tuple(changed)

    def imported(self, value: Value) -> Value:
        if value not in self.captured:
            with self.within(self.root):
                self.captured[value] = self.constant(contents(value))
        return self.captured[value]

    def unfolded(self, value: Value) -> None:
        if op := value.producer(ops.constant):
            op.kind = held
            self._unfolded.append(op)

    def handle(self, variable: Variable) -> Value:
        if variable not in self.handles:
            type = {"dtype": variable.dtype, "shape": variable.shape}
            with self.within(self.root):
                handle = self.emit(resources.variable, container="", name=None, **type)
            self.handles[variable], self.variables[handle] = handle, variable
        return self.handles[variable]

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _local.builder = _local.builder, self
        try:
            yield
        finally:
            _local.builder = outer
            for op in self._unfolded:
                op.kind = ops.constant


class _Local(threading.local):
    def __init__(self) -> None:
        self.builder: Recorder = Eager()


_local = _Local()


def builder() -> Recorder:
    return _local.builder


@contextmanager
def tracing(b: Builder) -> Iterator[Trace]:
    """Has tensor functions append to the region that another builder has open."""
    trace = Trace(b.region)
    trace.origin, trace.device = b.origin, b.device
    trace.varying, trace.exact_broadcasting = b.varying, b.exact_broadcasting
    # A table that a decomposition computes with NumPy must not make the model float64.
    trace.numpy_keeps_dtypes = False
    with trace.active():
        yield trace
