"""Forward pass, loss, backward pass and update, as one graph without weights."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx

from ort_optim.atomic import replacing
from ort_optim.autodiff import Forward, Gradients, Rows, differentiate, prepare
from ort_optim.checkpoint.format import write_tensors
from ort_optim.devices.buffers import HostBuffer
from ort_optim.graph.build import StepGraph
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Group, Rules, assign_groups
from ort_optim.graph.params import Param
from ort_optim.graph.phases import RecordedStep
from ort_optim.ir.recorder import Recorder, Tensor, value_info


@dataclass(frozen=True)
class Objective:
    """A model and its loss."""

    forward: Forward
    loss: str
    output: str | None = None
    class_axis: int = -1

    def record(self, recorder: Recorder, scale: Tensor | None = None) -> Gradients:
        return differentiate(
            self.forward,
            recorder,
            self.loss,
            output=self.output,
            class_axis=self.class_axis,
            scale=scale,
        )

    @cached_property
    def outline(self) -> Gradients:
        """What a step reads and trains."""
        return self.record(Recorder())

    def step_graph(
        self, groups: Sequence[Group], options: StepOptions, fused: Collection[str] = ()
    ) -> RecordedStep:
        recorder = Recorder(value.name for value in self.forward.model.graph.input)
        graph = StepGraph(recorder, groups, options, fused)
        loss_name = recorder.claim("loss")
        result = self.record(recorder, graph.scalars.get("loss_scale"))
        loss = recorder.tensor(loss_name, result.loss.dtype)
        recorder.node("Identity", [result.loss], [loss])
        graph.inputs += [*result.inputs, *filter(None, [result.target]), *result.weights]
        graph.outputs.append(value_info(loss, ()))

        for name, gradient in result.gradients.items():
            array = self.forward.weights[name]
            if isinstance(gradient, Rows):
                param = Param(array.shape, "sparse", dtype=array.dtype)
                parts = {"indices": gradient.indices, "values": gradient.values}
            else:
                param, parts = Param(array.shape, dtype=array.dtype), {"values": gradient}
            graph.add(name, param, recorder.tensor(name, array.dtype), parts)

        training = {
            "inputs": [value.name for value in result.inputs],
            "target": result.target.name if result.target else None,
            "frozen": [v.name for v in result.weights if v.name not in result.gradients],
            "loss": loss.name,
        }
        step = graph.finish(loss, training=training)
        # A frozen part of the model may use operators of other domains.
        versions = {opset.domain: opset.version for opset in self.forward.model.opset_import}
        for opset in step.model.opset_import:
            opset.version = versions.get(opset.domain, opset.version)
        return step


def export_train_step(
    model: onnx.ModelProto | str | os.PathLike[str],
    path: str | os.PathLike[str],
    rules: Rules,
    *,
    loss: str,
    frozen: Sequence[str] = (),
    output: str | None = None,
    class_axis: int = -1,
    nonfinite: str = "raise",
    clip_norm: float | None = None,
    clip_value: float | None = None,
    loss_scale: bool = False,
) -> None:
    """Write a portable step to `path`, and its starting weights to `<stem>.weights.safetensors`."""
    options = StepOptions(nonfinite, clip_norm, clip_value, loss_scale)
    objective = Objective(prepare(model, frozen), loss, output, class_axis)
    weights, outline = objective.forward.weights, objective.outline
    groups = assign_groups(
        {name: weights[name].shape for name in outline.gradients}, rules, weights
    )
    step = objective.step_graph(groups, options).model
    weights_path = Path(path).with_name(f"{Path(path).stem}.weights.safetensors")
    with replacing(path, weights_path) as [graph_file, weights_file]:
        graph_file.write(step.SerializeToString())
        write_tensors(weights_file, {v.name: HostBuffer(weights[v.name]) for v in outline.weights})
