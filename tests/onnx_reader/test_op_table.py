"""The table of ops in the docs is the one that the code gives. Run this file to rewrite it."""

import itertools
from pathlib import Path

from onnx import defs

from tensorkiln.formats.onnx.node import find_rule, rule_table
from tensorkiln.formats.onnx.schemas import has_body
from tensorkiln.formats.onnx.source import NEWEST_OPSET

PAGE = Path(__file__).parents[2] / "docs" / "onnx-ops.md"
START, END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"


def standard_ops():
    """For each op, the opsets from 7 on that have it."""
    schemas = defs.get_all_schemas_with_history()
    for name in sorted({schema.name for schema in schemas if not schema.domain}):
        opsets = [v for v in range(7, NEWEST_OPSET + 1) if defs.has(name, v, "")]
        if opsets:
            yield name, opsets


def meaning(name, opset):
    return "rule" if find_rule("", name, opset) else "function" if has_body("", name, opset) else ""


def tables():
    lines, lacking = ["| Op | Opsets | Read by |", "|---|---|---|"], []
    for name, opsets in standard_ops():
        for how, run in itertools.groupby(opsets, lambda opset, name=name: meaning(name, opset)):
            first, *rest = run
            span = f"{first} to {rest[-1]}" if rest else str(first)
            if how:
                lines.append(f"| {name} | {span} | {how} |")
            else:
                lacking.append(f"{name} ({span})")
    lines += ["", f"Not supported: {', '.join(lacking)}."]
    for domain, keys in itertools.groupby(sorted(rule_table()), lambda key: key[0]):
        names = [name for _, name in keys if domain or not defs.has(name)]
        if names:
            where = f"In `{domain}`" if domain else "Written without a domain, but not standard"
            lines += ["", f"{where}: {', '.join(names)}."]
    return "\n".join(lines) + "\n"


def current_page():
    text = PAGE.read_text(encoding="utf-8")
    return text[: text.index(START)] + START + tables() + text[text.index(END) :]


def test_the_table_is_current():
    assert PAGE.read_text(encoding="utf-8") == current_page(), f"run python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
