"""Recurrent layers: one product over all the inputs, then one loop for each direction.

Operands are `x` [steps, batch, inputs], then with a leading axis of directions: `weights`
[gates * hidden, inputs], `recurrence` [gates * hidden, hidden], `bias` [2 * gates * hidden] and
each initial state [batch, hidden]. An LSTM with `peepholes` then has those [3 * hidden], and a
`ragged` layer ends with the lengths [batch]. Results are [steps, directions, batch, hidden] and
the last states. Gates are in ONNX's order, and `activations` are ONNX's, as (name, alpha, beta).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkiln.ir import Dim, Op, TensorType, Value
from tensorkiln.ir.types import FLOATS, I64, INTEGERS
from tensorkiln.ops import elementwise as ew
from tensorkiln.ops.define import TypeRule, common_dtype, composite, expect

if TYPE_CHECKING:
    from tensorkiln.ops.builder import Builder

DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class Activation(NamedTuple):
    apply: Callable[[Any, Value, float, float], Value]  # of a builder, x, alpha and beta
    defaults: tuple[float, ...] = ()  # of alpha, then beta, where it takes them


ACTIVATIONS = {
    "Relu": Activation(lambda b, x, p, q: b.maximum(x, 0)),
    "Tanh": Activation(lambda b, x, p, q: b.tanh(x)),
    "Sigmoid": Activation(lambda b, x, p, q: b.logistic(x)),
    "Affine": Activation(lambda b, x, p, q: b.add(b.mul(x, p), q), (1.0, 0.0)),
    "LeakyRelu": Activation(lambda b, x, p, q: b.leaky(x, p), (0.01,)),
    "ThresholdedRelu": Activation(lambda b, x, p, q: b.select(b.less(p, x), x, 0), (1.0,)),
    "ScaledTanh": Activation(lambda b, x, p, q: b.mul(b.tanh(b.mul(x, q)), p), (1.0, 1.0)),
    "HardSigmoid": Activation(lambda b, x, p, q: b.clamp(b.add(b.mul(x, p), q), 0, 1), (0.2, 0.5)),
    "Elu": Activation(
        lambda b, x, p, q: b.select(b.less(x, 0), b.mul(b.apply(ew.expm1, x), p), x), (1.0,)
    ),
    "Softsign": Activation(lambda b, x, p, q: b.div(x, b.add(b.abs(x), 1))),
    "Softplus": Activation(
        lambda b, x, p, q: b.add(b.maximum(x, 0), b.apply(ew.log1p, b.exp(b.neg(b.abs(x)))))
    ),
}


def _layer_type(gates: int, states: int, functions: int) -> TypeRule:
    def infer(op: Op) -> list[TensorType]:
        expect(op.direction in DIRECTIONS, f"there is no direction {op.direction!r}")
        floats = op.operands[: len(op.operands) - op.ragged]
        expect(len(floats) > 3 and all(x.rank == 3 for x in floats[:3]), "needs ranks of three")
        (steps, batch, inputs), hidden = floats[0].shape, floats[2].shape[2]
        ways, width = len(DIRECTIONS[op.direction]), gates * hidden
        shapes: list[tuple[Dim, ...]] = [(ways, width, inputs), (ways, width, hidden)]
        shapes += [(ways, 2 * width), *[(ways, batch, hidden)] * states]
        shapes += [(ways, 3 * hidden)] * op.attrs.get("peepholes", 0) + [(batch,)] * op.ragged
        expect([x.shape for x in op.operands[1:]] == shapes, f"needs operands of shapes {shapes}")
        expect(not op.ragged or op.operands[-1].dtype in INTEGERS, "lengths must be integers")
        expect(len(op.activations) == ways * functions, f"needs {ways * functions} activations")
        for name, _, _ in op.activations:
            expect(name in ACTIVATIONS, f"there is no activation {name!r}")
        dtype = common_dtype(floats, FLOATS)
        last = TensorType(dtype, (ways, batch, hidden))
        return [TensorType(dtype, (steps, *last.shape)), *[last] * states]

    return infer


class _Direction:
    """One direction's share of a layer's operands."""

    def __init__(self, op: Op, b: Builder, way: int) -> None:
        self.op, self.b = op, b
        own = op.operands[1 : len(op.operands) - op.ragged]
        weights, recurrence, bias, *rest = (
            b.widen(b.squeeze(b.slice_axis(x, 0, way, 1), [0])) for x in own
        )
        self.weights, self.recurrence = b.swap_axes(weights, 0, 1), b.swap_axes(recurrence, 0, 1)
        self.hidden, width = self.recurrence.shape
        self.input_bias = b.slice_axis(bias, 0, 0, width)
        self.state_bias = b.slice_axis(bias, 0, width, width)
        self.states, self.extras = rest[: len(op.results) - 1], rest[len(op.results) - 1 :]
        count = len(op.activations) // len(DIRECTIONS[op.direction])
        self.activations = op.activations[way * count : (way + 1) * count]

    def gates(self, x: Value, first: int, count: int = 1) -> Value:
        return self.b.slice_axis(x, x.rank - 1, first * self.hidden, count * self.hidden)

    def activate(self, which: int, x: Value, *, clipped: bool = True) -> Value:
        if clipped and self.op.clip is not None:
            x = self.b.clamp(x, -self.op.clip, self.op.clip)
        name, alpha, beta = self.activations[which]
        return ACTIVATIONS[name].apply(self.b, x, alpha, beta)


# From one step's projected input and the states, to the next states.
Step = Callable[..., Sequence[Value]]
# Does what it can outside the loop, and gives the bias of the projection with the step.
Cell = Callable[["Builder", _Direction], tuple[Value, Step]]


def _run(op: Op, b: Builder, way: int, cell: Cell) -> Sequence[Value]:
    """The last states, then every step's output."""
    own, backwards = _Direction(op, b, way), DIRECTIONS[op.direction][way]
    bias, advance = cell(b, own)
    projected = b.add(b.matmul(b.widen(op.operands[0]), own.weights), bias)
    steps = projected.shape[0]
    lengths = b.unsqueeze(b.cast(op.operands[-1], I64), [1]) if op.ragged else None

    def body(step: Value, *states: Value) -> list[Value]:
        time = b.sub(steps - 1, step) if backwards else step
        new = advance(b.gather(projected, time, 0), *states)
        if lengths is None:
            return [*new, new[0]]
        live = b.less(time, lengths)
        kept = [b.select(live, fresh, old) for fresh, old in zip(new, states, strict=True)]
        return [*kept, b.select(live, new[0], 0)]

    if steps == 1 and lengths is None:
        states = list(advance(b.squeeze(projected, [0]), *own.states))
        return [*states, b.unsqueeze(states[0], [0])]
    *states, outputs = b.scan(steps, own.states, body)
    if lengths is not None:
        states = [b.select(b.less(0, lengths), state, 0) for state in states]
    return [*states, b.flip(outputs, 0) if backwards else outputs]


