"""The backward function of each whole layer in `model/layers/`."""

from __future__ import annotations

import numpy as np

from ort_optim.autodiff.derivatives.native import matrix_gradients
from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node
from ort_optim.graph.contract import DOMAIN
from ort_optim.model import layers
from ort_optim.recorder import Tensor


@derivative(f"{DOMAIN}.BatchNorm")
def batch_norm(node: Node, g: Tensor) -> list[Tensor]:
    statistics = map(node.tape.tensor, node.proto.output[1:])
    inputs, like = [*node.inputs, *statistics, g], node.proto.input
    return node.tape.kernel("BatchNormGradient", inputs, like, workspace=False, **node.attributes)


@derivative(f"{DOMAIN}.LayerNorm", f"{DOMAIN}.RMSNorm")
def layer_norm(node: Node, g: Tensor) -> list[Tensor]:
    (x, scale, *_), name = node.proto.input, f"{node.proto.op_type}Gradient"
    return node.tape.kernel(name, [node.x, node.input(1), g], [x, scale, scale], **node.attributes)


@derivative(f"{DOMAIN}.Gelu", f"{DOMAIN}.GatedActivation")
def activation(node: Node, g: Tensor) -> list[Tensor]:
    name, like = f"{node.proto.op_type}Gradient", node.proto.input
    return node.tape.kernel(name, [*node.inputs, g], like, workspace=False, **node.attributes)


@derivative(f"{DOMAIN}.CrossEntropy")
def cross_entropy(node: Node, g: Tensor) -> list[Tensor]:
    inputs, like = [*node.inputs, g], [node.x.name]
    gradients = node.tape.kernel("CrossEntropyGradient", inputs, like, False, **node.attributes)
    node.recorder.nodes[-1].name = node.proto.name and node.recorder.claim(f"{node.proto.name}_0")
    return gradients  # It may meet a bad class first, and the name says what that means.


@derivative(f"{DOMAIN}.Differentiated")
def differentiated(node: Node, g: Tensor) -> list[Tensor | None]:
    count = len(node.proto.input) // 2
    return [None, *(g * node.input(1 + count + index) for index in range(count))]


@derivative(f"{DOMAIN}.RotaryEmbedding")
def rotary_embedding(node: Node, g: Tensor) -> list[Tensor]:
    x, cos, sin = node.inputs
    [dx] = node.tape.kernel("RotaryEmbedding", [g, cos, sin], [node.y.name], False, back=1)
    each = [dx, g * x, g * layers.attention.turned(x)]
    return [node.sum_to(own, index) for index, own in enumerate(each)]


@derivative(f"{DOMAIN}.Attention")
def attention(node: Node, g: Tensor) -> list[Tensor]:
    options, (*batch, rows, _) = node.attributes, node.output_dims
    biased = node.has(3) and node.proto.input[3] in node.varying
    shared = [*batch[:-1], options["shared"]] if "groups" in options else batch
    shapes = [(*batch, *node.dims()[-2:]), *((*shared, *node.dims(i)[-2:]) for i in (1, 2))]
    shapes += [(*batch, rows, node.dims(1)[-2])] * biased
    inputs = [g, *map(node.optional, range(len(node.proto.input)))]
    results = node.tape.kernel(
        "AttentionGradient", inputs, shapes, False, biased=int(biased), **options
    )
    return [
        node.sum_between(own, dims, node.dims(index))
        for index, (own, dims) in enumerate(zip(results, shapes, strict=True))
    ]


@derivative(f"{DOMAIN}.NarrowProduct")
def narrow_product(node: Node, g: Tensor) -> list[Tensor | None]:
    """The matrix is read as it is stored, in both directions. Codes get no gradient."""
    tape, options, names = node.tape, node.attributes, node.proto.input
    matrix, turned = node.recorder.tensor(names[1], np.float32), options["transB"]
    inputs = [g, matrix, None, *map(node.optional, range(3, len(names)))]
    [dx] = tape.kernel(
        "NarrowProduct", inputs, names[:1], False, **options | {"transB": 1 - turned}
    )
    dw, dbias = matrix_gradients(node, g, node.dims(1))
    return [dx, None if "bits" in options else dw, dbias]
