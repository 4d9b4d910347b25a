"""Load, optimize, compile and save. Readers, passes and code generators are imported on demand."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from tensorkiln import progress
from tensorkiln.backends import stored
from tensorkiln.backends.arguments import quoted
from tensorkiln.backends.cpu.options import Options
from tensorkiln.backends.cpu.system import physical_cores
from tensorkiln.backends.cpu.target import host_target
from tensorkiln.backends.program import Program
from tensorkiln.backends.signature import Signature
from tensorkiln.backends.versions import Compiled, Versions
from tensorkiln.cache import keys
from tensorkiln.cache.store import Store
from tensorkiln.errors import KilnError, ModelError, UnsupportedError
from tensorkiln.formats.origin import Origin
from tensorkiln.formats.sources import SUFFIXES, is_tflite, local_path
from tensorkiln.ir import Module
from tensorkiln.ir.graph import Facts, TensorSpec
from tensorkiln.ir.traverse import copy_module

if TYPE_CHECKING:
    import onnx

    from tensorkiln.formats.export import Request, Written
    from tensorkiln.ops.custom import CustomRule

Source: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto"
Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]

BACKENDS = ("cpu", "reference")
PRECISIONS = ("float32", "bf16")
MOST_THREADS = 1024
CUSTOM_OPS: dict[str, CustomRule] = {}

# Any other variable that starts with KILN_ watches or steers a compile, so there has to be one.
_PASSIVE_VARIABLES = {"KILN_CACHE_DIR", "KILN_CACHE_SIZE", "KILN_TEST_DATA", "KILN_VERIFY_IR"}


class Graph:
    """A model. It is a value: no call changes it. `str()` prints it for debugging."""

    __slots__ = ("_module", "_origin")

    def __init__(self, module: Module, origin: Origin | None = None) -> None:
        self._module, self._origin = module, origin

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input. A size is a number or a name."""
        return self._module.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output."""
        return self._module.outputs

    def __str__(self) -> str:
        from tensorkiln.ir.text import format_module

        return format_module(self._module)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<tensorkiln.Graph ({inputs}) -> ({outputs})>"


def load(
    source: Source,
    *,
    shapes: Shapes | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
) -> Graph:
    """Reads an ONNX or TFLite model from a path, `hf://owner/repo/file` or an ONNX `ModelProto`.

    `shapes` maps input names to sizes or dimension names. `inputs` and `outputs` are tensor names
    at which to cut the graph. `signature` chooses among a TFLite model's signatures.
    """
    if signature is not None and not isinstance(signature, str):
        raise KilnError(f"signature must be the name of a signature, not {signature!r}")
    options: dict[str, Any] = {
        "shapes": _checked_shapes(shapes),
        "inputs": _checked_names("inputs", inputs),
        "outputs": _checked_names("outputs", outputs),
        "signature": signature,
    }
    located = _locate(source)
    origin = _origin(located)
    return Graph(_read(located, **options), origin and origin.read_with(**options))


def optimize(graph: Graph) -> Graph:
    """Runs the passes that suit every target. `compile` and `save` do so themselves."""
    module = _with_custom_ops(_module_of(graph, "optimize"))
    return Graph(module if module.pending else _optimized(module))


def compile(
    source: Graph | Source,
    *,
    backend: str = "cpu",
    threads: int | None = None,
    precision: str | None = None,
    shapes: Shapes | None = None,
) -> Program:
    """Compiles a `Graph`, or anything that `load` takes.

    `backend` is "cpu", or "reference" for NumPy. `threads` defaults to the physical cores that the
    process may use. `precision="bf16"` lets products round their operands to bfloat16.
    """
    options = _checked_options(backend, threads, precision)
    shapes = _checked_shapes(shapes)
    if isinstance(source, Graph):
        origin = source._origin
        read = functools.partial(_current_module, source, shapes)
    else:
        located = _locate(source)
        origin = _origin(located) if options else None
        read = functools.partial(_read, located, shapes=shapes)
    if options is None:
        return _program(read(), _interpreted)

    store, shortcut = Store.from_environment(), None
    build = functools.partial(_compiled, options=options, store=store)
    if origin and store.limit and not CUSTOM_OPS and not _passes_are_steered():
        key = keys.key("model", origin.read_with(shapes=shapes).content, options)
        if found := stored.load_module(store, key):
            inputs, outputs = found.signature.specs()
            reread = functools.partial(_read_late, source, origin, shapes)
            return Program(Versions(found, inputs, reread, build), outputs)
        shortcut = key, origin
    return _program(read(), build, functools.partial(build, shortcut=shortcut))


def save(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    opset: int | None = None,
    channels_last: bool = False,
    allow_custom_ops: bool = False,
    custom_ops: Sequence[str] = (),
    target: str | os.PathLike[str] | None = None,
) -> None:
    """Optimizes the graph and writes it as .onnx or .tflite. Inputs and outputs stay as they are.

    `opset` is for ONNX. For TFLite, `channels_last` moves the channels of image inputs and outputs
    to the end, `allow_custom_ops` writes unknown ops as custom ops, `custom_ops` names ops to write
    so, and `target` is the name or file of a profile whose forms of ops to choose.
    """
    from tensorkiln.formats.export import Request

    export(graph, path, Request(opset, channels_last, allow_custom_ops, custom_ops, target))


def export(graph: Graph, path: str | os.PathLike[str], request: Request) -> Written:
    from tensorkiln.formats.export import write

    module = _module_of(graph, "save")
    if not isinstance(path, (str, os.PathLike)):
        raise KilnError(f"save takes a path, not {type(path).__name__}")
    file = Path(os.path.expanduser(path))
    if file.suffix.lower() not in SUFFIXES:
        raise UnsupportedError(f"cannot write {file}: the name must end in {' or '.join(SUFFIXES)}")
    request.check(file)
    passes_through = request.allow_custom_ops or bool(request.custom_ops)
    return write(for_export(module, f"write {file}", passes_through), file, request)


def selected(model: str | Path, signature: str | None) -> Graph | Source:
    """What to compile. A path is left unread if it can be, so that the cache may answer."""
    return model if signature is None else load(model, signature=signature)


def for_export(module: Module, action: str, passes_through: bool) -> Module:
    """An optimized copy, with every shape that a file has to state."""
    module = _with_custom_ops(module)
    if module.pending:
        needs = module.pending.needs
        if passes_through and needs.ops:
            raise UnsupportedError(
                f"cannot {action}: the shapes after the unknown ops {', '.join(sorted(needs.ops))} "
                "cannot be worked out. Declare the types of their results in the model, or define "
                "them with tensorkiln.custom_op (on the command line, in a file given to --plugin)"
            )
        _refuse_unknown_ops(module)
        if needs.values:
            raise UnsupportedError(
                f"cannot {action}: the value of {quoted(sorted(needs.values))} decides "
                "the structure of the model; make it a constant in the source"
            )
        names = sorted(needs.ranks | {name for name, _ in needs.sizes})
        raise UnsupportedError(
            f"cannot {action} until the shape of {quoted(names)} is known: "
            "give it with shapes= or --shape"
        )
    return _optimized(module)


def _locate(source: Source) -> Path | onnx.ModelProto:
    if isinstance(source, (str, os.PathLike)):
        return local_path(source)
    if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        return cast("onnx.ModelProto", source)
    raise ModelError(
        f"cannot load a model from {type(source).__name__}: "
        "give a path, hf://owner/repo/file or an onnx.ModelProto"
    )


def _origin(source: Path | onnx.ModelProto) -> Origin | None:
    """Nothing names what a user's Python does, so with custom ops only regions are cached."""
    store = Store.from_environment()
    known = store.limit and not CUSTOM_OPS
    return Origin.of(source, store) if known and isinstance(source, Path) else None


