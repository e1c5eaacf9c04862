"""Train an ONNX inference model on the ordinary `onnxruntime` package."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ort_optim import arguments
from ort_optim.autodiff import LOSSES, prepare
from ort_optim.devices.buffers import Buffer
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Rules
from ort_optim.ir import nodes
from ort_optim.model.writing import Streamed
from ort_optim.runtime.arrays import Arrays
from ort_optim.runtime.controls import Controls
from ort_optim.runtime.selection import choose_library, open_device
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.steps import BoundStep, current_step, open_step
from ort_optim.runtime.store import Store
from ort_optim.trainer.data import DataInputs, explaining, target_array
from ort_optim.trainer.predictions import Predictions
from ort_optim.trainer.step_graph import Objective


class Trainer(Controls):
    """Runs forward pass, loss, backward pass and update as one graph.

    `model` is an inference model or its path, and is left as it is. `rules` is one rule, or a
    mapping from name patterns to rules where the first match wins. A table that only `Gather`
    reads is updated sparsely.

    loss: `"mse"`, `"cross_entropy"`, `"bce_with_logits"`, or the name of a scalar output.
    frozen: names or globs of initializers not to train.
    trainable: initializers to train although they look like constants.
    output: the prediction, if the model has several outputs.
    class_axis: where the classes are, for cross entropy.
    device: `"cpu"`, `"cuda"` or `"cuda:N"`.
    kernels: `"fused"`, `"portable"`, or `"auto"`, which warns if it must take the latter.
    threads: how many work on a step; by default, one a core.
    nonfinite: what a NaN or infinite loss, gradient or rate does: `"raise"`, `"skip"` or `"allow"`.
    clip_norm, clip_value: limits on the global norm, and on each element, of the gradients.
    loss_scale: what gradients are multiplied by in the backward pass, and divided by after it.
    seed: for stochastic rounding.
    cuda_graph: capture the step once for each set of shapes, and replay it.
    state: arrays to use in place of fresh state, as `{"items": {"sum": array}}`.
    """

    _FIXED = (*Controls._FIXED, "loss", "frozen", "trainable", "output", "class_axis")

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
        device: str = "cpu",
        kernels: str = "auto",
        threads: int | None = None,
        nonfinite: str = "raise",
        clip_norm: float | None = None,
        clip_value: float | None = None,
        loss_scale: float | None = None,
        seed: int = 0,
        cuda_graph: bool = False,
        state: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        options, opened = StepOptions(nonfinite, clip_norm, clip_value), open_device(device)
        forward = prepare(model, frozen, trainable=trainable)
        graph = forward.model.graph
        nodes.name_all(graph.node)
        self._objective = Objective(forward, loss, output, class_axis)
        outline = self._objective.outline
        params = {name: forward.weights[name] for name in outline.gradients}
        self._fixed = {
            name: opened.adopt(f"weight {name!r}", array)
            for name, array in forward.weights.items()
            if name not in params
        }
        store = Store(
            params, rules, opened, options,
            seed=seed, loss_scale=loss_scale, state=state, frozen=self._fixed,
        )  # fmt: skip
        library = choose_library(kernels, opened, store.groups)
        self._store, self._sessions = store, Sessions(opened, library, threads, cuda_graph)

        self._data = DataInputs(outline.inputs, [value.name for value in forward.inputs], opened)
        self._tables = {
            node.name: node.input[0]
            for node in graph.node
            if node.op_type.startswith("Gather") and node.input[0] in forward.weights
        }
        self._outputs = [value.name for value in graph.output]
        others = [name for name in self._outputs if loss in LOSSES or name != loss]
        self._prediction: str = output or (others or self._outputs)[0]
        self._predictions = Predictions(forward, self._sessions)

    @property
    def params(self) -> Arrays:
        """The trained and the frozen weights by name. Assigning to a name copies into its array."""
        named = self._objective.forward.frozen
        frozen = {name: buffer for name, buffer in self._fixed.items() if name in named}
        return Arrays("params", ChainMap(frozen, self._store.tensors.weights), self._store)

    def step(self, inputs: Mapping[str, Any], target: Any = None) -> float:
        """Train on one batch, and return its loss before the update.

        A step is all or nothing. One that `nonfinite="skip"` leaves out adds to `skipped_steps`.
        """
        store, declared = self._store, self._objective.outline.target
        if declared is None and target is not None:
            raise ValueError("the model computes its own loss, so its labels go in the inputs")
        if declared is not None and target is None:
            raise ValueError(f"the loss {self._objective.loss!r} needs a target")
        with store.lock, store.writing():
            feeds = self._data.conform(inputs)
            labels = None if declared is None else target_array(declared, target, store.device)
            key = self._sessions.capture and tuple(
                a.shape for a in (*feeds.values(), labels) if a is not None
            )
            bound = current_step(store, self._sessions, key) or self._open_step(key)
            if labels is not None:
                feeds[bound.contract["training"]["target"]] = labels
            bound.program.feed_batch(feeds)
            with explaining(self._tables):
                return bound.run({})[1]

    def _open_step(self, key: Any) -> BoundStep:
        def build(options: StepOptions) -> onnx.ModelProto:
            groups, fused = self._store.groups, self._sessions.fused
            return self._objective.step_graph(groups, options, fused).model

        return open_step(self._store, self._sessions, key, build, pool=True, frozen=self._fixed)

    def predict(
        self, inputs: Mapping[str, Any], *, output: str | None = None, slow: bool = False
    ) -> np.ndarray:
        """The prediction, or another `output`, from the current weights.

        With `slow=True`, tables under the ensemble rule are read from their slow copies.
        """
        store, output = self._store, output or self._prediction
        arguments.choice("output", output, self._outputs)
        with store.lock, store.reading(), explaining(self._tables):
            weights = self._current(slow)
            for name, buffer in weights.items():
                if buffer.dtype != (dtype := self._objective.forward.weights[name].dtype):
                    weights[name] = store.device.zeros(buffer.shape, dtype)
                    weights[name].convert_from(buffer)
            return self._predictions.run(output, inputs, weights)

    def export(self, path: str | os.PathLike[str], *, slow: bool = False) -> None:
        """Write the inference model with the current weights, past 2 GB into `<path>.data`."""
        forward = self._objective.forward

        def streamed(buffer: Buffer, dtype: np.dtype) -> Streamed:
            pieces = (buffer.read(*part).astype(dtype, copy=False) for part in buffer.chunks())
            return Streamed(buffer.shape, dtype, pieces)

        with self._store.lock, self._store.reading():
            weights = self._current(slow).items()
            forward.save(path, {n: streamed(b, forward.weights[n].dtype) for n, b in weights})

    def _current(self, slow: bool) -> dict[str, Buffer]:
        """Every weight of the model. A slow copy may be of another type than its table."""
        tensors = self._store.tensors
        if not arguments.flag("slow", slow):
            return self._fixed | tensors.weights
        copies = {name: state["slow"] for name, state in tensors.state.items() if "slow" in state}
        if not copies:
            raise ValueError("slow=True needs a parameter under EnsembleRowwiseAdagrad")
        return self._fixed | tensors.weights | copies
