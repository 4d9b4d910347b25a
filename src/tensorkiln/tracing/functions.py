"""`function`: a Python function that runs as compiled code, traced once for each signature."""

from __future__ import annotations

import functools
import inspect
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from tensorkiln.backends.arguments import quoted
from tensorkiln.backends.signature import check_shape
from tensorkiln.errors import InputError, KilnError
from tensorkiln.ir import Array, TensorType
from tensorkiln.ir.names import Names
from tensorkiln.ir.types import F32
from tensorkiln.pipeline import Graph, Shapes, checked_options, checked_shapes
from tensorkiln.tracing.context import Recorder, builder, hold
from tensorkiln.tracing.dtypes import to_dtype
from tensorkiln.tracing.graphs import with_state
from tensorkiln.tracing.operands import value_of
from tensorkiln.tracing.structure import Layout, flatten, mapped, paths
from tensorkiln.tracing.tensor import Tensor, eager_tensor
from tensorkiln.tracing.traced import Input, Signature, Traced, is_array, shaped
from tensorkiln.tracing.variables import Variable

KEPT_TRACES = 64
_KEPT_CALLS = 1024
_TRACES_BEFORE_WARNING = 10
_METHODS = "_tensorkiln_methods"


@overload
def function(python: Callable[..., Any], /, **options: Any) -> Function: ...
@overload
def function(**options: Any) -> Callable[[Callable[..., Any]], Function]: ...
def function(  # type: ignore[misc]
    python: Callable[..., Any] | None = None,
    /,
    *,
    shapes: Shapes | None = None,
    backend: str = "cpu",
    threads: int | None = None,
    precision: str | None = None,
) -> Any:
    """Makes a Python function run as compiled code. It is a decorator, with or without options.

    Arrays and tensors among the arguments are its inputs. It is traced again for other dtypes or
    shapes of those, and for other values of anything else. `shapes` gives inputs named sizes, all
    of whose values share a trace. The other options are those of `compile`.
    """
    checked_options(backend, threads, precision)
    options = {"backend": backend, "threads": threads, "precision": precision}
    make = functools.partial(Function, shapes=checked_shapes(shapes) or {}, options=options)
    return make if python is None else make(python)


