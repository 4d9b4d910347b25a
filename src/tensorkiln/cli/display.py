"""Results for standard output, and progress for standard error."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tensorkiln import progress

_QUIET_SECONDS = 10


def print_json(report: Any) -> None:
    print(json.dumps(for_json(report), indent=2))


def for_json(item: Any) -> Any:
    """JSON has no infinity or NaN."""
    if isinstance(item, dict):
        return {key: for_json(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return [for_json(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


def print_table(rows: Sequence[Sequence[str]], align: str) -> None:
    """`align` has < or > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, align, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def byte_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """A bar on a terminal. Elsewhere a line for each stage, once the work has proved long."""
    start, announced = time.monotonic(), set[str]()
    bar: Any = None

    def print_line(stage: str, share: float | None) -> None:
        if stage not in announced and time.monotonic() - start > _QUIET_SECONDS:
            announced.add(stage)
            note(f"{stage}...")

    def update_bar(stage: str, share: float | None) -> None:
        nonlocal bar
        if bar is None:
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True, refresh_per_second=4)
            stack.enter_context(bar)
        if [task.description for task in bar.tasks] != [stage]:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(stage, total=None if share is None else 1)
        bar.update(bar.task_ids[0], completed=share or 0)

    with contextlib.ExitStack() as stack:
        token = progress.listener.set(update_bar if sys.stderr.isatty() else print_line)
        stack.callback(progress.listener.reset, token)
        yield
