"""Keeping ONNX Runtime from fusing a quantized op into a kernel that cannot compute it.

It merges DequantizeLinear, an op and QuantizeLinear without looking at every attribute, and then
refuses the file or gives a wrong answer. A Sum of one input between them changes no number, leaves
the pairs in the file, and is not removed.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.formats.onnx.writing.graph import Graph, Node, Tensor
from tensorkiln.ir import Array
from tensorkiln.ir.types import F64

_PRODUCTS = ("Conv", "MatMul", "Gemm")
# The integer kernels of these take one scale for each activation.
_FUSED = (
    *_PRODUCTS,
    "AveragePool",
    "GlobalAveragePool",
    "LeakyRelu",
    "Sigmoid",
    "Softmax",
    "Where",
)
# Its optimizer can move or drop these, which brings their neighbours together.
_PASSED = ("Transpose", "Squeeze", "Unsqueeze", "Relu", "Clip")
# Narrow weights that have no DequantizeLinear are written with these.
_EXPANDING = ("Cast", "Sub", "Mul", "Reshape", "Transpose")


def prevent_wrong_fusions(graph: Graph) -> None:
    nodes = list(graph.walk())
    if not any(node.op_type == "DequantizeLinear" for node in nodes):
        return
    links = _Links(nodes)
    unsafe = {node: links.unsafe_inputs(node) for node in nodes if not node.domain}
    for own in (graph, *(nested for node in nodes for nested in node.graphs)):
        old, own.nodes = own.nodes, []
        for node in old:
            node.inputs = inputs = list(node.inputs)
            for position in unsafe.get(node, ()):
                tensor = inputs[position]
                assert tensor is not None
                inputs[position] = apart = Tensor(tensor.dtype)
                own.nodes.append(Node("Sum", [tensor], [apart], {}))
            own.nodes.append(node)


class _Links:
    def __init__(self, nodes: list[Node]) -> None:
        self.makers: dict[Tensor | None, Node] = {x: node for node in nodes for x in node.outputs}
        # It makes a Gemm of a MatMul and the Add after it.
        self.addends = {
            x: other
            for node in nodes
            if node.op_type == "Add" and not node.domain
            for x, other in (node.inputs, node.inputs[::-1])
        }

    def origin(self, tensor: Tensor | None, *op_types: str) -> Node | None:
        node = self.makers.get(tensor)
        while node and node.op_type in _PASSED:
            node = self.makers.get(node.inputs[0])
        return node if node and node.op_type in op_types else None

    def unsafe_inputs(self, node: Node) -> list[int]:
        if node.op_type == "QuantizeLinear":
            return [0] if _is_per_axis(node) and self.origin(node.inputs[0], *_FUSED) else []
        if node.op_type == "AveragePool" and _lacks_integer_kernel(node):
            # A pair further up may be carried here, through any op that only moves elements.
            return [0]
        if node.op_type in (*_PRODUCTS, "ConvTranspose") and self._is_folded(node.inputs[1]):
            # After a DequantizeLinear, it would quantize float weights itself.
            return [0] if self.origin(node.inputs[0], "DequantizeLinear") else []
        if node.op_type not in _FUSED:
            return []
        sources = [self.origin(x, "DequantizeLinear") for x in node.inputs]
        unsafe = [at for at, source in enumerate(sources) if source and _is_per_axis(source)]
        if node.op_type not in _PRODUCTS:
            return unsafe
        if 0 in unsafe:
            return [at for at in unsafe if at < 2]
        x, weights, *_ = sources
        across = weights and 1 in unsafe and not self._is_by_features(node, weights)
        return [1] if across or (x and weights and self._bias_overflows(node, x, weights)) else []

    def _is_folded(self, tensor: Tensor | None) -> bool:
        """Whether it is a constant once the file is loaded."""
        if (node := self.makers.get(tensor)) is None:
            return _stored(tensor) is not None
        return node.op_type in _EXPANDING and all(map(self._is_folded, node.inputs))

    def _is_by_features(self, product: Node, weights: Node) -> bool:
        """Whether these are stored weights, with a scale for each feature of the result."""
        steps, axis = _stored(weights.inputs[0]), weights.attributes["axis"]
        between = self.makers[product.inputs[1]]
        if between.op_type == "Transpose" and between.inputs[0] is weights.outputs[0]:
            axis = between.attributes["perm"].index(axis)
        elif between is not weights:
            return False
        if steps is None or (product.op_type != "Conv" and steps.ndim != 2):
            return False
        return bool(
            axis == (0 if product.op_type == "Conv" or "transB" in product.attributes else 1)
        )

    def _bias_overflows(self, product: Node, x: Node, weights: Node) -> bool:
        """It puts a float bias on the grid of the sums, whether or not int32 can hold that."""
        bias = _stored(product.inputs[2]) if len(product.inputs) > 2 else None
        if product.op_type == "MatMul" and _stored(weights.inputs[0]) is not None:
            bias = _stored(self.addends.get(product.outputs[0]))
        first, second = _stored(x.inputs[1]), _stored(weights.inputs[1])
        if bias is None or first is None or second is None or first.size != 1:
            return False
        steps = np.abs(first.astype(F64).item() * second.astype(F64)).ravel()
        steps = steps if steps.size == bias.size else steps.min(initial=np.inf)
        return bool((np.abs(bias.astype(F64)).ravel() >= 2**31 * steps).any())


def _stored(tensor: Tensor | None) -> Array | None:
    return tensor.array if tensor else None


def _is_per_axis(node: Node) -> bool:
    return "axis" in node.attributes and "block_size" not in node.attributes


def _lacks_integer_kernel(pool: Node) -> bool:
    """QLinearAveragePool has no dilations, and counts what `ceil_mode` hangs past the padding."""
    given = pool.attributes.keys()
    return "dilations" in given or given >= {"ceil_mode", "count_include_pad"}
