"""Meshes, the ways to say where a tensor lies on one, and marking a graph with them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.distributed.replicas import outside_replicas
from tensorkiln.errors import KilnError, ShapeError
from tensorkiln.ir import Op, Region, TensorType, Value, dims
from tensorkiln.ops import Builder
from tensorkiln.ops.replicas import replicate
from tensorkiln.ops.sharding import sharded
from tensorkiln.ops.transfers import host_receive, host_send

MOST_DEVICES = 2**16


@dataclass(frozen=True)
class Tiled:
    """A tile count for each axis, and optionally one more that counts the copies of each tile.

    `devices` gives the device of each tile, in row-major order. By default they count from zero,
    and tiles are copied until every device of the mesh has one.
    """

    tiles: Sequence[int]
    devices: Sequence[int] | None = None


@dataclass(frozen=True)
class OnDevice:
    """The whole tensor on this device, and nothing on the others."""

    device: int


class Tiling(NamedTuple):
    """The attributes of a mark."""

    mesh: tuple[int, ...]
    tiles: tuple[int, ...]
    devices: tuple[int, ...]


def is_whole_number(item: Any, least: int) -> bool:
    return isinstance(item, numbers.Integral) and not isinstance(item, bool) and int(item) >= least


def are_whole_numbers(items: Any, least: int) -> bool:
    listed = isinstance(items, (list, tuple, range)) or (
        isinstance(items, np.ndarray) and items.ndim == 1
    )
    return listed and all(is_whole_number(item, least) for item in items)


def checked_count(n: Any) -> int:
    if not is_whole_number(n, 1) or n > MOST_DEVICES:
        raise KilnError(f"the number of replicas is from 1 to {MOST_DEVICES}, not {n!r}")
    return int(n)


class Mesh:
    """Devices, numbered in row-major order over axes that may have names."""

    def __init__(self, given: Any) -> None:
        if isinstance(getattr(given, "shape", None), Mapping):
            given = given.shape  # JAX's own mesh.
        named = isinstance(given, Mapping)
        sizes = list(given.values()) if named else [given] if is_whole_number(given, 0) else given
        self.names: list[str] = list(given) if named else []
        valid = are_whole_numbers(sizes, 1) and len(sizes) and math.prod(sizes) <= MOST_DEVICES
        if not valid or not all(isinstance(name, str) for name in self.names):
            raise KilnError(
                f"{given!r} is not a mesh: give a number of devices, a shape such as (2, 2), or "
                "named sizes such as {'data': 2, 'model': 2}"
            )
        self.shape = tuple(map(int, sizes))
        self.count = math.prod(self.shape)

    def tiling(self, spec: Any, name: str, rank: int) -> Tiling:
        try:
            tiles, devices = self._tiles(spec, rank)
            if unknown := [device for device in devices if device >= self.count]:
                raise KilnError(f"a mesh of {self.count} has no device {unknown[0]}")
            if len(set(devices)) != len(devices):
                raise KilnError("it lists a device twice")
            if math.prod(tiles) != len(devices):
                raise KilnError(f"it has {math.prod(tiles)} tiles for {len(devices)} devices")
        except KilnError as error:
            raise KilnError(f"cannot shard {name!r} as {spec!r}: {error}") from None
        return Tiling(self.shape, tuple(map(int, tiles)), tuple(map(int, devices)))

    def _tiles(self, spec: Any, rank: int) -> tuple[Sequence[int], Sequence[int]]:
        if spec is None or (isinstance(spec, str) and spec == "replicated"):
            return [*[1] * rank, self.count], range(self.count)
        if isinstance(spec, OnDevice) and is_whole_number(spec.device, 0):
            return [1] * (rank + 1), [spec.device]
        if isinstance(spec, Tiled):
            return self._counted(spec, rank)
        if type(spec).__name__ in ("PartitionSpec", "P"):
            return self._named(tuple(spec), rank)
        if isinstance(spec, str):
            return self._named([spec], rank)
        if isinstance(spec, (list, tuple)):
            if any(isinstance(item, numbers.Number) for item in spec):
                return self._counted(Tiled([1 if n is None else n for n in spec]), rank)
            return self._named(spec, rank)
        raise KilnError(
            "give None, a tile count or a mesh axis for each of its axes, or a Tiled or OnDevice "
            "from tensorkiln.parallel"
        )

    def _counted(self, spec: Tiled, rank: int) -> tuple[Sequence[int], Sequence[int]]:
        if not are_whole_numbers(spec.tiles, 1) or len(spec.tiles) not in (rank, rank + 1):
            raise KilnError(f"it has {rank} axes, and each needs a tile count of at least one")
        tiles, count = list(spec.tiles), math.prod(spec.tiles)
        if spec.devices is not None:
            if not are_whole_numbers(spec.devices, 0):
                raise KilnError("devices are numbers, from zero")
            return [*tiles, 1][: rank + 1], list(spec.devices)
        if self.count % count:
            raise KilnError(f"{count} tiles do not divide a mesh of {self.count}")
        tiles = [*tiles, self.count // count][: rank + 1]
        return tiles, range(math.prod(tiles))

    def _named(self, spec: Sequence[Any], rank: int) -> tuple[Sequence[int], Sequence[int]]:
        if len(spec) > rank:
            raise KilnError(f"it has only {rank} axes")
        groups = [x if isinstance(x, (list, tuple)) else [x] * (x is not None) for x in spec]
        used = [name for group in groups for name in group]
        known = all(isinstance(name, str) and name in self.names for name in used)
        if not known or len(set(used)) < len(used):
            raise KilnError(f"the mesh's named axes are {self.names}, and each can be used once")
        sizes = dict(zip(self.names, self.shape, strict=False))
        tiles = [math.prod(sizes[name] for name in group) for group in groups]
        tiles += [1] * (rank - len(spec)) + [self.count // math.prod(tiles)]
        order = [self.names.index(name) for name in used]
        order += [axis for axis in range(len(self.shape)) if axis not in order]
        return tiles, np.arange(self.count).reshape(self.shape).transpose(order).ravel().tolist()

    def spread(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Tile counts that give each device a share: along the longest axis that they divide."""
        axis = max(range(len(shape)), key=lambda a: (shape[a] % self.count == 0, shape[a], a))
        return tuple(self.count if a == axis else 1 for a in range(len(shape)))


