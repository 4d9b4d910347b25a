"""The names, dtypes and shapes of a function's inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.reading import unique_name
from tensorkiln.formats.stablehlo.source import ELEMENTS, Declared, Function, SourceModule
from tensorkiln.ir import Array, DType
from tensorkiln.ir.types import BOOL

NAME, SIZES = "tensorkiln.name", "tensorkiln.sizes"
_NAME_KEYS = (NAME, "jax.arg_info", "jax.result_info", "tf_saved_model.index_path")
_GLOBAL_CONSTANT = "jax.global_constant"


class End(NamedTuple):
    """An input or output. `value` is negative for an input that the function does not take."""

    name: str
    value: int
    dtype: DType
    shape: tuple[int | str | None, ...] | None


def entry(source: SourceModule, signature: str | None) -> Function:
    public = [name for name, function in source.functions.items() if function.public]
    if not source.functions:
        raise ModelError("it holds no function, so it is not a StableHLO model")
    name = signature or (public[0] if len(public) == 1 else "main")
    if name not in source.functions:
        known = ", ".join(f"'{name}'" for name in public or source.functions)
        raise ModelError(f"there is no function '{name}': choose one of {known} with signature=")
    return source.functions[name]


def end(name: str, value: int, type: Declared) -> End:
    if type.is_complex or type.is_narrow or type.element.startswith("tuple"):
        raise _not_at_an_end(name, type.element)
    return End(name, value, type.dtype, type.shape)


def _not_at_an_end(name: str, type: str) -> UnsupportedError:
    return UnsupportedError(
        f"'{name}' has the type {type}, which no input or output may have: export the function "
        "with bools, integers of at least 8 bits or floats of at least 16 at its ends"
    )


def fixed_params(function: Function, platform: int) -> dict[int, Array | None]:
    """The parameters that are no inputs: tokens, and JAX's choice of a platform."""
    body = function.body
    return {
        value: None if type.element == "token" else np.array(platform, type.dtype)
        for value, type, attrs in zip(body.params, body.types, function.param_attrs, strict=True)
        if type.element == "token" or attrs.get(_GLOBAL_CONSTANT) == "_platform_index"
    }


def inputs_of(source: SourceModule, function: Function, exported: Any = None) -> list[End]:
    body, fixed = function.body, fixed_params(function, 0)
    names, size_names = _from_wrapped_function(source, function)
    params = zip(body.params, body.types, function.param_attrs, function.param_names, strict=True)
    found = []
    for position, (value, type, attrs, location) in enumerate(
        p for p in params if p[0] not in fixed
    ):
        position = exported.module_kept_var_idx[position] if exported else position
        made = end(_name(attrs, location or names.get(value) or f"arg{position}"), value, type)
        labels = attrs.get(SIZES)
        if exported:
            labels = tuple(map(str, exported.in_avals[position].shape))
        given = dict(enumerate(labels)) if isinstance(labels, tuple) else size_names.get(value, {})
        sizes = (given.get(i) or None if n is None else n for i, n in enumerate(type.shape or ()))
        found.append(made._replace(shape=None if type.shape is None else tuple(sizes)))
    for position, aval in enumerate(exported.in_avals if exported else ()):
        if position not in exported.module_kept_var_idx:
            found.insert(position, _unused(position, aval))
    return list(_distinct(found))


def outputs_of(function: Function) -> list[End]:
    body = function.body
    results = zip(body.results, body.result_types, function.result_attrs, strict=True)
    tensors = [result for result in results if result[1].element != "token"]
    ends = (
        end(_name(attrs, f"result[{position}]" if len(tensors) > 1 else "result"), value, type)
        for position, (value, type, attrs) in enumerate(tensors)
    )
    return list(_distinct(ends))


def _unused(position: int, aval: Any) -> End:
    import jax

    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        aval = jax.eval_shape(jax.random.key_data, aval)
    # JAX lowers the empty tangent of an integer as a bool.
    name, dtype = f"arg{position}", BOOL if aval.dtype == jax.dtypes.float0 else aval.dtype
    if dtype not in ELEMENTS:
        raise _not_at_an_end(name, dtype.name)
    return End(name, -1 - position, dtype, tuple(aval.shape))


def _name(attrs: dict[str, Any], default: str) -> str:
    for key in _NAME_KEYS:
        name = attrs.get(key)
        name = name[0] if isinstance(name, tuple) and name else name
        if isinstance(name, str) and (name or key == NAME):
            return name
    return default


def _distinct(ends: Iterable[End]) -> Iterator[End]:
    taken = set[str]()
    for item in ends:
        taken.add(name := unique_name(item.name, taken))
        yield item._replace(name=name)


def _from_wrapped_function(
    source: SourceModule, function: Function
) -> tuple[dict[int, str], dict[int, dict[int, str]]]:
    """With symbolic shapes, JAX leaves the names of inputs and sizes on an inner function."""
    names: dict[int, str] = {}
    sizes: dict[int, dict[int, str]] = {}
    for call in function.body.nodes:
        if call.attrs.get("callee") != "_wrapped_jax_export_main":
            continue
        inner = source.functions[call["callee"]]
        for value, attrs, name in zip(
            call.operands, inner.param_attrs, inner.param_names, strict=True
        ):
            while (node := source.producers.get(value)) and node.name == "convert":
                (value,) = node.operands
            if node and node.name == "get_dimension_size" and _GLOBAL_CONSTANT in attrs:
                sizes.setdefault(node.operands[0], {})[node["dimension"]] = attrs[_GLOBAL_CONSTANT]
            elif name := _name(attrs, name or ""):
                names[value] = name
    return names, sizes
