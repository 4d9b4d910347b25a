"""Building a module's ops again, on other values and so for other sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tensorkiln import ops
from tensorkiln.autodiff.replay import Copier
from tensorkiln.backends.arguments import quoted
from tensorkiln.errors import ShapeError, UnsupportedError
from tensorkiln.ir import Dim, Module, Symbol, TensorType, Value, dims
from tensorkiln.ir.graph import Facts, public_size
from tensorkiln.ir.traverse import map_dims
from tensorkiln.ir.types import format_shape
from tensorkiln.pipeline import refuse_unknown_ops, with_custom_ops
from tensorkiln.tracing.context import Recorder, Trace, contents


def inline(b: Recorder, module: Module, arguments: Sequence[Value]) -> list[Value]:
    """The module's results for these arguments, of which the last are its state."""
    module = with_custom_ops(module)
    for (name, _, shape), value in zip(module.inputs, arguments, strict=False):
        if shape is not None:
            _expect_fit(name, shape, value)
    if not module.pending:
        pairs = zip(module.body.params, arguments, strict=True)
        same = all(param.type == value.type for param, value in pairs)
        # Reading again drops the branches that sizes decide, which may not even type for these.
        if same or not module.reread or not any(op.regions for op in module.body.ops):
            # It also lets a size stretch that turns out to be one.
            with contextlib.suppress(*[ShapeError] * bool(module.reread)):
                return substituted(b, module, arguments)
    return substituted(b, _read_for(module, arguments), arguments)


def _expect_fit(name: str, shape: tuple[int | str, ...], value: Value) -> None:
    fixed = zip(shape, value.shape, strict=False)
    if len(shape) != value.rank or any(isinstance(a, int) and dims.differ(a, b) for a, b in fixed):
        raise ShapeError(
            f"input {name!r} must have the shape {format_shape(shape)}, not "
            f"{format_shape(value.shape)}: reshape, transpose or resize what is passed"
        )


def _read_for(module: Module, arguments: Sequence[Value]) -> Module:
    assert module.reread is not None
    given = {spec.name: value for spec, value in zip(module.inputs, arguments, strict=False)}
    shapes = {
        name: tuple(
            None if isinstance(declared, int) else public_size(size)
            for declared, size in zip(shape or [None] * value.rank, value.shape, strict=True)
        )
        for (name, _, shape), value in zip(module.inputs, arguments, strict=False)
    }
    facts, reread = Facts(shapes, {}), module.reread
    while (module := reread(facts)).pending:
        refuse_unknown_ops(module)
        needs = module.pending.needs
        values = {
            name: array for name in needs.values if (array := contents(given[name])) is not None
        }
        if values.keys() <= facts.values.keys():
            names = quoted(sorted(needs.values | {name for name, _ in needs.sizes}))
            raise UnsupportedError(
                f"the structure of the model depends on the input {names}: pass a constant"
                if needs.values
                else f"the structure of the model depends on the sizes of {names}: fix them"
            )
        facts = Facts(shapes, {**facts.values, **values})
    if len(module.body.params) != len(arguments):
        raise UnsupportedError(
            "the model has state: load it with shapes=, and call it as tk.function(graph)"
        )
    return module


def substituted(b: Recorder, module: Module, arguments: Sequence[Value]) -> list[Value]:
    """With the arguments' sizes for the module's symbols. If that fails, `b` is as it was."""
    body, outer = module.body, (b.given_origin, b.device)
    sizes: dict[Symbol, Dim] = {}
    for name, param, value in zip(module.input_names, body.params, arguments, strict=True):
        if not isinstance(param.type, TensorType):
            raise UnsupportedError(f"input {name!r} is a list: use tk.compile to run this model")
        for size, actual in zip(param.shape, value.shape, strict=False):
            if (symbol := dims.as_symbol(size)) and not isinstance(sizes.get(symbol), int):
                sizes[symbol] = actual
    copier = Copier(b, body.ops, sizes)
    values: dict[Value, Value] = {}
    try:
        with b.nested() as region:
            for param, value in zip(body.params, arguments, strict=True):
                values[param] = b.conform(value, map_dims(param.shape, copier.size))
            for op in body.ops:
                if op.kind is ops.read_sizes and (known := b.known_sizes(values[op.operands[0]])):
                    for symbol, size in zip(op.defines, known, strict=True):
                        copier.sizes[symbol] = size if symbol.signed else dims.maximum(size, 0)
                    continue
                copy = copier.copy(op, values)
                b.origin, b.device = op.label, op.device
                results = b.emit_all(op.kind, *copy.operands, regions=copy.regions, **copy.attrs)
                for own, wanted, new in zip(op.results, copy.results, results, strict=True):
                    values[own] = _standing_for(b, wanted, new)
            b.origin = outer[0]
            for left, right, message in body.checks:
                b.require_equal(copier.size(left), copier.size(right), message)
    finally:
        b.origin, b.device = outer
    if isinstance(b, Trace):
        for value in (value for op in region.ops for value in op.results if value.name):
            value.name = b.names.take(f"{b.prefix}{value.name}")
    b.adopt(region)
    return [values[value] for value in body.results]


def _standing_for(b: Recorder, wanted: Value, new: Value) -> Value:
    """Equal sizes can be spelled differently, and later ops rely on the old spelling."""
    new.name = wanted.name
    return b.conform(new, wanted.shape) if isinstance(new.type, TensorType) else new
