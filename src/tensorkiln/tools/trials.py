"""The sets of inputs on which a model is checked."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln import ops, progress
from tensorkiln.backends.arguments import as_tensor, is_float
from tensorkiln.errors import InputError, RunError
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Array, ListType, Op, TensorType
from tensorkiln.ir.graph import TensorSpec
from tensorkiln.ir.types import flattened
from tensorkiln.ops.custom import unknown_ops
from tensorkiln.quantization.grids import Grid
from tensorkiln.tools import tensors
from tensorkiln.tools.domains import Domain, domains_of
from tensorkiln.tools.files import refuse_lists
from tensorkiln.tools.runners import Runner
from tensorkiln.tools.runtimes import Arrays, Refusal
from tensorkiln.tools.samples import first_accepted, plain_values

# Where data decides sizes and loops, made-up inputs may ask for any amount of work.
_LARGEST_TENSOR, _MOST_OPS = 2**24, 300_000
_USUAL_SHAPES = [
    *((1, 32, 32, channels) for channels in (3, 1)),
    *((1, channels, 32, 32) for channels in (3, 1)),
    *((1, 32, 32), (1, 32), (32,), ()),
]


class NoInputs(InputError):
    """The model takes none of the inputs that were made up."""


def make_trials(
    runner: Runner,
    given: Mapping[str, Array],
    *,
    specs: Sequence[TensorSpec] | None = None,
    grids: Mapping[str, Grid] | None = None,
    seed: int = 0,
    count: int = 2,
) -> list[Arrays]:
    """Inputs that the runner takes. `specs` and `grids` narrow those of its model.

    The second set has negative floats too, and other sizes, which shows that open ones are open.
    """
    model = runner.model
    params = zip(model.module.input_names, model.module.body.params, strict=False)
    refuse_lists([name for name, value in params if isinstance(value.type, ListType)])
    specs = model.module.inputs if specs is None else specs
    given = model.state | {
        name: as_tensor(name, given[name], dtype) for name, dtype, _ in specs if name in given
    }
    if all(spec.name in given for spec in specs):
        runner.run(inputs := {spec.name: given[spec.name] for spec in specs})
        return [inputs]
    progress.report("Making up inputs")
    domains = domains_of(model.module, {**(grids or {}), **model.grids})
    trials: list[dict[str, Any]] = []
    refusals = []
    for number, (batch, length) in enumerate([(1, 128), (2, 64)][:count]):
        draws = [functools.partial(_draw, known, number > 0) for known in (domains, {})]
        run = functools.partial(_run, runner, finite=bool(trials))
        for ranked in _with_ranks(specs, given):
            try:
                inputs, _ = first_accepted(
                    ranked,
                    run,
                    given,
                    [*draws, plain_values],
                    seed=2 * seed + number,
                    batch=batch,
                    length=length,
                )
            except (InputError, RunError) as refusal:
                refusals.append(refusal)
            else:
                trials.append(inputs)
                specs = ranked
                break
    if not trials:
        raise NoInputs(str(refusals[0]))
    return trials


def _with_ranks(
    specs: Sequence[TensorSpec], given: Mapping[str, Array]
) -> Iterator[Sequence[TensorSpec]]:
    """The specs as they are, and then with guesses where a frozen graph states no shape."""
    yield specs
    if any(spec.shape is None and spec.name not in given for spec in specs):
        for shape in _USUAL_SHAPES:
            yield [spec._replace(shape=shape) if spec.shape is None else spec for spec in specs]


def _draw(
    domains: Mapping[str, Domain],
    signed: bool,
    spec: TensorSpec,
    shape: tuple[int, ...],
    random: np.random.Generator,
) -> Array:
    return domains.get(spec.name, Domain()).draw(spec.dtype, shape, random, signed)


def _run(runner: Runner, inputs: Arrays, *, finite: bool) -> Arrays:
    """Runtimes differ on NaN, so a further set of inputs is not worth having if it makes any."""
    module = runner.model.module
    is_open_ended = any(op.defines or op.kind is ops.while_ for op in module.body.walk())
    if is_open_ended and not unknown_ops(module):
        # The runner has better words for what is wrong with the sizes.
        with contextlib.suppress(InputError):
            module = tensors.settled(module, inputs)
            _Thrifty().call(module.body, tensors.arguments(module, inputs))
    try:
        outputs = runner.run(inputs)
    except Refusal as refusal:
        raise RunError(f"{runner.title}: {refusal}") from None
    floats = (x for x in flattened(outputs).values() if is_float(x.dtype))
    if finite and any(np.isnan(x).any() for x in floats):
        raise RunError("the outputs hold NaN")
    return outputs


class _Thrifty(Interpreter):
    """Gives up on a run that grows too large or too long."""

    def __init__(self) -> None:
        super().__init__()
        self.steps = 0

    def execute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        self.steps += 1
        if self.steps > _MOST_OPS:
            raise RunError(f"{op.label}: the loop around it runs too long")
        for value in op.results:
            if isinstance(value.type, TensorType) and not isinstance(value.size, int):
                size = self._concrete(value.size)
                if isinstance(size, int) and size > _LARGEST_TENSOR:
                    raise RunError(f"{op.label}: its result would have {size:,} elements")
        return super().execute(op, operands)
