"""An image file as a model's input."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorkiln.backends.arguments import is_float
from tensorkiln.errors import InputError
from tensorkiln.ir import Array
from tensorkiln.ir.graph import TensorSpec
from tensorkiln.ir.types import F32, I8, I16, format_shape

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LAYOUTS = {2: ["HW"], 3: ["CHW", "HWC", "NHW"], 4: ["NCHW", "NHWC"]}


@dataclass(frozen=True)
class ImageRecipe:
    """A float input is `(pixel * white / 255 - mean) / std`, with one value or one a channel."""

    white: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False


def layouts(spec: TensorSpec) -> list[tuple[str, dict[str, int | str]]]:
    """Each order of axes that the declared shape allows for one image, and the sizes by axis."""
    shape = spec.shape or ()
    fits = []
    for layout in _LAYOUTS.get(len(shape), []):
        sizes = dict(zip(layout, shape, strict=True))
        batch = sizes.get("N", 1)
        if sizes.get("C", 1) in _MODES and (batch == 1 or isinstance(batch, str)):
            fits.append((layout, sizes))
    # One grey channel in front is the same array as a batch of one.
    if len(fits) > 1 and fits[-1][0] == "NHW":
        fits.pop()
    return fits


def _layout(spec: TensorSpec) -> tuple[str, dict[str, int | str]]:
    if len(fits := layouts(spec)) != 1:
        raise InputError(
            f"cannot tell where the channels of an image go in the input {spec}: fix its shape "
            "with --shape, or give an .npy file"
        )
    return fits[0]


def read_image(path: Path, spec: TensorSpec, recipe: ImageRecipe) -> tuple[Array, str]:
    """The array, and a sentence on how it was made."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an .npz file, an .npy file or an image") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: {error}") from None
    # Pillow gives a 16-bit PGM file 32-bit pixels.
    is_deep = image.mode.startswith("I;16") or (image.mode, opened.format) == ("I", "PPM")
    if image.mode in ("I", "F") and not is_deep:
        raise InputError(f"{path} has 32-bit pixels, whose range is unknown: give an .npy file")
    if is_deep:  # Pillow would clip these to 255, not scale them.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))

    layout, sizes = _layout(spec)
    channels = int(sizes.get("C", 1))
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    width, height = (
        size if isinstance(size, int) else own
        for size, own in zip((sizes["W"], sizes["H"]), image.size, strict=True)
    )
    image = image.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    pixels, order = (
        np.asarray(image).reshape(height, width, channels),
        _MODES[channels].replace("L", "grey"),
    )
    if recipe.bgr and channels > 1:
        pixels, order = pixels[..., [2, 1, 0, 3][:channels]], "BGR" + order[3:]

    values = "from 0 to 255"
    if is_float(spec.dtype):
        if not {len(recipe.mean), len(recipe.std)} <= {1, channels}:
            raise InputError(f"--mean and --std take one number, or one for each of {channels}")
        mean, std = np.array(recipe.mean, F32), np.array(recipe.std, F32)
        pixels = ((pixels.astype(F32) / 255 * recipe.white - mean) / std).astype(spec.dtype)
        values = f"from 0 to {recipe.white:g}"
        if mean.any() or (std != 1).any():
            values += f", less {list(recipe.mean)}, over {list(recipe.std)}"
    elif recipe != ImageRecipe(bgr=recipe.bgr):
        raise InputError(f"--white, --mean and --std are for float inputs, not for {spec}")
    elif spec.dtype == I8:
        pixels, values = (pixels.astype(I16) - 128).astype(I8), "from -128 to 127"
    array = pixels.transpose(2, 0, 1) if "CHW" in layout else pixels
    shape = [{"N": 1, "C": channels, "H": height, "W": width}[axis] for axis in layout]
    note = f"{path} is read as {layout} {format_shape(tuple(shape))}, {order}, {values}"
    return array.reshape(shape), note
