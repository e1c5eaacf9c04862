"""Rewrite a model's nodes at our opset, as operators that have gradient rules where we can.

1. Local functions are inlined, and so is the live branch of an `If` with a constant condition.
2. Operators from opsets 7 to 17 get their opset 18 form.
3. Newer operators lose the attributes that opset 18 lacks, if those change nothing. One that has
   no such form raises the opset of the whole, no further than it must.
4. An operator without a rule becomes its definition, if we or ONNX give one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import edges, nodes
from ort_optim.model import notes, opsets, storage
from ort_optim.model.body import Body, Check
from ort_optim.model.definitions import DEFINITIONS
from ort_optim.model.shapes import Shapes
from ort_optim.recorder import IR_VERSION, OPSET, Recorder

# From a model to the types of its outputs, as far as a runtime can tell them.
Infer: TypeAlias = Callable[[onnx.ModelProto], dict[str, onnx.TypeProto]]

# Kept although ONNX defines them by other operators: Range would become a Loop, and ORT
# refuses the definition of AffineGrid.
_KEPT = {"Range", "AffineGrid", "GreaterOrEqual", "LessOrEqual", "DynamicQuantizeLinear"}


def lower(
    model: onnx.ModelProto,
    inputs: Sequence[onnx.ValueInfoProto],
    constants: list[onnx.TensorProto],
    kept: Collection[str],
    infer: Infer | None = None,
    never: Collection[str] = (),
) -> Body:
    """The nodes of `model`, which is given `inputs`, after a Constant for each of `constants`.

    The operators in `kept` are not replaced by ONNX's definitions. `infer` is asked about the
    nodes of which ONNX knows nothing. An `If` on one of the inputs `never` checks that it is false.
    """
    opset = opset_of(model.opset_import, default=0)
    if opset < opsets.OLDEST_OPSET:
        raise ValueError(
            f"the model has opset {opset}; export it at {opsets.OLDEST_OPSET} or later"
        )
    if opset > onnx.defs.onnx_opset_version():
        raise ValueError(f"the model has opset {opset}, which needs a newer onnx package")
    names = [value.name for value in inputs] + [tensor.name for tensor in constants]
    body = Body(
        Recorder([*names, *nodes.every_name(model.graph)]),
        Shapes(inputs, [*model.graph.value_info, *model.graph.output]),
    )
    body.shapes.infer_others = infer and partial(_inferred, infer, model, body.shapes)
    lowering = _Lowering(body, model.functions, _KEPT.union(kept), never)
    lowering.extend(map(_constant, constants), opset)
    lowering.extend(edges.prune(model.graph.node, [v.name for v in model.graph.output]), opset)
    return body


def _inferred(
    infer: Infer, model: onnx.ModelProto, shapes: Shapes, node: onnx.NodeProto
) -> dict[str, onnx.TypeProto]:
    """What the runtime says of a model of just that node."""
    names = dict.fromkeys(edges.reads(node))
    known = {name: array for name in names if (array := shapes.constant(name)) is not None}
    graph = helper.make_graph(
        [node],
        "node",
        [helper.make_value_info(name, shapes.types[name]) for name in names if name not in known],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
        [storage.to_proto(*item) for item in known.items()],
    )
    imports = [item for item in model.opset_import if item.domain not in ("", "ai.onnx")]
    imports.append(helper.make_opsetid("", shapes.opset))
    return infer(helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION))


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int = OPSET) -> int:
    return next((item.version for item in imports if item.domain in ("", "ai.onnx")), default)


def _constant(tensor: onnx.TensorProto) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [tensor.name], value=tensor)


class _Lowering:
    def __init__(
        self,
        body: Body,
        functions: Iterable[onnx.FunctionProto],
        kept: Collection[str],
        never: Collection[str],
    ) -> None:
        self.never = never
        self.body, self.recorder, self.shapes, self.kept = body, body.recorder, body.shapes, kept
        self.functions = {(f.domain, f.name, f.overload): f for f in functions}

    def extend(self, body: Iterable[onnx.NodeProto], opset: int) -> None:
        for node in body:
            for name in edges.reads(node):
                if name not in self.shapes.types:
                    raise ValueError(f"{nodes.describe(node)} reads {name!r}, which training lacks")
            copy = nodes.copy(node)
            if notes.is_detached(node) and self.body.tensor(node.input[0]).dtype in storage.FLOATS:
                copy.op_type, copy.name = "Max", self.recorder.claim(f"{node.name}/{nodes.STOP}")
            self._lower(copy, opset)

    def _lower(self, node: onnx.NodeProto, opset: int) -> None:
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(node, function, function.attribute_proto, opset)
        schema = None
        if not node.domain and onnx.defs.has(node.op_type):
            # ORT had LayerNormalization before ONNX did.
            opset = max(opset, 17) if node.op_type == "LayerNormalization" else opset
            if not onnx.defs.has(node.op_type, opset):
                raise ValueError(f"{nodes.describe(node)} does not exist in opset {opset}")
            schema = onnx.defs.get_schema(node.op_type, opset)
            if len(node.input) < schema.min_input:
                raise ValueError(f"{nodes.describe(node)} needs at least {schema.min_input} inputs")
            upgrade = partial(opsets.upgraded, opset=opset)
            if opset < OPSET and (new := self.body.replacement(node, upgrade)):
                return self.extend(new, OPSET)
        define = DEFINITIONS.get(nodes.operator(node))
        if define and (new := self.body.replacement(node, define)):
            return self.extend(new, max(opset, OPSET))
        if schema is None:
            return self._emit(node, opset)

        if node.op_type == "If" and (condition := self._condition(node)) is not None:
            branch = nodes.attributes(node)["then_branch" if condition.item() else "else_branch"]
            body = [*map(_constant, branch.initializer), *branch.node]
            return self._inline(node, body, {}, [value.name for value in branch.output], opset)
        if node.op_type == "CastLike" and self.shapes.dtype(node.input[1]) is not None:
            to = self.shapes.types[node.input[1]].tensor_type.elem_type
            cast = helper.make_node("Cast", node.input[:1], node.output, node.name, to=to)
            return self._emit(cast, opset)
        if node.op_type not in self.kept and (function := self._definition(node, schema, opset)):
            defaults = [item.default_value for item in schema.attributes.values()]
            return self._call(node, function, defaults, opset)
        if schema.since_version > OPSET:
            needed = opsets.lowest_opset(node, opset, self.shapes.types)
            self.shapes.opset = max(self.shapes.opset, needed)
        return self._emit(node, opset)

    def _condition(self, node: onnx.NodeProto) -> np.ndarray | None:
        if (name := node.input[0]) not in self.never:
            return self.shapes.constant(name)
        check, flag = self.recorder.aside(lambda: self.body.tensor(name).op("Reshape", []))
        self.extend(check, OPSET)
        message = f"{name!r} must be false for whole sequences; export the model to use its cache"
        self.body.checks.append(Check(flag.name, node.output[0], ValueError, message))
        return np.array(False)

    def _emit(self, node: onnx.NodeProto, opset: int) -> None:
        outer = self.recorder.nodes
        for graph in edges.subgraphs(node):
            self.recorder.nodes = []
            self.shapes.declare(graph.input)
            self.extend([*map(_constant, graph.initializer), *graph.node], opset)
            inner = edges.prune(self.recorder.nodes, [value.name for value in graph.output])
            graph.CopyFrom(helper.make_graph(inner, graph.name, graph.input, graph.output))
        self.recorder.nodes = outer
        outer.append(node)
        self.body.learn(node)

    def _definition(
        self, node: onnx.NodeProto, schema: Any, opset: int
    ) -> onnx.FunctionProto | None:
        """The operator in terms of others, if the standard defines it so."""
        if schema.has_function:
            versions = schema.function_opset_versions
            version = max((own for own in versions if own <= opset), default=min(versions))
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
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
        self._inline(node, body, names, function.output, opset_of(function.opset_import, opset))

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
