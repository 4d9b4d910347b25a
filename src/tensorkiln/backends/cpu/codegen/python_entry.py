"""The two functions through which CPython calls a program."""

from __future__ import annotations

from tensorkiln.backends.cpu.abi import Frame
from tensorkiln.backends.cpu.codegen.code import Code
from tensorkiln.backends.cpu.codegen.function import POINTER, Unit
from tensorkiln.ir.types import I32, I64, U8

# Both offsets belong to the compiled interfaces of CPython and NumPy. Reading them in native code
# saves the microsecond that `array.ctypes` costs for each tensor.
_TUPLE_ITEMS = tuple.__basicsize__
_ARRAY_DATA = object.__basicsize__


def define_call(unit: Unit, run: str, first_slot: int, tensors: int) -> None:
    """`call(frame, arrays)` notes where the arrays are, and runs the program without the GIL."""
    k = Code(unit, [POINTER, POINTER], I64)
    frame, arrays = k.params
    with k.loop(0, tensors) as position:
        array = k.load(k.element(arrays, U8, _TUPLE_ITEMS), POINTER, 1, position)
        k.set_word(frame, position + first_slot, k.load(k.element(array, U8, _ARRAY_DATA), POINTER))
    thread = k.call_for(POINTER, k.pointer_word(frame, Frame.RELEASE_GIL))
    k.set_word(frame, Frame.PYTHON_THREAD, thread)
    fault = k.call_for(I64, k.symbol(run), frame)
    k.call(k.pointer_word(frame, Frame.ACQUIRE_GIL), thread)
    k.finish(fault)
    unit.define(k, "call", export=True)


def define_poll(unit: Unit) -> None:
    """`poll(frame)` runs Python's signal handlers, so that Ctrl-C ends an endless loop."""
    k = Code(unit, [POINTER], I32)
    (frame,) = k.params
    k.call(k.pointer_word(frame, Frame.ACQUIRE_GIL), k.pointer_word(frame, Frame.PYTHON_THREAD))
    raised = k.call_for(I32, k.pointer_word(frame, Frame.CHECK_SIGNALS))
    k.call_for(POINTER, k.pointer_word(frame, Frame.RELEASE_GIL))
    k.finish(raised)
    unit.define(k, "poll", export=True)