class Function:
    """What `function` gives. Several threads may call it at once."""

    def __init__(self, python: Callable[..., Any], shapes: Shapes, options: Mapping[str, Any]):
        if not callable(python):
            raise KilnError(f"function takes a function or a Graph, not {type(python).__name__}")
        self._python = with_state(python) if isinstance(python, Graph) else python
        functools.update_wrapper(self, self._python, updated=())
        self._title = getattr(self, "__name__", type(python).__name__)
        self._parameters = inspect.signature(self._python)
        self._positional = (
            [spec.name for spec in python.inputs] if isinstance(python, Graph) else []
        )
        self._shapes, self._options = shapes, options
        self._traces: dict[Hashable, Traced] = {}
        # Calls whose shapes differ only in named sizes share a trace.
        self._calls: dict[Hashable, Traced] = {}
        self._count = 0
        self._lock = threading.RLock()

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        b = builder()
        if not b.eager:
            return self._in_python(positional, named)
        leaves, layout = self._flattened(positional, named)
        inputs, arrays = [], []
        key: list[Hashable] = [layout]
        for leaf in leaves:
            if type(leaf) is np.ndarray or _is_input(leaf):
                array = leaf if type(leaf) is np.ndarray else _array_of(leaf, b)
                inputs.append(leaf)
                arrays.append(array)
                key.append((array.dtype, array.shape))
            else:
                key.append(_fixed_key(leaf))
        traced = self._calls.get(call := tuple(key)) or self._for_call(call, leaves, layout)
        if b.tapes:
            traced.closes_over_watched |= any(t._watched & traced.captured for t in b.tapes)
            if traced.closes_over_watched:
                # Compiled, a tensor that is not an argument is a constant and has no gradient.
                return self._in_python(positional, named)
            return _recorded(b, traced, inputs, arrays)
        results = traced.run(arrays)[1]
        return traced.results([eager_tensor(array) for array in results[: traced.output_count]])

    def graph(self, /, *examples: Any, shapes: Shapes | None = None, **named: Any) -> Graph:
        """The function as a `Graph`, for arguments like these, with `shapes` in place of theirs.

        A variable that is only read becomes a constant. One that is assigned becomes state.
        """
        if not examples and not named:
            return self._as_graph(shapes)
        signature = self._signature(*self._flattened(examples, named), shapes)
        return Graph(self._traced(signature).module())

    @property
    def host_ops(self) -> list[str]:
        """The ops that run outside native code, in every trace that has been called."""
        programs = [traced.compiled._program for traced in list(self._traces.values())]
        return [op for program in programs if program for op in program.host_ops]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Each instance gets a function of its own, whose traces go when the instance does."""
        if instance is None:
            return self
        if not hasattr(instance, "__dict__"):
            return types.MethodType(self, instance)
        methods = vars(instance).get(_METHODS)
        # A shallow copy of an instance has those of the original.
        if methods is None or methods.instance is not instance:
            methods = vars(instance)[_METHODS] = _Methods(instance)
        if self not in methods.bound:
            method = types.MethodType(self._python, instance)
            methods.bound.setdefault(self, Function(method, self._shapes, self._options))
        return methods.bound[self]

    def __repr__(self) -> str:
        return f"<tensorkiln.function {self._title}{self._parameters}>"

    def _as_graph(self, shapes: Shapes | None) -> Graph:
        """For the one signature that it has been called with, or else for float32 inputs."""
        wanted = {**self._shapes, **(checked_shapes(shapes) or {})}
        seen = [traced.signature for traced in list(self._traces.values())]
        if not seen:
            missing = [
                name
                for name, parameter in self._parameters.parameters.items()
                if name not in wanted and parameter.default is parameter.empty
                if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            ]
            if missing:
                raise KilnError(
                    f"the type of {self._title}'s argument {quoted(missing)} is unknown: give "
                    f"examples, as in {self._title}.graph(x), or shapes= for float32 inputs"
                )
            examples = {name: _example(_named(name, shape)) for name, shape in wanted.items()}
            known = self._parameters.parameters
            self._expect_inputs(wanted, self._positional or list(known))
            ordered = [examples.pop(name) for name in self._positional if name in examples]
            seen = [self._signature(*self._flattened(tuple(ordered), examples), shapes)]
        signatures = {_key(s): s for s in (self._with_shapes(s, wanted) for s in seen)}
        if len(signatures) > 1:
            raise KilnError(
                f"{self._title} has been traced for {len(signatures)} signatures: "
                f"choose one with example arguments, as in {self._title}.graph(x)"
            )
        return Graph(self._traced(signatures.popitem()[1]).module())

    def _in_python(self, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        def argument(leaf: Any) -> Any:
            return Tensor(value_of(leaf)) if _is_input(leaf) else leaf

        positional, named = mapped(argument, (positional, named))
        results = self._python(*positional, **named)
        return mapped(lambda leaf: Tensor(value_of(leaf)) if is_array(leaf) else leaf, results)

    def _flattened(
        self, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[list[Any], Layout]:
        if named:
            bound = self._parameters.bind(*positional, **named)
            positional, named = bound.args, bound.kwargs
        return flatten((positional, named))

    def _for_call(self, call: Hashable, leaves: list[Any], layout: Layout) -> Traced:
        traced = self._traced(self._signature(leaves, layout, None))
        with self._lock:
            if len(self._calls) >= _KEPT_CALLS:
                self._calls.clear()
            self._calls[call] = traced
        return traced

    def _signature(self, leaves: list[Any], layout: Layout, shapes: Shapes | None) -> Signature:
        names, typed = Names(), []
        for leaf, path in zip(leaves, paths(layout), strict=True):
            if _is_input(leaf):
                name = names.take(self._input_name(path))
                array = leaf if isinstance(leaf, Tensor) else np.asarray(leaf)
                if name in self._shapes and name not in (shapes or ()):
                    check_shape(name, _named(name, self._shapes[name]), array.shape)  # type: ignore[arg-type]
                try:
                    leaf = Input(name, TensorType(to_dtype(array.dtype), array.shape))  # type: ignore[arg-type]
                except KilnError as error:
                    raise InputError(f"input {name!r}: {error}") from None
            typed.append(leaf)
        wanted = {**self._shapes, **(checked_shapes(shapes) or {})}
        return self._with_shapes(Signature(layout, tuple(typed)), wanted)

    def _with_shapes(self, signature: Signature, shapes: Shapes) -> Signature:
        names = [leaf.name for leaf in signature.leaves if isinstance(leaf, Input)]
        # An optional argument may be left out.
        self._expect_inputs(shapes, [*dict.fromkeys([*names, *self._optional()])])
        leaves = [
            shaped(leaf, _named(leaf.name, shapes[leaf.name]))
            if isinstance(leaf, Input) and leaf.name in shapes
            else leaf
            for leaf in signature.leaves
        ]
        return Signature(signature.layout, tuple(leaves))

    def _optional(self) -> list[str]:
        parameters = self._parameters.parameters
        return [name for name, p in parameters.items() if p.default is not p.empty]

    def _expect_inputs(self, shapes: Shapes, names: Sequence[str]) -> None:
        if unknown := [name for name in shapes if name not in names]:
            raise InputError(
                f"a shape is given for {quoted(unknown)}, but the inputs of {self._title} are "
                f"{quoted(names)}. Only arrays and tensors are inputs"
            )

    def _input_name(self, path: tuple[Any, ...]) -> str:
        """The parameter's name, then the keys that lead to the leaf."""
        is_keyword, first, *rest = path
        if not is_keyword:
            parameters = list(self._parameters.parameters.values())
            plain = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            plain = self._positional or plain
            if first < len(plain):
                first = plain[first]
            else:
                spread = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "input")
                first = f"{spread}_{first - len(plain)}"
        return "_".join(map(str, [first, *rest]))

    def _traced(self, signature: Signature) -> Traced:
        key = _key(signature)
        with self._lock:
            if key not in self._traces:
                traced = Traced(self._python, signature, self._options)
                if traced.created:
                    traced = Traced(self._python, signature, self._options)
                if traced.created:
                    raise KilnError(
                        f"{self._title} makes the variable {traced.created[0].name!r} at every "
                        "call, but compiled code would keep one: make it outside, or only once"
                    )
                if len(self._traces) >= KEPT_TRACES:
                    del self._traces[next(iter(self._traces))]
                    self._calls.clear()
                self._traces[key] = traced
                self._count += 1
                if self._count == _TRACES_BEFORE_WARNING:
                    warnings.warn(
                        f"{self._title} has been traced {self._count} times: pass numbers that "
                        "change as NumPy scalars, and name sizes that change with shapes=",
                        stacklevel=4,
                    )
            return self._traces[key]


