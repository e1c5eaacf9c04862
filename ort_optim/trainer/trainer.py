"""Train an ONNX inference model on the ordinary `onnxruntime` package."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import onnx

from ort_optim import arguments
from ort_optim.autodiff import LOSSES, Forward
from ort_optim.autodiff.forward import prepared
from ort_optim.checkpoint.contents import Others
from ort_optim.devices.buffers import Buffer
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Rules
from ort_optim.model import modes
from ort_optim.model.roles import Choices
from ort_optim.model.writing import Streamed
from ort_optim.notices import FirstOnly
from ort_optim.runtime.arrays import Arrays
from ort_optim.runtime.controls import Controls
from ort_optim.runtime.selection import choose_library, open_device
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.steps import BoundStep, current_step, open_step
from ort_optim.runtime.store import Store
from ort_optim.trainer import summary
from ort_optim.trainer.data import explaining, target_array
from ort_optim.trainer.plans import Plan, Plans
from ort_optim.trainer.predictions import Predictions
from ort_optim.trainer.step_graph import Objective


class Trainer(Controls):
    """Runs forward pass, loss, backward pass and update as one graph.

    `model` is an inference model or its path, and is left as it is. `rules` is one rule, or a
    mapping from name patterns to rules where the first match wins. A table that only `Gather`
    reads is updated sparsely.

    loss: `"mse"`, `"cross_entropy"`, `"bce_with_logits"`, or the name of a scalar output.
    frozen: names or globs of initializers not to train.
    trainable: initializers or `Constant` nodes to train although they look like constants.
    train_only: train none but these; `frozen` still subtracts.
    untie: initializers of which each reader gets a copy of its own.
    dense: tables to give a dense gradient, so that decay and momentum reach every row.
    batch_norm: `"train"` or `"frozen"`; by default, each node's `training_mode` decides.
    negative_ids: they count from a table's end: `"warn"` once, `"wrap"` in silence, or `"raise"`.
    output: the prediction, if the model has several outputs.
    class_axis: where the classes are, for cross entropy.
    device: `"cpu"`, `"cuda"` or `"cuda:N"`.
    kernels: `"fused"`, `"portable"`, or `"auto"`, which warns if it must take the latter.
    threads: how many work on a step; by default, one a core.
    nonfinite: what a NaN or infinite loss, gradient or rate does: `"raise"`, `"skip"` or `"allow"`.
    clip_norm, clip_value: limits on the global norm, and on each element, of the gradients.
    loss_scale: what gradients are multiplied by in the backward pass, and divided by after it.
    seed: for dropout and stochastic rounding.
    cuda_graph: capture the step once for each set of shapes, and replay it.
    state: arrays to use in place of fresh state, as `{"items": {"sum": array}}`.
    """

    _FIXED = (*Controls._FIXED, *(f.name for f in fields(Choices)), "loss", "output", "class_axis")

    def __init__(
        self,
        model: onnx.ModelProto | str | os.PathLike[str],
        rules: Rules,
        *,
        loss: str = "mse",
        frozen: Sequence[str] = (),
        trainable: Sequence[str] = (),
        train_only: Sequence[str] | None = None,
        untie: Sequence[str] = (),
        dense: Sequence[str] = (),
        batch_norm: str | None = None,
        negative_ids: str = "warn",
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
        choices = Choices(
            frozen=frozen, trainable=trainable, train_only=train_only, untie=untie, dense=dense,
            batch_norm=batch_norm, negative_ids=negative_ids,
        )  # fmt: skip
        self._forward = forward = prepared(model, choices, loadable=True)
        self._plans = Plans(Objective(forward, loss, output, class_axis), opened)
        params = {name: forward.weights[name] for name in self._plans.trained}
        self._fixed = {
            name: opened.adopt(f"weight {name!r}", array)
            for name, array in forward.weights.items()
            if name not in params
        }
        store = Store(
            params, rules, opened, options,
            seed=seed, loss_scale=loss_scale, state=state, others=_others(forward, self._fixed),
        )  # fmt: skip
        library = choose_library(kernels, opened, store.groups)
        self._store, self._sessions = store, Sessions(opened, library, threads, cuda_graph)

        self._tables = {
            node.name: node.input[0]
            for node in (*forward.model.graph.node, *forward.training.graph.node)
            if node.op_type.startswith("Gather") and node.input[0] in forward.weights
        } | {f"the bags of {bag.table}": bag.table for bag in forward.training.bags.values()}
        self._outputs = [value.name for value in forward.model.graph.output]
        others = [name for name in self._outputs if name != loss]
        self._prediction = self._plans.output if loss in LOSSES else (others or self._outputs)[0]
        self._notify = FirstOnly()
        self._predictions = Predictions(forward, self._sessions, self._notify)

    @property
    def params(self) -> Arrays:
        """The trained and the frozen weights, and any statistics that move, by name.

        Assigning to a name copies into its array.
        """
        shown = self._forward.roles.frozen.keys() | self._store.others.saved
        shown |= self._forward.roles.once_trained
        fixed = {name: buffer for name, buffer in self._fixed.items() if name in shown}
        return Arrays("params", ChainMap(fixed, self._store.tensors.weights), self._store)

    def summary(self) -> str:
        """What trains, under which rule and with which gradient; what does not, and why; memory."""
        store, plan = self._store, self._plans.latest
        kinds = dict.fromkeys(store.shapes, "sparse or dense, as the first batch will show")
        if plan is not None:
            kinds = summary.gradient_kinds(plan.objective.outline)
        rules = {
            name: f"{type(group.rule).__name__} ({group.pattern})"
            for group in store.groups
            for name in group.names
        }
        state = sum(b.nbytes for slots in store.tensors.state.values() for b in slots.values())
        text = summary.lines(summary.tensor_roles(self._forward, kinds), rules, state)
        return summary.Summary("\n".join(text).strip())

    def step(self, inputs: Mapping[str, Any], target: Any = None) -> float:
        """Train on one batch, and return its loss before the update.

        A step is all or nothing. One that `nonfinite="skip"` leaves out adds to `skipped_steps`.
        """
        store = self._store
        with store.lock, store.writing():
            plan = self._plans.for_batch(inputs, self._ranks)
            declared = plan.objective.outline.target
            if declared is None and target is not None:
                raise ValueError("the model computes its own loss, so its labels go in the inputs")
            if declared is not None and target is None:
                raise ValueError(f"the loss {plan.objective.loss!r} needs a target")
            feeds = plan.data.conform(inputs)
            labels = None if declared is None else target_array(declared, target, store.device)
            key: Hashable = plan.key
            if self._sessions.capture:
                key = key, *(a.shape for a in (*feeds.values(), labels) if a is not None)
            bound = current_step(store, self._sessions, key) or self._open_step(key, plan)
            training = bound.contract["training"]
            if labels is not None:
                feeds[training["target"]] = labels
            bound.program.feed_batch(feeds)
            with explaining(self._tables):
                loss = bound.run({})[1]
            if notice := int(store.scalars.notice):
                self._notify(training["notice"]["messages"][notice - 1])
            return loss

    def _ranks(
        self, output: str, names: Sequence[str], inputs: Mapping[str, Any]
    ) -> dict[str, int]:
        self._store.tensors.ready()
        with explaining(self._tables):
            return self._predictions.ranks(output, names, inputs, self._current(slow=False))

    def _open_step(self, key: Hashable, plan: Plan) -> BoundStep:
        def build(options: StepOptions) -> onnx.ModelProto:
            groups, fused = self._store.groups, self._sessions.fused
            return plan.objective.step_graph(groups, options, fused, self._sessions.stack).model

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
                if buffer.dtype != (dtype := self._forward.weights[name].dtype):
                    weights[name] = store.device.zeros(buffer.shape, dtype)
                    weights[name].convert_from(buffer)
            return self._predictions.run(output, inputs, weights)

    def export(self, path: str | os.PathLike[str], *, slow: bool = False) -> None:
        """Write the evaluation model with the current weights, past 2 GB into `<path>.data`."""
        forward = self._forward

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


def _others(forward: Forward, fixed: Mapping[str, Buffer]) -> Others:
    roles, layers = forward.roles, modes.normalizations(forward.model.graph.node)
    loadable = {name for node in layers for name in node.input[3:]} | roles.once_trained
    saved = forward.training.statistics.keys() & fixed.keys()
    return Others(fixed, saved, loadable & fixed.keys(), roles.once_trained, roles.added)
