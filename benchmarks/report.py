"""Markdown for standard output."""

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


def threads_label(threads):
    return f"{threads} thread{'s' * (threads != 1)}"
