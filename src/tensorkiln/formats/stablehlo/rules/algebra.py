"""Cholesky factors and triangular systems."""

from __future__ import annotations

from tensorkiln.formats.stablehlo.importer import Importer, reads
from tensorkiln.formats.stablehlo.source import Node
from tensorkiln.ir import Value


def _turned(b: Importer, x: Value) -> Value:
    return b.swap_axes(x, x.rank - 2, x.rank - 1)


def _line(b: Importer, x: Value, index: Value, axis: int) -> Value:
    """One row (axis -2) or column (axis -1), as a matrix."""
    return b.gather(x, b.reshape(index, [1]), x.rank + axis)


@reads("cholesky")
def cholesky(node: Node, b: Importer, a: Value) -> Value:
    """Column by column, each taken off the rest. The other triangle is zero."""
    lower, size = node.attrs.get("lower", False), a.shape[-1]
    rows, columns = (b.along(b.iota(size), a.rank + axis, a.rank) for axis in (-2, -1))

    def step(index: Value, rest: Value) -> list[Value]:
        column = _line(b, rest, index, -1)
        column = b.div(column, b.sqrt(_line(b, column, index, -2)))
        column = b.select(b.less(rows, index), 0, column)
        later = b.select(
            b.less(index, columns), b.sub(rest, b.mul(column, _turned(b, column))), rest
        )
        return [b.select(b.equal(columns, index), column, later)]

    (factor,) = b.scan(size, [a if lower else _turned(b, a)], step)
    return factor if lower else _turned(b, factor)


@reads("triangular_solve")
def triangular_solve(node: Node, b: Importer, a: Value, right: Value) -> Value:
    """By substitution, after turning the system so that `a` is on the left."""
    lower, left, size = node["lower"], node["left_side"], a.shape[-1]
    if (node["transpose_a"] != "NO_TRANSPOSE") == left:
        a, lower = _turned(b, a), not lower
    rows = b.along(b.iota(size), a.rank - 2, a.rank)

    def step(count: Value, rest: Value) -> list[Value]:
        index = count if lower else b.sub(size - 1, count)
        column, row = _line(b, a, index, -1), _line(b, rest, index, -2)
        if not node["unit_diagonal"]:
            row = b.div(row, _line(b, column, index, -2))
        waiting = b.less(index, rows) if lower else b.less(rows, index)
        rest = b.select(waiting, b.sub(rest, b.mul(column, row)), rest)
        return [b.select(b.equal(rows, index), row, rest)]

    (solution,) = b.scan(size, [right if left else _turned(b, right)], step)
    return solution if left else _turned(b, solution)
