"""One trace of a Python function: making it, running it, and giving it out as a `Graph`."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorkiln import ops
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Array, Dim, Module, Region, TensorType, Value, dims
from tensorkiln.ir.graph import Facts
from tensorkiln.ir.names import Names
from tensorkiln.ir.traverse import remove_dead_ops
from tensorkiln.ir.types import format_shape
from tensorkiln.passes.state import thread_state
from tensorkiln.tracing.compiled import Compiled
from tensorkiln.tracing.context import Recorder, Trace, line_of
from tensorkiln.tracing.inlining import substituted
from tensorkiln.tracing.operands import value_of
from tensorkiln.tracing.sizes import Size
from tensorkiln.tracing.structure import Layout, flatten, paths, rebuild
from tensorkiln.tracing.tensor import Tensor
from tensorkiln.tracing.variables import Variable


class Input(NamedTuple):
    name: str
    type: TensorType


class Signature(NamedTuple):
    """A call's positional and keyword arguments. A leaf is an `Input`, or is passed as it is."""

    layout: Layout
    leaves: tuple[Any, ...]


def is_array(leaf: Any) -> bool:
    return hasattr(type(leaf), "__array__")


def shaped(given: Input, shape: Sequence[int | str | None]) -> Input:
    """None keeps a size."""
    name, type = given
    if len(shape) != len(type.shape):
        raise ShapeError(
            f"input {name!r} has the shape {format_shape(type.shape)}, "
            f"but shapes= gives it {format_shape(tuple(shape))}"
        )
    sizes: list[Dim] = [
        old if new is None else dims.symbol(new) if isinstance(new, str) else new
        for old, new in zip(type.shape, shape, strict=True)
    ]
    return Input(name, TensorType(type.dtype, tuple(sizes)))