def _layer(op: Op, b: Builder, cell: Cell) -> list[Value]:
    ways = [_run(op, b, way, cell) for way in range(len(DIRECTIONS[op.direction]))]
    *states, outputs = zip(*ways, strict=True)
    results = [b.stack(outputs, 1), *(b.stack(parts, 0) for parts in states)]
    return [b.cast(result, op.operands[0].dtype) for result in results]


def _simple_cell(b: Builder, own: _Direction) -> tuple[Value, Step]:
    def step(x: Value, h: Value) -> list[Value]:
        return [own.activate(0, b.add(b.matmul(h, own.recurrence), x))]

    return b.add(own.input_bias, own.state_bias), step


def _gru_cell(b: Builder, own: _Direction) -> tuple[Value, Step]:
    def blend(update: Value, candidate: Value, h: Value) -> list[Value]:
        return [b.add(candidate, b.mul(update, b.sub(h, candidate)))]

    def reset_after_product(x: Value, h: Value) -> list[Value]:
        recalled = b.add(b.matmul(h, own.recurrence), own.state_bias)
        update, reset = (
            own.activate(0, b.add(own.gates(recalled, i), own.gates(x, i))) for i in (0, 1)
        )
        candidate = b.add(b.mul(reset, own.gates(recalled, 2)), own.gates(x, 2))
        return blend(update, own.activate(1, candidate), h)

    if own.op.linear_before_reset:
        return own.input_bias, reset_after_product
    for_gates, for_candidate = own.gates(own.recurrence, 0, 2), own.gates(own.recurrence, 2)

    def reset_before_product(x: Value, h: Value) -> list[Value]:
        gates = own.activate(0, b.add(b.matmul(h, for_gates), own.gates(x, 0, 2)))
        recalled = b.matmul(b.mul(own.gates(gates, 1), h), for_candidate)
        return blend(own.gates(gates, 0), own.activate(1, b.add(recalled, own.gates(x, 2))), h)

    return b.add(own.input_bias, own.state_bias), reset_before_product


def _lstm_cell(b: Builder, own: _Direction) -> tuple[Value, Step]:
    peepholes = [own.gates(x, which) for x in own.extras for which in range(3)]

    def step(x: Value, h: Value, c: Value) -> list[Value]:
        sums = b.add(b.matmul(h, own.recurrence), x)

        def gate(which: int, cell: Value) -> Value:
            total = own.gates(sums, which)
            if peepholes:
                total = b.add(total, b.mul(peepholes[which], cell))
            return own.activate(0, total)

        admit = gate(0, c)
        keep = b.sub(1, admit) if own.op.input_forget else gate(2, c)
        c = b.add(b.mul(keep, c), b.mul(admit, own.activate(1, own.gates(sums, 3))))
        return [b.mul(gate(1, c), own.activate(2, c, clipped=False)), c]

    return b.add(own.input_bias, own.state_bias), step


@composite(_layer_type(gates=1, states=1, functions=1))
def rnn(op: Op, b: Builder) -> list[Value]:
    return _layer(op, b, _simple_cell)


@composite(_layer_type(gates=3, states=1, functions=2))
def gru(op: Op, b: Builder) -> list[Value]:
    return _layer(op, b, _gru_cell)


@composite(_layer_type(gates=4, states=2, functions=3))
def lstm(op: Op, b: Builder) -> list[Value]:
    return _layer(op, b, _lstm_cell)
