"""A recorded step, as one model or as a model for each phase."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from ort_optim.ir import edges


@dataclass(frozen=True)
class RecordedStep:
    """`results` holds what each phase hands on, in the order that the phases run.

    lookup     the rows that the batch reads, of tables whose ids depend on no trained weight
    gradients  the loss and the gradients, where the graph computes them
    check      a report on the gradients, and the summed rows of the sparse ones
    decide     `status`, and the factor for every gradient, from the reports
    apply      the new weights and state. No earlier phase writes to either.
    """

    model: onnx.ModelProto
    results: Mapping[str, Sequence[onnx.ValueInfoProto]]

    def phases(self) -> dict[str, onnx.ModelProto]:
        """The phases that have work to do. Values keep their names, and each has the metadata.

        A phase's inputs are inputs of the whole step, or outputs of earlier phases.
        """
        given = {value.name: value for value in self.model.graph.input}
        models = {}
        for phase, results in self.results.items():
            if outputs := {value.name: value for value in results if value.name not in given}:
                models[phase] = self._part(phase, given, outputs.values())
                given |= outputs
        return models

    def _part(
        self,
        phase: str,
        given: Mapping[str, onnx.ValueInfoProto],
        outputs: Collection[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        whole, names = self.model, {value.name for value in outputs}
        body = edges.prune(whole.graph.node, names, given)
        written = {name for node in body for name in node.output} - names
        read = {name for node in body for name in edges.reads(node)} - written - names
        inputs = [value for name, value in given.items() if name in read]
        inner = [value for value in whole.graph.value_info if value.name in written]
        called = {(node.domain, node.op_type) for node in body}
        part = helper.make_model(
            helper.make_graph(body, phase, inputs, list(outputs), value_info=inner),
            ir_version=whole.ir_version,
            opset_imports=whole.opset_import,
            functions=[f for f in whole.functions if (f.domain, f.name) in called],
            producer_name=whole.producer_name,
        )
        part.metadata_props.extend(whole.metadata_props)
        return part
