"""`GradientTape`: records ops as they are made, and hands them to the gradient rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.autodiff.backward import backward, total
from tensorkiln.autodiff.paths import between
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Op, Region, Value
from tensorkiln.ir.traverse import reads
from tensorkiln.ir.types import BOOL, FLOATS, I64
from tensorkiln.ops import derivatives
from tensorkiln.tracing.context import Recorder, Trace, builder, users_line
from tensorkiln.tracing.operands import value_of
from tensorkiln.tracing.structure import describe, flatten, parts_like, rebuild
from tensorkiln.tracing.tensor import Tensor
from tensorkiln.tracing.variables import Variable


class GradientTape:
    """Within `with`, records what is computed from trainable variables and from watched tensors.

    It answers one call of `gradient`, unless it is `persistent`.
    """

    def __init__(self, persistent: bool = False) -> None:
        self._persistent, self._used = persistent, False
        self._ops: list[Op] = []
        self._watched: set[Value] = set()
        self._reads: dict[Variable, list[Value]] = {}
        self._builder = builder()
        self._region: Region | None = None

    def __enter__(self) -> GradientTape:
        b = builder()
        if self._region is None and not self._watched:
            self._builder = b
        if self in self._own_builder().tapes or self._region not in (None, b.region):
            raise KilnError(f"{users_line()}: this tape is in use already: make a new one")
        self._region = b.region
        b.tapes.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._builder.tapes.remove(self)

    def watch(self, tensors: Any) -> None:
        """Takes a tensor, a variable, or any structure of them. Only floats are watched."""
        b = self._own_builder()
        for x in _tensors(tensors, "watch"):
            if x.dtype not in FLOATS:
                continue
            if isinstance(x, Variable):
                self._reads.setdefault(x, [])
            else:
                self._watched.add(value := value_of(x))
                b.unfolded(value)

    def watched_variables(self) -> list[Variable]:
        """In the order of their first use."""
        return list(self._reads)

    def gradient(
        self, target: Any, sources: Any, upstream: Any = None, *, unconnected: str = "none"
    ) -> Any:
        """The gradient of the sum of `target` for each of `sources`, in the structure of those.

        `upstream` weighs the elements of `target`, and has its structure. A source that `target`
        does not depend on gives None, or zeros with `unconnected="zeros"`.
        """
        if unconnected not in ("none", "zeros"):
            raise KilnError(f"unconnected must be 'none' or 'zeros', not {unconnected!r}")
        if self._region is None:
            raise KilnError(
                f"{users_line()}: this tape has recorded nothing: compute the target within "
                "`with tape:`"
            )
        if self._used:
            raise KilnError(
                f"{users_line()}: this tape has answered already: ask for all gradients at once, "
                "or make it with GradientTape(persistent=True)"
            )
        b, wanted = self._own_builder(), _tensors(sources, "gradient")
        groups = [self._values_of(x) for x in wanted]
        seeds, ops = self._seeds(b, target, upstream), list(self._ops)
        flat = list(dict.fromkeys(value for group in groups for value in group))
        with b.nested() as region:
            found = dict(zip(flat, backward(b, ops, seeds, flat), strict=True))
            gradients = [total(b, map(found.get, group)) for group in groups]
        if not self._persistent:
            self._used, self._ops, self._watched = True, [], set()
            self._reads = {variable: [] for variable in self._reads}
        b.adopt(region)
        if unconnected == "zeros":
            pairs = zip(gradients, wanted, strict=True)
            gradients = [found or b.full(x._value.shape, 0, x.dtype) for found, x in pairs]
        return rebuild(flatten(sources)[1], [found and Tensor(found) for found in gradients])

    def _own_builder(self) -> Recorder:
        b = builder()
        if b is not self._builder and (isinstance(b, Trace) or isinstance(self._builder, Trace)):
            raise KilnError(
                f"{users_line()}: a tape cannot pass into or out of a traced function: "
                "make it where its gradient is taken"
            )
        return b

    def _values_of(self, source: Tensor) -> list[Value]:
        if isinstance(source, Variable):
            return self._reads.get(source, [])
        return [value] if (value := value_of(source)) in self._watched else []

    def _seeds(self, b: Recorder, target: Any, upstream: Any) -> dict[Value, Value]:
        targets, layout = _tensors(target, "gradient"), flatten(target)[1]
        weights = [None] * len(targets) if upstream is None else parts_like(layout, upstream)
        if weights is None:
            raise KilnError(f"upstream must be like the target, {describe(target)}")
        seeds: dict[Value, Any] = {}
        for x, weight in zip(targets, weights, strict=True):
            if x.dtype in FLOATS:
                value, seed = value_of(x), value_of(1 if weight is None else weight, x.dtype)
                if value not in self._watched and self._is_hidden(b, x):
                    raise KilnError(
                        f"{users_line()}: the target is computed inside a branch or loop, where a "
                        "tape from outside sees no single op: make a tape there, or return the "
                        "target first"
                    )
                try:
                    seed = b.broadcast(seed, value.shape)
                except ShapeError as error:
                    raise ShapeError(f"{error}: give upstream the shape of the target") from None
                seeds[value] = total(b, [seeds.get(value), seed])
        return seeds

    def _is_hidden(self, b: Recorder, x: Tensor) -> bool:
        """Whether it is of a region that began while this tape was open, and has not ended."""
        if self not in b.tapes or self._region not in b.open_regions:
            return False
        return x._region in b.open_regions[b.open_regions.index(self._region) + 1 :]

    def _watches(self, x: Tensor) -> bool:
        if isinstance(x, Variable):
            return x.trainable or x in self._reads
        return x._value in self._watched

    def _bypasses(self, start: int, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
        """Whether the ops from `start` on take a watched value that is no input to an output."""
        ops = self._ops[start:]
        used = {*outputs, *(x for op in ops for x in reads(op))}
        own = {*inputs, *(x for op in ops for x in op.results)}
        return bool(between(ops, (used - own) & self._watched, outputs))

    def _record(self, op: Op, region: Region) -> None:
        if op.kind is derivatives.stop_gradient:
            return
        if region is self._region and not self._watched.isdisjoint(reads(op)):
            self._ops.append(op)
            # Narrow integers may stand for floats, and a path through those must be refused.
            self._watched.update(x for x in op.results if x.dtype not in (BOOL, I64))

    def _record_read(self, variable: Variable, read: Value, b: Recorder) -> None:
        # In a trace, a read within a branch or loop gives way to one before it.
        here = b.region is self._region or not isinstance(b, Trace)
        if here and not self._used and variable.dtype in FLOATS and self._watches(variable):
            self._reads.setdefault(variable, []).append(read)
            self._watched.add(read)


def _tensors(given: Any, action: str) -> list[Tensor]:
    leaves, _ = flatten(given)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise KilnError(
                f"{users_line()}: {action} takes tensors and variables, not {type(leaf).__name__}: "
                "make a tensor with tensorkiln.array.asarray, and compute with that"
            )
    return leaves
