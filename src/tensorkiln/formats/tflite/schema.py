"""TFLite's flatbuffer schema, which comes with the `tflite` extra."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from tensorkiln.extras import require

# The fields of each op's options that name a subgraph.
SUBGRAPH_FIELDS = {
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
    "CALL_ONCE": ("init_subgraph_index",),
    "STABLEHLO_COMPOSITE": ("decomposition_subgraph_index",),
}
# The enum of each option that has one, which the generated code does not say.
OPTION_ENUMS = {
    "fused_activation_function": "ActivationFunctionType",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "padding": "Padding",
    "mode": "MirrorPadMode",
    **dict.fromkeys(("out_type", "output_type", "idx_out_type"), "TensorType"),
    **dict.fromkeys(("in_data_type", "out_data_type", "quantized_bias_type"), "TensorType"),
}
# Of the layers whose input 1 is their weights: the positions of the input and the bias, and the
# weights' axis of features.
LAYERS = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}


def schema() -> Any:
    """The module that flatc generates from `schema.fbs`."""
    return require("ai_edge_litert.schema_py_generated", "tflite", "TFLite models")


@functools.cache
def enum_names(enum: str) -> Mapping[int, str]:
    """The members of one of the schema's enums, such as "BuiltinOperator", by number."""
    members = vars(getattr(schema(), enum))
    return {number: name for name, number in members.items() if not name.startswith("_")}


def camel_case(name: str) -> str:
    """A field's name in the generated code."""
    return name[0] + name.title().replace("_", "")[1:]


def named_options(table: Any) -> dict[str, Any]:
    """The fields of an op's options as the schema spells them, with enums by name."""
    fields = vars(table) if table else {}
    options = {re.sub(r"(?=[A-Z])", "_", name).lower(): item for name, item in fields.items()}
    return {name: named_setting(name, item) for name, item in options.items()}


def named_setting(option: str, setting: Any) -> Any:
    if option in OPTION_ENUMS and isinstance(setting, int):
        return enum_names(OPTION_ENUMS[option]).get(setting, setting)
    return setting.tolist() if hasattr(setting, "tolist") else setting


@functools.cache
def option_defaults() -> Mapping[str, Any]:
    """Every option of every op, and what it is where a table leaves it out."""
    tables = (item for name, item in vars(schema()).items() if name.endswith("OptionsT"))
    return {name: item for table in tables for name, item in named_options(table()).items()}
