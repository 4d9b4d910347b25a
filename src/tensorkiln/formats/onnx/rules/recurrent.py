"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln import ops
from tensorkiln.formats.onnx.node import Node, reads
from tensorkiln.ir import Dim, OpKind, Value
from tensorkiln.ops import Builder
from tensorkiln.ops.recurrent import ACTIVATIONS, DIRECTIONS

_SPELLINGS = {name.lower(): name for name in ACTIVATIONS}
# The number of gates, and the activations of one direction.
_CELLS = {
    ops.rnn: (1, ("Tanh",)),
    ops.gru: (3, ("Sigmoid", "Tanh")),
    ops.lstm: (4, ("Sigmoid", "Tanh", "Tanh")),
}


def _activations(node: Node, usual: Sequence[str]) -> list[tuple[str, float, float]]:
    """Each takes the next alpha and the next beta, if it has any use for them."""
    supplies = [iter(node.attr(name, ())) for name in ("activation_alpha", "activation_beta")]
    found = []
    for given in (node.attr("activations", ()) or usual)[: len(usual)]:
        if (name := _SPELLINGS.get(given.lower())) is None:
            raise node.error(f"the activation {given!r} is not one of {', '.join(ACTIVATIONS)}")
        alpha, beta, *_ = *map(next, supplies, ACTIVATIONS[name].defaults), 0.0, 0.0
        found.append((name, alpha, beta))
    return found


def _within(node: Node, b: Builder, lengths: Value, steps: Dim) -> Value:
    """The same lengths, which fail unless they are from 0 to `steps`."""
    if (known := b.known_sizes(lengths)) is not None:
        for length in known:
            message = f"sequence_lens holds {length}, which is not from 0 to {steps}"
            b.require_at_least(length, 0, message)
            b.require_at_least(steps, length, message)
        return lengths
    # A gather checks its indices in native code, but would count a negative one from the end.
    b.origin = f"{node.label}, in sequence_lens"
    places = b.select(b.less(lengths, 0), b.tensor(steps + 1, lengths.dtype), lengths)
    checked = b.gather(b.iota(steps + 1), places, 0)
    b.origin = node.label
    return checked


def _layer(
    node: Node,
    b: Builder,
    kind: OpKind,
    inputs: Sequence[Value],
    optional: Sequence[Value | None],
    peepholes: Value | None = None,
    /,
    **attrs: Any,
) -> Sequence[Value]:
    (x, weights, recurrence), (bias, lengths, *states) = inputs, optional
    direction = node.one_of("direction", DIRECTIONS, "forward")
    (gates, usual), ways = _CELLS[kind], len(DIRECTIONS[direction])
    if batch_first := node.attr("layout", 0):
        x, states = b.swap_axes(x, 0, 1), [state and b.swap_axes(state, 0, 1) for state in states]
    (steps, batch, _), depth = x.shape, weights.shape[-1]
    hidden = node.attr("hidden_size", recurrence.shape[-1])

    def fitted(value: Value | None, *shape: Dim) -> Value:
        return b.full(shape, 0, x.dtype) if value is None else b.conform(value, shape)

    results = b.emit_all(
        kind,
        fitted(x, steps, batch, depth),
        fitted(weights, ways, gates * hidden, depth),
        fitted(recurrence, ways, gates * hidden, hidden),
        fitted(bias, ways, 2 * gates * hidden),
        *(fitted(state, ways, batch, hidden) for state in states),
        *([fitted(peepholes, ways, 3 * hidden)] if peepholes else []),
        *([_within(node, b, fitted(lengths, batch), steps)] if lengths else []),
        direction=direction,
        activations=_activations(node, usual * ways),
        clip=node.attr("clip", None),
        ragged=lengths is not None,
        **attrs,
    )
    return [b.move_axis(y, y.rank - 2, 0) for y in results] if batch_first else results


@reads("RNN", "GRU")
def single_state(
    node: Node,
    b: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
) -> Sequence[Value]:
    inputs, optional = (x, weights, recurrence), (bias, lengths, h)
    if node.op_type == "RNN":
        return _layer(node, b, ops.rnn, inputs, optional)
    early = bool(node.attr("linear_before_reset", 0))
    return _layer(node, b, ops.gru, inputs, optional, linear_before_reset=early)


@reads("LSTM")
def lstm(
    node: Node,
    b: Builder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
) -> Sequence[Value]:
    attrs = {"peepholes": peepholes is not None, "input_forget": bool(node.attr("input_forget", 0))}
    inputs, optional = (x, weights, recurrence), (bias, lengths, h, c)
    return _layer(node, b, ops.lstm, inputs, optional, peepholes, **attrs)
