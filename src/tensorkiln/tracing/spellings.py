"""What other libraries call the tensor functions."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence

# NumPy's names, where the array API standard has others.
STANDARD_NAMES = {
    "absolute": "abs",
    "array": "asarray",
    "concatenate": "concat",
    "cumprod": "cumulative_prod",
    "cumsum": "cumulative_sum",
    "dot": "matmul",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "power": "pow",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
    "transpose": "permute_dims",
    "unique": "unique_values",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
}


def no_such_name(
    module: str, name: str, known: Sequence[str], renamed: Mapping[str, str]
) -> AttributeError:
    close = [renamed[name]] if name in renamed else difflib.get_close_matches(name, known, 2)
    hint = f": did you mean {' or '.join(close)}?" if close else ""
    return AttributeError(f"module {module!r} has no attribute {name!r}{hint}")
