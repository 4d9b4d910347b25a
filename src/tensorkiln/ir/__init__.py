"""The intermediate representation."""

from tensorkiln.ir.dims import Dim, Symbol
from tensorkiln.ir.graph import Check, Effect, Module, Op, OpKind, Region, Value
from tensorkiln.ir.types import Array, DType, ListType, ResourceType, Shape, TensorType, Type

__all__ = [
    "Array",
    "Check",
    "DType",
    "Dim",
    "Effect",
    "ListType",
    "Module",
    "Op",
    "OpKind",
    "Region",
    "ResourceType",
    "Shape",
    "Symbol",
    "TensorType",
    "Type",
    "Value",
]
