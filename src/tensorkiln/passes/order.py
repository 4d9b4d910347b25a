"""The built-in passes, in the order that they run."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tensorkiln.ir import Module, Region
from tensorkiln.ops import derivatives
from tensorkiln.passes.decompose import decompose
from tensorkiln.passes.layout import assign_layout, minimise_transposes
from tensorkiln.passes.merge_products import merge_products
from tensorkiln.passes.narrow import narrow
from tensorkiln.passes.registry import BUILT_IN_NAMES, Pass, run_passes
from tensorkiln.passes.simplify import FOLD, RECOGNISE, TIDY, settle
from tensorkiln.passes.simplify.equalities import use_checks_as_equalities
from tensorkiln.rewrite import Fuel


def _use_equalities(body: Region, fuel: Fuel) -> None:
    # Inlining a branch brings its checks to the top.
    if any(op.regions for op in body.ops):
        settle(TIDY, body, fuel)
    use_checks_as_equalities(body, fuel)


def _narrow(body: Region, fuel: Fuel) -> None:
    if narrow(body, fuel):
        settle(FOLD, body, fuel)


def _pass(phase: str, priority: int, name: str, run: Callable[[Region, Fuel], object]) -> Pass:
    assert name in BUILT_IN_NAMES, f"add {name} to BUILT_IN_NAMES in passes/registry.py"
    return Pass(name, phase, priority, lambda module, fuel: run(module.body, fuel))


_OPTIMIZE = [
    # Conforming reshapes would hide the patterns that recognition looks for.
    _pass("pre-placement", 10, "use_equalities", _use_equalities),
    _pass("pre-placement", 20, "recognise", partial(settle, RECOGNISE)),
    # Scales go into attention and norms first, where they cost no copy of weights.
    _pass("pre-placement", 30, "fold", partial(settle, FOLD)),
    _pass("pre-placement", 40, "narrow", _narrow),
    _pass("pre-placement", 50, "minimise_transposes", minimise_transposes),
]
_FOR_THE_CPU = [
    _pass("post-placement", 10, "channels_last", partial(assign_layout, channels_last=True)),
    # After narrowing, which may give Q other rows than K and V.
    _pass("post-placement", 20, "merge_products", merge_products),
]


def _drop_gradient_marks(body: Region) -> None:
    """No rule looks through them, so they would keep patterns from being recognised."""
    marks = (derivatives.stop_gradient, derivatives.custom_gradient)
    if any(op.kind in marks for op in body.walk()):
        decompose(body, keep=lambda op: op.kind not in marks)


def optimize(module: Module, *, keep_gradients: bool = False) -> None:
    """The passes that suit every target, in place. Convolutions keep the source's layout."""
    if not keep_gradients:
        _drop_gradient_marks(module.body)
    run_passes(module, _OPTIMIZE, ["pre-placement"])


def prepare(
    module: Module,
    *,
    lower: Callable[[Module], object] | None = None,
    partition: Callable[[Module], object] | None = None,
    channels_last: bool = True,
) -> None:
    """All phases, in place. A back end's `lower` and `partition` follow the last edit by a user."""
    _drop_gradient_marks(module.body)
    passes = _OPTIMIZE + _FOR_THE_CPU if channels_last else list(_OPTIMIZE)
    if lower:
        passes.append(Pass("lower", "post-rewrite", math.inf, lambda m, _: lower(m)))
    if partition:
        passes.append(Pass("partition", "post-rewrite", math.inf, lambda m, _: partition(m)))
    run_passes(module, passes)
