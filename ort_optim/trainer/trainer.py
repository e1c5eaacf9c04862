"""Train an ONNX inference model on the ordinary `onnxruntime` package."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ort_optim import arguments
from ort_optim.autodiff import LOSSES, prepare
from ort_optim.devices.buffers import Buffer
from ort_optim.graph.groups import Rules
from ort_optim.ir import edges, nodes
from ort_optim.model import parameters
from ort_optim.runtime.program import Program
from ort_optim.runtime.stepper import Stepper
from ort_optim.runtime.tensors import Arrays
from ort_optim.trainer.data import DataInputs, explaining, target_array
from ort_optim.trainer.step_graph import Objective


class Trainer(Stepper):
    """Runs forward pass, loss, backward pass and update as one graph.

    `model` is an inference model or its path, and is left as it is. Its parameters are trained
    but for those that `frozen` matches; a table that only `Gather` reads is updated sparsely.

    loss: `"mse"`, `"cross_entropy"`, `"bce_with_logits"`, or the name of a scalar output.
    output: the prediction, if the model has several outputs.
    class_axis: where the classes are, for cross entropy.
    trainable: initializers to train although they look like constants.

    `rules` and the other options are those of `Optimizer`.
    """

    def __init__(
        self,
        model: onnx.ModelProto | str | os.PathLike[str],
        rules: Rules,
        *,
        loss: str = "mse",
        frozen: Sequence[str] = (),
        trainable: Sequence[str] = (),
        output: str | None = None,
        class_axis: int = -1,
        **options: Any,
    ) -> None:
        forward = prepare(model, frozen, trainable=trainable)
        graph = forward.model.graph
        nodes.name_all(graph.node)
        self._objective = Objective(forward, loss, output, class_axis)
        outline = self._objective.outline
        super().__init__(
            {name: forward.weights[name] for name in outline.gradients}, rules, **options
        )

        self._fixed = {
            name: self._device.adopt(f"weight {name!r}", array)
            for name, array in forward.weights.items()
            if name not in self._weights
        }
        self._frozen = parameters.matching("frozen", frozen, [*self._fixed, *frozen])
        self._input_names = [value.name for value in forward.inputs]
        self._data = DataInputs(outline.inputs, self._input_names, self._device)
        self._tables = {
            node.name: node.input[0]
            for node in graph.node
            if node.op_type.startswith("Gather") and node.input[0] in forward.weights
        }
        self._outputs = [value.name for value in graph.output]
        others = [name for name in self._outputs if loss in LOSSES or name != loss]
        self._prediction: str = output or (others or self._outputs)[0]
        self._predictors: dict[str, tuple[Program, DataInputs, list[str]]] = {}

    @property
    def params(self) -> Arrays:
        """The trained and the frozen weights by name. Assigning to a name copies into its array."""
        frozen = {name: buffer for name, buffer in self._fixed.items() if name in self._frozen}
        return Arrays("params", self._weights | frozen, self._device, self._lock)

    def step(self, inputs: Mapping[str, Any], target: Any = None) -> float:
        """Train on one batch, and return its loss before the update.

        A step is all or nothing. One that `nonfinite="skip"` leaves out adds to `skipped_steps`.
        """
        declared = self._objective.outline.target
        if declared is None and target is not None:
            raise ValueError("the model computes its own loss, so its labels go in the inputs")
        if declared is not None and target is None:
            raise ValueError(f"the loss {self._objective.loss!r} needs a target")
        with self._lock:
            feeds = self._data.conform(inputs)
            labels = None if declared is None else target_array(declared, target, self._device)
            key = self._capture and tuple(
                a.shape for a in (*feeds.values(), labels) if a is not None
            )
            bound = self._bound(
                key, lambda fused: self._objective.step_graph(self._groups, self._options, fused)
            )
            if labels is not None:
                feeds[bound.contract["training"]["target"]] = labels
            bound.program.feed_batch(feeds)
            with explaining(self._tables):
                return self._run(bound, {})[1]

    def _bind_more(self, program: Program, contract: dict[str, Any]) -> None:
        program.bind_output(contract["training"]["loss"], self._scalars["loss"])
        for name in contract["training"]["frozen"]:
            program.bind_input(name, self._fixed[name])

    def predict(
        self, inputs: Mapping[str, Any], *, output: str | None = None, slow: bool = False
    ) -> np.ndarray:
        """The prediction, or another `output`, from the current weights.

        With `slow=True`, tables under the ensemble rule are read from their slow copies.
        """
        output = output or self._prediction
        arguments.choice("output", output, self._outputs)
        with self._lock:
            if output not in self._predictors:
                self._predictors[output] = self._predictor(output)
            program, data, weight_names = self._predictors[output]
            feeds, weights = data.conform(inputs), self._fixed | self._current(slow)
            for name in weight_names:
                program.bind_input(name, weights[name])
            program.feed_batch(feeds)
            try:
                with self._device.active(), explaining(self._tables):
                    self._device.wait_for(self._written)
                    return program.fetch([output])[0]
            finally:
                program.release()

    def _predictor(self, output: str) -> tuple[Program, DataInputs, list[str]]:
        """A session of just the nodes behind `output`, which may need no labels."""
        forward = self._objective.forward
        body = edges.prune(forward.model.graph.node, [output])
        read = {output, *(name for node in body for name in edges.reads(node))}
        model = onnx.ModelProto()
        model.CopyFrom(forward.model)
        model.graph.CopyFrom(
            onnx.helper.make_graph(
                body,
                "predict",
                [value for value in forward.model.graph.input if value.name in read],
                [value for value in forward.model.graph.output if value.name == output],
            )
        )
        needed = [value for value in forward.inputs if value.name in read]
        data = DataInputs(needed, self._input_names, self._device)
        return self._open(model), data, [name for name in forward.weights if name in read]

    def export(self, path: str | os.PathLike[str], *, slow: bool = False) -> None:
        """Write the inference model with the current weights, past 2 GB into `<path>.data`."""
        with self._lock:
            weights = self._fixed | self._current(slow)
            arrays = {name: buffer.read().reshape(buffer.shape) for name, buffer in weights.items()}
            self._objective.forward.save(path, arrays)

    def _current(self, slow: bool) -> dict[str, Buffer]:
        weights = dict(self._weights)
        if not arguments.flag("slow", slow):
            return weights
        copies = {name: state["slow"] for name, state in self._state.items() if "slow" in state}
        if not copies:
            raise ValueError("slow=True needs a parameter under EnsembleRowwiseAdagrad")
        for name, copy in copies.items():
            if copy.dtype == weights[name].dtype:
                weights[name] = copy
            else:
                weights[name] = self._device.zeros(copy.shape, weights[name].dtype)
                weights[name].convert_from(copy)
        return weights
