"""The first half of a step: check every gradient, then decide once for all parameters.

`CheckGradient` and `CoalesceGradient` each give a report, the float32 pair (status, sum of
squares). `Gate` turns the reports into `status`, and into the factor for every gradient.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_optim import arguments
from ort_optim.graph.coalesce import coalesce
from ort_optim.graph.contract import STATUS_BASE, Cause
from ort_optim.graph.functions import Functions
from ort_optim.graph.params import Param
from ort_optim.recorder import Tensor, exactly

GRADIENT_ROLES = ("values", "indices", "offsets", "weights")  # In the order of the kernels' inputs.


@dataclass(frozen=True)
class StepOptions:
    """The options of a step as a whole.

    `loss_scale` says whether it has that input, and `adaptive` whether it has a `scaler.py`.
    """

    nonfinite: str = "raise"
    clip_norm: float | None = None
    clip_value: float | None = None
    loss_scale: bool = False
    adaptive: bool = False

    def __post_init__(self) -> None:
        arguments.choice("nonfinite", self.nonfinite, ("raise", "skip", "allow"))
        arguments.flag("loss_scale", self.loss_scale)
        if self.adaptive and not self.finite:
            raise ValueError(
                "precision='float16' must find overflows, so nonfinite cannot be 'allow'"
            )
        for name in ("clip_norm", "clip_value"):
            if (limit := getattr(self, name)) is not None:
                object.__setattr__(self, name, arguments.number(name, limit, positive=True))

    def saved(self) -> dict[str, Any]:
        """For a file. Whether the scale adapts follows from the precision of its reader."""
        return {name: value for name, value in vars(self).items() if name != "adaptive"}

    @property
    def finite(self) -> bool:
        """Whether values are checked."""
        return self.nonfinite != "allow"

    @property
    def norm(self) -> bool:
        """Whether the gradients' norm is needed."""
        return self.clip_norm is not None


def check_gradients(
    functions: Functions,
    first: int,
    pairs: Sequence[tuple[Tensor, Tensor]],
    loss_scale: Tensor,
    options: StepOptions,
) -> list[Tensor]:
    """Report on the (weights, dense gradient) of the parameters numbered from `first`."""

    def body(inputs: Mapping[str, Tensor]) -> list[Tensor]:
        values = exactly(inputs["values0"], inputs["weights0"].op("Shape"))
        return [_report(values, inputs, options, {})]

    # The kernel takes them all in one node, which costs less. The portable body takes one.
    batch = len(pairs) if functions.is_fused("CheckGradient") else 1
    reports = []
    for start in range(0, len(pairs), batch):
        inputs = {"loss_scale": loss_scale}
        for i, (weights, values) in enumerate(pairs[start : start + batch]):
            inputs |= {f"weights{i}": weights, f"values{i}": values}
        reports.append(loss_scale.recorder.fresh("report", np.float32))
        linked = {"parameter": first + start}
        functions.call(
            "CheckGradient", inputs, reports[-1:], _report_attributes(options), body, linked=linked
        )
    return reports


