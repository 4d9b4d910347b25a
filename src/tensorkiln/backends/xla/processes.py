"""Several processes, each of which runs the same programs on its own devices."""

from __future__ import annotations

import functools
import hashlib
import ipaddress
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tensorkiln.errors import KilnError, RunError
from tensorkiln.ir import Array, Region, Symbol, dims
from tensorkiln.ir.traverse import map_dims
from tensorkiln.ops.collectives import COLLECTIVES
from tensorkiln.ops.sharding import sharded

# Starting takes as long as the slowest process needs to import its libraries.
_START_SECONDS = 300


def start(coordinator: str | None, count: int | None, index: int | None, timeout: int) -> None:
    """With no arguments JAX asks the cluster's scheduler. Otherwise it is told not to."""
    local = coordinator is not None and _is_loopback(coordinator)
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method=None if None in (coordinator, count, index) else "deactivate",
            initialization_timeout=_START_SECONDS,
            heartbeat_timeout_seconds=timeout,
            shutdown_timeout_seconds=timeout,
            coordinator_bind_address=coordinator if local else None,
        )
    except (RuntimeError, ValueError) as error:
        raise KilnError(
            f"cannot join the other processes: {error} Call start_processes once, before anything "
            "uses JAX, and outside a scheduler give it the coordinator, count and index"
        ) from error
    if local:
        _keep_to_loopback()


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _keep_to_loopback() -> None:
    """Gloo would listen on the address of the machine's name, and JAX has no setting for that."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    if jax.config.jax_cpu_collectives_implementation == "gloo":
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, "127.0.0.1")
        client = functools.partial(xla_bridge.make_cpu_client, gloo)
        xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)


def lost_touch(error: Exception) -> RunError:
    return RunError(f"lost touch with another process, which may have died: {error}")


def gathered(array: Any) -> Array:
    if array.is_fully_addressable:
        return np.asarray(array)
    with jax.enable_x64(True):
        return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def expect_same_program(region: Region, sizes: Mapping[Symbol, int]) -> None:
    """Processes that differ in what they exchange would wait for ever, or add up the wrong data."""
    digest = hashlib.sha256()
    for op in region.walk():
        exchanges = op.kind in COLLECTIVES or op.kind is sharded
        types = tuple(value.type for value in (*op.operands, *op.results))
        facts = op.kind.name, types, tuple(sorted(op.attrs.items())) if exchanges else ()
        digest.update(repr(map_dims(facts, lambda dim: dims.evaluate(dim, sizes))).encode())
    try:
        digests = multihost_utils.process_allgather(np.frombuffer(digest.digest(), np.uint8))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise lost_touch(error) from error
    if others := [at for at, row in enumerate(digests) if row.tobytes() != digest.digest()]:
        raise KilnError(
            f"process {others[0]} is compiling another graph than process {jax.process_index()}, "
            "or one for other shapes: all must make the same calls, in the same order"
        )
