"""A TFLite-level model as a flatbuffer, and on disk whole or not at all."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.formats.staging import staged
from tensorkiln.formats.tflite.schema import OPTION_ENUMS, SUBGRAPH_FIELDS, camel_case, schema
from tensorkiln.formats.tflite.writing.graph import Model, Operator, Subgraph, Tensor
from tensorkiln.ir import Array
from tensorkiln.ir.names import Names

# A flatbuffer cannot reach 2 GiB, so weights beyond this follow it in the file.
LARGEST_INLINE = 2**31 - 2**26
_ALIGNMENT = 16
# Smaller constants are shared by their contents.
_SMALL_BYTES = 1024
_FIRST_WIDE_CODE = 127

# Other builtins' tables are named after them, or they have none.
_TABLES = {
    "CONV_2D": "Conv2D",
    "CONV_3D": "Conv3D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "PADV2": "PadV2",
    "TOPK_V2": "TopKV2",
    "ATAN2": "ATan2",
    "BATCH_MATMUL": "BatchMatMul",
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum"),
    **dict.fromkeys(("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"), "Random"),
    **dict.fromkeys(("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), "Reducer"),
    **dict.fromkeys(("REDUCE_ANY", "REDUCE_ALL"), "Reducer"),
}


def _table(table: str, /, **fields: Any) -> Any:
    made = getattr(schema(), f"{table}T")()
    for name, value in fields.items():
        field = camel_case(name)
        assert hasattr(made, field), f"{table} has no {name}"
        setattr(made, field, value)
    return made


def _raw(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _in_four_bits(array: Array) -> Array:
    """The first of each two elements takes the low bits."""
    low = np.pad(_raw(array), (0, array.size % 2)) & 15
    return np.asarray(low[::2] | low[1::2] << 4)


class _InlineBuffer:
    """The generated class does not align its data, which kernels read in place."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, self.array.nbytes)
        data = builder.CreateNumpyVector(_raw(self.array))
        schema().BufferStart(builder)
        schema().BufferAddData(builder, data)
        return schema().BufferEnd(builder)


class _Tables:
    def __init__(self, model: Model) -> None:
        self.arrays: dict[Hashable, tuple[int, Array]] = {}
        self.codes: dict[tuple[str, int, str | None], int] = {}
        self.subgraphs: list[Any] = []
        ends = [*zip(model.main.inputs, model.input_names, strict=True)]
        ends += zip(model.main.outputs, model.output_names, strict=True)
        self._fixed = dict(reversed(ends))
        self._names = Names(self._fixed.values(), ";")
        self._subgraph(model.main)

    def _name(self, tensor: Tensor, default: str) -> str:
        if tensor in self._fixed:
            return self._fixed[tensor]
        return self._names.take(tensor.name or default)

    def _buffer(self, tensor: Tensor) -> int:
        data = tensor.data
        if data is None or not data.size:
            return 0
        data = _in_four_bits(data) if tensor.packed else data
        place = (data.__array_interface__["data"], data.strides, data.shape, data.dtype)
        key = data.tobytes() if data.nbytes <= _SMALL_BYTES else place
        return self.arrays.setdefault(key, (len(self.arrays) + 1, data))[0]

    def _quantization(self, tensor: Tensor, siblings: list[Any]) -> Any:
        """The scales of blocks are a tensor of their own, which joins `siblings`."""
        if (grid := tensor.quantization) is None:
            return None
        if grid.block is None:
            return _table(
                "QuantizationParameters",
                scale=grid.scale.reshape(-1),
                zero_point=grid.zero_point.reshape(-1),
                quantized_dimension=grid.axis,
            )
        scales = Tensor(grid.scale.dtype, grid.scale.shape, data=grid.scale)
        siblings.append(self._tensor(scales, f"{tensor.name or 'constant'}/scales", siblings))
        blocks = {"scales": len(siblings) - 1, "zero_points": -1, "block_size": grid.block}
        return _table(
            "QuantizationParameters",
            details_type=schema().QuantizationDetails.BlockwiseQuantization,
            details=_table("BlockwiseQuantization", **blocks),
        )

    def _tensor(self, tensor: Tensor, default_name: str, siblings: list[Any]) -> Any:
        return _table(
            "Tensor",
            name=self._name(tensor, default_name),
            type=getattr(
                schema().TensorType, "INT4" if tensor.packed else tensor.dtype.name.upper()
            ),
            shape=list(tensor.sample or map(abs, tensor.shape)),
            shape_signature=list(tensor.shape) if tensor.dynamic else None,
            has_rank=True,
            buffer=self._buffer(tensor),
            quantization=self._quantization(tensor, siblings),
        )

    def _subgraph(self, graph: Subgraph) -> int:
        position, tensors = len(self.subgraphs), list[Any]()
        table = _table("SubGraph", name=f"subgraph_{position}" if position else "main")
        self.subgraphs.append(table)
        places: dict[Tensor | None, int] = {None: -1}

        def numbers(items: Sequence[Tensor | None], default_name: str) -> list[int]:
            for tensor in items:
                if tensor and tensor not in places:
                    tensors.append(self._tensor(tensor, default_name, tensors))
                    places[tensor] = len(tensors) - 1
            return [places[tensor] for tensor in items]

        table.inputs, table.operators = numbers(graph.inputs, "input"), []
        for op in graph.operators:
            made = self._operator(op)
            made.inputs = numbers(op.inputs, "constant")
            made.outputs = numbers(op.outputs, f"{op.source}/{op.name}")
            table.operators.append(made)
        table.outputs, table.tensors = numbers(graph.outputs, "constant"), tensors
        return position

    def _operator(self, op: Operator) -> Any:
        code = self.codes.setdefault((op.name, op.version, op.custom_code), len(self.codes))
        made = _table("Operator", opcode_index=code, custom_options=list(op.custom_options) or None)
        options = {
            name: getattr(getattr(schema(), OPTION_ENUMS[name]), value)
            if name in OPTION_ENUMS
            else value
            for name, value in op.options.items()
        }
        nested = map(self._subgraph, op.subgraphs)
        options.update(zip(SUBGRAPH_FIELDS.get(op.name, ()), nested, strict=True))
        table = _TABLES.get(op.name, op.name.title().replace("_", "")) + "Options"
        if options or hasattr(schema().BuiltinOptions, table):
            made.builtinOptionsType = getattr(schema().BuiltinOptions, table)
            made.builtinOptions = _table(table, **options)
        return made


