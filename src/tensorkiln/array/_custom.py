"""`custom_op`: a user's function as the meaning of an op."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorkiln.errors import KilnError, ModelError, RunError
from tensorkiln.ir import Array, Dim, DType, Value
from tensorkiln.ir.types import FLOATS, format_shape
from tensorkiln.ops import Builder
from tensorkiln.ops.custom import CustomCall, ResultType, emit_custom, qualified_name
from tensorkiln.pipeline import CUSTOM_OPS
from tensorkiln.quantization.custom import declare
from tensorkiln.tracing.context import tracing
from tensorkiln.tracing.dtypes import to_dtype
from tensorkiln.tracing.operands import value_of
from tensorkiln.tracing.sizes import to_dim
from tensorkiln.tracing.tensor import Tensor
from tensorkiln.tracing.traced import is_array

F = TypeVar("F", bound=Callable[..., Any])


def custom_op(
    name: str,
    *,
    domain: str = "",
    host: bool = False,
    returns: Callable[..., Any] | None = None,
    pure: bool = False,
    quantizable: Sequence[int] | Mapping[str, Any] | None = None,
) -> Callable[[F], F]:
    """A decorator that defines the op `name`: in `domain`, or in any if that is not given.

    The function takes the op's inputs in order and its attributes as keywords, and returns one
    result or a tuple. It is a decomposition, written with `tensorkiln.array` and compiled with the
    model, unless `host` makes it a NumPy function that is called on every run.

    For a host op, `returns` takes the same arguments as a decomposition, and gives `(dtype, shape)`
    or a list of those; None in a shape is a size found by running. `pure` allows calls to be
    reordered, dropped, or made once while compiling. `quantizable` lists the positions of the
    constant inputs that `quantize` may store as int8.
    """
    if not isinstance(name, str) or not name:
        raise KilnError("custom_op needs the name of an op, as in @custom_op('Crop')")
    if not host and (returns or pure):
        raise KilnError(f"{name}: returns= and pure= are for NumPy functions, with host=True")

    def register(function: F) -> F:
        qualified = qualified_name("" if domain == "ai.onnx" else domain, name)
        declare(qualified, quantizable)
        CUSTOM_OPS[qualified] = (
            functools.partial(_call_on_host, function, returns, pure)
            if host
            else functools.partial(_decompose, function)
        )
        return function

    return register


@contextlib.contextmanager
def blaming(where: str, kind: type[KilnError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, KilnError) else f"{type(error).__name__}: {error}"
        raise kind(f"{where}: {reason}") from error


def _where(b: Builder, call: CustomCall) -> str:
    return f"the custom op {call.name}" + (f" at {b.origin}" if b.origin else "")


def _traced(function: Callable[..., Any], call: CustomCall) -> Any:
    operands = [None if value is None else Tensor(value) for value in call.operands]
    return function(*operands, **_attributes(call))


def _attributes(call: CustomCall) -> dict[str, Any]:
    return {name: _read_only(item) for name, item in call.attributes.items()}


def _read_only(item: Any) -> Any:
    """Constants and the caller's arrays are shared, so a function must not write to them."""
    if isinstance(item, np.ndarray):
        item = item.view()
        item.flags.writeable = False
    return item


def _as_results(given: Any, count: int) -> Sequence[Any]:
    """A node may leave out its last outputs."""
    results = given if isinstance(given, (tuple, list)) else [] if given is None else [given]
    if isinstance(given, list) and len(given) > count and not all(map(is_array, given)):
        raise KilnError("it gives a list of numbers: make an array of it, or a tuple of results")
    if len(results) < count:
        raise KilnError(f"it gives {len(results)} results, but the node has {count} outputs")
    return results[:count]


def _decompose(function: Callable[..., Any], b: Builder, call: CustomCall) -> list[Value]:
    with blaming(_where(b, call), ModelError), tracing(b) as trace:
        results = [value_of(x) for x in _as_results(_traced(function, call), len(call.types))]
        if names := [variable.name for variable in trace.handles]:
            raise KilnError(
                f"it uses the variable {names[0]!r}, which a model cannot hold: read its value "
                "beforehand, or define the op with host=True"
            )
        return results


def _result_types(returns: Callable[..., Any] | None, call: CustomCall) -> list[ResultType]:
    """What `returns` says, else what the file declares, else the first input's type."""
    if returns:
        given = _traced(returns, call)
        several = tuple(given) if isinstance(given[0], (tuple, list)) else (given,)
        pairs = _as_results(several, len(call.types))
        return [
            (to_dtype(dtype), [None if size is None else to_dim(size) for size in shape])
            for dtype, shape in pairs
        ]
    first = next(filter(None, call.operands), None)
    if first is None and None in call.types:
        raise KilnError("the types of its results are unknown: give them with returns=")
    default = [(first.dtype, first.shape)] if first else []
    return [declared or default[0] for declared in call.types]


def _call_on_host(
    function: Callable[..., Any],
    returns: Callable[..., Any] | None,
    pure: bool,
    b: Builder,
    call: CustomCall,
) -> Sequence[Value]:
    where = _where(b, call)
    with blaming(where, ModelError), tracing(b):
        types = _result_types(returns, call)
    attributes, present = _attributes(call), [value is not None for value in call.operands]
    operand_shapes = [value.shape for value in call.operands if value is not None]
    # The kernel can check a size that is fixed or that an operand has. Any other is taken as found
    # by running, and then conformed to what was promised.
    shared = {size for shape in operand_shapes for size in shape}
    checked = [
        (dtype, [size if isinstance(size, int) or size in shared else None for size in shape])
        for dtype, shape in types
    ]

    def kernel(*arrays: Array) -> list[Array]:
        sizes: dict[Dim | None, Dim | None] = {
            size: actual
            for shape, array in zip(operand_shapes, arrays, strict=True)
            for size, actual in zip(shape, array.shape, strict=True)
        }
        views = map(_read_only, arrays)
        with blaming(where, RunError):
            given = function(*[next(views) if there else None for there in present], **attributes)
            return [
                checked_result(result, dtype, [sizes.get(size, size) for size in shape])
                for result, (dtype, shape) in zip(
                    _as_results(given, len(types)), checked, strict=True
                )
            ]

    results = emit_custom(b, call, checked, kernel, pure=pure)
    return [
        b.conform(
            x, [own if size is None else size for own, size in zip(x.shape, shape, strict=True)]
        )
        for x, (_, shape) in zip(results, types, strict=True)
    ]


def checked_result(given: Any, dtype: DType, shape: Sequence[Dim | None]) -> Array:
    """A copy, since the function may reuse its buffer."""
    array = np.asarray(given)
    fits = array.ndim == len(shape) and all(
        size in (None, actual) for size, actual in zip(shape, array.shape, strict=True)
    )
    if fits and array.dtype.kind in "biufV":
        result = array.astype(dtype)
        if dtype in FLOATS or array.dtype == dtype or np.array_equal(result, array):
            return result
    raise KilnError(
        f"it gave {array.dtype}{format_shape(array.shape)}, not "
        f"{dtype.name}{format_shape(tuple(shape))}: state its result types with returns="
    )
