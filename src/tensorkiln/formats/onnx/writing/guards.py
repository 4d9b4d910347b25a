"""Keeping a file from being silently wrong about sizes, though it cannot be compiled again."""

from __future__ import annotations

from tensorkiln import ops
from tensorkiln.errors import KilnError
from tensorkiln.formats.onnx.importer import exact_broadcasting
from tensorkiln.formats.onnx.writing.graph import Tensor
from tensorkiln.formats.onnx.writing.writer import Writer
from tensorkiln.ir import Module, Region, TensorType, Type
from tensorkiln.ir.graph import Facts
from tensorkiln.ops.emitter import Assumption
from tensorkiln.passes import order


def with_fewer_assumptions(module: Module) -> Module:
    """The module as read with sizes that may stretch, if it assumed that some do not."""
    regions = [module.body, *(region for op in module.body.walk() for region in op.regions)]
    if module.reread is None or not any(region.checks for region in regions):
        return module
    try:
        with exact_broadcasting():
            exact = module.reread(Facts({}, {}))
    except KilnError:
        # Some op needs to know a size that only the assumptions settle.
        return module
    same = not exact.pending and exact.inputs == module.inputs
    if not (same and any(op.kind is ops.stretch for op in exact.body.walk())):
        return module
    order.optimize(exact)
    return exact


def guarded(
    w: Writer, region: Region, results: list[tuple[Tensor, Type]]
) -> list[tuple[Tensor, Type]]:
    """The results, one of which fails if the region's assumptions do not hold.

    Its other checks are left out: inputs that fail those are not valid for the source either.
    """
    assumed = [check for check in region.checks if isinstance(check.message, Assumption)]
    if not assumed or not results:
        return results
    pairs = dict.fromkeys(check[:2] for check in assumed)
    gaps = w.node("Abs", w.node("Sub", *map(w.sizes.vector, zip(*pairs, strict=True))))
    gap = gaps if len(pairs) == 1 else w.with_axes("ReduceSum", gaps, [0], keepdims=1)
    # Every runtime refuses a Reshape to the wrong size, and the error names the node.
    one = w.node("Reshape", w.ints([1]), w.node("Add", gap, w.ints([1])))
    one.hint = f"tensorkiln assumed sizes that do not hold ({assumed[0].message})"
    at = next((i for i, (_, type) in enumerate(results) if isinstance(type, TensorType)), None)
    if at is None:
        raise w.unsupported(f"a result of only sequences cannot test sizes: {assumed[0].message}")
    tensor, type = results[at]
    assert isinstance(type, TensorType)
    zero = w.node("Sub", w.node("Gather", one, w.ints(0)), w.ints(1))
    shape = w.node("Add", w.node("Shape", tensor, dtype=zero.dtype), zero)
    return [*results[:at], (w.node("Reshape", tensor, shape), type), *results[at + 1 :]]
