"""The graphs that read a batch: a step, a micro-batch, an evaluation and a prediction."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ort_optim.autodiff import Forward, Gradients, Rows
from ort_optim.autodiff.backward import Mode
from ort_optim.autodiff.criteria import ARRAYS
from ort_optim.checkpoint.contents import buffer_key
from ort_optim.graph.build import StepGraph
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Group
from ort_optim.graph.params import GradientKind, Param, with_any_rows
from ort_optim.graph.scaler import adapted
from ort_optim.ir import edges
from ort_optim.model.body import checks_of
from ort_optim.model.randomness import step_key
from ort_optim.model.sizes import on_their_own
from ort_optim.model.storage import declaration
from ort_optim.program.accumulation import Accumulator
from ort_optim.program.graphs import (
    GraphBuilder,
    KeyedGraph,
    data_key,
    keyed_step,
    match_opsets,
    tensor_key,
)
from ort_optim.program.objective import Objective
from ort_optim.recorder import Recorder, Tensor, value_info
from ort_optim.schedules import Schedule

_SEED_STRIDE = 0x9E3779B9  # Between the seeds of a step's micro-batches.


@dataclass(frozen=True)
class Program:
    """Builds the graphs that train a model, for one kind of host.

    Attributes:
        fused: The operators that the host has kernels for.
        compact: The tables of which a graph gets only some rows. `held/NAME` says which.
        stack: Whether to join small parameters, which suits a CPU without kernels.
    """

    objective: Objective
    groups: Sequence[Group]
    options: StepOptions
    fused: Collection[str] = ()
    compact: Collection[str] = ()
    stack: bool = False

    @cached_property
    def trained(self) -> set[str]:
        return {name for group in self.groups for name in group.names}

    def step(self) -> KeyedGraph:
        """Forward pass, loss, backward pass and update. It writes the weights and the state."""
        forward = self.objective.forward
        recorder = Recorder(value.name for value in forward.model.graph.input)
        graph, weights = StepGraph(recorder, self.groups, self.options, self.fused), forward.weights
        loss = recorder.fresh("loss", np.float32)
        result = self.objective.record(
            recorder,
            scale=graph.scalars.get("loss_scale"),
            random_key=lambda: step_key(graph.seed(), graph.scalars["step"]),
            fused=self.fused,
        )
        recorder.node("Identity", [result.loss], [loss])
        graph.inputs += result.graph_inputs
        graph.readings.append(value_info(loss, ()))
        for name, gradient in result.gradients.items():
            param, parts = _described(weights[name], gradient)
            within = gradient.within if isinstance(gradient, Rows) else None
            if name in forward.training.outside:
                param = with_any_rows(name, param)
            graph.add(name, param, recorder.tensor(name, weights[name].dtype), parts, within)

        keys = {value.name: data_key(value.name) for value in result.graph_inputs}
        keys |= {value.name: tensor_key(value.name, self.trained) for value in result.weights}
        keys[loss.name], written = "loss", result.gradients.keys() | result.statistics.keys()
        training: dict[str, Any] = {
            "inputs": [value.name for value in result.inputs],
            "target": result.target.name if result.target else None,
            "frozen": [value.name for value in result.weights if value.name not in written],
            "loss": loss.name,
        }
        if (each := self._each_loss(result)) is not None:
            graph.readings.append(value_info(each, [len(result.losses)]))
            keys[each.name] = "losses"
            training["losses"] = {"output": each.name, "names": list(result.losses)}
        for name, new in result.statistics.items():
            output = graph.assign(recorder.tensor(name, new.dtype), new, weights[name].shape)
            training.setdefault("statistics", []).append({"input": name, "output": output.name})
        for flag, check in result.checks:
            graph.refuse_if(flag)
            training.setdefault("refusals", []).append(check.message)
        model = graph.finish(loss, self.stack, training=training)
        model.graph.value_info.extend(result.declared)
        match_opsets(model, forward.model)
        step = keyed_step(model, keys, [check for _, check in result.checks])
        return replace(step, tf32=forward.training.precision != "float32")

    def accumulate(self, carry: bool = True, terms: bool = False) -> KeyedGraph:
        """Add a micro-batch's gradients to the pending ones, or without `carry` to nothing."""
        builder, recorded, scale = self._recorded("terms", terms)
        sums = Accumulator(builder, self.objective.forward, self.compact, scale, carry)
        sums.add(recorded)
        names = [name for name in self.objective.forward.trainable if name in self.trained]
        status = sums.status(recorded, names) if self.options.finite else None
        if status is not None and self.options.adaptive:
            scaler = builder.input("scaler", np.float32, [2])
            builder.output("scaler", adapted(scaler, status, recorded.loss, is_a_step=False))
        return replace(builder.finish(recorded.checks, names, status), terms=tuple(recorded.terms))

    def gradients(self) -> KeyedGraph:
        """The graph for the total loss's gradients: unchecked, and pending as a single term."""
        builder, recorded, scale = self._recorded("total", False)
        Accumulator(builder, self.objective.forward, self.compact, scale, False).add(recorded)
        return builder.finish(recorded.checks)

    def evaluate(self, terms: bool = True) -> KeyedGraph:
        """The loss in evaluation mode."""
        builder, recorded, _ = self._recorded("evaluation", terms)
        return builder.finish(recorded.checks)

    def score(self) -> KeyedGraph:
        """`evaluate`, with output I of each loss N as `prediction/N/I`, and likewise `items`."""
        builder, recorded, _ = self._recorded("evaluation", True, predicting=True)
        for number, outputs in enumerate(recorded.predictions):
            criterion, kinds = self.objective.criteria[number], self.objective.forward.inputs
            for index, x in enumerate(outputs):
                builder.output(f"prediction/{number}/{index}", x)
            for value in kinds if criterion.kind == "in_batch_softmax" else ():
                if value.name in criterion.reads:
                    ids = builder.recorder.tensor(value.name, declaration(value)[0])
                    builder.output(f"prediction/{number}/items", ids.op("Reshape", [-1]))
        return builder.finish(recorded.checks)

    def outputs(self, training: bool) -> KeyedGraph:
        """Just output I of each loss N on arrays, as `prediction/N/I`. Dropout is the step's."""
        builder, recorded, _ = self._recorded("total" if training else "evaluation", False, True)
        builder.forget_outputs()
        for number, criterion in enumerate(self.objective.criteria):
            for index, x in enumerate(
                recorded.predictions[number] if criterion.kind == ARRAYS else ()
            ):
                builder.output(f"prediction/{number}/{index}", x)
        return builder.finish(recorded.checks)

    def _recorded(
        self, mode: Mode, terms: bool, predicting: bool = False
    ) -> tuple[GraphBuilder, Gradients, Tensor | None]:
        """A graph so far as the losses and the new statistics, and the loss scale that it used.

        With `terms`, it gives what pools the losses of several batches: for each term of the
        loss numbered N, `terms/N/NAME/value`, and `terms/N/NAME/count` if it is a mean.
        """
        builder = GraphBuilder(self.objective.forward, self.trained, self.fused)

        def random_key() -> Tensor:
            seed, batches, step = (builder.input(k, np.int64) for k in ("seed", "batches", "step"))
            return step_key((seed + batches * _SEED_STRIDE) % 2**32, step)

        scale = builder.input("loss_scale", np.float32) if self.options.loss_scale else None
        recorded = self.objective.record(
            builder.recorder, mode, scale=scale, random_key=random_key, fused=self.fused,
            predicting=predicting,
        )  # fmt: skip
        builder.may_read(recorded.graph_inputs)
        builder.declared += recorded.declared
        builder.output("loss", recorded.loss)
        if (each := self._each_loss(recorded)) is not None:
            builder.output("losses", each)
        for name, new in recorded.statistics.items():
            builder.output(buffer_key(name), new)
        for (number, name), term in recorded.loss_terms.items() if terms else ():
            builder.output(f"terms/{number}/{name}/value", term.value)
            if term.count is not None:
                builder.output(f"terms/{number}/{name}/count", term.count)
        return builder, recorded, scale

    def _each_loss(self, recorded: Gradients) -> Tensor | None:
        """The losses as a vector, unless the total says as much."""
        if [criterion.options.weight for criterion in self.objective.criteria] == [1]:
            return None
        recorder = recorded.loss.recorder
        each, values = recorder.fresh("losses", np.float32), recorded.losses.values()
        recorder.node("Concat", [value.op("Reshape", [1]) for value in values], [each], axis=0)
        return each


