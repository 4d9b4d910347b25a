"""Joining other processes, and seeing what a program keeps on each device."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkiln.backends.arguments import quoted
from tensorkiln.backends.program import Program
from tensorkiln.distributed.sharding import is_whole_number
from tensorkiln.errors import KilnError
from tensorkiln.extras import require
from tensorkiln.ir import Array


def start_processes(
    coordinator: str | None = None,
    count: int | None = None,
    index: int | None = None,
    *,
    timeout: int = 30,
) -> int:
    """Joins `count` processes that all run this program, and gives the number of this one.

    Process 0 listens at `coordinator`, a "host:port". Under Slurm or Open MPI all three can be
    left out. Within `timeout` seconds of the death of one process, the others notice.
    """
    port = coordinator.rpartition(":")[2] if isinstance(coordinator, str) else ""
    if coordinator is not None and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise KilnError(f"the coordinator is like '10.0.0.1:7000', not {coordinator!r}")
    for name, number, least in (("count", count, 1), ("index", index, 0), ("timeout", timeout, 1)):
        if not is_whole_number(number, least) and (number is not None or name == "timeout"):
            raise KilnError(f"{name} must be a whole number from {least}, not {number!r}")
    if count is not None and index is not None and index >= count:
        raise KilnError(f"{count} processes are numbered from 0 to {count - 1}, not {index}")
    jax = require("jax", "xla", "several processes")
    processes = importlib.import_module("tensorkiln.backends.xla.processes")
    processes.start(coordinator, count and int(count), index and int(index), int(timeout))
    return int(jax.process_index())


def _residents(program: Program) -> Iterator[tuple[str | None, Any]]:
    """The weights and the state that are on devices, with their names."""
    if not isinstance(program, Program):
        raise KilnError(f"give a program compiled with backend='xla', not {type(program).__name__}")
    versions = program._versions
    for version in (versions.general, *versions.special.copy().values()):
        for code in getattr(version, "codes", ()):
            yield from ((value.name, weight) for value, weight in code.weights.items())
    state = versions.state.arrays or ()
    if signature := getattr(versions.general, "signature", None):
        names = [name for name, _ in signature.inputs[len(program.inputs) :]]
        yield from ((n, x) for n, x in zip(names, state, strict=False) if hasattr(x, "layout"))


def shards(program: Program, name: str) -> dict[int, Array]:
    """What each of this process's devices holds of a weight or variable, by the device's number."""
    residents = dict(_residents(program))
    if not isinstance(name, str) or name not in residents:
        some = quoted(list(filter(None, residents))[:8])
        raise KilnError(f"the program keeps no tensor {name!r} on a device: some are {some}")
    array, layout = residents[name]
    devices, tiles = require("jax", "xla", "devices").devices(), {}
    for shard in array.addressable_shards:
        pairs = zip(shard.index, layout.shape, strict=True)
        unpadded: list[Any] = [slice(len(range(size)[taken])) for taken, size in pairs]
        tiles[devices.index(shard.device)] = np.array(shard.data)[(*unpadded, ...)]
    return dict(sorted(tiles.items()))


def device_bytes(program: Program) -> list[int]:
    """The bytes of weights and state on each device. Those of other processes count as zero."""
    held = dict.fromkeys(require("jax", "xla", "devices").devices(), 0)
    for _, resident in _residents(program):
        for shard in resident.array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return list(held.values())
