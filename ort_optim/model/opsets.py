"""Bring one node from the opset of its model to ours, or say which later one it needs."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import nodes
from ort_optim.model import storage
from ort_optim.model.body import Replacement, View
from ort_optim.recorder import OPSET, Tensor

OLDEST_OPSET = 7

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# Operator: the opset in which these attributes became its further inputs.
_MOVED_TO_INPUTS = {
    "Clip": (11, "min", "max"),
    "Dropout": (12, "ratio"),
    "Pad": (11, "pads", "value"),
    "Slice": (10, "starts", "ends", "axes"),
    "Split": (13, "split"),
    "TopK": (10, "k"),
    **dict.fromkeys(["Squeeze", "Unsqueeze", "ReduceSum"], (13, "axes")),
    **{f"Reduce{kind}": (18, "axes") for kind in _REDUCTIONS},
}
_REDEFINED = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21}  # Same name, new meaning.
_ONLY_FOR_FLOAT8 = ("saturate", "round_mode")


def upgraded(node: View, opset: int) -> Replacement:
    """The node in its opset 18 form, or None if it has that already."""
    op_type, options = node.proto.op_type, dict(node.attributes)
    inputs: list[Any] = [node.optional(index) for index in range(len(node.proto.input))]
    outputs = node.proto.output
    if op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        return _flattening_softmax(node)
    since, *moved = _MOVED_TO_INPUTS.get(op_type, (0,))
    if opset < int(since):
        for name in map(str, moved):
            value = options.pop(name, None)
            kind = {"ratio": np.float32, "min": None, "max": None, "value": None}.get(
                name, np.int64
            )
            value = [value] if name == "k" else value
            inputs.append(None if value is None else np.array(value, kind or node.x.dtype))
    if op_type == "Split" and opset < 18 and all(item is None for item in inputs[1:]):
        options["num_outputs"] = len(outputs)
    elif op_type == "RoiAlign" and opset < 16:
        options["coordinate_transformation_mode"] = "output_half_pixel"
    elif op_type == "Scatter":
        op_type = "ScatterElements"
    elif op_type == "Upsample" or (op_type == "Resize" and opset < 11):
        scales = np.float32(options.pop("scales")) if "scales" in options else inputs[1]
        op_type, inputs = "Resize", [inputs[0], None, scales]
        shrinks = node.has(1) and (known := node.constant(1)) is not None and known.min() < 1
        options["coordinate_transformation_mode"] = "asymmetric"
        options["nearest_mode"] = "ceil" if shrinks else "floor"
    elif op_type == "BatchNormalization" and opset < 14:
        if not options.pop("spatial", 1):
            raise ValueError(f"{nodes.describe(node.proto)} is not spatial; export it at opset 9")
        if any(outputs[1:]):
            options["training_mode"], outputs = 1, outputs[:3]
    elif op_type == "Scan" and opset < 9:
        raise ValueError(f"{nodes.describe(node.proto)} has a batch axis; export it at opset 9")
    while inputs and inputs[-1] is None:
        inputs.pop()
    if (op_type, options.keys()) == (node.proto.op_type, node.attributes.keys()):
        return None
    results = [node.recorder.fresh(name or "unused", np.float32) for name in outputs]
    new = node.recorder.node(op_type, inputs, results, name=node.proto.name)
    for name, value in options.items():
        same = [item for item in node.proto.attribute if item.name == name]
        new.attribute.append(same[0] if same else helper.make_attribute(name, value))
    return results


def _flattening_softmax(node: View) -> Tensor:
    """Before opset 13, these operators worked on all the axes from `axis` on."""
    op_type, axis, dims = node.proto.op_type, node.attributes.get("axis", 1), node.known_dims()
    if axis == -1 or (dims and axis == len(dims) - 1):
        return node.x.op(op_type, axis=-1)
    return node.x.op("Flatten", axis=axis).op(op_type, axis=-1).op("Reshape", node.x.op("Shape"))


def lowest_opset(node: onnx.NodeProto, opset: int, types: dict[str, onnx.TypeProto]) -> int:
    """The first opset from ours on that has `node`, which loses the attributes that it lacks."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    first = _REDEFINED.get(node.op_type, 0)
    if node.op_type == "Pad" and nodes.attributes(node).get("mode") == "wrap":
        first = 19
    if node.op_type == "Mod" and not nodes.attributes(node).get("fmod"):  # It took only integers.
        first = 28 * (types[node.input[0]].tensor_type.elem_type in storage.FLOAT_TYPES)
    for version in range(first if OPSET < first <= opset else OPSET, schema.since_version):
        if not onnx.defs.has(node.op_type, version):
            continue
        older = onnx.defs.get_schema(node.op_type, version)
        newer = [item for item in node.attribute if item.name not in older.attributes]
        if all(_is_idle(item, schema) for item in newer) and _takes(older, node, types):
            for item in newer:
                node.attribute.remove(item)
            return version
    return max(schema.since_version, OPSET)


def _is_idle(attribute: onnx.AttributeProto, schema: Any) -> bool:
    name, value = attribute.name, helper.get_attribute_value(attribute)
    if name not in schema.attributes:
        return False
    default = schema.attributes[name].default_value
    is_default = default.type and value == helper.get_attribute_value(default)
    return is_default or name in _ONLY_FOR_FLOAT8 or (name == "dilations" and set(value) == {1})


def _takes(schema: Any, node: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> bool:
    """Whether the schema has the types that the node reads, or makes by an attribute."""

    # A parameter's own `types` cannot be read in onnx 1.20.1.
    allowed = {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints}

    def fits(code: int, formal: Any) -> bool:
        named = f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
        return named in allowed.get(formal.type_str, [formal.type_str])

    options = nodes.attributes(node)
    made = getattr(options.get("value"), "data_type", None) or options.get("to")
    if made and not fits(made, schema.outputs[0]):
        return False
    codes = [types[name].tensor_type.elem_type if name else 0 for name in node.input]
    formals = [*schema.inputs, *schema.inputs[-1:] * len(codes)]
    return all(not c or fits(c, f) for c, f in zip(codes, formals, strict=False))
