"""Running TFLite files in LiteRT, in a process of its own: a bad file can crash its kernels."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.errors import KilnError
from tensorkiln.ir import Array

Arrays = dict[str, Array]


class LiteRTError(KilnError):
    """LiteRT refused a file or its inputs, or crashed."""


class LiteRT(contextlib.AbstractContextManager["LiteRT"]):
    """The process starts at the first call. Each call loads the file anew, with fresh state."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def __exit__(self, *exception: object) -> None:
        if pool := self._pool:
            self._pool = None
            pool.shutdown(cancel_futures=True)

    def run(
        self,
        path: Path,
        inputs: Mapping[str, Array],
        outputs: Sequence[str],
        *,
        signature: str | None = None,
        reference: bool = False,
    ) -> Arrays:
        """`outputs` names those of a file with no signature. `reference` picks plain kernels."""
        return self._call(_outputs, path, dict(inputs), outputs, signature, reference)

    def inner_tensors(self, path: Path, inputs: Mapping[str, Array]) -> Arrays:
        return self._call(_inner_tensors, path, dict(inputs))

    def _call(self, function: Callable[..., Arrays], *arguments: Any) -> Arrays:
        context = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, context, initializer=_silence)
        worker = self._pool.submit(os.getpid).result()
        try:
            return self._pool.submit(function, *arguments).result()
        except (KeyboardInterrupt, SystemExit):
            # A kernel heeds no interrupt, and a model's loop may never end.
            with contextlib.suppress(OSError):
                os.kill(worker, signal.SIGTERM)
            raise
        except BrokenProcessPool:
            self.__exit__()
            raise LiteRTError("it crashed") from None
        except (RuntimeError, ValueError) as error:
            raise LiteRTError(" ".join(str(error).split())) from None


def _silence() -> None:
    """LiteRT logs each delegate that it applies. Its errors come as exceptions too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _outputs(
    path: Path, inputs: Arrays, outputs: Sequence[str], signature: str | None, reference: bool
) -> Arrays:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels)
    results = caller(interpreter, outputs, signature)(inputs)
    return {name: results[name] for name in (*outputs, *results) if name in results}


def _inner_tensors(path: Path, inputs: Arrays) -> Arrays:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), experimental_preserve_all_tensors=True)
    caller(interpreter, (), None)(inputs)
    tensors = {}
    for details in interpreter.get_tensor_details():
        with contextlib.suppress(ValueError):  # One that holds nothing.
            tensors[details["name"]] = interpreter.get_tensor(details["index"])
    return tensors


def caller(
    interpreter: Any, outputs: Sequence[str], signature: str | None
) -> Callable[[Mapping[str, Array]], Arrays]:
    """Goes through the signature, or by the order of the inputs and outputs if there is none."""
    if signatures := list(interpreter.get_signature_list()):
        runner = interpreter.get_signature_runner(signature or signatures[0])
        return lambda inputs: dict(
            runner(**{n: np.asarray(x, order="C") for n, x in inputs.items()})
        )
    sources, results = interpreter.get_input_details(), interpreter.get_output_details()

    def call(inputs: Mapping[str, Array]) -> Arrays:
        pairs = list(zip(sources, inputs.values(), strict=True))
        for details, array in pairs:
            interpreter.resize_tensor_input(details["index"], array.shape)
        interpreter.allocate_tensors()
        for details, array in pairs:
            interpreter.set_tensor(details["index"], np.asarray(array, order="C"))
        interpreter.invoke()
        named = zip(outputs, results, strict=False)
        return {name: interpreter.get_tensor(details["index"]) for name, details in named}

    return call
