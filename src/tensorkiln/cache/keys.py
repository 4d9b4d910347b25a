"""Names for cache entries, made from everything that their contents depend on."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import tensorkiln
from tensorkiln.cache.store import Entry, Store
from tensorkiln.ir import Region, Symbol, TensorType, Value
from tensorkiln.ir.dims import Expr

# A file this new could change again without its times changing, on a coarse clock.
_SETTLED_NANOSECONDS = 2 * 10**9


def stamp(path: str | Path) -> tuple[int, ...]:
    """What changes when a file does. It is empty for one that is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _compiler_stamps() -> dict[str, tuple[int, ...]]:
    folders = os.walk(os.path.dirname(tensorkiln.__file__))
    paths = [os.path.join(top, name) for top, _, names in folders for name in names]
    return {path: stamp(path) for path in sorted(paths) if path.endswith(".py")}


_COMPILER_AT_IMPORT = _compiler_stamps()


def compiler_is_as_imported() -> bool:
    """After an edit this process runs a mixture of old and new, whose work must not be kept."""
    return _compiler_stamps() == _COMPILER_AT_IMPORT


@functools.cache
def _compiler_digest() -> str:
    import llvmlite

    versions = (tensorkiln.__version__, llvmlite.__version__, np.__version__)
    digest = hashlib.sha256(repr(versions).encode())
    for path in filter(os.path.exists, _COMPILER_AT_IMPORT):
        with open(path, "rb") as file:
            digest.update(file.read() + b"\0")
    return digest.hexdigest()


def key(*parts: object) -> str:
    """Of the parts' `repr`, and of the compiler's own version and source."""
    return hashlib.sha256(ascii((_compiler_digest(), *parts)).encode()).hexdigest()


def remembered(store: Store, path: Path, compute: Callable[[Path], Any]) -> Any:
    """`compute(path)`, a JSON value, which is worked out again only once the file has changed."""
    before, now = stamp(path), time.time_ns()
    name = key(compute.__name__, os.path.abspath(path), before)
    if entry := store.get(name):
        return entry.record
    result = compute(path)
    if before and stamp(path) == before and now - max(before[-2:]) > _SETTLED_NANOSECONDS:
        store.put(name, Entry(result))
    return result


def file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def region_digest(region: Region) -> str:
    """Of a closed region's structure, names and constants."""
    digest = hashlib.sha256()
    numbers: dict[Value, int] = {}

    def define(values: Iterable[Value]) -> list[Any]:
        return [(numbers.setdefault(v, len(numbers)), v.name, describe(v.type)) for v in values]

    def describe(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(describe, item))
        if isinstance(item, np.ndarray):
            contents = hashlib.sha256(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
            return (item.dtype.name, item.shape, contents.hexdigest())
        if isinstance(item, TensorType):
            return (item.dtype.name, describe(item.shape))
        if isinstance(item, (Expr, Symbol)):
            limits = [(s.name, s.limit) for s in sorted(item.symbols) if s.limit is not None]
            return (item, limits)
        plain = (int, float, str, bytes, np.dtype, np.generic)
        assert item is None or isinstance(item, plain), f"{type(item)} is not an attribute"
        return (type(item).__name__, str(item))

    def add(*parts: Any) -> None:
        digest.update(ascii(parts).encode())

    def add_region(region: Region) -> None:
        add(define(region.params), describe(tuple(region.checks)), len(region.ops))
        for op in region.ops:
            attrs = describe(tuple(sorted(op.attrs.items())))
            operands = [numbers[value] for value in op.operands]
            add(op.kind.name, op.origin, operands, attrs, len(op.regions), define(op.results))
            for nested in op.regions:
                add_region(nested)
        add([numbers[value] for value in region.results])

    add_region(region)
    return digest.hexdigest()