def _read(source: Path | onnx.ModelProto, signature: str | None = None, **options: Any) -> Module:
    progress.report("Reading")
    if isinstance(source, Path) and is_tflite(source):
        from tensorkiln.formats.tflite.read import read as read_tflite

        return read_tflite(source, signature=signature, custom=CUSTOM_OPS, **options)
    if signature is not None:
        name = source if isinstance(source, Path) else "the model"
        raise ModelError(f"{name} has no signature {signature!r}: only TFLite models have them")
    from tensorkiln.formats.onnx.read import read

    return read(source, custom=CUSTOM_OPS, **options)


def _module_of(graph: Graph, action: str) -> Module:
    if not isinstance(graph, Graph):
        raise KilnError(f"{action} takes a Graph, not {type(graph).__name__}: call load first")
    return graph._module


def _current_module(graph: Graph, shapes: Shapes | None) -> Module:
    return _with_shapes(_with_custom_ops(graph._module), shapes)


def _with_custom_ops(module: Module) -> Module:
    """Takes up the custom ops that were registered after the model was loaded."""
    from tensorkiln.ops.custom import unknown_ops

    if CUSTOM_OPS and module.reread and unknown_ops(module):
        return module.reread(Facts({}, {}))
    return module


def _with_shapes(module: Module, shapes: Shapes | None) -> Module:
    """As in `load`, a named size that is set on one input is set on the others too."""
    if not shapes:
        return module
    declared = {name: shape for name, _, shape in module.inputs}
    if unknown := [name for name in shapes if name not in declared]:
        raise ModelError(
            f"a shape is given for {quoted(unknown)}, but the inputs are {quoted(declared)}"
        )
    settings: dict[Any, set[int | str]] = {}
    for name, shape in shapes.items():
        for old, new in zip(declared[name] or (), shape, strict=False):
            if isinstance(old, str) and new is not None:
                settings.setdefault(old, set()).add(new)
    renamed = {old: new.pop() for old, new in settings.items() if len(new) == 1}
    fixed = {name: tuple(map(renamed.get, shape)) for name, shape in declared.items() if shape}
    fixed |= {name: tuple(shape) for name, shape in shapes.items()}

    def reread(facts: Facts) -> Module:
        assert module.reread is not None
        merged = dict(fixed)
        for name, shape in facts.shapes.items():
            pairs = zip(fixed.get(name, shape), shape, strict=True)
            merged[name] = tuple(old if new is None else new for old, new in pairs)
        return dataclasses.replace(module.reread(Facts(merged, facts.values)), reread=reread)

    return reread(Facts({}, {}))


