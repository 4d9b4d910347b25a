"""Three experimental ops that ONNX has dropped, and that old models such as style_candy.onnx use.

    kiln run style_candy.onnx --plugin examples/legacy_ops.py --input photo.jpg --white 255 --bgr

In Python, import this file before `tk.compile`. Each function is a decomposition: it is traced
once and compiled with the rest of the model, so no Python runs when the model does.
"""

import tensorkiln as tk
import tensorkiln.array as xp


@tk.custom_op("Affine")
def affine(x, *, alpha=1.0, beta=0.0):
    return x * alpha + beta


@tk.custom_op("ImageScaler")
def image_scaler(images, *, scale=1.0, bias=(0.0,)):
    """`bias` has a value for each channel."""
    return images * scale + xp.asarray(bias, dtype=images.dtype)[:, None, None]


@tk.custom_op("Crop")
def crop(images, *, border, scale=None):
    """`scale`, if given, is the height and width to keep."""
    left, top, right, bottom = border
    _, _, height, width = images.shape
    rows, columns = scale or (height - top - bottom, width - left - right)
    return images[:, :, top : top + rows, left : left + columns]
