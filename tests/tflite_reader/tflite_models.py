"""Small TFLite models built with the schema, and LiteRT's answers for them."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tensorkiln as tk

rng = np.random.default_rng(0)


@dataclass(eq=False)
class T:
    """A tensor. With `data` it is a constant, or an input if `fed`."""

    dtype: str = "float32"
    shape: tuple = ()
    data: np.ndarray | None = None
    fed: bool = False
    scale: object = None
    zero: object = 0
    axis: int = 0
    name: str | None = None
    fields: dict = field(default_factory=dict)


def const(data, dtype=None, **more):
    data = np.asarray(data, dtype)
    if dtype is None and data.dtype.itemsize == 8:
        data = data.astype("float32" if data.dtype.kind == "f" else "int32")
    return T(data.dtype.name, data.shape, data, **more)


def fed(data, dtype=None, **more):
    return const(data, dtype, fed=True, **more)


def weights(*shape):
    return const(rng.normal(0, 0.5, shape))


def floats(*shape, **more):
    return fed(rng.normal(0, 2, shape), **more)


def grid(dtype, shape, scale, zero=0, *, make=fed, **more):
    top = np.iinfo(dtype).max if dtype in ("int8", "uint8", "int16") else 1000
    data = rng.integers(0 if dtype == "uint8" else -top, top + 1, shape)
    return make(data, dtype, scale=scale, zero=zero, **more)


def variable(*shape, dtype="float32", **more):
    return T(dtype, shape, fields={"isVariable": True}, **more)


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    for name, item in fields.items():
        assert hasattr(made, name), name
        setattr(made, name, item)
    return made


def op(name, inputs, outputs, options=None, /, custom=None, intermediates=(), **fields):
    options = options and table(f"{options}Options", **fields)
    return name, inputs, outputs, options, custom, intermediates


def graph(ops, outputs=None, inputs=None):
    if inputs is None:
        inputs = list(dict.fromkeys(x for item in ops for x in item[1] if x and x.fed))
    return ops, inputs, ops[-1][2] if outputs is None else outputs


def _tensor(model, x, index):
    made = table("Tensor", name=x.name or f"t{index}", shape=list(x.shape), **x.fields)
    made.type = getattr(schema.TensorType, x.dtype.upper())
    if x.data is not None and not x.fed:
        made.buffer = len(model.buffers)
        model.buffers.append(table("Buffer", data=np.frombuffer(x.data.tobytes(), np.uint8)))
    if x.scale is not None:
        scale = np.atleast_1d(x.scale).tolist()
        zero = np.broadcast_to(x.zero, len(scale)).tolist()
        made.quantization = table(
            "QuantizationParameters", scale=scale, zeroPoint=zero, quantizedDimension=x.axis
        )
    return made


def _subgraph(model, ops, inputs, outputs):
    every = [*inputs, *(x for item in ops for x in (*item[1], *item[2], *item[5]) if x), *outputs]
    places = {x: index for index, x in enumerate(dict.fromkeys(every))}
    made = table("SubGraph", tensors=[_tensor(model, *pair) for pair in places.items()])
    made.inputs, made.outputs = [places[x] for x in inputs], [places[x] for x in outputs]
    made.operators = []
    for name, takes, gives, options, custom, intermediates in ops:
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code = table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        code.customCode = name if number == schema.BuiltinOperator.CUSTOM else None
        code.version = 2 if name == "BROADCAST_TO" else 1
        item = table("Operator", opcodeIndex=len(model.operatorCodes))
        item.inputs, item.outputs = [places.get(x, -1) for x in takes], [places[x] for x in gives]
        item.intermediates = [places[x] for x in intermediates]
        item.customOptions = custom and list(custom)
        if options:
            kind = type(options).__name__[:-1]
            suffix = "" if hasattr(schema.BuiltinOptions, kind) else "2"
            setattr(item, f"builtinOptions{suffix}", options)
            union = getattr(schema, f"BuiltinOptions{suffix}")
            setattr(item, f"builtinOptions{suffix}Type", getattr(union, kind))
        model.operatorCodes.append(code)
        made.operators.append(item)
    return made


def model(*graphs):
    made = table("Model", version=3, buffers=[table("Buffer")], operatorCodes=[])
    made.subgraphs = [_subgraph(made, *item) for item in graphs]
    return made


def packed(made):
    builder = flatbuffers.Builder()
    builder.Finish(made.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def write(folder, *graphs):
    path = folder / "model.tflite"
    path.write_bytes(packed(model(*graphs)))
    return path


class LiteRT:
    def __init__(self, path, kernels="BUILTIN_REF"):
        resolver = OpResolverType[kernels]
        self.interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver)

    def __call__(self, *arrays):
        own = self.interpreter
        pairs = list(zip(own.get_input_details(), arrays, strict=True))
        for detail, array in pairs:
            if tuple(detail["shape"]) != array.shape:
                own.resize_tensor_input(detail["index"], array.shape)
        own.allocate_tensors()
        for detail, array in pairs:
            own.set_tensor(detail["index"], array)
        own.invoke()
        return [own.get_tensor(detail["index"]) for detail in own.get_output_details()]


def run(program, *arrays):
    names = [spec.name for spec in program.inputs]
    return list(program.run(dict(zip(names, arrays, strict=True))).values())


def assert_agree(found, expected, *, steps=0, share=1e-5):
    """`steps` is for quantized results, which integer kernels round in their own ways."""
    for own, other in zip(found, expected, strict=True):
        assert (own.dtype, own.shape) == (other.dtype, other.shape)
        limit = share * np.abs(other).max(initial=0) if own.dtype.kind == "f" else steps
        np.testing.assert_allclose(own.astype(float), other.astype(float), rtol=0, atol=limit)


def check(folder, *graphs, backend="reference", kernels="BUILTIN_REF", calls=1, **limits):
    path = write(folder, *graphs)
    arrays = [x.data for x in graphs[0][1]]
    oracle, program = LiteRT(path, kernels), tk.compile(path, backend=backend, threads=1)
    for _ in range(calls):
        expected = oracle(*arrays)
        assert_agree(run(program, *arrays), expected, **limits)
    return program
