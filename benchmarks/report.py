"""Markdown for standard output."""

import statistics
import sys


def progress(text):
    print(f"[{text}]", file=sys.stderr, flush=True)


def print_table(title, rows, notes=()):
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    print(f"\n### {title}\n")
    for first, *others in [rows[0], rule, *rows[1:]]:
        cells = [first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]
        print(f"| {' | '.join(cells)} |")
    print(*(f"\n{note}" for note in notes), sep="", flush=True)


def cell(row, key, style):
    return style.format(row[key]) if key in row else "-"


def notes_of(rows):
    notes = [f"- {row['model']}: {note}" for row in rows for note in row.get("notes", ())]
    notes += [f"- {row['model']}: FAILED: {row['problem']}" for row in rows if row["problem"]]
    return list(dict.fromkeys(notes))


def mean_and_worst(ratios):
    """Of a ratio for each model."""
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    return f"geometric mean {mean:.2f}x, worst {ratios[worst]:.2f}x ({worst})"


def print_race(title, engines, rows, figures):
    """`figures` gives each column after the times: its key in a row and its style, by its head."""
    table = [["Model", *(f"{name} ms" for name in engines), *figures]]
    for row in rows:
        times = {name: seconds * 1e3 for name, seconds in row["seconds"].items()}
        cells = [cell(times, name, "{:.4g}") for name in engines]
        table.append([row["model"], *cells, *(cell(row, *figure) for figure in figures.values())])
    notes = notes_of(rows)
    if ratios := {row["model"]: row["ratio"] for row in rows if "ratio" in row}:
        counted = f"over {len(ratios)} of {len(rows)} models"
        notes.insert(0, f"Against the fastest peer, {counted}: {mean_and_worst(ratios)}.")
    print_table(title, table, notes)


def threads_label(threads):
    return f"{threads} thread{'s' * (threads != 1)}"
