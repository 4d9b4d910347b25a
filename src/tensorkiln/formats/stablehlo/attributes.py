"""MLIR's types and attributes as plain data."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.stablehlo.source import Declared, Grid, stored_dtype
from tensorkiln.ir.types import F64, Array, DType

_RECORDS = {
    "#stablehlo.conv<": stablehlo.ConvDimensionNumbers,
    "#stablehlo.dot<": stablehlo.DotDimensionNumbers,
    "#stablehlo.gather<": stablehlo.GatherDimensionNumbers,
    "#stablehlo.scatter<": stablehlo.ScatterDimensionNumbers,
}
_LISTS = (ir.DenseI64ArrayAttr, ir.DenseI32ArrayAttr, ir.DenseBoolArrayAttr)
_QUANTIZED = re.compile(r"!quant\.uniform<(\w+)(?:<(-?\d+):(-?\d+)>)?:(\w+)(?::(\d+))?, (.*)>")


def declared(type: Any) -> Declared:
    if isinstance(type, ir.RankedTensorType):
        shape = tuple(None if size < 0 else size for size in type.shape)
        return _element(str(type.element_type))._replace(shape=shape)
    if isinstance(type, ir.UnrankedTensorType):
        return _element(str(type.element_type))
    if isinstance(type, (ir.IntegerType, ir.IndexType, ir.FloatType)):
        return Declared(str(type), ())
    return Declared("token" if str(type).endswith("token") else str(type))


def _element(text: str) -> Declared:
    if not (match := _QUANTIZED.fullmatch(text)):
        return Declared(text)
    storage, low, high, expressed, axis, steps = match.groups()
    pairs = [item.partition(":") for item in steps.strip("{}").split(",")]
    scales = np.array([_number(scale, F64) for scale, _, _ in pairs])
    zero_points = np.array([int(zero or 0) for _, _, zero in pairs])
    limits = None if low is None else (int(low), int(high))
    grid = Grid(expressed, scales, zero_points, None if axis is None else int(axis), limits)
    return Declared(re.sub(r"^u(?=\d)", "ui", storage), None, grid)


def plain(attribute: Any) -> Any:
    """What has no plainer form is given as its text."""
    if isinstance(attribute, (ir.BoolAttr, ir.IntegerAttr, ir.FloatAttr, ir.FlatSymbolRefAttr)):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        try:
            return attribute.value_bytes.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            return attribute.value_bytes
    if isinstance(attribute, _LISTS):
        return tuple(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(plain, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {item.name: plain(attribute[item.name]) for item in attribute}
    if isinstance(attribute, ir.DenseElementsAttr):
        try:
            return np.asarray(memoryview(attribute))
        except BufferError:
            return from_text(str(attribute), declared(attribute.type))
    text = str(attribute)
    for prefix, kind in _RECORDS.items():
        if text.startswith(prefix):
            record = kind(attribute)
            fields = (name for name in vars(kind) if name.endswith(("_dims", "_dim", "_map")))
            more = (name for name in vars(kind) if "_dimension" in name)
            return {name: getattr(record, name) for name in (*fields, *more)}
    member = re.fullmatch(r"#\w+(?:\.\w+)?<(?:\w+ )?([A-Z_]+)>", text)
    return member[1] if member else text


def from_text(text: str, type: Declared) -> Array:
    """The first dense tensor in `text`. The bindings give no buffer for some element types."""
    start = text.index("dense<") + len("dense<")
    body, dtype = text[start : text.index(">", start)], stored_dtype(type.element)
    if body.startswith('"0x'):
        return _from_bytes(bytes.fromhex(body[3:-1]), type)
    words = re.findall(r"[^][(),\s]+", body)
    return _shaped(np.array([_number(word, dtype) for word in words], dtype), type)


def _number(word: str, dtype: DType) -> Array:
    """MLIR prints the bits of a float for which it has no decimal form."""
    if word.strip().startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
    return np.array(int(word) if "int" in dtype.name else float(word), dtype)


def from_resource(text: str, type: Declared, module_text: Callable[[], str]) -> Array:
    """The bindings can only print a `dense_resource`, and only along with its module."""
    name = text[text.index("<") + 1 : text.index(">")]
    whole, marker = module_text(), f' {name}: "0x'
    start = whole.find(marker, max(whole.rfind("{-#\n"), 0))
    if start < 0:
        raise UnsupportedError(f"the weights '{name}' were left out when the file was written")
    # The first four bytes hold the alignment.
    start += len(marker) + 8
    return _from_bytes(bytes.fromhex(whole[start : whole.index('"', start)]), type)


def _from_bytes(data: bytes, type: Declared) -> Array:
    return _shaped(np.frombuffer(data, stored_dtype(type.element)), type)


def _shaped(flat: Array, type: Declared) -> Array:
    shape: Any = type.shape
    flat = flat.astype(type.dtype, copy=False)
    if type.is_complex:
        flat = flat.view(f"c{2 * flat.itemsize}")
    return flat.reshape(shape) if flat.size == math.prod(shape) else np.broadcast_to(flat, shape)