class _Methods:
    """An instance's bound functions, which a copy or a pickle of it does without."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance
        self.bound: dict[Function, Function] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, (None,)


def _is_input(leaf: Any) -> bool:
    return is_array(leaf) and not isinstance(leaf, Variable)


def _array_of(leaf: Any, b: Recorder) -> Array:
    if not isinstance(leaf, Tensor):
        return np.asarray(leaf)
    leaf._in(b)
    return leaf._contents()


def _fixed_key(leaf: Any) -> Any:
    """The trace keeps the leaf alive, and so its address its own."""
    if isinstance(leaf, Variable):
        return Variable, id(leaf)
    if isinstance(leaf, float):
        return float, leaf.hex()  # Keeps the zeros apart, and NaN equal to itself.
    if not isinstance(leaf, Hashable):
        raise InputError(
            f"a traced function cannot tell whether a {type(leaf).__name__} has changed: pass "
            "arrays, hashable values, or tuples, lists, dicts and dataclasses of those"
        )
    return type(leaf), leaf


def _key(signature: Signature) -> Hashable:
    return signature.layout, *map(_fixed_key, signature.leaves)


def _named(name: str, shape: Sequence[int | str | None]) -> list[int | str]:
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise KilnError(f"the shape {tuple(shape)} has a negative size: give it a name, or None")
    return [f"{name}_{axis}" if size is None else size for axis, size in enumerate(shape)]


def _example(shape: Sequence[int | str]) -> Array:
    return np.broadcast_to(F32.type(), [size if isinstance(size, int) else 1 for size in shape])


def _recorded(b: Recorder, traced: Traced, inputs: Sequence[Any], arrays: Sequence[Array]) -> Any:
    operands = [value_of(leaf) for leaf in inputs]
    before, after = traced.run(arrays)
    operands += [v._seen(b, hold(array)) for v, array in zip(traced.variables, before, strict=True)]
    results = [hold(array) for array in after]
    traced.compiled.record(b, operands, results)
    return traced.results([Tensor(value) for value in results[: traced.output_count]])
