"""The process's one thread pool. Its threads run generated code only, and never hold the GIL.

CPython's portable C functions start them and put them to sleep.
"""

from __future__ import annotations

import ctypes
import threading

import numpy as np

from tensorkiln.backends.cpu import system
from tensorkiln.backends.cpu.abi import MAX_THREADS, Lane, Pool
from tensorkiln.backends.cpu.artifact import aligned_bytes
from tensorkiln.backends.cpu.jit import Library

_pointer = ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_pointer)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _pointer, _pointer)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class ThreadPool:
    def __init__(self) -> None:
        self._words = aligned_bytes(8 * (Pool.LANES + MAX_THREADS * Lane.WORDS)).view(np.int64)
        self.address: int = self._words.ctypes.data
        _keep_for_ever(self._words)
        self.forget_threads()

    def forget_threads(self) -> None:
        """A forked child has this memory but none of the threads."""
        self._growing = threading.Lock()
        self._words[:] = 0
        self._words[Pool.SIZE] = 1
        self._words[Pool.SLEEP] = system.address_of(_take_lock)
        self._words[Pool.WAKE] = system.address_of(ctypes.pythonapi.PyThread_release_lock)
        self._words[Pool.YIELD] = system.yield_function()

    def grow(self, threads: int, library: Library) -> None:
        """If the system refuses a thread, programs run on those that there are."""
        with self._growing:
            for number in range(int(self._words[Pool.SIZE]), min(threads, MAX_THREADS)):
                lane = self._words[Pool.LANES + number * Lane.WORDS :]
                lock = _new_lock()
                _take_lock(lock, 1)
                lane[[Lane.LOCK, Lane.POOL, Lane.NUMBER]] = lock, self.address, number
                if _start_thread(library.address("worker"), lane.ctypes.data) == -1:
                    return
                _keep_for_ever(library)
                self._words[Pool.SIZE] = number + 1


POOL = ThreadPool()
system.after_fork(POOL.forget_threads)
