"""What must hold of every graph. A property takes a module and a seed, and raises if it fails."""

import contextlib
import random
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from fuzz.judging import Mismatch, trials
from native_support import TARGETS, Native
from pass_support import parse, run

import tensorkiln as tk
from tensorkiln import ops
from tensorkiln.backends.cpu.lower import is_native, lower
from tensorkiln.backends.cpu.options import Options
from tensorkiln.errors import UnsupportedError
from tensorkiln.ir.text import format_module
from tensorkiln.ir.traverse import copy_module
from tensorkiln.ir.types import BF16, F64, U64
from tensorkiln.ir.verify import verify
from tensorkiln.passes import order
from tensorkiln.passes.decompose import decompose
from tensorkiln.passes.layout import assign_layout, minimise_transposes
from tensorkiln.passes.merge_products import merge_products
from tensorkiln.passes.narrow import narrow
from tensorkiln.passes.simplify import simplify
from tensorkiln.passes.simplify.equalities import use_checks_as_equalities

PASSES = {
    "use_equalities": use_checks_as_equalities,
    "simplify": simplify,
    "narrow": narrow,
    "minimise_transposes": minimise_transposes,
    "channels_last": partial(assign_layout, channels_last=True),
    "merge_products": merge_products,
    "channels_first": partial(assign_layout, channels_last=False),
    "decompose": partial(decompose, keep=lambda op: False),
    "simplify again": simplify,
}
# Runtimes have their own ways with these, which the formats leave open.
_UNSPECIFIED = {"not finite", "saturation", "extremes"}


class Inapplicable(Exception):
    """The property says nothing of this graph."""


def usable_trials(module, seed, without=frozenset()):
    if found := [trial for trial in trials(module, seed) if not trial.met & without]:
        return found
    raise Inapplicable("no usable input")


def has(module, *kinds):
    return any(op.kind in kinds for op in module.body.walk())


def _dtypes(module):
    values = (x for op in module.body.walk() for x in op.results)
    return {x.dtype for x in (*module.body.params, *values)}


def _call(program, module, arrays):
    results = program.run(dict(zip(module.input_names, arrays, strict=True)))
    return [results[name] for name in module.output_names]


def passes(module, seed):
    cases, changed = usable_trials(module, seed), copy_module(module)
    before = format_module(module)
    for name, transform in PASSES.items():
        transform(changed.body)
        verify(changed)
        if before != (before := format_module(changed)):
            for trial in cases:
                trial.check(run(changed, trial.arrays), name)


def text(module, seed):
    optimized = copy_module(module)
    order.optimize(optimized)
    printed = format_module(optimized, full=True)
    if format_module(parsed := parse(printed), full=True) != printed:
        raise Mismatch("the text changes when it is read and printed")
    for trial in usable_trials(module, seed)[:1]:
        trial.check(run(parsed, trial.arrays), "text")


def _native_trials(module, seed):
    """Winograd spreads a NaN over its tile, and attention skips masked keys."""
    spreads = has(module, ops.conv, ops.conv_transpose, ops.attention, ops.softmax)
    return usable_trials(module, seed, {"not finite"} if spreads else set())


def native(module, seed):
    cases = _native_trials(module, seed)
    program = tk.compile(tk.Graph(module), threads=1 + seed % 2)
    for trial in cases:
        trial.check(_call(program, module, trial.arrays), "native")


def xla(module, seed):
    cases = _native_trials(module, seed)
    program = tk.compile(tk.Graph(module), backend="xla")
    # Each set of sizes is a compile of its own.
    for trial in random.Random(seed).sample(cases, 1):
        trial.check(_call(program, module, trial.arrays), "xla")


def targets(module, seed):
    """With the tiles of other processors, between guard pages, on a workspace full of NaN."""
    cases, rng, lowered = _native_trials(module, seed), random.Random(seed), copy_module(module)
    target, threads = rng.choice(sorted(TARGETS)), rng.randint(1, 3)
    if rng.random() < 0.5:
        order.prepare(lowered)
    else:
        use_checks_as_equalities(lowered.body)
    lower(lowered, Options(TARGETS[target], threads, "float32"))
    if not all(map(is_native, lowered.body.ops)):
        raise Inapplicable("host ops")
    program = Native(lowered, target, threads, lowered=False)
    for trial in cases:
        for at_end in (True, False):
            trial.check(program(*trial.arrays, at_end=at_end), target)


