"""Runs ONNX's own node tests through a back end, and reports passes, host ops and failures.

    python benchmarks/onnx_conformance.py [--backend reference] [--match REGEX] [--json FILE]

Tests count if they use only the standard domain, and plain tensors of the supported dtypes. They
run in a worker process, so that a crash is a result and not the end of the run.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorkiln import KilnError, onnx_backend
from tensorkiln.ir.types import DTYPES


def is_plain(info):
    tensor = info.type.tensor_type
    return bool(tensor.elem_type) and (
        np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)).name in DTYPES
    )


def counts(model):
    standard = all(node.domain in ("", "ai.onnx") for node in model.graph.node)
    return standard and all(map(is_plain, (*model.graph.input, *model.graph.output)))


def node_tests():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda test: test.name)


def as_array(item):
    if isinstance(item, list):
        return list(map(as_array, item))
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


def compare(actual, expected, rtol, atol):
    """As ONNX's own runner does."""
    assert len(actual) == len(expected), f"{len(actual)} results in place of {len(expected)}"
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, list):
            compare(ours, theirs, rtol, atol)
            continue
        assert ours.dtype == theirs.dtype, f"{ours.dtype} in place of {theirs.dtype}"
        assert ours.shape == theirs.shape, f"shape {ours.shape} in place of {theirs.shape}"
        if theirs.dtype.kind in "iub":
            assert (ours == theirs).all(), f"{(ours != theirs).sum()} of {ours.size} values differ"
            continue
        share = max(rtol, 2**-6) if theirs.dtype.name == "bfloat16" else rtol
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        wrong = ~np.isclose(ours, theirs, share, atol, equal_nan=True)
        assert not wrong.any(), (
            f"{wrong.sum()} of {ours.size} values differ, "
            f"as {ours[wrong][0]:.6g} from {theirs[wrong][0]:.6g}"
        )


def run_test(model, data_sets, rtol, atol, backend):
    try:
        prepared = onnx_backend.prepare(model, backend=backend, threads=1)
        for inputs, outputs in data_sets:
            compare(prepared.run(as_array(list(inputs))), as_array(list(outputs)), rtol, atol)
    except AssertionError as error:
        return {"status": "wrong", "reason": str(error)}
    except KilnError as error:
        return {"status": "refused", "reason": str(error)}
    except Exception as error:
        return {"status": "crashed", "reason": repr(error)}
    return {"status": "passed", "host_ops": sorted(set(map(str, prepared.program.host_ops)))}


def run_all(tests, backend):
    worker = ProcessPoolExecutor(1, get_context("spawn"))
    for test in tests:
        job = worker.submit(run_test, test.model, test.data_sets, test.rtol, test.atol, backend)
        try:
            yield test.name, job.result()
        except BrokenProcessPool:
            yield test.name, {"status": "crashed", "reason": "the process died"}
            worker = ProcessPoolExecutor(1, get_context("spawn"))
    worker.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="cpu", choices=["cpu", "reference"])
    parser.add_argument("--match", default="", help="only tests whose names hold this regex")
    parser.add_argument("--all", action="store_true", help="also the tests that do not count")
    parser.add_argument("--json", type=Path, help="write each test's result here")
    options = parser.parse_args()
    tests = [test for test in node_tests() if options.all or counts(test.model)]
    tests = [test for test in tests if re.search(options.match, test.name)]
    results = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KILN_CACHE_DIR"] = cache
        for name, result in run_all(tests, options.backend):
            results[name] = result
            if result["status"] != "passed":
                print(f"{name}: {result['status']}: {result['reason'][:200]}", flush=True)
            elif result["host_ops"] and options.backend == "cpu":
                print(f"{name}: on the host: {', '.join(result['host_ops'])[:200]}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    passed = [result for result in results.values() if result["status"] == "passed"]
    native = sum(not result["host_ops"] for result in passed)
    crashed = sum(result["status"] == "crashed" for result in results.values())
    print(f"{len(passed)} of {len(results)} pass, {native} with no host op; {crashed} crash")
    return int(crashed > 0)


if __name__ == "__main__":
    sys.exit(main())