def _refuse_unknown_ops(module: Module) -> None:
    from tensorkiln.ops.custom import unknown_ops

    if names := unknown_ops(module):
        raise UnsupportedError(
            f"the model uses ops that tensorkiln does not know: {', '.join(names)}. Define them "
            "with tensorkiln.custom_op (on the command line, in a file given to --plugin), or cut "
            "them off with inputs= and outputs="
        )


def _optimized(module: Module) -> Module:
    progress.report("Optimizing")
    from tensorkiln.passes import order

    module = copy_module(module)
    order.optimize(module)
    return module


def _program(
    module: Module,
    build: Callable[[Module], Compiled],
    build_general: Callable[[Module], Compiled] | None = None,
) -> Program:
    _refuse_unknown_ops(module)
    general = module.pending or (build_general or build)(module)
    reread = functools.partial(_reread, module.reread)
    return Program(Versions(general, module.inputs, reread, build), module.outputs)


def _reread(reread: Callable[[Facts], Module] | None, facts: Facts) -> Module:
    if reread is None:
        raise UnsupportedError("the graph has no source to read again for these inputs")
    module = reread(facts)
    _refuse_unknown_ops(module)
    return module


def _read_late(
    source: Graph | Source, origin: Origin, shapes: Shapes | None, facts: Facts
) -> Module:
    """For a program that came from the cache, and so has not read its model yet."""
    if isinstance(source, Graph):
        module = _current_module(source, shapes)
    elif origin.is_current():
        module = _read(origin.path, shapes=shapes)
    else:
        raise ModelError(f"{origin.path} has changed since it was compiled")
    return _reread(module.reread, facts)


