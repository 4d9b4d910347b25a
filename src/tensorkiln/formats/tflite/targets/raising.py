"""Raising target subgraphs: ops with one device and inference type become one function."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorkiln.formats.tflite.targets.profile import is_hybrid
from tensorkiln.formats.tflite.writing.graph import Operator, Subgraph, Tensor

CPU = "CPU"
# Its `source` is the function's name, and its one subgraph is the function's body.
CALL = "CALL"

_HAVE_EFFECTS = frozenset(
    [
        *("CUSTOM", "CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE", "MULTINOMIAL"),
        *("HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_SIZE"),
        *("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"),
    ]
)


class Placement(NamedTuple):
    device: str
    inference_type: str


def inference_type(operator: Operator) -> str:
    if is_hybrid(operator):
        return "HYBRID"
    for tensor in (*operator.outputs, *operator.inputs):
        if tensor is not None and tensor.data is None and tensor.quantization is not None:
            return f"QUANTIZED_{tensor.dtype.name.upper()}"
    return "FLOAT"


def unpacked_weights(subgraph: Subgraph) -> dict[Tensor, Operator]:
    """Tensors that a runtime expands from stored weights once, and then treats as constants."""
    found: dict[Tensor, Operator] = {}
    for operator in subgraph.operators:
        if operator.name in ("DEQUANTIZE", "DENSIFY") and operator.inputs and operator.outputs:
            packed, result = operator.inputs[0], operator.outputs[0]
            is_stored = packed is not None and (packed.data is not None or packed in found)
            if is_stored and result not in subgraph.outputs:
                found[result] = operator
    return found


def raise_subgraphs(
    subgraph: Subgraph,
    place: Callable[[Operator], Placement | None],
    *,
    inline_cpu: bool = False,
    ignore_type: bool = False,
) -> Subgraph:
    """A copy with a call in place of each group. Ops that have no placement stay as they are."""
    numbers = itertools.count()

    def group_key(operator: Operator) -> tuple[str, ...]:
        placement = place(operator)
        if placement is None or (inline_cpu and placement.device == CPU):
            return ()
        return placement[:1] if ignore_type else placement

    def searched(operator: Operator) -> Operator:
        placement = place(operator)
        if not operator.subgraphs or (placement is not None and placement.device != CPU):
            return operator
        return dataclasses.replace(operator, subgraphs=tuple(map(raised, operator.subgraphs)))

    def raised(block: Subgraph) -> Subgraph:
        weights = unpacked_weights(block)
        unpacking = set(weights.values())
        operators = [operator for operator in block.operators if operator not in unpacking]
        groups = list(_groups(operators, list(map(group_key, operators))))
        home = {x: at for at, group in enumerate(groups) for op in group for x in op.outputs}
        escaping: set[Tensor | None] = set(block.outputs)
        for at, group in enumerate(groups):
            escaping.update(x for op in group for x in op.inputs if x and home.get(x) != at)
        result = Subgraph(list(block.inputs), list(block.outputs))
        unpacked_inline: set[Tensor] = set()
        for group in groups:
            placement = place(group[0])
            if placement is None or not group_key(group[0]):
                result.operators += map(searched, _with_weights(group, weights, unpacked_inline))
                continue
            name = f"func_{next(numbers)}_{placement.device}_{placement.inference_type}"
            members = list(map(searched, _with_weights(group, weights, set())))
            result.operators.append(_call(name, members, escaping - weights.keys()))
        return result

    return raised(subgraph)


def _groups(
    operators: Sequence[Operator], keys: Sequence[tuple[str, ...]]
) -> Iterator[list[Operator]]:
    """As LiteRT partitions: the first op that is ready takes along every one of its kind that is.

    Ops with the empty key go as early as they can, so that they part no group without need.
    """
    producer = {x: at for at, operator in enumerate(operators) for x in operator.outputs}
    followers: list[list[int]] = [[] for _ in operators]
    waiting, last_effect = [], None
    ready: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for at, operator in enumerate(operators):
        before = {producer[x] for x in operator.inputs if x in producer and x is not None}
        if any(op.name in _HAVE_EFFECTS for op in Subgraph(operators=[operator]).walk()):
            before |= set() if last_effect is None else {last_effect}
            last_effect = at
        for earlier in before:
            followers[earlier].append(at)
        waiting.append(len(before))
        if not before:
            ready[keys[at]].append(at)
    while candidates := [(bool(key), heap[0], key) for key, heap in ready.items() if heap]:
        heap, members = ready[min(candidates)[2]], []
        while heap:
            members.append(at := heapq.heappop(heap))
            for later in followers[at]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready[keys[later]], later)
        yield [operators[at] for at in sorted(members)]


def _with_weights(
    group: Sequence[Operator], weights: dict[Tensor, Operator], present: set[Tensor]
) -> Iterator[Operator]:
    """Each function unpacks its own weights: as an argument they would no longer be constants."""
    for operator in group:
        for tensor in operator.inputs:
            if tensor is not None and tensor in weights and tensor not in present:
                present.add(tensor)
                yield from _with_weights([weights[tensor]], weights, present)
        yield operator


def _call(name: str, members: list[Operator], escaping: set[Tensor | None]) -> Operator:
    made = dict.fromkeys(x for operator in members for x in operator.outputs)
    used = dict.fromkeys(x for operator in members for x in operator.inputs)
    arguments = [x for x in used if x is not None and x.data is None and x not in made]
    results = [x for x in made if x in escaping]
    body = Subgraph(arguments, results, members)
    return Operator(CALL, list(arguments), list(results), source=name, subgraphs=(body,))
