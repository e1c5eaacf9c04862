"""The formulas of the losses, recorded as forward nodes and differentiated with them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from ort_optim.autodiff import classes
from ort_optim.autodiff.criteria import ARRAYS, FUNCTION, OWN, Criterion
from ort_optim.autodiff.probabilities import before_sigmoid
from ort_optim.autodiff.site import Site
from ort_optim.autodiff.tape import Tape
from ort_optim.model import layers
from ort_optim.model.stability import stable_logarithm
from ort_optim.recorder import Tensor, count_up_to, exactly


@dataclass(frozen=True)
class Labels:
    """The inputs that a loss adds. With `probability`, it found logits behind the prediction.

    A function of arrays adds its `results`: the loss, and then each prediction's gradient.
    """

    target: onnx.ValueInfoProto | None
    sample_weight: onnx.ValueInfoProto | None
    probability: bool
    results: tuple[onnx.ValueInfoProto, ...] = ()

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        return [*filter(None, (self.target, self.sample_weight)), *self.results]


def record(tape: Tape, criterion: Criterion) -> tuple[Tensor, Labels]:
    """The loss as a float32 scalar, before its weight."""
    for output in criterion.outputs:
        if tape.tensor(output).dtype != np.float32:
            raise ValueError(f"the output {output!r} is {tape.shapes.dtype(output)}, not a float")
    site = Site(tape, criterion)
    value = _FORMULAS[criterion.kind](site)
    tape.follow()
    given = [site.inputs.pop(role, None) for role in ("target", "sample_weight")]
    return value, Labels(given[0], given[1], site.probability, tuple(site.inputs.values()))


def _mse(site: Site) -> Tensor:
    error = site.error()
    return site.mean(error * error)


def _l1(site: Site) -> Tensor:
    return site.mean(abs(site.error()))


def _huber(site: Site) -> Tensor:
    error, delta = site.error(), site.options.delta
    slope = error.op("Clip", -delta, delta)
    return site.mean(slope * (error - 0.5 * slope))


def _bce_with_logits(site: Site) -> Tensor:
    logits, target = site.with_target(site.logits(before_sigmoid(site.tape, site.output)))
    message = "each target of bce_with_logits must be between 0 and 1"
    target += site.refused((target < 0) | (target > 1), message)  # Some hosts check no labels.
    if smoothing := site.options.label_smoothing:
        target = target * (1 - smoothing) + smoothing / 2
    positive = target
    if (weights := site.options.pos_weight) is not None:
        single = len(weights) == 1
        positive = target * (
            weights[0] if single else site.per_class("pos_weight", site.dims(target), -1)
        )
    return site.mean(positive * (-logits).op("Softplus") + (1 - target) * logits.op("Softplus"))


def _bpr(site: Site) -> Tensor:
    def table(scores: Tensor) -> Tensor:
        """A row a sample."""
        return scores.op("Flatten", axis=1) if site.dims(scores) else scores.op("Reshape", [1, 1])

    first, *second = map(table, site.predictions)
    samples, width = site.dims(first)
    if second:
        negatives, message = site.dims(second[0])[1], "bpr's two outputs must be of like shapes"
        if isinstance(width, int) and isinstance(negatives, int) and width not in (1, negatives):
            raise ValueError(
                f"{message}: {width} positive scores a sample, and {negatives} negative"
            )
        lead = first - site.fitted(second[0], (samples, negatives), message)
    elif width == 1:
        lead = first
    else:
        lead = first.op("Slice", [0], [1], [1]) - first.op("Slice", [1], [2**62], [1])
    return site.mean((-lead).op("Softplus"))


def _in_batch_softmax(site: Site) -> Tensor:
    for name, value in zip(site.criterion.outputs, site.predictions, strict=True):
        if len(site.dims(value)) != 2:
            raise ValueError(
                "in_batch_softmax needs scores [batch, candidates], or two outputs [batch, width]; "
                f"{name!r} has rank {len(site.dims(value))}"
            )
    scores, *items = site.predictions
    if site.options.pairs:
        if items:
            raise ValueError("pairs=True is for one output, whose two halves are the pairs")
        halves = scores.op("Reshape", site.tape.vector((2, -1, site.dims(scores)[1])))
        site.demands("a batch of pairs must have an even number of samples")
        scores, *items = (halves.op("Gather", np.int64(half)) for half in (0, 1))
    scores = scores.op("Gemm", items[0], transB=1) if items else scores
    (queries, candidates), tape = site.dims(scores), site.tape
    own, logits = count_up_to(tape.vector([queries])), scores / site.options.temperature

    def of_each_candidate(name: str, option: str) -> Tensor:
        values = tape.tensor(name).op("Reshape", [-1])
        if site.options.pairs:
            values = values.op("Reshape", [2, -1]).op("Gather", np.int64(1))
        checked = exactly(values, tape.vector([candidates]))
        site.demands(f"the {option} of in_batch_softmax must have a value for each candidate")
        return checked

    if site.options.frequencies:
        counts = of_each_candidate(site.options.frequencies, "frequencies").cast(np.float32)
        message = "the frequencies of in_batch_softmax must be above 0"
        logits = logits - counts.log() + site.refused(~(counts > 0), message)
    kept = None
    for name in site.criterion.reads:
        ids = of_each_candidate(name, "items")
        is_own = own.op("Unsqueeze", [1]).equals(count_up_to(tape.vector([candidates])))
        kept = is_own | ~ids.op("Slice", [0], tape.vector([queries])).op("Unsqueeze", [1]).equals(
            ids
        )
        logits = kept.where(logits, classes.IMPOSSIBLE)
    tape.follow()
    logits = tape.assume(logits, (queries, candidates))
    each = site.cross_entropy(
        logits, own, -1, "in_batch_softmax must have a candidate for each query"
    )
    log_p = logits.op("LogSoftmax")
    if kept is not None:  # The smoothing is spread over those that are kept.
        log_p = kept.where(log_p, 0) / kept.cast(np.float32).op("ReduceMean", [1])
    return site.mean(site.smoothed(each, log_p, 1))


def _own(site: Site) -> Tensor:
    dims = site.tape.shapes.dims(site.output) or ()
    if math.prod(size for size in dims if isinstance(size, int)) != 1:
        shape = [size if isinstance(size, int) else "any" for size in dims]
        raise ValueError(f"the loss {site.output!r} must be a scalar, but has shape {shape}")
    scalar = site.predictions[0].op("Reshape", [])
    site.demands("the loss must be a scalar")
    return scalar


def _function(site: Site) -> Tensor:
    tape, function, given = site.tape, site.options.kind, list(site.predictions)
    if site.criterion.target_rank is not None:
        given.append(site.input("target", site.criterion.target_rank, np.float32))
    elif site.criterion.takes_target:
        given[0], target = site.with_target(given[0])
        given.append(target)
    inputs = {name: tape.tensor(name) for name in site.criterion.reads}
    tape.follow()
    assert callable(function)
    body, losses = tape.recorder.aside(partial(function, *given, **inputs))
    if not isinstance(losses, Tensor) or losses.dtype != np.float32:
        got = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
        raise TypeError(
            f"a loss function must return a float32 tensor made from its arguments, got {got}"
        )
    for node in body:
        stable = tape.replacement(node, stable_logarithm) if node.op_type == "Log" else None
        tape.recorder.nodes.extend(stable or [node])
        tape.follow()
    return site.mean(losses)


def _arrays(site: Site) -> Tensor:
    """The host has called the function already."""
    if site.criterion.weight_rank is not None:
        raise ValueError("a loss on arrays takes no sample_weight; put the weights in its target")
    value, given = site.input("value", (), np.float32), site.predictions
    gradients = [site.input(f"gradient{i}", site.dims(x), np.float32) for i, x in enumerate(given)]
    return layers.record("Differentiated", value, *given, *gradients)[0]


_FORMULAS: dict[str, Callable[[Site], Tensor]] = {
    "mse": _mse,
    "l1": _l1,
    "huber": _huber,
    "bce_with_logits": _bce_with_logits,
    "cross_entropy": classes.cross_entropy,
    "next_token": classes.next_token,
    "ctc": classes.ctc,
    "bpr": _bpr,
    "in_batch_softmax": _in_batch_softmax,
    OWN: _own,
    FUNCTION: _function,
    ARRAYS: _arrays,
}
