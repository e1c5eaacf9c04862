"""Rewrite a model's nodes at our opset, as operators that have gradient rules where we can.

1. Local functions are inlined, and so is the live branch of an `If` with a constant condition.
2. Operators from opsets 11 to 17 get their opset 18 form.
3. Newer operators lose the attributes that opset 18 lacks, if those change nothing.
4. An operator that opset 18 lacks, or that has no rule, becomes its definition if ONNX gives one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import edges, nodes
from ort_optim.ir.recorder import OPSET, Recorder
from ort_optim.model.shapes import Shapes

OLDEST_OPSET = 11

# Operator: the attribute that became its second input, and the opset in which it did.
_MOVED_TO_INPUT = {
    "Dropout": ("ratio", 12),
    "Split": ("split", 13),
    **dict.fromkeys(["Squeeze", "Unsqueeze", "ReduceSum"], ("axes", 13)),
    **{
        f"Reduce{kind}": ("axes", 18)
        for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
    },
}
_REDEFINED = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21}  # Same name, new meaning.
# Left whole although ONNX defines them by other operators: Range would become a Loop.
_KEPT = {"Range", "GreaterOrEqual", "LessOrEqual", "DynamicQuantizeLinear"}
_ONLY_FOR_FLOAT8 = ("saturate", "round_mode")


def lower(
    model: onnx.ModelProto,
    inputs: Sequence[onnx.ValueInfoProto],
    constants: list[onnx.TensorProto],
    whole: Collection[str],
) -> list[onnx.NodeProto]:
    """The nodes of `model`, which is given `inputs`, after a Constant for each of `constants`.

    The operators in `whole` are not replaced by their definitions.
    """
    opset = _opset(model.opset_import, default=0)
    if opset < OLDEST_OPSET:
        raise ValueError(f"the model has opset {opset}; export it at {OLDEST_OPSET} or later")
    if opset > onnx.defs.onnx_opset_version():
        raise ValueError(f"the model has opset {opset}, which needs a newer onnx package")
    lowering = _Lowering(model, inputs, constants, whole)
    lowering.extend(map(_constant, constants), OPSET)
    lowering.extend(model.graph.node, opset)
    return lowering.recorder.nodes


def _opset(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    return next((item.version for item in imports if item.domain in ("", "ai.onnx")), default)


def _constant(tensor: onnx.TensorProto) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [tensor.name], value=tensor)


class _Lowering:
    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Sequence[onnx.ValueInfoProto],
        constants: Sequence[onnx.TensorProto],
        whole: Collection[str],
    ) -> None:
        self.whole = _KEPT.union(whole)
        names = [value.name for value in inputs] + [tensor.name for tensor in constants]
        self.recorder = Recorder([*names, *nodes.every_name(model.graph)])
        self.shapes = Shapes(inputs, [*model.graph.value_info, *model.graph.output])
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    def extend(self, body: Iterable[onnx.NodeProto], opset: int) -> None:
        for node in body:
            self._lower(nodes.copy(node), opset)

    def _lower(self, node: onnx.NodeProto, opset: int) -> None:
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(node, function, function.attribute_proto, opset)
        if node.domain or not onnx.defs.has(node.op_type):
            return self._emit(node, opset)
        if node.op_type == "If" and (condition := self.shapes.constant(node.input[0])) is not None:
            branch = nodes.attributes(node)["then_branch" if condition.item() else "else_branch"]
            body = [*map(_constant, branch.initializer), *branch.node]
            return self._inline(node, body, {}, [value.name for value in branch.output], opset)
        if node.op_type == "CastLike" and self.shapes.dtype(node.input[1]) is not None:
            to = self.shapes.types[node.input[1]].tensor_type.elem_type
            cast = helper.make_node("Cast", node.input[:1], node.output, node.name, to=to)
            return self._emit(cast, opset)
        if node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
            return self._flattening_softmax(node)

        try:
            schema = onnx.defs.get_schema(node.op_type, opset)
        except onnx.defs.SchemaError as error:
            raise ValueError(f"{nodes.describe(node)} does not exist in opset {opset}") from error
        if len(node.input) < schema.min_input:
            raise ValueError(f"{nodes.describe(node)} needs at least {schema.min_input} inputs")
        if node.op_type not in self.whole and (function := self._definition(node, schema, opset)):
            defaults = [item.default_value for item in schema.attributes.values()]
            return self._call(node, function, defaults, opset)
        if schema.since_version > OPSET:
            _downgrade(node, schema)
        else:
            self._upgrade(node, opset)
        return self._emit(node, opset)

    def _emit(self, node: onnx.NodeProto, opset: int) -> None:
        outer = self.recorder.nodes
        for graph in edges.subgraphs(node):
            self.recorder.nodes = []
            self.shapes.declare(graph.input)
            self.extend([*map(_constant, graph.initializer), *graph.node], opset)
            graph.CopyFrom(
                helper.make_graph(self.recorder.nodes, graph.name, graph.input, graph.output)
            )
        self.recorder.nodes = outer
        outer.append(node)
        self.shapes.add(node)

    def _emit_new(self, op_type: str, inputs: Sequence[str], hint: str, **options: object) -> str:
        output = self.recorder.claim(hint)
        node = onnx.NodeProto(op_type=op_type, input=inputs, output=[output])
        node.attribute.extend(helper.make_attribute(*item) for item in options.items())
        self._emit(node, OPSET)
        return output

    def _definition(
        self, node: onnx.NodeProto, schema: Any, opset: int
    ) -> onnx.FunctionProto | None:
        """The operator in terms of others, if the standard defines it so."""
        if schema.has_function:
            return schema.function_body
        versions = schema.context_dependent_function_opset_versions
        types = [self.shapes.types.get(name, onnx.TypeProto()) for name in node.input]
        if not versions or self.shapes.dtype(node.input[0]) is None:
            return None
        body = schema.get_context_dependent_function_with_opset_version(
            max((version for version in versions if version <= opset), default=min(versions)),
            node.SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
        return onnx.FunctionProto.FromString(body) if body else None

    def _call(
        self,
        node: onnx.NodeProto,
        function: onnx.FunctionProto,
        defaults: Iterable[onnx.AttributeProto],
        opset: int,
    ) -> None:
        values = {item.name: item for item in (*defaults, *node.attribute)}
        body = [nodes.bound(child, values) for child in function.node]
        names = dict.fromkeys(function.input, "")
        names.update(zip(function.input, node.input, strict=False))
        self._inline(node, body, names, function.output, _opset(function.opset_import, opset))

    def _inline(
        self,
        node: onnx.NodeProto,
        body: Sequence[onnx.NodeProto],
        names: dict[str, str],
        results: Sequence[str],
        opset: int,
    ) -> None:
        prefix = f"{node.name or node.output[0]}/"
        self.extend(nodes.renamed(body, self.recorder, names, prefix), opset)
        for result, output in zip(results, node.output, strict=False):
            if output:
                self._emit(helper.make_node("Identity", [names[result]], [output]), OPSET)

    def _flattening_softmax(self, node: onnx.NodeProto) -> None:
        """Before opset 13, these operators worked on all the axes from `axis` on."""
        axis, dims = nodes.attributes(node).get("axis", 1), self.shapes.dims(node.input[0])
        if axis == -1 or (dims and axis == len(dims) - 1):
            last = helper.make_node(node.op_type, node.input, node.output, node.name, axis=-1)
            return self._emit(last, OPSET)
        flat = self._emit_new("Flatten", node.input, "flat", axis=axis)
        result = self._emit_new(node.op_type, [flat], f"{node.output[0]}/flat", axis=-1)
        shape = self._emit_new("Shape", node.input, "shape")
        return self._emit(helper.make_node("Reshape", [result, shape], node.output), OPSET)

    def _upgrade(self, node: onnx.NodeProto, opset: int) -> None:
        options = nodes.attributes(node)
        name, since = _MOVED_TO_INPUT.get(node.op_type, ("", 0))
        if opset < since and name in options:
            value = np.array(options[name], np.float32 if name == "ratio" else np.int64)
            tensor = onnx.numpy_helper.from_array(value)
            node.input.append(self._emit_new("Constant", [], name, value=tensor))
            _remove_attribute(node, name)
        if node.op_type == "Split" and opset < 18 and not any(node.input[1:]):
            node.attribute.append(helper.make_attribute("num_outputs", len(node.output)))
        if node.op_type == "RoiAlign" and opset < 16:
            mode = helper.make_attribute("coordinate_transformation_mode", "output_half_pixel")
            node.attribute.append(mode)


def _downgrade(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    refusal = f"{nodes.describe(node)} has no form in opset {OPSET}; export the model at that opset"
    try:
        older = onnx.defs.get_schema(node.op_type, OPSET)
    except onnx.defs.SchemaError as error:
        raise ValueError(refusal) from error
    redefined = schema.since_version >= _REDEFINED.get(node.op_type, schema.since_version + 1)
    if redefined or (node.op_type == "Pad" and nodes.attributes(node).get("mode") == "wrap"):
        raise ValueError(refusal)
    for item in [item for item in node.attribute if item.name not in older.attributes]:
        if item.name not in schema.attributes:
            continue
        value = helper.get_attribute_value(item)
        is_default = value == helper.get_attribute_value(schema.attributes[item.name].default_value)
        undilated = item.name == "dilations" and set(value) == {1}
        if not (is_default or undilated or item.name in _ONLY_FOR_FLOAT8):
            raise ValueError(refusal)
        _remove_attribute(node, item.name)


def _remove_attribute(node: onnx.NodeProto, name: str) -> None:
    del node.attribute[[item.name for item in node.attribute].index(name)]
