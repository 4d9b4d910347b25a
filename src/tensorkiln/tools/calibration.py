"""A folder of images or of arrays as calibration data."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tensorkiln import progress
from tensorkiln.backends.signature import check_shape
from tensorkiln.errors import InputError, KilnError
from tensorkiln.ir.graph import TensorSpec
from tensorkiln.quantization.batches import Batch
from tensorkiln.tools.files import read_inputs
from tensorkiln.tools.images import ImageRecipe, layouts

_ARRAYS = {".npz", ".npy"}
_IMAGES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
}
_IMAGE_CHANNELS = (1, 3, 4)


class CalibrationFiles:
    """The files in `place` and below it, or `most` of them, evenly spread. `notes` is for users."""

    def __init__(self, place: Path, most: int | None) -> None:
        if not place.exists():
            raise InputError(f"cannot read the calibration data: there is no {place}")
        found = list(_visible_files(place)) if place.is_dir() else [place]
        usable = _of_kind(found, _ARRAYS | _IMAGES)
        if not usable:
            raise InputError(f"the calibration data is empty: {place} has no images or .npz files")
        self.notes: list[str] = []
        self._note_skipped(sorted(set(found) - set(usable)), "neither images nor arrays")
        self.paths, self.most = usable, most

    def _note_skipped(self, paths: Sequence[Path], reason: str) -> None:
        if paths:
            others = f" and {len(paths) - 1} more" * (len(paths) > 1)
            self.notes.append(f"Skipped {paths[0]}{others}: {reason}.")

    def _choose(self, specs: Sequence[TensorSpec]) -> None:
        """Labels may lie among photos, and a preview among arrays."""
        images, arrays = _of_kind(self.paths, _IMAGES), _of_kind(self.paths, _ARRAYS)
        if images and arrays:
            takes_images = len(specs) == 1 and layouts(_one_image(specs[0])[0])
            stray = [path for path in arrays if not _fits(path, specs)] if takes_images else images
            self._note_skipped(stray, "not what the model takes")
            skipped = set(stray)
            self.paths = [path for path in self.paths if path not in skipped]
        count = min(self.most or len(self.paths), len(self.paths))
        self.paths = [self.paths[at * len(self.paths) // count] for at in range(count)]

    def batches(
        self, specs: Sequence[TensorSpec], recipe: ImageRecipe, size: tuple[int, int] | None
    ) -> Iterator[Batch]:
        self._choose(specs)
        images, arrays = _of_kind(self.paths, _IMAGES), _of_kind(self.paths, _ARRAYS)
        if images and len(specs) != 1:
            raise InputError(
                f"{images[0]} is an image, but the model has {len(specs)} inputs: "
                "give .npz files that hold them all by name"
            )
        if not images and (size or recipe != ImageRecipe()):
            raise KilnError("--mean, --std, --white, --bgr and --size are for images, not arrays")
        for done, path in enumerate(arrays):
            progress.report("Reading arrays", done / len(arrays))
            yield Batch(str(path), read_inputs([str(path)], specs, ImageRecipe())[0])
        if images:
            yield from self._images(images, specs[0], recipe, size)

    def _images(
        self, paths: list[Path], spec: TensorSpec, recipe: ImageRecipe, size: tuple[int, int] | None
    ) -> Iterator[Batch]:
        """A model with a fixed batch size takes that many at a time, and its last batch wraps."""
        single, count = _one_image(spec)
        if size:
            single = single._replace(shape=tuple(_sized(list(single.shape or ()), size, spec)))
        for start in range(0, len(paths), count):
            progress.report("Reading images", start / len(paths))
            group = [paths[(start + at) % len(paths)] for at in range(count)]
            read = [read_inputs([str(path)], [single], recipe) for path in group]
            self.notes += read[0][1] * (start == 0)
            images = [inputs[spec.name] for inputs, _ in read]
            for path, image in zip(group, images, strict=True):
                if image.shape != images[0].shape:
                    raise InputError(
                        f"the input {spec} takes {count} images at a time, but {group[0]} and "
                        f"{path} differ in size: give one size with --size"
                    )
            yield Batch(str(group[0]), {spec.name: np.concatenate(images)})


def _of_kind(paths: Sequence[Path], suffixes: set[str]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in suffixes]


def _one_image(spec: TensorSpec) -> tuple[TensorSpec, int]:
    """The input with a batch of one, and how many it takes at a time."""
    if spec.shape and len(spec.shape) == 4 and isinstance(count := spec.shape[0], int):
        return spec._replace(shape=(1, *spec.shape[1:])), count
    return spec, 1


def _fits(path: Path, specs: Sequence[TensorSpec]) -> bool:
    ((name, _, shape),) = specs
    try:
        arrays, _ = read_inputs([str(path)], specs, ImageRecipe())
        check_shape(name, shape or (), arrays[name].shape)
    except (InputError, KeyError):
        return False
    return True


def _visible_files(folder: Path) -> Iterator[Path]:
    """A subset of a data set is often made of links, which may lead in a circle."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _sized(shape: list[int | str], size: tuple[int, int], spec: TensorSpec) -> list[int | str]:
    last = len(shape) > 2 and shape[-1] in _IMAGE_CHANNELS and shape[-3] not in _IMAGE_CHANNELS
    first = len(shape) - 2 - last
    own = shape[first : first + 2]
    if first < 0 or any(isinstance(a, int) and a != b for a, b in zip(own, size, strict=True)):
        raise InputError(f"--size {size[0]}x{size[1]} does not fit the input {spec}")
    return [*shape[:first], *size, *shape[first + 2 :]]