@contextlib.contextmanager
def _saved(module, suffix, **options):
    """The file, and the text of the writer's warnings."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            tk.save(tk.Graph(module), path := Path(folder, f"model{suffix}"), **options)
        except UnsupportedError:
            raise Inapplicable("refused") from None
        yield path, " ".join(str(warning.message) for warning in said)


def _read_back(path, module, cases, *, steps=False):
    program = tk.compile(tk.load(path), backend="reference")
    for trial in cases:
        trial.check(_call(program, module, trial.arrays), "read back", steps=steps)


def _session(path, module, level):
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except errors.NotImplemented:
        # No wider type could stand in for these.
        if _dtypes(module) & {F64, U64}:
            raise Inapplicable("no kernel in the runtime") from None
        raise


def _check_runtime(call, module, cases, who, *, steps):
    """Runtimes refuse many empty tensors. They may, but they must not give a wrong answer."""
    # Some count one window where none fits.
    for trial in (trial for trial in cases if "no window" not in trial.met):
        try:
            results = call(dict(zip(module.input_names, trial.arrays, strict=True)))
        except Exception:
            if "empty" not in trial.met:
                raise
        else:
            trial.check(results, who, steps=steps)


def onnx(module, seed):
    import onnx

    opset = random.Random(seed).choice([None, None, None, None, 11, 14, 18, 21])
    # Until opset 14, a size of zero in a Reshape means "unchanged".
    cases = usable_trials(module, seed, _UNSPECIFIED | ({"empty"} if opset == 11 else set()))
    with _saved(module, ".onnx", opset=opset) as (path, _):
        onnx.checker.check_model(path, full_check=True)
        _read_back(path, module, cases)
        if BF16 in _dtypes(module):
            raise Inapplicable("no kernel in the runtime")
        # Its recurrent layers end the process if a free size leaves them nothing to do.
        cases = [trial for trial in cases if "empty recurrence" not in trial.met]
        for level, fuses in (("ORT_DISABLE_ALL", False), ("ORT_ENABLE_ALL", True)):
            call = partial(_session(path, module, level).run, module.output_names)
            _check_runtime(call, module, cases, level, steps=fuses)


def _run_litert(path, kernels, outputs, feeds):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType[kernels])
    results = interpreter.get_signature_runner()(**feeds)
    return [np.asarray(results[name]) for name in outputs]


def tflite(module, seed):
    cases = usable_trials(module, seed, _UNSPECIFIED)
    with _saved(module, ".tflite") as (path, _):
        _read_back(path, module, cases, steps=True)
        if any(x.dtype == BF16 for x in (*module.body.params, *module.body.results)):
            raise Inapplicable("no kernel in the runtime")
        # Its softmax ends the process if a free size leaves the rows empty.
        cases = [trial for trial in cases if "empty softmax" not in trial.met]
        # Its QUANTIZE converts to int32 before it clamps.
        cases = [trial for trial in cases if "far off the grid" not in trial.met]
        for kernels in ("BUILTIN_WITHOUT_DEFAULT_DELEGATES", "AUTO"):
            if kernels == "AUTO":
                # XNNPACK does not always give the right shape after a size that turns out zero.
                cases = [trial for trial in cases if "empty" not in trial.met]
            call = partial(_run_litert, path, kernels, module.output_names)
            _check_runtime(call, module, cases, kernels, steps=True)


def stablehlo(module, seed):
    from tensorkiln.formats.stablehlo import mlir, parsing
    from tensorkiln.tools.runtimes.xla import execute

    cases = usable_trials(module, seed)
    with _saved(module, ".mlir") as (path, said):
        # A child process for each file would take most of the time.
        with mock.patch.object(parsing, "parse_file", lambda file: mlir.parse(file.read_bytes())):
            _read_back(path, module, cases)
        if "XLA cannot compile" in said:
            return  # Its shapes depend on data, so reading it back is the whole test.
        specified = [trial for trial in cases if not trial.met & _UNSPECIFIED]
        chosen = random.Random(seed).sample(specified, min(len(specified), 1))

        def call(feeds):
            return execute(path.read_bytes(), list(feeds.values()))

        _check_runtime(call, module, chosen, "XLA", steps=False)
