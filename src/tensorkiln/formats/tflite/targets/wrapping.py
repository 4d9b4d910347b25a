"""Turning chosen ops into custom ops, for kernels that the user registers on the device."""

from __future__ import annotations

from collections.abc import Collection

from tensorkiln.errors import UnsupportedError
from tensorkiln.formats.tflite.targets.profile import op_name
from tensorkiln.formats.tflite.targets.report import first_nodes
from tensorkiln.formats.tflite.writing.graph import Subgraph


def wrap_custom_ops(main: Subgraph, names: Collection[str]) -> None:
    """Each keeps its name, operands and results. Its options become a FlexBuffer map."""
    from flatbuffers import flexbuffers

    present = {op_name(operator) for operator in main.walk()}
    chosen = {name if name in present else name.upper(): name for name in names}
    if missing := [chosen[name] for name in chosen if name not in present]:
        raise UnsupportedError(
            f"there is no op {missing[0]!r} to write as a custom op: "
            f"the ops are {', '.join(sorted(present))}"
        )
    for operator in main.walk():
        if operator.name == "CUSTOM" or operator.name not in chosen:
            continue
        if operator.subgraphs:
            raise UnsupportedError(f"{operator.name} holds subgraphs, which a custom op cannot")
        operator.custom_options = bytes(flexbuffers.Dumps(operator.options))
        operator.custom_code, operator.name = operator.name, "CUSTOM"
        operator.options, operator.version = {}, 1


def refuse_other_custom_ops(main: Subgraph, names: Collection[str]) -> None:
    allowed = {*names, *map(str.upper, names)}
    others: dict[str, list[str]] = {}
    for operator in main.walk():
        if operator.name == "CUSTOM" and op_name(operator) not in allowed:
            others.setdefault(op_name(operator), []).append(operator.source)
    if others:
        listed = ", ".join(f"{name} (at {first_nodes(others[name])})" for name in sorted(others))
        raise UnsupportedError(
            f"these ops have no TFLite form: {listed}. "
            "Name them with --custom-op too, or give --allow-custom-ops"
        )
