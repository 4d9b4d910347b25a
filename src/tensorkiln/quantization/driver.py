"""The steps of quantizing a module, in order."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorkiln import progress
from tensorkiln.errors import KilnError, UnsupportedError
from tensorkiln.ir import ListType, Module, Value
from tensorkiln.ir.graph import Facts
from tensorkiln.ir.traverse import copy_module
from tensorkiln.passes import order
from tensorkiln.passes.simplify import simplify
from tensorkiln.quantization.batches import Batches, Runtime, blaming
from tensorkiln.quantization.calibrating import input_moments
from tensorkiln.quantization.custom import custom_sites
from tensorkiln.quantization.errors import Judge, SiteError, site_errors, within_budget
from tensorkiln.quantization.naming import Selection, name_tensors, node_of
from tensorkiln.quantization.observing import Ranges
from tensorkiln.quantization.options import Options
from tensorkiln.quantization.preparing import compute_in_float32, with_sizes
from tensorkiln.quantization.sites import Choice, Site, precision_of, quantized
from tensorkiln.quantization.static import StaticPlan
from tensorkiln.quantization.statistics import Catalogue
from tensorkiln.quantization.weights import WeightSites

REPORT_VERSION = 1
_BATCHES_FOR_A_SUMMARY = 16


class Result(NamedTuple):
    module: Module
    report: dict[str, Any]
    statistics: str | None = None


def quantize(
    source: Module,
    batches: Batches | None,
    options: Options,
    runtime: Runtime,
    *,
    measure: bool = False,
    by_layer: bool = False,
) -> Result:
    """With `batches`, `measure` puts the error in the report, and `by_layer` each layer's."""
    if options.max_error is not None and batches is None:
        raise KilnError("max_error needs calibration data on which to measure the error")
    again = functools.partial(_reread, source, options, runtime)
    if source.pending and batches is None and options.mode != "static":
        return Result(dataclasses.replace(source, reread=again), {"mode": options.mode})
    source = completed(source, batches)
    module = prepared(source, options)
    plan, sites, catalogue = _sites(source, module, batches, options, runtime)

    choice: Choice = {}
    errors: Mapping[Site, SiteError] = {}
    error = None
    with contextlib.ExitStack() as stack:
        budget = options.max_error
        if batches and (measure or by_layer or budget is not None):
            answers = Batches(stack.enter_context(tempfile.TemporaryFile()))
            most = _BATCHES_FOR_A_SUMMARY if budget is None else None
            judge = Judge(source, batches, most, answers, options.metric, runtime)
            error = judge.error(_simplified(quantized(module, sites, choice)))
            exceeds = budget is not None and not error <= budget
            if by_layer or exceeds:
                errors = site_errors(module, sites, batches, runtime)
            if exceeds and budget is not None:
                choice, error = within_budget(module, sites, list(errors), judge, budget)

    progress.report("Quantizing")
    result = quantized(module, sites, choice)
    report = _report(options, sites, choice, errors, error)
    if plan and options.io:
        report |= plan.use_integer_ends(result)
    _simplified(result).metadata["quantized"] = options.mode
    needs_no_data = batches is None and not options.statistics and source.reread is not None
    result.reread = again if needs_no_data else functools.partial(with_sizes, result)
    return Result(result, report, catalogue.text(plan.statistics) if plan else None)


def _reread(source: Module, options: Options, runtime: Runtime, facts: Facts) -> Module:
    assert source.reread is not None
    return quantize(source.reread(facts), None, options, runtime).module


def completed(source: Module, batches: Batches | None) -> Module:
    """A model whose structure depends on its inputs' shapes takes them from the first batch."""
    facts = Facts({}, {})
    while source.pending:
        needs = source.pending.needs
        names = sorted(needs.ranks | {name for name, _ in needs.sizes})
        if needs.values or needs.ops or batches is None or source.reread is None:
            raise UnsupportedError(
                "cannot quantize a model whose structure is not known until it runs: it depends "
                f"on {', '.join(map(repr, [*names, *needs.values, *needs.ops]))}. Give shapes= or "
                "--shape, make deciding inputs constant in the source, and define unknown ops"
            )
        label, inputs = batches[0]
        shapes = dict(facts.shapes)
        for name in names:
            known = shapes.get(name, (None,) * inputs[name].ndim)
            shapes[name] = tuple(
                size if (name, axis) in needs.sizes else known[axis]
                for axis, size in enumerate(inputs[name].shape)
            )
        with blaming(label):
            source = source.reread(facts := Facts(shapes, {}))
    for name, x in zip(source.input_names, source.body.params, strict=True):
        if batches and isinstance(x.type, ListType):
            raise UnsupportedError(
                f"the input {name!r} is a sequence, which calibration data cannot hold: cut the "
                "model after it, or quantize without data"
            )
    return source


def prepared(source: Module, options: Options) -> Module:
    """Batch norms are folded first, so that the weights that are rounded are those that run."""
    progress.report("Optimizing")
    module = copy_module(source)
    if options.mode != "float16":
        compute_in_float32(module)
    order.optimize(module)
    name_tensors(module.body)
    return module


def _simplified(module: Module) -> Module:
    simplify(module.body, recognise=False)
    return module


def _sites(
    source: Module, module: Module, batches: Batches | None, options: Options, runtime: Runtime
) -> tuple[StaticPlan | None, list[Site], Catalogue]:
    body = module.body
    selection, catalogue = Selection(body, options), Catalogue(source.body, body)
    sites = [] if options.mode == "float16" else custom_sites(body, options, selection)
    plan = None
    if options.mode == "static":
        named = catalogue.read(options.statistics) if options.statistics else {}
        given: dict[Value, Ranges] = {
            x: named[x.name] if catalogue.keeps_axes(x) else named[x.name]._replace(axis=None)
            for x in (*body.params, *(y for op in body.ops for y in op.results))
            if x.name in named
        }
        plan = StaticPlan(module, selection, given, batches, options, runtime)
        sites += plan.sites()
    # In static mode this leaves tables, and the layers in loops and branches, which have no ranges.
    taken = {op for unit in plan.layers for op in unit.ops} if plan else set()
    weights = WeightSites((op for op in body.walk() if op not in taken), selection, options)
    if batches and options.refine and options.mode in ("dynamic", "weights"):
        outermost = set(body.ops)
        products = [site.ops[0] for site in weights.sites if site.ops[0] in outermost]
        weights.moments = input_moments(module, products, batches, runtime)
    return plan, sites + weights.sites, catalogue


def _report(
    options: Options,
    sites: Sequence[Site],
    choice: Choice,
    errors: Mapping[Site, SiteError],
    error: float | None,
) -> dict[str, Any]:
    def finite(number: float | None) -> float | None:
        return number if number is not None and math.isfinite(number) else None

    layers = []
    for site in errors or [site for site in sites if not site.leader]:
        own, output = errors.get(site, (None, None))
        layers.append(
            {
                "name": site.name,
                "op": node_of(site.ops[0]).type,
                "tensor": site.ops[-1].results[0].name,
                "precision": precision_of(site, choice),
                "error": finite(own),
                "output_error": finite(output),
            }
        )
    return {
        "version": REPORT_VERSION,
        "mode": options.mode,
        "error": finite(error),
        "precisions": dict(Counter(layer["precision"] for layer in layers)),
        "layers": layers,
    }
