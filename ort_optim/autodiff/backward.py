"""Record a model's forward pass, its loss and its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Literal

import numpy as np
import onnx
from onnx import helper

from ort_optim.autodiff import fusing, losses, native, precision, terms
from ort_optim.autodiff.criteria import Criterion, Losses, resolve
from ort_optim.autodiff.losses import Labels
from ort_optim.autodiff.recomputing import Kept, Segments, kept_for_backward
from ort_optim.autodiff.rows import Pooled, Rows
from ort_optim.autodiff.sweep import Blocked, Sweep
from ort_optim.autodiff.tape import Tape, UnknownRank, UnknownRankError
from ort_optim.autodiff.terms import LossTerm
from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import edges, nodes
from ort_optim.model import layers, storage
from ort_optim.model.body import Check, checks_of
from ort_optim.model.recovery import Forward
from ort_optim.names import listed
from ort_optim.recorder import Recorder, Tensor

_MOST_NAMES = 12

# The gradients of the total loss, or of each of its terms; or no gradients, in evaluation mode.
Mode = Literal["total", "terms", "evaluation"]


@dataclass(frozen=True, eq=False)
class Gradients:
    """What `differentiate` recorded.

    Attributes:
        loss: A float32 scalar, not scaled. Every gradient is computed after it.
        gradients: For each trainable weight that the loss depends on, a float32 tensor of its
            shape, or `Rows`. None shares memory with a weight, but two may be the same tensor.
        inputs: The data inputs that the nodes read.
        target: The input that takes the first loss's target; None if it needs none.
        weights: The weights that the nodes read, trained or not.
        statistics: The value after this step of each running statistic that it moves.
        checks: Boolean scalars that are true if the batch is at fault, and what each means.
        declared: The types of the values that kernels make, for the graph's `value_info`.
        losses: The value of each loss before its weight, by name.
        labels: The inputs that each of them adds.
        terms: The loss in parts, as the mode asks for them. Each has its own gradients: those of
            a mean come times its count, so that batches add up.
        predictions: If they were asked for, the outputs of each loss.
        loss_terms: Unless the mode is total, the terms of each loss, by its number and their name.
        kept: The shapes of the forward pass's floats that the backward pass reads. A size is a
            number, or the axes of inputs that it is at least as large as.
    """

    loss: Tensor
    gradients: dict[str, Tensor | Rows]
    inputs: tuple[onnx.ValueInfoProto, ...]
    target: onnx.ValueInfoProto | None
    weights: tuple[onnx.ValueInfoProto, ...]
    statistics: dict[str, Tensor] = field(default_factory=dict)
    checks: tuple[tuple[Tensor, Check], ...] = ()
    declared: tuple[onnx.ValueInfoProto, ...] = ()
    losses: dict[str, Tensor] = field(default_factory=dict)
    labels: tuple[Labels, ...] = ()
    terms: dict[str, tuple[LossTerm, dict[str, Tensor | Rows]]] = field(default_factory=dict)
    predictions: tuple[tuple[Tensor, ...], ...] = ()
    loss_terms: dict[tuple[int, str], LossTerm] = field(default_factory=dict)
    kept: Sequence[Kept] = ()

    @property
    def graph_inputs(self) -> list[onnx.ValueInfoProto]:
        added = [value for item in self.labels for value in item.inputs]
        return [*self.inputs, *added, *self.weights]


def differentiate(
    forward: Forward,
    recorder: Recorder,
    loss: Losses = "mse",
    *,
    output: str | None = None,
    class_axis: int | None = None,
    scale: Tensor | None = None,
) -> Gradients:
    """Record the forward pass in training mode, the loss and the backward pass.

    Data inputs and weights keep their names. Every other value gets a name free in `recorder`.
    The nodes are of the opset of `forward.model`.

    Args:
        forward: The model.
        recorder: Where the nodes go.
        loss: One of `LOSSES`, the name of a scalar output, or any other loss of `Trainer`.
        output: The output that is the prediction, if the model has several.
        class_axis: The axis of the classes, for "cross_entropy"; by default, the last layer's.
        scale: A float32 scalar of `recorder` that multiplies every gradient.
    """
    return record(forward, recorder, resolve(forward, loss, output, class_axis), scale=scale)


def record(
    forward: Forward,
    recorder: Recorder,
    criteria: Sequence[Criterion],
    mode: Mode = "total",
    *,
    scale: Tensor | None = None,
    random_key: Callable[[], Tensor] | None = None,
    ranks: Mapping[str, int] | None = None,
    fused: Collection[str] = (),
    predicting: bool = False,
) -> Gradients:
    """`differentiate`, with more to choose.

    Args:
        random_key: Records the int64 scalar that dropout draws from; by default a random one.
        ranks: Those of values for which neither inference nor the file gives one.
        fused: The operators of ours that the session will have kernels for.
        predicting: Whether to give the predictions too.
    """
    training, evaluating = forward.training, mode == "evaluation"
    graph = forward.model.graph if evaluating and not training.evaluates else training.graph
    outputs = list(dict.fromkeys(name for criterion in criteria for name in criterion.outputs))
    read_too = [own.options.lengths for own in criteria if own.options.lengths]
    tape, checks, statistics = _taped(forward, graph, [*outputs, *read_too], ranks)
    is_narrow = training.precision == "bfloat16" and native.LOOKUP in fused and not evaluating
    fused = {*fused, native.PRODUCT} if is_narrow else fused
    tape.fused, tape.on_gpu = fused, training.device != "cpu"
    tape.in_blocks = not (tape.on_gpu or predicting)
    tape.trained = () if evaluating else forward.trainable
    values, labels = zip(*(losses.record(tape, criterion) for criterion in criteria), strict=True)
    shares = zip(values, (criterion.options.weight for criterion in criteria), strict=True)
    loss = reduce(Tensor.__add__, (v if weight == 1 else v * weight for v, weight in shares))
    predictions = [[*map(tape.tensor, criterion.outputs)] for criterion in criteria if predicting]
    tape.follow()
    parts, own_parts = {"": LossTerm(loss, None)}, {}
    if mode != "total":
        added = [value for item in labels for value in item.inputs]
        data = [value.name for value in (*added, *forward.inputs)]
        parts = terms.split(tape, loss, data, forward.trainable)
        own_parts = {
            (number, name): term
            for number, value in enumerate(values)
            for name, term in terms.split(tape, value, data, forward.trainable).items()
        }

    factor = tape.recorder.fresh("scale", np.float32)
    gradients: dict[str, dict[str, Tensor | Rows]] = {name: {} for name in parts}
    if not evaluating:
        # Deriving the seed from the loss orders every gradient after the whole forward pass. It
        # also stops ORT from simplifying `1 * w` into a gradient that is the weight's own memory.
        gradients = _swept(
            forward, tape, parts, lambda: loss * 0 + (1 if scale is None else factor)
        )
        if not any(gradients.values()):
            raise ValueError(
                f"nothing to train: {listed(outputs)} depends differentiably on no weight that is "
                "not frozen"
            )

    results = [loss, *(x for own in predictions for x in own)]
    for term in (*parts.values(), *own_parts.values()):
        results += [x for x in (term.value, term.count) if x is not None]
    results += [x for each in gradients.values() for g in each.values() for x in _tensors(g)]
    kept = [*(x.name for x in results), *statistics.values(), *(check.flag for check in checks)]
    whole = edges.prune(tape.recorder.nodes, kept)
    body = fusing.fused(tape, whole, kept)
    body = edges.prune(layers.expanded(body, tape.recorder, fused, not tape.on_gpu), kept)
    if training.device == "cuda" and not evaluating:
        sources = [*forward.weights, *(value.name for value in forward.inputs)]
        body = edges.prune(precision.with_casts(tape, body, sources, training.precision), kept)
    made = [name for node in body if node.domain == DOMAIN for name in node.output]
    read = {name for node in body for name in edges.reads(node)}.union(*gradients.values())
    for item in forward.model.graph.input:
        recorder.tensor(item.name, np.float32)
    names = {} if scale is None else {factor.name: scale.name}
    if training.key in read:
        names[training.key] = (_any_key(recorder) if random_key is None else random_key()).name

    def claimed(role: str, value: onnx.ValueInfoProto | None) -> onnx.ValueInfoProto | None:
        return value and helper.make_value_info(
            names.setdefault(value.name, recorder.claim(role)), value.type
        )

    def moved(tensor: Tensor) -> Tensor:
        return recorder.tensor(names.get(tensor.name, tensor.name), tensor.dtype)

    def moved_term(term: LossTerm) -> LossTerm:
        return LossTerm(moved(term.value), None if term.count is None else moved(term.count))

    labels = tuple(
        replace(
            item,
            **{role: claimed(role, getattr(item, role)) for role in ("target", "sample_weight")},
            results=tuple(filter(None, (claimed("result", own) for own in item.results))),
        )
        for item in labels
    )
    copies = nodes.renamed(body, recorder, names)
    nodes.name_all(copies)
    if is_narrow:
        precision.in_bfloat16(copies)
    recorder.nodes.extend(copies)
    pieces = {
        name: (moved_term(term), {n: _moved(g, moved) for n, g in gradients[name].items()})
        for name, term in parts.items()
    }
    used = [item for item in graph.input if item.name in read and item.name != training.key]
    return Gradients(
        moved(loss),
        pieces[""][1] if mode == "total" else {},
        tuple(item for item in used if item.name not in forward.weights),
        labels[0].target,
        tuple(item for item in used if item.name in forward.weights),
        {n: recorder.tensor(names[new], forward.weights[n].dtype) for n, new in statistics.items()},
        tuple((recorder.tensor(names[check.flag], np.bool_), check) for check in checks),
        tuple(helper.make_value_info(names[n], tape.type_of(n)) for n in made),
        {criterion.name: moved(value) for criterion, value in zip(criteria, values, strict=True)},
        labels,
        pieces,
        tuple(tuple(map(moved, own)) for own in predictions),
        {key: moved_term(term) for key, term in own_parts.items()},
        kept_for_backward(tape, whole, [value.name for value in forward.inputs]),
    )


def _swept(
    forward: Forward,
    tape: Tape,
    parts: Mapping[str, LossTerm],
    record_seed: Callable[[], Tensor],
) -> dict[str, dict[str, Tensor | Rows]]:
    """The gradients of each part."""
    body, training, data = native.use_kernels(tape, tape.forward), forward.training, forward.inputs
    run: Callable[[Sweep, Sequence[tuple[str, Tensor]]], dict[str, Tensor | Rows]] = Sweep.run
    if training.recompute:
        run = Segments(tape, [*tape.recorder.nodes], [own.name for own in data], training.key).sweep
    seed, sparse = record_seed(), set(forward.trainable) - forward.roles.dense

    def of_the_sum(term: LossTerm) -> dict[str, Tensor | Rows]:
        sweep, count = Sweep(tape, body, forward.trainable, sparse), term.count
        if count is None or training.precision != "float16":
            start = seed if count is None else seed * count
            return fusing.located(tape, run(sweep, [(term.value.name, start)]))
        # Float16 has no room for a sum over a large batch, so the mean's gradient comes first.
        return {
            name: Rows(g.indices, g.values * count, g.padding_idx)
            if isinstance(g, Rows)
            else g * count
            for name, g in run(sweep, [(term.value.name, seed)]).items()
        }

    try:
        return {name: of_the_sum(term) for name, term in parts.items()}
    except Blocked as blocked:
        raise _refusal(blocked, forward.trainable) from None


def _taped(
    forward: Forward,
    graph: onnx.GraphProto,
    outputs: Sequence[str],
    ranks: Mapping[str, int] | None,
) -> tuple[Tape, list[Check], dict[str, str]]:
    """The nodes behind `outputs`, with the checks and running statistics that belong to them."""
    training = forward.training
    body = edges.prune(graph.node, outputs)
    made = {name for node in body for name in node.output}
    checks = checks_of(forward.checks, body)
    moving = training.statistics if graph is training.graph else {}
    statistics = {name: new for name, (new, layers) in moving.items() if layers & made}
    results = [*outputs, *statistics.values(), *(check.flag for check in checks)]
    tape = Tape(graph, results, forward.model.opset_import[0].version, ranks)
    tape.padding.update(training.padding)
    tape.bags.update(training.bags)
    tape.negative = {check.guarded: check.flag for check in checks if check.is_for_negative_ids}
    tape.outside, tape.weights = training.outside, forward.weights
    tape.tables = {name for name, array in forward.weights.items() if array.dtype in storage.FLOATS}
    tape.straight_through = bool(forward.roles.adapters)
    return tape, checks, statistics


def _refusal(blocked: Blocked, trainable: Sequence[str]) -> ValueError:
    before = [name for name in trainable if name in blocked.sources]
    rest = [name for name in trainable if name not in blocked.sources]
    if not rest:
        advice = "Every parameter comes before it, so export the model without that operator"
    elif len(before) <= _MOST_NAMES:
        advice = f"To train the rest, freeze the parameters before it: {before}"
    else:
        advice = f"To train the rest, name them in train_only=: {listed(rest, _MOST_NAMES)}"
    kind = UnknownRankError if isinstance(blocked.reason, UnknownRank) else ValueError
    return kind(f"cannot differentiate {nodes.describe(blocked.node)}: {blocked.reason}. {advice}")


def _any_key(recorder: Recorder) -> Tensor:
    draw = recorder.op("RandomUniform", shape=[1], high=2.0**24)
    return draw.cast(np.int64).op("Reshape", [])


def _tensors(g: Tensor | Rows) -> list[Tensor]:
    if isinstance(g, Tensor):
        return [g]
    pooled = [g.pooled.offsets, g.pooled.values, g.pooled.weights] if g.pooled else []
    return [tensor for tensor in (g.indices, g.values, *pooled) if tensor is not None]


def _moved(g: Tensor | Rows, move: Callable[[Tensor], Tensor]) -> Tensor | Rows:
    if isinstance(g, Tensor):
        return move(g)
    pooled = None
    if g.pooled:
        weights = None if g.pooled.weights is None else move(g.pooled.weights)
        pooled = Pooled(move(g.pooled.offsets), move(g.pooled.values), weights)
    within = g.within and (move(g.within[0]), g.within[1])
    return Rows(move(g.indices), move(g.values), g.padding_idx, pooled, within)
