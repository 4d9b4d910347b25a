"""The oldest version of each builtin that has what an operator uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkiln.formats.tflite.writing.graph import Operator


def _by_dtype(**versions: int) -> Callable[[Operator], int]:
    def rule(op: Operator) -> int:
        tensors = op.inputs + op.outputs if op.name == "CAST" else op.inputs[:1]
        return max(versions.get(x.dtype.name, 1) for x in tensors if x)

    return rule


def _conv(op: Operator) -> int:
    x, filters = op.inputs[:2]
    return 6 if x and filters and x.shape[-1] != filters.shape[-1] else 1


def _if_any(version: int, **defaults: Any) -> Callable[[Operator], int]:
    """This version where an option is not its default."""
    return lambda op: version if any(op.options.get(k, v) != v for k, v in defaults.items()) else 1


def _dequantize(op: Operator) -> int:
    x = op.inputs[0]
    return 5 if x and x.quantization and x.quantization.scale.size > 1 else _by_dtype(int8=2)(op)


def _transpose(op: Operator) -> int:
    return 4 if op.outputs[0].rank > 4 else _by_dtype(bool=3)(op)


_RULES: dict[str, Callable[[Operator], int]] = {
    "ABS": _by_dtype(int32=5),
    "ADD": _by_dtype(int64=4),
    "BROADCAST_TO": lambda op: 2,
    "CAST": _by_dtype(uint32=2, int8=3, uint16=4, float16=5, float64=5, bfloat16=7),
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _if_any(2, dilation_h_factor=1, dilation_w_factor=1),
    "DEQUANTIZE": _dequantize,
    "FULLY_CONNECTED": _if_any(5, keep_num_dims=False),
    "GATHER": _by_dtype(bool=3),
    "MUL": _by_dtype(int64=5),
    "RESIZE_BILINEAR": _if_any(3, half_pixel_centers=False),
    "RESIZE_NEAREST_NEIGHBOR": _if_any(3, half_pixel_centers=False, align_corners=False),
    "STRIDED_SLICE": _by_dtype(bool=3),
    "SUB": _by_dtype(int64=4),
    "TRANSPOSE": _transpose,
    # It is always written with a bias, which came in version 3.
    "TRANSPOSE_CONV": lambda op: max(3, _if_any(4, fused_activation_function="NONE")(op)),
}


def version(op: Operator) -> int:
    return _RULES[op.name](op) if op.name in _RULES else 1
