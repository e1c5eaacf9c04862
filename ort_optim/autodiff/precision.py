"""Compute the products of linear layers and convolutions in fewer bits than float32."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx import helper

from ort_optim.autodiff.native import PRODUCTS
from ort_optim.autodiff.tape import Tape
from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import edges, nodes
from ort_optim.recorder import Tensor

# By precision, the operators that take it. ONNX's convolutions have no bfloat16, and use TF32.
_NARROWED = {"bfloat16": ("MatMul", "Gemm"), "float16": ("MatMul", "Gemm", "Conv", "ConvTranspose")}
_LAYOUTS = ("Identity", "Transpose", "Flatten", "Reshape")


def in_bfloat16(body: Sequence[onnx.NodeProto]) -> None:
    """Tell the CPU's kernels, which keep to float32 on a processor without such instructions."""
    for node in edges.walk(body):
        if node.domain == DOMAIN and node.op_type.startswith((*PRODUCTS, "Convolution")):
            node.attribute.append(helper.make_attribute("bfloat16", 1))


def with_casts(
    tape: Tape, body: Sequence[onnx.NodeProto], sources: Collection[str], precision: str
) -> Sequence[onnx.NodeProto]:
    """The nodes for a GPU, whose products read and write 16 bits, as under PyTorch's autocast.

    A product counts if both sides come from `sources`. The others only sum or move values.
    """
    if precision not in _NARROWED:
        return body
    recorder, dtype = tape.recorder, np.dtype(precision)
    real, writers = edges.computed_from(body, sources), {node.output[0]: node for node in body}
    narrow: dict[str, Tensor] = {}

    def again(node: onnx.NodeProto, operands: int) -> Tensor:
        copy, result = nodes.copy(node), recorder.fresh(precision, dtype)
        copy.input[:operands] = [narrowed(name).name for name in copy.input[:operands]]
        copy.output[0], copy.name = result.name, "" if node.op_type in _LAYOUTS else node.name
        recorder.nodes.append(copy)
        return result

    def narrowed(name: str) -> Tensor:
        """The backward pass reads the same copy, and a transpose stays next to its product."""
        if name not in narrow:
            node = writers.get(name, onnx.NodeProto())
            if node.op_type in _LAYOUTS:
                narrow[name] = again(node, 1)
            elif node.op_type == "Cast" and tape.shapes.dtype(node.input[0]) == dtype:
                narrow[name] = recorder.tensor(node.input[0], dtype)
            else:
                narrow[name] = recorder.tensor(name, np.float32).cast(dtype)
        return narrow[name]

    def rewrite() -> None:
        for node in body:
            y = node.output[0]
            is_product = node.op_type in _NARROWED[precision] and real.issuperset(node.input[:2])
            if is_product and (tape.shapes.dtype(y) or np.float32) == np.float32:
                narrow[y] = again(node, len(node.input))
                node = helper.make_node("Cast", [narrow[y].name], [y], to=onnx.TensorProto.FLOAT)
            recorder.nodes.append(node)

    return recorder.aside(rewrite)[0]