def coalesce_gradient(
    functions: Functions,
    number: int,
    weights: Tensor,
    grad: Mapping[str, Tensor],
    loss_scale: Tensor,
    param: Param,
    options: StepOptions,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Report on a gradient with indices, and reduce it to one row of values a touched row."""

    def body(inputs: Mapping[str, Tensor]) -> list[Tensor]:
        result = coalesce(inputs, param)
        faults = {Cause.OFFSETS: result.bad_offsets, Cause.INDEX: result.bad_index}
        report = _report(result.values, inputs, options, faults)
        return [report, result.values, result.rows, result.count]

    inputs = {"loss_scale": loss_scale, "weights": weights}
    inputs |= {role: grad[role] for role in ("values", "indices", "offsets") if role in grad}
    if param.weighted:
        inputs["index_weights"] = grad["weights"]
    attributes = {**_report_attributes(options), **indexed_attributes(param)}
    recorder = weights.recorder
    report = recorder.fresh("report", np.float32)
    types = {"grad": np.float32, "rows": np.int64, "count": np.int64}
    summed = {role: recorder.fresh(role, dtype) for role, dtype in types.items()}
    outputs = [report, *summed.values()]
    functions.call(
        "CoalesceGradient",
        inputs,
        outputs,
        attributes,
        body,
        variant=len(param.shape),
        linked={"parameter": number},
    )
    return report, summed


def indexed_attributes(param: Param) -> dict[str, Any]:
    return {
        "gradient": param.gradient,
        "pooling": param.pooling,
        "weighted": param.weighted,
        "padded": param.padding_idx is not None,
        "padding_idx": param.padding_idx or 0,
    }


def check_shapes(name: str, weights: Tensor, others: Sequence[tuple[Tensor, bool]]) -> Tensor:
    """An empty report, or a failed run unless each of `others` is shaped like `weights`.

    For a symbolic shape, which ORT does not check. Each tensor comes with whether it has only one
    value a row.
    """
    recorder = weights.recorder
    given = _joined([tensor.op("Shape") for tensor, _ in others])
    wanted = _joined([weights.op("Shape", end=1 if per_row else None) for _, per_row in others])
    wrong = (~given.equals(wanted)).cast(np.int64).op("ReduceSum") > 0
    shape = wrong.where(np.int64(-2), np.int64(2))
    # ORT's error quotes the node's name.
    title = f"the state and the gradient of {name!r} must have the shape of its weights"
    return recorder.op("Reshape", np.zeros(2, np.float32), shape, name=title)


def _report_attributes(options: StepOptions) -> dict[str, bool]:
    return {"finite": options.finite, "norm": options.norm, "scaled": options.loss_scale}


def _report(
    g: Tensor,
    inputs: Mapping[str, Tensor],
    options: StepOptions,
    faults: Mapping[Cause, Tensor | None],
) -> Tensor:
    if options.loss_scale:
        g = g * (1 / inputs["loss_scale"])
    squares = g * g
    if options.finite:
        faults = {Cause.OVERFLOW: _nonfinite(squares), Cause.NONFINITE: _nonfinite(g), **faults}
    # Never negative. Deriving the cause from the values makes the gate wait for them.
    total = squares.op("ReduceSum", keepdims=0)
    cause = (total < 0).cast(np.float32)
    for code, failed in faults.items():
        if failed is not None:
            cause = failed.where(float(code), cause)
    status = (cause > 0).where(cause + (STATUS_BASE * inputs["parameter"]).cast(np.float32), 0.0)
    return _joined([status, total if options.norm else g.recorder.constant(0, np.float32)])


def _nonfinite(x: Tensor) -> Tensor:
    # `x - x` is NaN exactly where `x` is not finite. `ReduceMax` would skip NaNs.
    return ~(x - x).op("ReduceSum", keepdims=0).equals(0)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    first, *others = (tensor.op("Reshape", [-1]) for tensor in tensors)
    return first.op("Concat", *others, axis=0)


def gate(
    functions: Functions,
    status: Tensor,
    step: Tensor,
    loss_scale: Tensor,
    rates: Sequence[tuple[Tensor, Tensor]],
    reports: Sequence[Tensor],
    options: StepOptions,
) -> Tensor:
    """Write `status` from each group's (rate, momentum) and the reports; return the factor."""

    def body(inputs: Mapping[str, Tensor]) -> list[Tensor]:
        statuses = []

        def unless(sound: Tensor, cause: Cause, group: int = 0) -> None:
            statuses.append(sound.where(0.0, float(STATUS_BASE * group + cause)))

        scale = 1 / inputs["loss_scale"]
        unless(inputs["step"] > 0, Cause.STEP)
        unless((scale > 0) & (scale < np.inf), Cause.LOSS_SCALE)
        for group in range(len(rates) if options.finite else 0):
            lr, momentum = inputs[f"rate{group}"], inputs[f"momentum{group}"]
            unless((lr >= 0) & (lr < np.inf) & (momentum >= 0) & (momentum < 1), Cause.RATE, group)
        if reports:
            table = _joined([inputs[f"report{i}"] for i in range(len(reports))]).op(
                "Reshape", [-1, 2]
            )
            statuses.append(table.op("Gather", np.int64(0), axis=1))
            if options.clip_norm is not None:
                total = table.op("Gather", np.int64(1), axis=1).op("ReduceSum", keepdims=0)
                scale = scale * (options.clip_norm / (total.sqrt() + 1e-6)).op("Min", 1.0)
                if options.finite:
                    unless(total < np.inf, Cause.NORM)
        return [_lowest(_joined(statuses).cast(np.int64)), scale]

    inputs = {"step": step, "loss_scale": loss_scale}
    for group, (lr, momentum) in enumerate(rates):
        inputs |= {f"rate{group}": lr, f"momentum{group}": momentum}
    inputs |= {f"report{index}": report for index, report in enumerate(reports)}
    attributes = {
        "groups": len(rates),
        "finite": options.finite,
        "clip_norm": options.clip_norm or 0.0,
    }
    scale = step.recorder.fresh("scale", np.float32)
    functions.call("Gate", inputs, [status, scale], attributes, body)
    return scale


def combined(reports: Sequence[Tensor]) -> Tensor:
    """One report that says what all of these do. A kernel's report goes on past its two numbers."""
    statuses, squares = (_joined([x.op("Gather", [i]) for x in reports]) for i in (0, 1))
    return _joined([_lowest(statuses.cast(np.int64)).cast(np.float32), squares.sum()])


def _lowest(statuses: Tensor) -> Tensor:
    """The status of the lowest cause, at its lowest index; 0 if there is none."""
    # Keys stay below 2**24, since CUDA reduces integers as float32.
    span, nothing = 2**18, 2**23
    keys = statuses % STATUS_BASE * span + statuses // STATUS_BASE
    key = (statuses > 0).where(keys, nothing).op("ReduceMin", keepdims=0) % nothing
    return key % span * STATUS_BASE + key // span
