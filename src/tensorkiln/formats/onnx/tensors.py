"""ONNX's element types and stored tensors, as NumPy's."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.sources import require_contents
from tensorkiln.ir import Array, DType
from tensorkiln.ir.limits import check_tensor, system_limits
from tensorkiln.ir.mapping import map_file
from tensorkiln.ir.types import DTYPES, F32, I8, U8


def stored_dtype(code: int) -> DType:
    """Any element type that a file can hold, whether or not the IR has it."""
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not an ONNX element type") from None


def supported(dtype: DType, what: str) -> DType:
    if dtype.name not in DTYPES:
        name = "string" if dtype.kind in "OSU" else dtype.name
        raise UnsupportedError(f"{what} has the dtype {name}, which is not supported")
    return dtype


def widen_narrow(array: Array) -> Array:
    """Integers of under eight bits and floats of under sixteen, exactly, in a dtype of the IR."""
    name = array.dtype.name
    if name in DTYPES or array.dtype.itemsize > 1:
        return array
    return array.astype(U8 if name.startswith("uint") else I8 if name.startswith("int") else F32)


class TensorReader:
    """Decodes the tensors of one model. External data is mapped, not read."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.paths: list[str] = []
        self._files: dict[str, Array] = {}

    def dense(self, tensor: onnx.TensorProto) -> Array:
        try:
            array = self._decode(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(
                f"the data of tensor '{tensor.name}' does not match its shape {list(tensor.dims)}"
            ) from error
        array.flags.writeable = False
        return array

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values = self.dense(tensor.values)
        indices = self.dense(tensor.indices) if tensor.HasField("indices") else np.zeros(0, int)
        try:
            if indices.shape[:1] != values.shape or (indices < 0).any():
                raise ValueError("each value needs an index that is not negative")
            check_tensor(f"the tensor '{tensor.values.name}'", values.dtype, tensor.dims)
            array = np.zeros(tuple(tensor.dims), values.dtype)
            if indices.ndim == 2:
                indices = np.asarray(np.ravel_multi_index(tuple(indices.T), array.shape))
            array.reshape(-1)[indices] = values
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"sparse tensor '{tensor.values.name}': {error}") from None
        return array

    def _decode(self, tensor: onnx.TensorProto) -> Array:
        dtype, shape = stored_dtype(tensor.data_type), tuple(tensor.dims)
        if any(size < 0 for size in shape):
            raise ValueError("a size is negative")
        check_tensor(f"the tensor '{tensor.name}'", dtype, shape)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        plain = dtype.name in DTYPES
        data = self._external(tensor, math.prod(shape) * dtype.itemsize if plain else None)
        if plain:
            return np.require(data.view(dtype).reshape(shape), requirements="A")
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)

    def _external(self, tensor: onnx.TensorProto, expected: int | None) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        if location not in self._files:
            self._files[location] = self._map(location, tensor.name)
        file, offset = self._files[location], int(fields.get("offset") or 0)
        rest = len(file) - offset if expected is None else expected
        length = int(fields.get("length") or rest)
        if offset < 0 or length < 0 or offset + length > len(file):
            raise ModelError(
                f"tensor '{tensor.name}' lies outside '{location}', which has {len(file)} bytes: "
                "that file is cut short or belongs to another model, so fetch it again"
            )
        return file[offset : offset + length]

    def _map(self, location: str, name: str) -> Array:
        if self.path is None:
            raise ModelError(
                f"tensor '{name}' is stored in the file '{location}': pass the model's path, "
                "or load it with its external data"
            )
        path = external_path(self.path, location)
        self.paths.append(str(path))
        try:
            if path.stat().st_size == 0:
                return np.zeros(0, U8)
            require_contents(path, may_be_empty=True)
            with system_limits():
                return np.frombuffer(map_file(path), U8)
        except OSError as error:
            raise ModelError(
                f"cannot read the weights in '{location}' ({error.strerror}): "
                "that file must be beside the model"
            ) from None


def external_path(model: Path, location: str) -> Path:
    """A link may also lead to where the model file's own link does, as in a download cache."""
    if "\0" in location:
        raise ModelError(f"the weights file {location!r} has a name that no file can have")
    relative = Path(location.replace("\\", "/"))
    path = (model.parent / relative).resolve()
    inside = any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent)))
    if not location or relative.anchor or not inside:
        raise ModelError(f"the weights file '{location}' is outside the model's folder")
    return path