def _operator_code(name: str, version: int, custom_code: str | None) -> Any:
    code = getattr(schema().BuiltinOperator, name)
    numbers = {"builtin_code": code, "deprecated_builtin_code": min(code, _FIRST_WIDE_CODE)}
    return _table("OperatorCode", version=version, custom_code=custom_code, **numbers)


def _signature(model: Model, main: Any) -> Any:
    def entries(names: list[str], numbers: list[int]) -> list[Any]:
        pairs = zip(names, numbers, strict=True)
        return [_table("TensorMap", name=name, tensor_index=number) for name, number in pairs]

    inputs = entries(model.input_names, main.inputs)
    outputs = entries(model.output_names, main.outputs)
    return _table("SignatureDef", signature_key=model.signature, inputs=inputs, outputs=outputs)


def _chunks(model: Model) -> Iterator[Any]:
    tables = _Tables(model)
    # After the schema, which names the extra that both come with.
    import flatbuffers

    arrays = [array for _, array in tables.arrays.values()]
    root = _table(
        "Model",
        version=3,
        description="tensorkiln",
        operator_codes=[_operator_code(*code) for code in tables.codes],
        subgraphs=tables.subgraphs,
        signature_defs=[_signature(model, tables.subgraphs[0])],
    )

    def packed(buffers: list[Any], room: int = 0) -> memoryview:
        root.buffers = [_table("Buffer"), *buffers]
        builder = flatbuffers.Builder(room + 2**22)
        builder.Finish(root.Pack(builder), file_identifier=b"TFL3")
        return memoryview(builder.Bytes)[builder.Head() :]

    if (total := sum(array.nbytes for array in arrays)) <= LARGEST_INLINE:
        yield packed(list(map(_InlineBuffer, arrays)), total)
        return
    # Offsets have a fixed width, so a first packing tells where the weights start.
    buffers = [_table("Buffer", offset=1, size=array.nbytes) for array in arrays]
    end = start = len(packed(buffers))
    for buffer in buffers:
        buffer.offset = end + -end % _ALIGNMENT
        end = buffer.offset + buffer.size
    yield packed(buffers)
    for buffer, array in zip(buffers, arrays, strict=True):
        yield bytes(buffer.offset - start)
        yield _raw(array).data
        start = buffer.offset + buffer.size


def serialize(model: Model) -> bytes:
    return b"".join(_chunks(model))


def store(model: Model, path: Path) -> None:
    with staged(path) as draft, open(draft, "wb") as file:
        file.writelines(_chunks(model))
