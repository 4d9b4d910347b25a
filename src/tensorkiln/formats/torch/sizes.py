"""Python's numbers in a graph: symbolic sizes and their arithmetic.

An integer or a bool is a `Dim` where shapes decide it. Any other number is a scalar tensor.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensorkiln import ops
from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.common import arithmetic
from tensorkiln.formats.torch import operators
from tensorkiln.ir import Dim, DType, Value, dims
from tensorkiln.ir.dims import Expr
from tensorkiln.ir.types import BOOL, F64, FLOATS, I64
from tensorkiln.ops import Builder


def _power(base: Dim, exponent: Dim) -> Dim:
    if not isinstance(exponent, int) or not 0 <= exponent <= 64:
        raise LookupError("not a polynomial")
    return dims.product([base] * exponent)


ON_SIZES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": dims.floor_div,
    "mod": lambda x, y: x - dims.floor_div(x, y) * y,
    "pow": _power,
    "lshift": lambda x, y: x * _power(2, y),
    "rshift": lambda x, y: x // _power(2, y),
    "abs": lambda x: dims.maximum(x, -x),
    "max": dims.maximum,
    "min": dims.minimum,
    "eq": dims.equal,
    "ne": lambda x, y: 1 - dims.equal(x, y),
    "lt": dims.less,
    "gt": lambda x, y: dims.less(y, x),
    "le": lambda x, y: 1 - dims.less(y, x),
    "ge": lambda x, y: 1 - dims.less(x, y),
    "and": dims.minimum,
    "or": dims.maximum,
    "not": lambda x: 1 - x,
    "ite": dims.choose,
    **dict.fromkeys(["pos", "int", "trunc", "floor", "ceil", "round"], lambda x: x),
}


_ON_TENSORS: dict[str, Callable[..., Value]] = {
    **{
        name: functools.partial(lambda kind, b, *xs: b.apply(kind, *xs), ops.KINDS[name])
        for name in ("add", "sub", "mul", "neg", "pow", "abs")
    },
    **{
        name: functools.partial(lambda kind, b, x: b.apply(kind, b.cast(x, F64)), ops.KINDS[name])
        for name in ("floor", "ceil", "round", "sqrt", "sin", "cos", "tan", "tanh")
    },
    **dict.fromkeys(["pos", "int", "trunc", "float"], lambda b, x: x),
    "truediv": lambda b, x, y: b.div(b.cast(x, F64), b.cast(y, F64)),
    "floordiv": operators.floor_divide,
    "mod": arithmetic.floor_mod,
    "log2": lambda b, x: b.div(b.log(b.cast(x, F64)), math.log(2)),
    "max": Builder.maximum,
    "min": Builder.minimum,
    **operators.COMPARISONS,
    "and": Builder.and_,
    "or": Builder.or_,
    "not": lambda b, x: b.equal(x, 0),
    "ite": lambda b, x, y, z: b.select(b.cast(x, BOOL), y, z),
}
_DTYPES = {
    int: I64,
    bool: BOOL,
    float: F64,
    torch.SymInt: I64,
    torch.SymBool: BOOL,
    torch.SymFloat: F64,
}


def is_number(traced: Any) -> bool:
    return type(traced) in _DTYPES


def dtype_of(traced: Any) -> DType:
    """Of the scalar tensor that holds such a number."""
    return _DTYPES[type(traced)]


def is_real(number: Any) -> bool:
    return isinstance(number, float) or (isinstance(number, Value) and number.dtype in FLOATS)


def calculate(b: Builder, function: str, operands: list[Any], example: Any) -> Any:
    """What a function from `operator` or `math`, or one of `torch.sym_*`, gives."""
    name, dtype = function.strip("_").removeprefix("sym_"), dtype_of(example)
    if name == "sum":
        terms = operands[0] if isinstance(operands[0], (list, tuple)) else operands
        return functools.reduce(lambda x, y: calculate(b, "add", [x, y], example), terms)
    if name in ("and", "or") and dtype != BOOL:
        return _ON_TENSORS[name](b, *(b.tensor(x, I64) for x in operands))
    if dtype != F64 and name in ON_SIZES and all(isinstance(x, (int, Expr)) for x in operands):
        try:
            return ON_SIZES[name](*(x + 0 for x in operands))
        except LookupError:
            pass
    if name not in _ON_TENSORS or (name == "round" and len(operands) > 1):
        raise UnsupportedError(f"there is no rule for {function} on numbers")
    common = F64 if any(map(is_real, operands)) else I64
    tensors = [b.cast(b.tensor(x, common), common) for x in operands]
    result = b.cast(_ON_TENSORS[name](b, *tensors), dtype)
    if result.constant is not None:
        return result.constant.item()
    return result


_SYMPY_NAMES = {
    **{name: name.lower() for name in ("Add", "Mul", "Pow", "Mod", "Max", "Min", "FloorDiv")},
    "CleanDiv": "floordiv",
    "PythonMod": "mod",
    "PowByNatural": "pow",
    "Identity": "pos",
}


def traced_size(size: Any, symbols: Mapping[str, Dim]) -> Dim | None:
    """PyTorch's own formula for a size, if all of its symbols are bound."""
    try:
        return size if isinstance(size, int) else _from_sympy(size.node.expr, symbols)
    except LookupError:
        return None


def _from_sympy(formula: Any, symbols: Mapping[str, Dim]) -> Dim:
    if formula.is_Integer:
        return int(formula)
    if formula.is_Symbol:
        return symbols[formula.name]
    if type(formula).__name__ == "TruncToInt":
        return _scaled(formula.args[0], symbols)
    function = ON_SIZES[_SYMPY_NAMES[type(formula).__name__]]
    return functools.reduce(function, [_from_sympy(part, symbols) for part in formula.args])


def _scaled(formula: Any, symbols: Mapping[str, Dim]) -> Dim:
    """`int(size * factor)`, where floating point makes no error."""
    factor, rest = formula.as_coeff_Mul()
    if type(rest).__name__ == "ToFloat":
        size = scaled_size(_from_sympy(rest.args[0], symbols), float(factor))
        if size is not None:
            return size
    raise LookupError("not a ratio of sizes")


def scaled_size(size: Dim, factor: float) -> Dim | None:
    if isinstance(size, int):
        return int(size * factor)
    above, below = float(factor).as_integer_ratio()
    return (
        size * above // below if below <= 2**16 and above > 0 and dims.at_least(size, 0) else None
    )


def symbol_name(size: Any) -> str | None:
    """The name of a size that is just a symbol."""
    formula = getattr(getattr(size, "node", None), "expr", None)
    return formula.name if formula is not None and formula.is_Symbol else None


def bind(symbols: dict[str, Dim], traced: Any, actual: Dim) -> None:
    """Solves `traced == actual` where `traced` is linear in one symbol that is still unbound."""
    if isinstance(traced, int) or len(free := traced.node.expr.free_symbols) != 1:
        return
    (symbol,) = free
    offset, term = traced.node.expr.as_coeff_Add()
    factor, rest = term.as_coeff_Mul()
    if rest == symbol and offset.is_Integer and factor.is_Integer:
        symbols.setdefault(symbol.name, (actual - int(offset)) // int(factor))