def mark(body: Region, tilings: Mapping[Value, Tiling], outputs: Mapping[int, Tiling]) -> None:
    """Marks parameters and constants of `body` before their uses, and results by position."""
    b = Builder()
    marked = {x: b.emit(sharded, x, **tiling._asdict()) for x, tiling in tilings.items()}
    for region in (body, *(nested for op in body.walk() for nested in op.regions)):
        region.results = [marked.get(value, value) for value in region.results]
        for op in region.ops:
            op.operands = [marked.get(value, value) for value in op.operands]
    constants = [value.op for value in tilings if value.op]
    early = set(constants)
    body.ops = [*constants, *b.region.ops, *(op for op in body.ops if op not in early)]
    for at, tiling in outputs.items():
        body.results[at] = Builder(body).emit(sharded, body.results[at], **tiling._asdict())


def map_host_calls(body: Region, cores: int) -> None:
    """Has each mapped host call run once for each core, on that core's rows."""
    regions = [
        nested for op in outside_replicas(body) if op.kind is not replicate for nested in op.regions
    ]
    for region in (body, *regions):
        receives = {op.operands[0]: op for op in region.ops if _is_mapped(op, host_receive)}
        b, program, region.ops = Builder(region), region.ops, []
        for op in program:
            if _is_mapped(op, host_send):
                _map_pair(b, op, receives[op.result] if op.answered else None, cores)
            elif not _is_mapped(op, host_receive):
                region.ops.append(op)


def _is_mapped(op: Op, kind: object) -> bool:
    return op.kind is kind and op.mapped


def _map_pair(b: Builder, send: Op, receive: Op | None, cores: int) -> None:
    def piece(x: Value) -> TensorType:
        marked = x.producer(sharded)
        if marked and marked.tiles[:-1] not in {(n, *[1] * (x.rank - 1)) for n in (1, cores)}:
            raise ShapeError(f"{send.key} is mapped, so its tensors are tiled along axis 0 alone")
        if x.shape[0] % cores:
            raise ShapeError(
                f"{send.key} is mapped over {cores} devices, which do not divide the first size "
                f"of {x.type}: pad it"
            )
        return TensorType(x.dtype, (dims.floor_div(x.shape[0], cores), *x.shape[1:]))

    b.origin, answers = send.origin, receive.results if receive else ()
    stacked = [b.reshape(x, (cores, *piece(x).shape)) for x in send.operands]
    with b.nested() as region:
        pieces = [b.parameter(piece(x)) for x in send.operands]
        tickets = b.emit_all(host_send, *pieces, **{**send.attrs, "mapped": False})
        if receive:
            types = list(map(piece, answers))
            changes = {"mapped": False, "types": types, "shapes": [type.shape for type in types]}
            region.results = list(
                b.emit_all(host_receive, *tickets, **{**receive.attrs, **changes})
            )
    results = b.emit_all(
        replicate, *stacked, regions=[region], count=cores, replicated=len(stacked), aliases=()
    )
    for answer, rows in zip(answers, results, strict=True):
        # Its users keep the value that they have.
        answer.op = joined = b.reshape(rows, answer.shape).op
        assert joined is not None
        joined.results = (answer,)
