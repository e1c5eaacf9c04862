"""Compute a half-precision model in float32, from its 16-bit weights.

ORT's CPU provider has no arithmetic in bfloat16, and gradients are float32 in any case.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import edges, nodes
from ort_optim.model import storage
from ort_optim.model.body import Body

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)

# These only give, pick or measure values. So a table is widened after its rows have been read.
_UNCHANGED = ("Constant", "Gather", "GatherND", "Identity", "Shape", "Size")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_WITH_FLOAT32_KERNELS = ("", "com.microsoft", DOMAIN)


def widened(
    body: Body, kept: Sequence[onnx.NodeProto], results: Collection[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes `kept` in float32, and the values that keep their names and change their type.

    Inputs and `results` keep their types.
    """
    types = body.shapes.types
    halves = {name for name, kind in types.items() if kind.tensor_type.elem_type in HALVES}
    if not halves:
        return list(kept), set()
    done, retyped, copies = list[onnx.NodeProto](), set[str](), dict[str, str]()

    def is_opaque(node: onnx.NodeProto) -> bool:
        """Whether it has more types to it than we could change."""
        values = (name for name in (*node.input, *node.output) if name in types)
        plain = all(types[name].WhichOneof("value") in ("tensor_type", None) for name in values)
        return not plain or node.domain not in _WITH_FLOAT32_KERNELS or bool(edges.subgraphs(node))

    def wide(name: str) -> str:
        if name in halves and name not in retyped and name not in copies:
            copies[name] = body.recorder.claim(f"{name}/float32")
            done.append(helper.make_node("Cast", [name], [copies[name]], to=TensorProto.FLOAT))
        return copies.get(name, name)

    narrow = {*results, *(name for node in filter(is_opaque, kept) for name in edges.reads(node))}
    for node in kept:
        idle = node.op_type in _UNCHANGED and retyped.isdisjoint(node.input)
        if idle or halves.isdisjoint([*node.input, *node.output]) or is_opaque(node):
            done.append(node)
            continue
        copy = _with_float32_attributes(node)
        if node.op_type != "Cast":
            stays = 1 if node.op_type == "NarrowProduct" else None
            copy.input[:] = [n if i == stays else wide(n) for i, n in enumerate(node.input)]
        done.append(copy)
        for index, name in enumerate(node.output):
            if name in halves and name in narrow:
                copy.output[index] = inner = body.recorder.claim(f"{name}/float32")
                to = types[name].tensor_type.elem_type
                done.append(helper.make_node("Cast", [inner], [name], to=to))
            elif name in halves:
                retyped.add(name)
    return done, retyped


def _with_float32_attributes(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = nodes.copy(node)
    for item in copy.attribute:
        if item.name in _TYPE_ATTRIBUTES and item.i in HALVES:
            item.i = TensorProto.FLOAT
        elif item.t.data_type in HALVES:
            item.t.CopyFrom(storage.to_proto("", storage.read(item.t).astype(np.float32)))
    return copy