def _described(weights: np.ndarray, g: Tensor | Rows) -> tuple[Param, dict[str, Tensor]]:
    """A parameter with that gradient, and the gradient's parts by role."""
    if isinstance(g, Tensor):
        return Param(weights.shape, dtype=weights.dtype), {"values": g}
    parts = {"indices": g.indices, "values": g.values}
    if g.pooled:
        parts |= {"offsets": g.pooled.offsets, "values": g.pooled.values}
        parts |= {} if g.pooled.weights is None else {"weights": g.pooled.weights}
    kind: GradientKind = "pooled" if g.pooled else "sparse"
    options = {"weighted": "weights" in parts, "padding_idx": g.padding_idx, "dtype": weights.dtype}
    return Param(weights.shape, kind, **dict[str, Any](options)), parts


def predict(forward: Forward, trained: Container[str], outputs: Mapping[str, str]) -> KeyedGraph:
    """The model's `outputs`, which are given by their keys. It needs no loss and no labels."""
    found_from = forward.training.found_from
    if alone := on_their_own(forward.model, list(outputs.values()), forward.inputs, found_from):
        forward = replace(forward, model=alone)
    builder, graph = GraphBuilder(forward, trained), forward.model.graph
    builder.include_model()
    kinds = {value.name: value.type for value in graph.output}
    for key, name in outputs.items():
        kind = type(kinds[name])()
        kind.CopyFrom(kinds[name])
        if kind.HasField("tensor_type"):  # ORT would hold a result to sizes that may be stale.
            kind.tensor_type.ClearField("shape")
        builder.output(key, builder.recorder.tensor(name, np.float32), kind)
    checks = checks_of(forward.checks, edges.prune(graph.node, outputs.values()))
    return builder.finish([(builder.recorder.tensor(c.flag, np.bool_), c) for c in checks])


def shapes_of(forward: Forward, trained: Container[str], names: Sequence[str]) -> KeyedGraph:
    """The shapes of some of the model's values, under their names."""
    builder = GraphBuilder(forward, trained)
    builder.include_model()
    for name in names:
        builder.output(name, builder.recorder.tensor(name, np.float32).op("Shape"))
    return builder.finish()


def schedule(groups: Sequence[Group], rates: Sequence[object]) -> KeyedGraph | None:
    """From a step's number to what the built-in schedules give it, and whether it sweeps."""
    builder, results = GraphBuilder(), dict[str, Any]()
    step = builder.input("step", np.int64)
    for number, (group, rate) in enumerate(zip(groups, rates, strict=True)):
        curves = rate.record(step) if isinstance(rate, Schedule) else {}
        if (due := group.rule.sweep_due(step)) is not None:
            curves["sweep"] = due.cast(np.float32)
        results |= {f"{role}/{number}": curve for role, curve in curves.items()}
    for key, curve in results.items():
        builder.output(key, curve)
    return builder.finish() if results else None