class Traced:
    """Its module takes the inputs, then `variables`. It gives the outputs, then `written` anew."""

    def __init__(
        self, function: Callable[..., Any], signature: Signature, options: Mapping[str, Any]
    ) -> None:
        self.signature, b = signature, Trace()
        inputs = [leaf for leaf in signature.leaves if isinstance(leaf, Input)]
        for name, _ in inputs:
            b.names.take(name)
        try:
            with b.active():
                leaves = [
                    Tensor(b.parameter(leaf.type, leaf.name)) if isinstance(leaf, Input) else leaf
                    for leaf in signature.leaves
                ]
                positional, named = rebuild(signature.layout, leaves)
                results, self.layout = flatten(function(*positional, **named))
                computed = [is_array(leaf) or isinstance(leaf, Size) for leaf in results]
                outputs = [value_of(x) for x, is_so in zip(results, computed, strict=True) if is_so]
        except KilnError as error:
            _point_at_user(error)
            raise
        except RecursionError:
            raise KilnError(
                "the trace does not end: both branches of cond are traced, so a function cannot "
                "call itself in one. Write it with tensorkiln.while_loop"
            ) from None
        # What is not a tensor is the same at every call.
        self.fixed = [(at, leaf) for at, leaf in enumerate(results) if not computed[at]]
        self.created, self.captured = b.created, set(b.captured)
        self.closes_over_watched = False
        self.variables: list[Variable] = []
        self.output_count = len(outputs)

        names = Names()
        input_names = [names.take(name) for name, _ in inputs]
        places = [path for path, is_so in zip(paths(self.layout), computed, strict=True) if is_so]
        output_names = [
            names.take(value.name if value.name and value in b.renamed else _output_name(path))
            for value, path in zip(outputs, places, strict=True)
        ]
        variable_names: dict[Value, str] = {}

        def parameter(handle: Value) -> Value:
            variable = b.variables[handle]
            self.variables.append(variable)
            variable_names[handle] = names.take(variable.name or "")
            return b.parameter(variable._value.type, variable_names[handle])

        b.region.results = outputs
        written = thread_state(b.region, parameter)
        self.written = [b.variables[handle] for handle in written]
        self._by_address = sorted(self.variables, key=id)
        b.region.results += written.values()
        remove_dead_ops(b.region)
        input_names += variable_names.values()
        output_names += [names.take(f"{variable_names[handle]}_next") for handle in written]
        self.compiled = Compiled(Module(b.region, input_names, output_names), options)

    def run(self, arrays: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        """The values that the variables had, and the module's results.

        To other threads it is one step, and if it fails no variable changes.
        """
        compiled = self.compiled
        if not self.variables:
            return (), compiled.run(*arrays)
        compiled.program  # noqa: B018 (nobody should wait for a variable while this compiles)
        with _Holding(self._by_address):
            before = [variable._array for variable in self.variables]
            if self.written:
                results = compiled.run(*arrays, *before)
                for variable, array in zip(self.written, results[self.output_count :], strict=True):
                    variable._array = array
                return before, results
        return before, compiled.run(*arrays, *before)

    def results(self, tensors: list[Any]) -> Any:
        for at, leaf in self.fixed:
            tensors.insert(at, leaf)
        return rebuild(self.layout, tensors)

    def module(self) -> Module:
        """With the variables' present values: as state if they are written, else as constants."""
        places = {variable: at for at, variable in enumerate(self.variables)}
        with _Holding(self._by_address):
            # Copies, since constants that share an array count as one weight.
            arrays = [variable._array.copy() for variable in self.variables]
        written = [places[variable] for variable in self.written]
        return _with_values(self.compiled.module, arrays, written, Facts({}, {}))


class _Holding:
    """Locks variables. All take them in the order of their addresses, so none wait in a circle."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.locks = [variable._lock for variable in variables]

    def __enter__(self) -> None:
        taken = 0
        try:
            for lock in self.locks:
                lock.acquire()
                taken += 1
        except BaseException:
            del self.locks[taken:]
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        for lock in self.locks:
            lock.release()


def _with_values(
    pure: Module, arrays: Sequence[Array], written: Sequence[int], facts: Facts
) -> Module:
    """For other facts Python is not run again: what it sees may change, and a graph is a value."""
    b, count = Recorder(), len(pure.body.params) - len(arrays)
    for name, param in zip(pure.input_names[:count], pure.body.params, strict=False):
        given = Input(name, TensorType(param.dtype, param.shape))
        wanted = shaped(given, facts.shapes[name]) if name in facts.shapes else given
        b.parameter(wanted.type, name)
    arguments, variables = list(b.region.params), pure.body.params[count:]
    state = {at: b.parameter(variables[at].type) for at in written}
    for at, (variable, array) in enumerate(zip(variables, arrays, strict=True)):
        arguments.append(state.get(at) or b.constant(array))
        arguments[-1].name = variable.name
    b.region.results = substituted(b, pure, arguments)
    remove_dead_ops(b.region)
    _name_folded_views(pure.body, variables, b.region)
    return Module(
        b.region,
        [value.name or "" for value in b.region.params],
        list(pure.output_names),
        reread=functools.partial(_with_values, pure, arrays, written),
        state=tuple(arrays[at] for at in written),
    )


def _name_folded_views(before: Region, variables: Sequence[Value], after: Region) -> None:
    """A file holds a weight transposed or reshaped, and should still say which one it is."""
    stems, names = {variable: variable.name for variable in variables}, {}
    for op in before.ops:
        if op.kind in (ops.transpose, ops.reshape) and op.operands[0] in stems:
            stems[op.result] = stems[op.operands[0]]
            names[op.result.name] = f"{stems[op.result]}/{op.result.name}"
    for op in after.ops:
        if op.kind is ops.constant and op.result.name:
            op.result.name = names.get(op.result.name, op.result.name)


def _output_name(path: tuple[Any, ...]) -> str:
    steps = path if path and isinstance(path[0], str) and path[0] else ("output", *path)
    return "_".join(map(str, steps))


def _point_at_user(error: KilnError) -> None:
    lines = [line for step in traceback.walk_tb(error.__traceback__) if (line := line_of(*step))]
    if lines and lines[-1] not in str(error):
        error.args = (f"{lines[-1]}: {error}",)
