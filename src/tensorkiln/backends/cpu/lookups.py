"""Products that are really table look-ups."""

from __future__ import annotations

import numpy as np

from tensorkiln import ops
from tensorkiln.ir import Op, Value
from tensorkiln.ir.types import FLOATS, I64
from tensorkiln.rewrite import Rewriter, Rules

rules = Rules()


@rules.rule(ops.matmul)
def gather_for_one_hot_product(op: Op, b: Rewriter) -> Value | None:
    """TensorFlow and JAX export an embedding as `(ids == range(n)) @ table`."""
    cast, table = op.operands[0].producer(ops.cast), op.operands[1].constant
    test = cast and cast.operands[0].producer(ops.equal)
    if not test or table is None or table.ndim != 2 or not np.isfinite(table).all():
        return None
    count = len(table)
    for ids, classes in (test.operands, test.operands[::-1]):
        numbers = classes.constant
        if numbers is None or numbers.shape[-1:] != (count,) or ids.shape[-1:] != (1,):
            continue
        if not np.array_equal(numbers.ravel(), np.arange(count)):
            continue
        number = b.cast(ids, I64)
        known = b.and_(b.less_equal(0, number), b.less(number, count))
        if ids.dtype in FLOATS:
            known = b.and_(known, b.equal(b.cast(number, ids.dtype), ids))
        rows = b.squeeze(b.select(known, number, count), [ids.rank - 1])
        return b.gather(b.constant(np.pad(table, [(0, 1), (0, 0)])), rows, 0)
    return None
