"""Assemble an optimizer step: check the gradients, decide, and update."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from ort_optim.graph import checks, stacking, step_operator
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.contract import STATUS_BASE, Cause, describe_rate, write_contract
from ort_optim.graph.functions import Functions
from ort_optim.graph.groups import Group, Rules, assign_groups
from ort_optim.graph.params import Param
from ort_optim.graph.scaler import adapted
from ort_optim.graph.step_operator import Parameter
from ort_optim.graph.update import WEIGHTS, update
from ort_optim.ir import edges
from ort_optim.recorder import Recorder, Shape, Tensor, element_type, make_model, value_info
from ort_optim.rules.operators import operator_name


def build_graph(
    params: Mapping[str, Param],
    rules: Rules,
    *,
    nonfinite: str = "raise",
    clip_norm: float | None = None,
    clip_value: float | None = None,
    loss_scale: bool = False,
) -> onnx.ModelProto:
    """An optimizer step as a model of standard operators, with no weights inside.

    `rules` is one rule, or a mapping from name patterns to rules where the first match wins.
    `nonfinite="allow"` leaves out the check for NaN and infinity; with the other values such a
    step changes nothing and gives a non-zero `status`. `loss_scale=True` adds an input by which
    gradients are divided. The inputs, outputs and metadata are described in `docs/graphs.md`.
    """
    if not isinstance(params, Mapping):
        raise TypeError(f"params must map names to Param objects, got {type(params).__name__}")
    for name, param in params.items():
        if not isinstance(param, Param):
            raise TypeError(f"parameter {name!r} needs a Param(shape), got {type(param).__name__}")
    groups = assign_groups({name: param.shape for name, param in params.items()}, rules)
    options = StepOptions(nonfinite, clip_norm, clip_value, loss_scale)
    return optimizer_step(params, groups, options)


def optimizer_step(
    params: Mapping[str, Param],
    groups: Sequence[Group],
    options: StepOptions,
    fused: Collection[str] = (),
    stack: bool = False,
) -> onnx.ModelProto:
    """A step whose gradients are inputs. `params` may leave out members of `groups`."""
    graph = StepGraph(Recorder(), groups, options, fused)
    weights = {name: graph.input(name, param.dtype, param.shape) for name, param in params.items()}
    for name, param in params.items():
        graph.add(name, param, weights[name])
    return graph.finish(stack=stack)


class StepGraph:
    """Records a step after whatever `recorder` holds already: `add` each parameter, then `finish`.

    Every name is claimed from the recorder, so one that is taken gets a suffix; the contract
    maps each role to the name that it got.
    """

    def __init__(
        self,
        recorder: Recorder,
        groups: Sequence[Group],
        options: StepOptions,
        fused: Collection[str] = (),
    ) -> None:
        self.recorder = recorder
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.readings: list[onnx.ValueInfoProto] = []  # Further outputs, such as the loss.
        self._groups, self._options = groups, options
        self._group_of = {name: i for i, group in enumerate(groups) for name in group.names}
        self._functions = Functions(fused)
        self._parameters: dict[str, Parameter] = {}
        self._assignments: list[tuple[Tensor, Tensor, Tensor, Shape]] = []
        self._refusals: list[Tensor] = []
        self._given_reports: list[Tensor] = []

        self._rates: list[dict[str, Tensor]] = []
        for index, group in enumerate(groups):
            suffix = f".{index}" if len(groups) > 1 else ""
            roles = ["learning_rate", "momentum"][: 1 + (group.rule.initial_momentum() is not None)]
            self._rates.append({role: self.input(role + suffix, np.float32, ()) for role in roles})
            if group.overridden:
                self._rates[-1]["overrides"] = self.input(f"overrides{suffix}", np.float32, (2,))
        self.scalars = {"step": self.input("step", np.int64, ())}
        if options.loss_scale:
            self.scalars["loss_scale"] = self.input("loss_scale", np.float32, ())
        if options.adaptive:
            self.scalars["scaler"] = self.input("scaler", np.float32, (2,))
        self._status = recorder.fresh("status", np.int64)

    def input(self, name: str, dtype: DTypeLike, shape: Shape) -> Tensor:
        tensor = self.recorder.fresh(name, dtype)
        self.inputs.append(value_info(tensor, shape))
        return tensor

    def seed(self) -> Tensor:
        """The input of that name, which a graph has only if it is used."""
        if "seed" not in self.scalars:
            self.scalars["seed"] = self.input("seed", np.int64, ())
        return self.scalars["seed"]

    def assign(self, old: Tensor, new: Tensor, shape: Shape) -> Tensor:
        """Replace the input `old` if the step is applied, and return the output that does.

        `new` must be computed from `old`. If it is not finite, that counts as the loss's fault.
        """
        output = self._output(f"{old.name}.new", old.dtype, shape)
        self._assignments.append((old, new.cast(np.float32), output, shape))
        return output

    def refuse_if(self, flag: Tensor) -> None:
        """Refuse the step. Its number follows the parameters, the loss and earlier flags."""
        self._refusals.append(flag)

    def report_input(self) -> Tensor:
        """An input for a report on gradients that lie elsewhere, which count in the decision.

        The graph then has one more reading: the factor for every gradient.
        """
        self._given_reports.append(self.input("report", np.float32, [2]))
        return self._given_reports[-1]

    def add(
        self,
        name: str,
        param: Param,
        weights: Tensor,
        gradient: dict[str, Tensor] | None = None,
        within: tuple[Tensor, int] | None = None,
    ) -> None:
        """Update `weights`, an input of the graph.

        `gradient` maps `values`, and `indices`, `offsets` and `weights` where they apply, to
        tensors already recorded. Without it they become inputs. The values of a table's gradient
        may also lie `within` a wider matrix, from that column on.
        """
        group = self._group_of[name]
        rule = self._groups[group].rule
        if param.needs_seed(rule):
            self.seed()
        in_step = all(map(self._functions.is_fused, (step_operator.STEP, operator_name(rule))))
        tensors, outputs = {WEIGHTS: weights}, {}
        if not in_step:
            outputs[WEIGHTS] = self._output(f"{name}.new", param.dtype, param.shape)
        for slot in rule.slots():
            stem, shape = f"{name}.{slot.name}", param.slot_shape(slot)
            tensors[slot.name] = self.input(stem, slot.dtype, shape)
            if not in_step:
                outputs[slot.name] = self._output(f"{stem}.new", slot.dtype, shape)
        is_lent = in_step and self._functions.is_fused(step_operator.ON_THE_HOST)
        given, column = gradient or ({} if is_lent else self._gradient_inputs(name, param)), None
        if in_step and within:
            given, column = given | {"values": within[0]}, within[1]
        self._parameters[name] = Parameter(
            param, group, tensors, outputs, given, not gradient, column
        )

    def _output(self, name: str, dtype: DTypeLike, shape: Shape) -> Tensor:
        tensor = self.recorder.fresh(name, dtype)
        self.outputs.append(value_info(tensor, shape))
        return tensor

    def _gradient_inputs(self, name: str, param: Param) -> dict[str, Tensor]:
        stem = f"{name}.grad"
        if param.gradient == "dense":
            return {"values": self.input(stem, np.float32, param.shape)}
        entries = f"{name}.entries"
        leading = {"sparse": entries, "pooled": f"{name}.bags", "rows": param.shape[0]}
        gradient = {"indices": self.input(f"{stem}.indices", np.int64, [entries])}
        if param.gradient == "pooled":
            gradient["offsets"] = self.input(f"{stem}.offsets", np.int64, [f"{name}.offsets"])
        shape = [leading[param.gradient], *param.shape[1:]]
        gradient["values"] = self.input(f"{stem}.values", np.float32, shape)
        if param.weighted:
            gradient["weights"] = self.input(f"{stem}.weights", np.float32, [entries])
        return gradient

    def finish(
        self, loss: Tensor | None = None, stack: bool = False, **contract: Any
    ) -> onnx.ModelProto:
        """Record what follows the gradients. `contract` adds entries to the metadata.

        With a `loss`, no weight is written until that and every gradient are computed, and a
        loss that is not finite refuses the step as if it were one more parameter's gradient.
        With `stack`, small parameters are joined, which only suits a session without kernels.
        """
        loss_scale = self._scalar(self.scalars, "loss_scale", np.float32(1))
        rules, parameters = [group.rule for group in self._groups], self._parameters
        stacks = stacking.stacks(list(parameters.values()), rules) if stack else []
        reports, gradients = self._check(loss, loss_scale, {n for s in stacks for n in s.members})
        reports += [report for s in stacks for report in s.reports(loss_scale, self._options)]
        # ORT cannot infer the output types of a fused operator, so every one is declared.
        between = [
            *reports,
            *(x for own in gradients.values() if "rows" in own for x in own.values()),
        ]
        reports += self._given_reports

        step = self.scalars["step"]
        rates = [
            (rate["learning_rate"], self._scalar(rate, "momentum", np.float32(0)))
            for rate in self._rates
        ]
        workspaces: list[Tensor] = []
        if self._functions.is_fused(step_operator.STEP):
            ticket = loss_scale
            if arrays := step_operator.lent(self._parameters):
                ticket = self.input("ticket", np.int64, ())
                contract["lent"] = {"input": ticket.name, "arrays": arrays}
            scalars = [step, loss_scale, self._scalar(self.scalars, "seed", np.int64(0))]
            scale, *workspaces = step_operator.step(
                self._status, [*scalars, *chain(*rates)], rules,
                [rate.get("overrides") for rate in self._rates],
                reports, ticket, self._parameters, self._options,
            )  # fmt: skip
        else:
            scale = checks.gate(
                self._functions, self._status, step, loss_scale, rates, reports, self._options
            )
        if self._given_reports:
            self.readings.append(value_info(scale.op("Identity"), ()))
        for name, gradient in gradients.items():
            self._update(name, parameters[name], gradient, rates, scale)
        for s in stacks:
            self._update("", s.joined, {"grad": s.joined.gradient["values"]}, rates, scale)
            s.split()
        self._assign()
        if self._options.adaptive:
            scaler = adapted(self.scalars["scaler"], self._status, loss)
            self.outputs.append(value_info(scaler, (2,)))
            contract["scaler"] = scaler.name

        outputs = [*self.readings, *self.outputs, value_info(self._status, ())]
        declared = [value_info(x, None) for x in (*between, scale, *workspaces)]
        body = edges.prune(self.recorder.nodes, [value.name for value in outputs])
        graph = helper.make_graph(body, "step", self.inputs, outputs, value_info=declared)
        model = make_model(graph, self._functions.protos)
        write_contract(model, {**self._contract(), **contract})
        return model

    def _update(
        self,
        name: str,
        p: Parameter,
        gradient: Mapping[str, Tensor],
        rates: Sequence[tuple[Tensor, Tensor]],
        scale: Tensor,
    ) -> None:
        scalars = {
            "status": self._status,
            "learning_rate": rates[p.group][0],
            "momentum": rates[p.group][1],
            "step": self.scalars["step"],
            "scale": scale,
            "seed": self._scalar(self.scalars, "seed", np.int64(0)),
        }
        if "overrides" in self._rates[p.group]:
            scalars["overrides"] = self._rates[p.group]["overrides"]
        rule, outputs = self._groups[p.group].rule, list(p.outputs.values())
        update(
            self._functions, name, p.param, rule, self._options,
            scalars, p.tensors, gradient, outputs,
        )  # fmt: skip

    def _assign(self) -> None:
        for old, new, output, _ in self._assignments:
            choice = [self._status.equals(0), new, old.cast(np.float32)]
            if old.dtype == np.float32:
                self.recorder.node("Where", choice, [output])
            else:
                chosen = self.recorder.op("Where", *choice)
                self.recorder.node("Cast", [chosen], [output], to=element_type(old.dtype))

    def _check(
        self, loss: Tensor | None, loss_scale: Tensor, stacked: Collection[int]
    ) -> tuple[list[Tensor], dict[str, dict[str, Tensor]]]:
        """The reports, and each parameter's gradient as its update takes it."""
        functions, options = self._functions, self._options
        numbers = {name: number for number, name in enumerate(self._parameters)}
        reports, gradients = [], {}
        for (apart, dense), items in groupby(
            self._parameters.items(),
            lambda item: (
                item[1].outputs and numbers[item[0]] not in stacked,
                item[1].param.gradient == "dense",
            ),
        ):
            run = dict(items)
            if not apart:
                continue
            if not dense:
                for name, p in run.items():
                    report, gradients[name] = checks.coalesce_gradient(
                        functions,
                        numbers[name],
                        p.tensors[WEIGHTS],
                        p.gradient,
                        loss_scale,
                        p.param,
                        options,
                    )
                    reports.append(report)
                continue
            gradients |= {name: {"grad": p.gradient["values"]} for name, p in run.items()}
            if options.finite or options.norm or loss is not None:
                pairs = [(p.tensors[WEIGHTS], p.gradient["values"]) for p in run.values()]
                reports += checks.check_gradients(
                    functions, numbers[next(iter(run))], pairs, loss_scale, options
                )
        for name in gradients:
            p = self._parameters[name]
            slots = self._groups[p.group].rule.slots()
            others = [(p.tensors[slot.name], slot.per_row) for slot in slots]
            if p.param.gradient == "dense":
                others.append((p.gradient["values"], False))
            if others and any(isinstance(size, str) for size in p.param.shape):
                reports.append(checks.check_shapes(name, p.tensors[WEIGHTS], others))
        if loss is not None:
            plain = replace(options, clip_norm=None, loss_scale=False)
            one = self.recorder.constant(1, np.float32)
            reports += checks.check_gradients(functions, len(numbers), [(loss, loss)], one, plain)
            for _, new, _, _ in self._assignments:
                reports += checks.check_gradients(functions, len(numbers), [(new, new)], one, plain)
        for number, flag in enumerate(self._refusals, len(numbers) + 1):
            refusal = np.array([STATUS_BASE * number + Cause.INDEX, 0], np.float32)
            reports.append(flag.cast(np.float32) * refusal)
        return reports, gradients

    def _scalar(self, inputs: Mapping[str, Tensor], role: str, default: np.generic) -> Tensor:
        return inputs[role] if role in inputs else self.recorder.constant(default)

    def _contract(self) -> dict[str, Any]:
        return {
            "options": self._options.saved(),
            "inputs": _names(self.scalars),
            "status": self._status.name,
            "groups": [
                {
                    "pattern": group.pattern,
                    "rule": type(group.rule).__name__,
                    "options": group.rule.options(),
                    "learning_rate": describe_rate(group.rule.lr),
                    "momentum": group.rule.initial_momentum(),
                    "inputs": _names(rate),
                }
                for group, rate in zip(self._groups, self._rates, strict=True)
            ],
            "parameters": [self._describe(name, p) for name, p in self._parameters.items()],
        }

    def _describe(self, name: str, p: Parameter) -> dict[str, Any]:
        def tensor(role: str, shape: Shape) -> dict[str, Any]:
            return {
                "input": p.tensors[role].name,
                "output": p.outputs[role].name if p.outputs else None,
                "shape": list(shape),
                "dtype": p.tensors[role].dtype.name,
            }

        return {
            "name": name,
            "group": p.group,
            "weights": tensor(WEIGHTS, p.param.shape),
            "state": {
                slot.name: {**tensor(slot.name, p.param.slot_shape(slot)), "initial": slot.initial}
                for slot in self._groups[p.group].rule.slots()
            },
            "gradient": {
                "kind": p.param.gradient,
                "pooling": p.param.pooling if p.param.gradient == "pooled" else None,
                "padding_idx": p.param.padding_idx,
                "inputs": _names(p.gradient) if p.gradient_is_input else {},
            },
        }


def _names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {role: tensor.name for role, tensor in tensors.items()}
