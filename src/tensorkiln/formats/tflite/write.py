"""Writing a module as a TFLite model."""

from __future__ import annotations

import warnings

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.grids import move_real_numbers
from tensorkiln.formats.tflite.writing import (  # noqa: F401  (each enters its forms)
    control,
    elementwise,
    functions,
    fusion,
    indexing,
    lists,
    movement,
    quantized,
    reductions,
    sizes,
    weights,
    windows,
)
from tensorkiln.formats.tflite.writing.ends import mark_end_grids
from tensorkiln.formats.tflite.writing.flatbuffer import serialize, store
from tensorkiln.formats.tflite.writing.graph import MISSING, Accepts, Model, Operator, Subgraph
from tensorkiln.formats.tflite.writing.integer import use_integer_kernels
from tensorkiln.formats.tflite.writing.lowering import Lowering, held
from tensorkiln.formats.tflite.writing.sharing import copy_before_overwriting
from tensorkiln.ir import Module, Op, Region, Symbol, TensorType, dims
from tensorkiln.ir.traverse import copy_module
from tensorkiln.ir.types import F64, I8, I16, INTEGERS, U8
from tensorkiln.passes.decompose import decompose
from tensorkiln.passes.layout import assign_layout
from tensorkiln.passes.layout.ends import move_channels_last

__all__ = ["lower", "serialize", "store"]

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_DEFAULT_SIZES = (1, 2, 8, 32, 64, 224, 256, 512, 1024, 16000)


def lower(
    module: Module,
    *,
    channels_last: bool = False,
    allow_custom_ops: bool = False,
    accepts: Accepts | None = None,
) -> Model:
    """Each op takes its first form that `accepts` passes, or else the one with least rejected."""
    module = copy_module(module)
    body = module.body
    for name, value in zip(
        module.input_names + module.output_names, body.params + body.results, strict=True
    ):
        if not isinstance(value.type, TensorType):
            raise UnsupportedError(f"{name} is not a tensor, and TFLite has no lists of them")
    moved = move_channels_last(module) if channels_last else {}
    mark_end_grids(module)
    weights.mark_dynamic_layers(body)
    weights.settle(body)
    decompose(body, _is_kept)
    assign_layout(body, channels_last=True)
    # Forms are for floats. Operators that can work on integers are found among the results.
    move_real_numbers(body, (I8, U8, I16), paired=False)
    weights.settle(body)
    _warn_of_float64(body)
    main = _lowered(module, accepts, accepts and _or_converts(accepts), allow_custom_ops)
    if accepts and any(op.name in _CONVERSIONS and not accepts(op) for op in main.walk()):
        # A target with no integer kernels may take the rounding as arithmetic.
        spelled = _lowered(module, accepts, accepts, allow_custom_ops)
        main = min(main, spelled, key=lambda graph: sum(not accepts(op) for op in graph.walk()))
    return Model(main, module.input_names, module.output_names, moved=moved)


def _warn_of_float64(body: Region) -> None:
    """Inside a float32 model the loss is slight, but it can move an integer by one or more."""
    casts = (op for op in body.walk() if op.kind is ops.cast and op.operands[0].dtype == F64)
    cut = next(
        (x for x in casts if x.dtype in INTEGERS and not reductions.mean_of_integers(x)), None
    )
    if any(value.dtype == F64 for value in (*body.params, *body.results)):
        warnings.warn("TFLite computes this model's float64 tensors in float32", stacklevel=3)
    elif cut:
        warnings.warn(
            f"{cut.origin or 'an op'} computes integers through float64, for which TFLite has only "
            "float32: they may differ",
            stacklevel=3,
        )


def _or_converts(accepts: Accepts) -> Accepts:
    """Most conversions go away as the operators between them become integer ones."""

    def converts(op: Operator) -> bool:
        return op.name in _CONVERSIONS or (
            op.name == "CAST" and any(x and x.quantization for x in op.inputs)
        )

    return lambda op: converts(op) or accepts(op)


def _lowered(
    module: Module, accepts: Accepts | None, guide: Accepts | None, allow_custom_ops: bool
) -> Subgraph:
    """`guide` chooses among the forms."""
    body = module.body
    b = Lowering(_default_sizes(body), guide, allow_custom_ops=allow_custom_ops)
    with b.subgraph() as main:
        for name, value in zip(module.input_names, body.params, strict=True):
            b.origin = name
            given = b.fresh(TensorType(value.dtype, value.shape), value.dtype)
            main.inputs.append(b.tensor_of(given))
            b.bind(given, None)
            b.tensors[value] = b.tensor_of(b.stored_as(given, held(value.dtype)))
        b.origin = None
        b.lower_ops(body)
        b.origin = "outputs"
        results = [b.stored_as(value, value.dtype) for value in body.results]
        main.outputs = list(map(b.tensor_of, control.distinct(b, results, main)))
    fusion.prune(main)
    _refuse_missing(main)
    fusion.fuse(main, accepts)
    use_integer_kernels(main, accepts)
    if accepts:
        weights.expand_refused(main, accepts)
        fusion.prune(main)
    copy_before_overwriting(main)
    return main


def _is_kept(op: Op) -> bool:
    """Convolutions must be seen when the layout is chosen, and constants when forms are."""
    if all(x.constant is not None for x in op.operands):
        return weights.is_narrow(op)
    return op.kind not in (ops.stft, ops.integer_conv)


def _refuse_missing(main: Subgraph) -> None:
    faults = [f"{op.source}: {op.options['reason']}" for op in main.walk() if op.name == MISSING]
    users = {x: op.source for op in main.walk() for x in (*op.inputs, *op.outputs) if x}
    for x, source in (dict.fromkeys(main.inputs, "an input") | users).items():
        if (size := max(x.shape, default=0)) > sizes.LARGEST:
            faults.append(f"{source}: an axis of {size} elements is too long for sizes in int32")
    if lines := list(dict.fromkeys(faults)):
        raise UnsupportedError("\n  ".join(["these ops have no TFLite form:", *lines]))


def _default_sizes(body: Region) -> dict[Symbol, int]:
    """Small sizes that the model takes, so that a runtime can allocate it before any resize."""
    symbols = dims.symbols(*(size for value in body.params for size in value.shape))
    batches = dims.symbols(*(value.shape[0] for value in body.params if value.rank > 1))
    tensors = (x for op in body.ops for x in op.results if isinstance(x.type, TensorType))
    lengths = {size for x in tensors for size in x.shape if not isinstance(size, int)}
    for size in _DEFAULT_SIZES:
        for batch in dict.fromkeys((1, size)):
            chosen = {symbol: batch if symbol in batches else size for symbol in symbols}
            gaps = (dims.substitute(check.left - check.right, chosen) for check in body.checks)
            found = (dims.substitute(length, chosen) for length in lengths)
            if all(gap == 0 for gap in gaps if isinstance(gap, int)) and all(
                length > 0 for length in found if isinstance(length, int)
            ):
                return chosen
    return dict.fromkeys(symbols, 1)
