"""Which of a model's ops a target rejects, and the pieces that the model falls into."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tflite.targets import raising
from tensorkiln.formats.tflite.targets.profile import Profile, dtype_name, op_name
from tensorkiln.formats.tflite.targets.raising import CALL, CPU, Placement
from tensorkiln.formats.tflite.writing.graph import Operator, Subgraph

_LONGEST_NAME = 80


class Judgement:
    """The verdict on every op of `main`, nested ones too."""

    def __init__(self, main: Subgraph, profile: Profile) -> None:
        self.main, self.profile = main, profile
        self.operators = list(main.walk())
        blocks = [main, *(block for op in self.operators for block in op.subgraphs)]
        weights = {x for block in blocks for x in raising.unpacked_weights(block)}
        self.reasons: dict[Operator, str] = {
            op: reason for op in self.operators if (reason := profile.rejection(op, weights))
        }

    def raised(self, *, nested: bool = True) -> Subgraph:
        """Without `nested`, branches and loops stay whole, so that each call can be a file."""
        outermost = set(self.main.operators)

        def place(operator: Operator) -> Placement | None:
            if not nested and operator not in outermost:
                return None
            inside = Subgraph(operators=[operator]).walk()
            device = CPU if any(op in self.reasons for op in inside) else self.profile.device
            return Placement(device, raising.inference_type(operator))

        return raising.raise_subgraphs(self.main, place, ignore_type=not self.profile.split_by_type)

    def rejected(self) -> list[dict[str, Any]]:
        """One row for each name, dtype and reason, in that order."""
        nodes = defaultdict(list)
        for operator, reason in self.reasons.items():
            nodes[op_name(operator), dtype_of(operator), reason].append(operator.source)
        return [
            {"op": name, "dtype": dtype, "count": len(sources), "reason": reason, "nodes": sources}
            for (name, dtype, reason), sources in sorted(nodes.items())
        ]

    def report(self) -> dict[str, Any]:
        calls = [operator for operator in self.raised().walk() if operator.name == CALL]
        total, rejected = len(self.operators), len(self.reasons)
        return {
            "name": self.profile.name,
            "fallback": self.profile.fallback,
            "total_ops": total,
            "rejected_ops": rejected,
            "rejected_percent": round(100 * rejected / (total or 1), 2),
            "ops": count_ops(self.main),
            "rejected": self.rejected(),
            "pieces": list(map(describe_call, calls)),
        }

    def require_all(self) -> None:
        """The export check."""
        if not self.reasons:
            return
        lines = [
            f"  {row['op']} ({row['dtype']}) at {first_nodes(row['nodes'])}: {row['reason']}"
            for row in self.rejected()
        ]
        raise UnsupportedError(
            f"the target {self.profile.name} rejects {len(self.reasons)} of "
            f"{len(self.operators)} ops. Change the model, or set these apart with "
            "kiln convert --split:\n" + "\n".join(lines)
        )


def describe_call(call: Operator) -> dict[str, Any]:
    device, count = call.source.split("_")[2], len(call.subgraphs[0].operators)
    return {"name": call.source, "device": device, "ops": count}


def dtype_of(operator: Operator) -> str:
    tensor = next(filter(None, (*operator.outputs, *operator.inputs)), None)
    return dtype_name(tensor) if tensor else "none"


def count_ops(main: Subgraph) -> list[dict[str, Any]]:
    counts = Counter((op_name(operator), dtype_of(operator)) for operator in main.walk())
    return [{"op": name, "dtype": dtype, "count": n} for (name, dtype), n in sorted(counts.items())]


def first_nodes(sources: list[str]) -> str:
    first, *others = dict.fromkeys(source or "an unnamed node" for source in sources)
    # TensorFlow joins the names of all the nodes that it fused.
    first = first if len(first) <= _LONGEST_NAME else f"{first[: _LONGEST_NAME - 3]}..."
    return f"{first} and {len(others)} more" if others else first
