"""Find whole layers in a graph, however its exporter spelt them. `model/layers/` lists them.

A finder looks at the node that may end a layer, and records that layer for the same value. Nodes
that nothing then reads are pruned, so one whose result is also used elsewhere simply stays.
"""

from __future__ import annotations

from collections.abc import Callable

from ort_optim.ir import nodes
from ort_optim.model import storage
from ort_optim.model.body import Body, View
from ort_optim.model.recognition import activations, attention, norms, products
from ort_optim.recorder import Tensor

_FINDERS: dict[str, list[Callable[[View], Tensor | None]]] = {
    "Mul": [activations.gelu, norms.rms_norm, activations.gated],
    "Div": [activations.gelu, norms.rms_norm],
    "Add": [norms.spelled_layer_norm, attention.rotary_embedding],
    "LayerNormalization": [norms.layer_norm],
    "MatMul": [products.half, attention.attention],
    "Gemm": [products.half],
    "com.microsoft.MatMulNBits": [products.n_bits],
    "com.microsoft.MatMulBnb4": [products.bitsandbytes],
    "GatherElements": [activations.cross_entropy],
}


def recognize_layers(body: Body) -> None:
    def rule(node: View) -> Tensor | None:
        if body.shapes.dtype(node.proto.output[0]) not in storage.FLOATS[:3]:  # All but float64.
            return None
        found = (find(node) for find in _FINDERS[nodes.operator(node.proto)])
        return next((y.cast(node.y.dtype) for y in found if y is not None), None)

    body.rewrite(list(_FINDERS), rule)
