"""Compute the products of linear layers and convolutions in fewer bits than float32."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import helper

from ort_optim.autodiff.native import PRODUCTS
from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import edges


def in_bfloat16(body: Sequence[onnx.NodeProto]) -> None:
    """Tell the CPU's kernels, which keep to float32 on a processor without such instructions."""
    for node in edges.walk(body):
        if node.domain == DOMAIN and node.op_type.startswith((*PRODUCTS, "Convolution")):
            node.attribute.append(helper.make_attribute("bfloat16", 1))
