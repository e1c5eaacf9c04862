"""The kernels that `autodiff/native.py` records, whose gradients are kernels too."""

from __future__ import annotations

from functools import partial

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.native import PRODUCT
from ort_optim.autodiff.tape import Node
from ort_optim.graph.contract import DOMAIN
from ort_optim.model.shapes import Dims
from ort_optim.recorder import Tensor

# By the one of x, w and y that each makes from the other two.
_CONVOLUTIONS = ("ConvolutionInputGradient", "ConvolutionWeightsGradient", "Convolution")


@derivative(*(f"{DOMAIN}.{name}" for name in _CONVOLUTIONS))
def convolution(node: Node, g: Tensor) -> list[Tensor | None]:
    """Its inputs are the window, x, w, y and any bias."""
    made, window = _CONVOLUTIONS.index(node.proto.op_type), node.input(0)
    gradients: list[Tensor | None] = [None] * 4
    for index in {0, 1, 2} - {made}:
        operands = node.inputs[1:4]
        operands[made], operands[index] = g, node.shape(index + 1)
        like = [node.proto.input[index + 1]]
        [gradients[index + 1]] = node.tape.kernel(
            _CONVOLUTIONS[index], [window, *operands], like, **node.attributes
        )
    return [*gradients, g.op("Reshape", [0, 0, -1]).op("ReduceSum", [0, 2], keepdims=0)]


@derivative(f"{DOMAIN}.MatrixProduct")
def linear(node: Node, g: Tensor) -> list[Tensor | None]:
    """Its inputs are x, a matrix or its transpose, and any bias."""
    names, turned = node.proto.input, node.attributes["transB"]
    [dx] = node.tape.kernel(PRODUCT, [g, node.input(1)], names[:1], False, transB=1 - turned)
    return [dx, *matrix_gradients(node, g, names[1])]


def matrix_gradients(node: Node, g: Tensor, like: str | Dims) -> list[Tensor | None]:
    """Those of a product's matrix and of its bias. The kernel sums `g` while it reads it."""
    names, turned = node.proto.input, node.attributes["transB"]
    pair = [g, node.x] if turned else [node.x, g]
    product = partial(node.tape.kernel, PRODUCT, pair, workspace=False, transA=1)
    if not node.has(2):
        return [*product([like]), None]
    both_train = names[1] in node.varying and names[2] in node.varying
    if both_train and PRODUCT in node.tape.fused and node.dims(2) == node.output_dims[-1:]:
        return [*product([like, node.dims(2)], summed="a" if turned else "b")]
    return [*product([like]), node.sum_to(g, 2)]


@derivative(f"{DOMAIN}.Relu")
def relu(node: Node, g: Tensor) -> list[Tensor]:
    return node.tape.kernel("ReluGradient", [node.y, g], node.proto.input, workspace=False)


@derivative(f"{DOMAIN}.Softmax")
def softmax(node: Node, g: Tensor) -> list[Tensor]:
    return node.tape.kernel("SoftmaxGradient", [node.y, g], node.proto.input, workspace=False)
