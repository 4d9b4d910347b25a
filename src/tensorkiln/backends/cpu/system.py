"""Every call to the operating system that the CPU back end makes."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_CPUS = Path("/sys/devices/system/cpu")


def _sysctl(name: str) -> bytes:
    answer, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), answer, ctypes.byref(size), None, 0)
    return b"" if failed else answer.raw[: size.value]


def physical_cores() -> int:
    """The cores that this process may use, counting hardware threads of one core once."""
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
        lists = [_CPUS / f"cpu{cpu}/topology/thread_siblings_list" for cpu in allowed]
        cores = len({path.read_text() if path.exists() else str(path) for path in lists})
        return min(cores, _cgroup_quota() or cores)
    if sys.platform == "darwin":
        return int.from_bytes(_sysctl("hw.physicalcpu"), "little") or 1
    return os.cpu_count() or 1


def _cgroup_quota() -> int | None:
    """A container's share of processor time, in cores. More threads than that get throttled."""
    path = Path("/sys/fs/cgroup/cpu.max")
    quota, period = path.read_text().split() if path.exists() else ("max", "")
    return None if quota == "max" else -(-int(quota) // int(period))


def processor_name() -> str:
    if sys.platform == "linux":
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    return platform.processor() or platform.machine()


def cache_bytes(level: int) -> int | None:
    """The size of a core's data cache, where the system tells."""
    for cache in _CPUS.glob("cpu0/cache/index*"):
        fields = [cache / name for name in ("level", "type", "size")]
        if all(path.exists() for path in fields):
            found, kind, size = (path.read_text().strip() for path in fields)
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) * 1024
    return None


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def yield_function() -> int:
    """The address of a C function that lets another thread have this core."""
    if sys.platform == "win32":
        return address_of(ctypes.windll.kernel32.SwitchToThread)
    return address_of(ctypes.CDLL(None).sched_yield)


def c_library() -> str | None:
    """A library to load for `memcpy` and libm, where the process does not export them."""
    return "ucrtbase.dll" if sys.platform == "win32" else None


def after_fork(reset: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=reset)
