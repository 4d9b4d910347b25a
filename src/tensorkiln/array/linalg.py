"""The standard's linear algebra, less the functions that factorise a matrix."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from tensorkiln.array._linalg import cross, diagonal, matrix_norm, outer, trace, vector_norm
from tensorkiln.array._products import tensordot, vecdot
from tensorkiln.array._shapes import matrix_transpose
from tensorkiln.tracing import spellings as _spellings
from tensorkiln.tracing.tensor import matmul

__all__ = [
    "cross",
    "diagonal",
    "matmul",
    "matrix_norm",
    "matrix_transpose",
    "outer",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _spellings.no_such_name(
            __name__, name, __all__, {"norm": "vector_norm or matrix_norm"}
        )