def _interpreted(module: Module) -> Compiled:
    """The graph as it was read, so that it can be the oracle for the passes too."""
    from tensorkiln.backends.host import HostModule

    module = copy_module(module)
    if _passes_are_steered():
        from tensorkiln.passes import order

        order.prepare(module, channels_last=False)
    return HostModule(Signature.split_from(module), module.body)


def _compiled(
    module: Module, *, options: Options, store: Store, shortcut: tuple[str, Origin] | None = None
) -> Compiled:
    progress.report("Optimizing")
    from tensorkiln.backends.build import ClusterLimits, build
    from tensorkiln.backends.cpu.lower import lower
    from tensorkiln.passes import order

    limits = ClusterLimits(_count("KILN_CLUSTER_MIN_SIZE") or 1, _count("KILN_CLUSTER_FUEL"))
    module = copy_module(module)
    order.prepare(module, lower=lambda module: lower(module, options))
    report = functools.partial(progress.report, "Compiling")
    compiled, unit = build(module, options, limits, store, report)
    if unit and shortcut and shortcut[1].is_current() and keys.compiler_is_as_imported():
        stored.store_module(store, shortcut[0], compiled.signature, unit.key, unit.symbols)
    return compiled


def _passes_are_steered() -> bool:
    """Whether a user's pass or a debugging variable takes part, found without importing passes."""
    registry = sys.modules.get("tensorkiln.passes.registry")
    variables = {name for name in os.environ if name.startswith("KILN_")} - _PASSIVE_VARIABLES
    return bool(variables or (registry and registry.affects_compilation()))


def _count(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise KilnError(f"{variable} is {text!r}: it must be a whole number")
    return int(text) if text else None


def _checked_options(backend: str, threads: int | None, precision: str | None) -> Options | None:
    """None stands for the reference back end."""
    if backend not in BACKENDS:
        raise KilnError(f"there is no back end {backend!r}: choose one of {quoted(BACKENDS)}")
    if precision is not None and precision not in PRECISIONS:
        raise KilnError(f"there is no precision {precision!r}: choose one of {quoted(PRECISIONS)}")
    if threads is not None and not (_is_integer(threads) and 1 <= threads <= MOST_THREADS):
        raise KilnError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    if backend == "cpu":
        return Options(host_target(), int(threads or physical_cores()), precision or "float32")
    if precision == "bf16":
        raise UnsupportedError("the reference back end has no bf16 mode: use the cpu back end")
    return None


def _is_integer(item: Any) -> bool:
    return isinstance(item, numbers.Integral) and not isinstance(item, bool)


def _checked_shapes(shapes: Shapes | None) -> Shapes | None:
    example = "such as {'x': (1, 3, 224, 224)} or {'ids': ('batch', 128)}"
    if shapes is not None and not isinstance(shapes, Mapping):
        raise KilnError(f"shapes must be a dict by input name, {example}")
    checked = {}
    for name, shape in (shapes or {}).items():
        if not isinstance(shape, (tuple, list)) or not all(
            size is None or isinstance(size, str) or _is_integer(size) for size in shape
        ):
            raise KilnError(f"the shape of {name!r} is {shape!r}: give sizes or names, {example}")
        checked[name] = tuple(
            size if size is None or isinstance(size, str) else int(size) for size in shape
        )
    return checked or None


def _checked_names(argument: str, names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise KilnError(f"{argument} must be a list of tensor names, not {names!r}")
    return list(names)
