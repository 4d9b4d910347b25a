"""A process for other people's runtimes, which may crash, log freely and heed no interrupt."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

T = TypeVar("T")


class Crash(Exception):
    """The process has died, and takes no more calls."""


class Child:
    """It starts at the first call."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, initializer=_detach)
        self._id: int | None = None

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            self._id = self._id or self._pool.submit(os.getpid).result()
            return self._pool.submit(function, *arguments).result()
        except (KeyboardInterrupt, SystemExit):
            # A model's loop may never end.
            if self._id:
                with contextlib.suppress(OSError):
                    os.kill(self._id, signal.SIGTERM)
            raise
        except BrokenProcessPool:
            raise Crash from None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _detach() -> None:
    """Errors come back as values, and the parent answers Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
