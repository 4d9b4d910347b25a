"""The two functions of a whole program: `plan` lays out its memory, and `run` runs its steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.backends.cpu.abi import CANCELLED, Frame
from tensorkiln.backends.cpu.artifact import ALIGNMENT, aligned_size
from tensorkiln.backends.cpu.codegen import indices, threads
from tensorkiln.backends.cpu.codegen.code import Code
from tensorkiln.backends.cpu.codegen.function import POINTER, Reg, Unit
from tensorkiln.backends.cpu.kernels.kernel import Context, Launch
from tensorkiln.backends.cpu.plan.sizes import Derived
from tensorkiln.backends.cpu.plan.steps import Branch, Repeat, Step, While
from tensorkiln.backends.cpu.plan.storage import Buffer, View, Weight
from tensorkiln.ir import Check, Dim, Symbol, dims
from tensorkiln.ir.types import BOOL, I32, I64

# A poll takes the GIL, and may wait 5 ms for it.
_CYCLES_BETWEEN_POLLS = 2 * 10**8
_CYCLES_PER_STEP = 20
# LLVM's time grows faster than the length of a basic block, or of a function.
_LAUNCHES_PER_BLOCK = 32
_STEPS_PER_FUNCTION = 256


class Slots:
    """The word of the frame that holds each size and each address."""

    def __init__(self, given: Sequence[Buffer | Symbol]) -> None:
        self.words: dict[object, int] = {}
        for key in given:
            self.of(key)

    def of(self, key: object) -> int:
        return self.words.setdefault(key, Frame.SLOTS + len(self.words))

    @property
    def end(self) -> int:
        return Frame.SLOTS + len(self.words)


class _Entry(Code):
    def __init__(self, unit: Unit, slots: Slots) -> None:
        super().__init__(unit, [POINTER], I64)
        self.frame, self.slots = self.params[0], slots
        self.computed: dict[Symbol, Reg] = {}

    def resolve(self, symbol: Symbol) -> Reg:
        if symbol in self.computed:
            return self.computed[symbol]
        return self.pure(
            I64, 1, f"load i64, {self.element(self.frame, I64, self.slots.words[symbol])}"
        )

    def index(self, dim: Dim) -> Reg:
        return indices.index(self, dim, self.resolve)


class Runner(_Entry):
    """`run(frame)` gives zero, or the number of a fault.

    Code that is `hosted` by Python can also be timed and cancelled, and always has a pool.
    """

    def __init__(self, context: Context, slots: Slots, *, hosted: bool) -> None:
        super().__init__(context.unit, slots)
        self.context, self.hosted = context, hosted
        self.sites: list[Launch] = []
        self._launchers: dict[bool, str] = {}

    @property
    def uses_threads(self) -> bool:
        return True in self._launchers

    def define(self, steps: Sequence[Step]) -> str:
        self.set_word(self.frame, Frame.FAULT, 0)
        self._steps(steps)
        self.finish(0)
        return self.unit.define(self, "run", export=True)

    def _steps(self, steps: Sequence[Step]) -> None:
        if len(steps) > _STEPS_PER_FUNCTION:
            for start in range(0, len(steps), _STEPS_PER_FUNCTION):
                self._in_own_function(steps[start : start + _STEPS_PER_FUNCTION])
            return
        for step in steps:
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, Check):
                with self.when(self.index(step.left).differs(self.index(step.right))):
                    number = self.context.fault_number("check", step.message)
                    self.set_word(self.frame, Frame.FAULT, number)
                    self.finish(number)
            elif isinstance(step, Branch):
                taken = self._test(step.condition)
                for condition, branch in ((taken, step.then), (~taken, step.otherwise)):
                    with self.when(condition):
                        self._steps(branch)
            elif isinstance(step, While):
                self._while(step)
            else:
                self._repeat(step)

    def _in_own_function(self, steps: Sequence[Step]) -> None:
        part = Runner(self.context, self.slots, hosted=self.hosted)
        part.sites, part._launchers = self.sites, self._launchers
        part._steps(steps)
        part.finish(0)
        status = self.call_for(I64, self.symbol(self.unit.define(part, "part")), self.frame)
        with self.when(status.differs(0)):
            self.finish(status)

    def _test(self, condition: View) -> Reg:
        pointer = self.pointer_word(self.frame, self.slots.of(condition.buffer))
        return self.load(pointer, BOOL, 1, self.index(condition.offset))

    def _while(self, step: While) -> None:
        with self.when(self._test(step.condition)):
            state = [self.constant(True, BOOL)]
            with self.repeat(state):
                self._steps(step.body)
                self._poll(step.body)
                state[0] = self._test(step.condition)

    def _repeat(self, step: Repeat) -> None:
        with self.loop(0, self.index(step.length)) as counter:
            self.computed[step.counter] = counter
            self.set_word(self.frame, self.slots.of(step.counter), counter)
            self._steps(step.body)
            self._poll(step.body)

    def _poll(self, body: Sequence[Step]) -> None:
        """By work and not by rounds, which may take nanoseconds or seconds."""
        if not self.hosted:
            return
        cycles = self.word(self.frame, Frame.CYCLES) + self.index(_cycles(body))
        due = (cycles > _CYCLES_BETWEEN_POLLS) | (cycles < 0)
        self.set_word(self.frame, Frame.CYCLES, self.select(due, 0, cycles))
        with self.when(due & self.word(self.frame, Frame.POLL).differs(0)):
            poll = self.pointer_word(self.frame, Frame.POLL)
            with self.when(self.call_for(I32, poll, self.frame).differs(0)):
                self.finish(CANCELLED)

    def _launch(self, step: Launch) -> None:
        parallel = step.threads != 1
        arguments = self.unit.table([self.slots.of(key) for key in step.arguments], I32)
        kernel, table = map(self.symbol, (step.function, arguments))
        tasks = self.index(step.tasks)
        if self.hosted or parallel:
            if parallel not in self._launchers:
                self._launchers[parallel] = _define_launcher(self.unit, parallel, self.hosted)
            launcher, wanted = self.symbol(self._launchers[parallel]), self.index(step.threads)
            self.call(launcher, self.frame, kernel, table, tasks, wanted, len(self.sites))
        else:
            with self.when(tasks > 0):
                self.call(kernel, self.frame, table, 0, tasks, 0)
        self.sites.append(step)
        if step.may_fault or len(self.sites) % _LAUNCHES_PER_BLOCK == 0:
            fault = self.word(self.frame, Frame.FAULT)
            with self.when(fault.differs(0)):
                self.finish(fault)


def _cycles(steps: Sequence[Step]) -> Dim:
    """Of one round of a loop. The loops inside it count their own."""
    parts: list[Dim] = [_CYCLES_PER_STEP * (1 + len(steps))]
    for step in steps:
        if isinstance(step, Launch):
            parts.append(step.cycles)
        elif isinstance(step, Branch):
            parts += map(_cycles, (step.then, step.otherwise))
    return dims.total(parts)


def _define_launcher(unit: Unit, parallel: bool, hosted: bool) -> str:
    k = Code(unit, [POINTER, POINTER, POINTER, I64, I64, I64])
    frame, kernel, arguments, tasks, wanted, site = k.params
    with k.when(tasks <= 0):
        k.finish()

    if not hosted:
        wanted = k.select(k.word(frame, Frame.POOL).equals(0), 1, wanted)

    def add_clock(sign: int) -> None:
        if not hosted:
            return
        with k.when(k.word(frame, Frame.TIMES).differs(0)):
            times = k.pointer_word(frame, Frame.TIMES)
            now = k.call_for(I64, k.pointer_word(frame, Frame.CLOCK))
            k.set_word(times, site, k.word(times, site) + now * sign)

    add_clock(-1)
    if parallel:
        with k.when(wanted > 1):
            k.call(k.symbol(threads.define_parallel(unit)), frame, kernel, arguments, tasks, wanted)
    with k.when(wanted <= 1 if parallel else True):
        k.call(kernel, frame, arguments, 0, tasks, 0)
    add_clock(1)
    return unit.define(k, "launch")


def rounded_bytes(k: Code, count: Reg) -> Reg:
    """What a buffer takes of the workspace."""
    return (k.maximum(count, 0) + (ALIGNMENT - 1)) & -ALIGNMENT


def fixed_offsets(order: Mapping[Buffer, Sequence[Buffer]]) -> tuple[dict[Buffer, int], int] | None:
    """Where each temporary starts and where the last one ends, if no size is symbolic."""
    starts: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    for buffer, below in order.items():
        if not isinstance(count := buffer.bytes, int):
            return None
        starts[buffer] = max((ends[other] for other in below), default=0)
        ends[buffer] = starts[buffer] + aligned_size(count)
    return starts, max(ends.values(), default=0)


def define_plan(unit: Unit, slots: Slots, order: Mapping[Buffer, Sequence[Buffer]]) -> str:
    """`plan(frame)` writes the address of every weight and temporary, and gives the bytes needed.

    It walks tables, so its code does not grow with the model.
    """
    k = _Entry(unit, slots)
    frame = k.frame
    for size in [key for key in slots.words if isinstance(key, Derived)]:
        k.computed[size] = k.index(size.definition)
        k.set_word(frame, slots.of(size), k.computed[size])

    def place(offsets: Mapping[Buffer, int], origin: Frame) -> None:
        dtype = I32 if max(offsets.values(), default=0) < 2**31 else I64
        words = [n for buffer, offset in offsets.items() for n in (slots.of(buffer), offset)]
        table, base = k.symbol(unit.table(words, dtype)), k.word(frame, origin)
        with k.loop(0, len(words), 2) as i:
            slot, offset = (k.resized(k.load(table, dtype, 1, i + n), I64) for n in (0, 1))
            k.set_word(frame, slot, base + offset)

    place({key: key.offset for key in slots.words if isinstance(key, Weight)}, Frame.WEIGHTS)
    if fixed := fixed_offsets(order):
        place(fixed[0], Frame.WORKSPACE)
        k.finish(fixed[1])
        return unit.define(k, "plan", export=True)

    for count in dict.fromkeys(buffer.bytes for buffer in order):
        k.set_word(frame, slots.of(("size", count)), rounded_bytes(k, k.index(count)))

    def described(buffer: Buffer) -> tuple[int, int]:
        return slots.of(buffer), slots.of(("size", buffer.bytes))

    words = []
    for buffer, below in order.items():
        words += [*described(buffer), len(below), *(n for other in below for n in described(other))]
    table, base = k.symbol(unit.table(words, I32)), k.word(frame, Frame.WORKSPACE)

    def entry(position: Reg) -> Reg:
        return k.convert("zext", k.load(table, I32, 1, position), I64)

    def end_of(position: Reg) -> Reg:
        return k.word(frame, entry(position)) + k.word(frame, entry(position + 1))

    state = [k.reg(0), base]
    with k.loop(0, len(order), carry=state):
        record, top = state
        following, start = record + 3 + entry(record + 2) * 2, [base]
        with k.loop(record + 3, following, 2, start) as other:
            start[0] = k.maximum(start[0], end_of(other))
        k.set_word(frame, entry(record), start[0])
        state[:] = [following, k.maximum(top, end_of(record))]
    k.finish(state[1] - base)
    return unit.define(k, "plan", export=True)
