"""Fused recurrent layers. Their states are variable tensors, which last from call to call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorkiln import ops
from tensorkiln.formats.tflite.kernel_grids import hidden_tensor, is_int8_lstm
from tensorkiln.formats.tflite.node import Node, reads, real, stored
from tensorkiln.formats.tflite.rules.layers import permuted
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Region, Value
from tensorkiln.ops import Builder

# The weights of one direction, in the op's order. Those that are left out are None.
Weights = Sequence[Any]


def _update(node: Node, b: Builder, position: int, value: Value) -> None:
    tensor, variables = node.input(position), node.importer.variables
    if tensor not in variables:
        raise node.error(f"its state '{tensor.name}' is not a variable")
    variables[tensor] = b.reshape(stored(b, value, tensor), variables[tensor].shape)


def _joined(b: Builder, parts: Weights) -> Value:
    """One matrix for all gates. Each has its own scales, so they are applied now."""

    def plain(x: Value) -> Value:
        op = x.producer(ops.dequantize)
        if op is None or op.operands[0].constant is None:
            return x
        arrays = [operand.constant for operand in op.operands]
        return b.constant(Interpreter().call(Region(list(op.operands), [op], [x]), arrays)[0])

    whole = b.concat([plain(x) for x in parts if x is not None], 0)
    return b.transpose(whole, range(whole.rank)[::-1])


def _over_time(
    node: Node,
    b: Builder,
    projected: Value,
    states: dict[int, Value],
    step: Callable[..., Sequence[Value]],
    backwards: bool,
) -> Value:
    """The first state after each step. `states` are keyed by their positions among the inputs."""
    axis = 0 if getattr(node.options, "timeMajor", True) or projected.rank == 2 else 1
    batch = projected.shape[1 - axis] if projected.rank == 3 else projected.shape[0]
    start = []
    for state in states.values():
        rows = state.shape[0] if state.rank == 2 else node.static_size(batch)
        b.require_equal(batch, rows, f"its state is for a batch of {rows}, not {batch}")
        start.append(b.reshape(state, [rows, state.size // rows]))
    shape = list(projected.shape)
    shape[1 - axis if projected.rank == 3 else 0] = rows
    projected = b.conform(projected, shape)

    def advance(x: Value, *old: Value) -> list[Value]:
        # A quantized state is rounded at every step.
        pairs = zip(step(x, *old), map(node.input, states), strict=True)
        new = [b.widen(real(b, stored(b, value, tensor), tensor.grid)) for value, tensor in pairs]
        return [*new, new[0]]

    if projected.rank == 2:
        *last, outputs = advance(projected, *start)
    else:
        steps = projected.shape[axis]

        def body(time: Value, *old: Value) -> list[Value]:
            time = b.sub(steps - 1, time) if backwards else time
            return advance(b.gather(projected, time, axis), *old)

        *last, outputs = b.scan(steps, start, body)
        outputs = b.move_axis(b.flip(outputs, 0) if backwards else outputs, 0, axis)
    for position, value in zip(states, last, strict=True):
        _update(node, b, position, value)
    return outputs


def _clipped(b: Builder, x: Value, limit: float) -> Value:
    return b.clamp(x, -limit, limit) if limit > 0 else x


def _gate_limits(node: Node, normed: bool) -> list[float]:
    """Where the int8 kernel's 16-bit sums saturate, for each gate. Zero is for no limit."""
    if not is_int8_lstm(node):
        return [0.0] * 4
    if not normed:
        return [8.0] * 4
    grids = (node.source.intermediates[which].grid for which in range(4))
    return [2**15 * grid.scale.item() if grid else 0.0 for grid in grids]


def _output(
    node: Node, b: Builder, h: Value, projection: Value | None, bias: Value | None
) -> Value:
    """An LSTM's next output state, from what its cells give."""
    if is_int8_lstm(node):
        hidden = hidden_tensor(node)
        reader = node.input(18) if projection is None else hidden
        if projection is not None or not hidden.same_grid(reader):
            h = real(b, stored(b, h, hidden), reader.grid)
    if projection is None:
        return h
    h, limit = b.matmul(h, projection), node.options.projClip
    h = h if bias is None else b.add(h, bias)
    if not (is_int8_lstm(node) and (grid := node.input(18).grid) and node.output.grid):
        return _clipped(b, h, limit)
    # The kernel clips the stored integers, with no regard to their zero point.
    steps = int(np.minimum(np.float32(limit) / node.output.grid.scale, 127))
    scale, zero = grid.scale.item(), grid.zero_point.item()
    return b.clamp(h, (-steps - zero) * scale, (steps - zero) * scale) if steps > 0 else h


