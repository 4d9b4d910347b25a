"""The models to time, and their inputs."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs

from tensorkiln.errors import KilnError
from tensorkiln.tools.files import read_npz

HERE = Path(__file__).resolve().parent
ZOO = ["resnet50", "mobilenetv2", "vit", "minilm", "distilbert", "distilgpt2", "whisper_encoder"]
LEGACY_OPS = HERE.parent / "examples" / "legacy_ops.py"


@dataclass(frozen=True)
class Case:
    path: Path
    inputs: dict
    tolerance: float
    plugins: tuple = ()

    @property
    def name(self):
        return self.path.stem


def chosen(names, options):
    """Other suites of the same run may hold the rest of `--models`."""
    found = [name for name in names if not options.models or name in options.models]
    alone = len({"zoo", "folder", "int8", "tflite"} & set(options.suites)) == 1
    if not found or (alone and set(options.models or ()) - set(found)):
        raise KilnError(f"choose --models from {', '.join(names) or 'a folder that holds some'}")
    return found


def zoo_folder():
    return Path(os.environ.get("BENCHMARK_ZOO") or platformdirs.user_cache_path("tensorkiln-zoo"))


def exported(folder, names):
    paths = [folder / f"{name}.onnx" for name in names]
    missing = [p.stem for p in paths if not (p.exists() and p.with_suffix(".npz").exists())]
    if missing and not importlib.util.find_spec("transformers"):
        raise KilnError(
            f"{folder} lacks {', '.join(missing)}, and exporting needs the `bench` extra: "
            "run `make bench`, or name a folder that has them with --zoo"
        )
    if missing and subprocess.call([sys.executable, HERE / "zoo.py", folder, *missing]):
        raise KilnError(f"could not export {', '.join(missing)}")
    return [Case(path, read_npz(path.with_suffix(".npz")), 1e-4) for path in paths]


def zoo(options):
    return exported(options.zoo, chosen(ZOO, options))


def seeded_input(spec, random):
    dtype = np.dtype(spec["dtype"])
    if "value" in spec:
        return np.array(spec["value"], dtype)
    low, high = (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return random.uniform(spec.get("low", low), spec.get("high", high), spec["shape"]).astype(dtype)


def indexed(folder, suffix=".onnx"):
    """Inputs by model, from an index.json in the folder or the one above it."""
    found = {}
    for index in filter(Path.exists, [folder / "index.json", folder.parent / "index.json"]):
        for name, entry in json.loads(index.read_text(encoding="utf-8-sig")).items():
            path, specs = index.parent / name, entry["inputs"]
            if path.suffix.lower() == suffix and path.is_relative_to(folder):
                random = np.random.default_rng(0)
                found[path] = {key: seeded_input(spec, random) for key, spec in specs.items()}
    return found


def folder(options):
    """Its float32 models."""
    root = options.folder.resolve()
    inputs = indexed(root)
    for path in sorted(root.glob("*.onnx")):
        if path.with_suffix(".npz").exists():
            inputs[path] = read_npz(path.with_suffix(".npz"))
    paths = [p for p, given in inputs.items() if all(x.dtype != "float16" for x in given.values())]
    names, plugins = chosen([path.stem for path in paths], options), (LEGACY_OPS, *options.plugin)
    return [Case(path, inputs[path], 2e-3, plugins) for path in paths if path.stem in names]