def _lstm(
    node: Node,
    b: Builder,
    projected: Value,
    weights: Weights,
    norms: Weights,
    states: dict[int, Value],
    backwards: bool = False,
) -> Value:
    """Gates are in the order input, forget, cell, output. A coupled input gate has no weights."""
    coupled, hidden = weights[0] is None, weights[3].shape[0]
    peepholes, biases = [*weights[8:10], None, weights[10]], weights[11:15]
    projection, projection_bias = weights[15:17]
    recurrence, normed = _joined(b, weights[4:8]), any(norm is not None for norm in norms)
    if not normed:
        projected = b.add(projected, _joined(b, biases[coupled:]))
    if any(limits := _gate_limits(node, normed)):
        # The input's share saturates before the state's is added.
        ends = np.repeat([limit or np.inf for limit in limits[coupled:]], node.static_size(hidden))
        projected = b.clamp(projected, *(b.constant(x, projected.dtype) for x in (-ends, ends)))
    if projection is not None:
        projection = _joined(b, [projection])

    def step(x: Value, h: Value, c: Value) -> list[Value]:
        if recurrence.rank == 1:
            recalled = b.mul(b.concat([h] * (4 - coupled), 1), recurrence)
        else:
            recalled = b.matmul(h, recurrence)
        sums = b.add(recalled, x)

        def gate(which: int, cell: Value) -> Value:
            total = b.slice_axis(sums, 1, (which - coupled) * hidden, hidden)
            if peepholes[which] is not None:
                total = b.add(_clipped(b, total, limits[which]), b.mul(peepholes[which], cell))
            if not normed:
                return total
            total = _clipped(b, total, limits[which])
            scale, bias = (b.unsqueeze(x[which], [0]) for x in (norms, biases))
            return b.emit(ops.layer_norm, total, scale, bias, axes=[1], epsilon=1e-8)

        keep = b.logistic(gate(1, c))
        admit = b.sub(1, keep) if coupled else b.logistic(gate(0, c))
        c = b.add(b.mul(keep, c), b.mul(admit, node.activated(gate(2, c))))
        c = _clipped(b, c, node.options.cellClip)
        h = b.mul(b.logistic(gate(3, c)), node.activated(c))
        return [_output(node, b, h, projection, projection_bias), c]

    return _over_time(node, b, projected, states, step, backwards)


@reads("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(node: Node, b: Builder, *inputs: Any) -> Value:
    if node.name == "LSTM":
        node.choice("kernel_type", {"FULL": None})
    if node.input(0).grid:
        # The integer kernel applies this one, whatever the file asks for.
        node.choice("fused_activation_function", {"TANH": None})
        if len(node.source.intermediates) > 5:
            raise node.unsupported("the integer kernel with 8-bit gates is not supported")
    projected = b.matmul(inputs[0], _joined(b, inputs[1:5]))
    return _lstm(node, b, projected, inputs[1:18], inputs[20:], {i: inputs[i] for i in (18, 19)})


def _both_ways(
    node: Node,
    b: Builder,
    x: Value,
    extra: Value | None,
    own: Sequence[Weights],
    more: Sequence[Weights],
) -> list[Value]:
    """Each direction's input times its weights. A second input with none is the backward one's."""
    linked = any(weights is not None for weights in more[0])
    sources = [x, x if extra is None or linked else extra]
    sums = [b.matmul(z, _joined(b, weights)) for z, weights in zip(sources, own, strict=True)]
    if extra is None or not linked:
        return sums
    return [b.add(z, b.matmul(extra, _joined(b, w))) for z, w in zip(sums, more, strict=True)]


def _merged(node: Node, b: Builder, outputs: list[Value]) -> list[Value]:
    return [b.concat(outputs, 2)] if node.options.mergeOutputs else outputs


@reads("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(node: Node, b: Builder, *inputs: Any) -> list[Value]:
    own, more = [inputs[1:5], inputs[18:22]], [inputs[40:44], inputs[44:48]]
    outputs = []
    for way, projected in enumerate(_both_ways(node, b, inputs[0], inputs[39], own, more)):
        weights = inputs[1 + 17 * way : 18 + 17 * way]
        states = {i: inputs[i] for i in (35 + 2 * way, 36 + 2 * way)}
        outputs.append(_lstm(node, b, projected, weights, (), states, bool(way)))
    return _merged(node, b, outputs)


def _rnn(
    node: Node, b: Builder, projected: Value, inputs: Weights, first: int, backwards: bool = False
) -> Value:
    """From `first`, the inputs are the recurrent weights, the bias and the state."""
    recurrence, bias, state = inputs[first : first + 3]
    recurrence = _joined(b, [recurrence])

    def step(x: Value, h: Value) -> list[Value]:
        return [node.activated(b.add(b.matmul(h, recurrence), x))]

    return _over_time(node, b, b.add(projected, bias), {first + 2: state}, step, backwards)


@reads("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(node: Node, b: Builder, *inputs: Any) -> Value:
    return _rnn(node, b, b.matmul(inputs[0], _joined(b, inputs[1:2])), inputs, 2)


@reads("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(node: Node, b: Builder, *inputs: Any) -> list[Value]:
    own, more = [inputs[1:2], inputs[5:6]], [inputs[10:11], inputs[11:12]]
    ways = enumerate(_both_ways(node, b, inputs[0], inputs[9], own, more))
    return _merged(node, b, [_rnn(node, b, x, inputs, 2 + 4 * i, bool(i)) for i, x in ways])


@reads("SVDF")
def svdf(
    node: Node,
    b: Builder,
    x: Value,
    features: Value,
    times: Value,
    bias: Value | None,
    state: Value,
) -> Value:
    (filters, memory), batch, rank = times.shape, state.shape[0], node.options.rank
    newest = b.matmul(b.conform(x, (batch, x.shape[1])), permuted(b, features, (1, 0)))
    older = b.slice_axis(b.reshape(state, [batch, filters, memory]), 2, 1, memory - 1)
    _update(node, b, 4, b.concat([older, b.unsqueeze(newest, [2])], 2))
    history = real(b, node.importer.variables[node.input(4)], node.input(4).grid)
    weighted = b.mul(b.reshape(history, [batch, filters, memory]), times)
    sums = b.reduce("sum", b.reshape(weighted, [batch, filters // rank, rank * memory]), [2])
    sums = sums if bias is None else b.add(sums, bias)
    # The integer kernel asks for RELU, and then does not apply it.
    return sums if node.output.grid else node.activated(sums)
