"""The losses whose targets are classes: one a sample, one a token, or a sequence of them."""

from __future__ import annotations

import numpy as np

from ort_optim.autodiff import blockwise
from ort_optim.autodiff.derivatives.control import declare_ranks
from ort_optim.autodiff.probabilities import before_softmax, checked_class_axis
from ort_optim.autodiff.site import Site
from ort_optim.model.shapes import Dims
from ort_optim.recorder import Tensor, count_up_to

IGNORE_INDEX = -100
IMPOSSIBLE = np.float32(-1e30)  # As a logarithm. An infinity would give a NaN as its gradient.


def _logits(site: Site, class_axis: int | None) -> tuple[Tensor, Dims, int]:
    axis = checked_class_axis(site.output, site.tape.shapes.dims(site.output), class_axis)
    dims = site.dims(site.predictions[0])
    return site.logits(before_softmax(site.tape, site.output, axis)), dims, axis


def cross_entropy(site: Site) -> Tensor:
    logits, dims, axis = _logits(site, site.criterion.class_axis)
    weights = None
    if site.options.class_weight is not None:
        weights = site.per_class("class_weight", dims, axis)
    if not site.criterion.soft:
        target = site.input("target", dims[:axis] + dims[axis + 1 :], np.int64)
        return _mean_at(site, logits, target, axis, weights)
    log_p = _log_probabilities(logits, axis - len(dims), weights)
    losses = -(site.input("target", dims, np.float32) * log_p).sum(axis)
    return site.mean(site.smoothed(losses, log_p, axis))


def next_token(site: Site) -> Tensor:
    """A token counts if neither it nor the one before it is padding."""
    (logits, dims, axis), tape = _logits(site, -1), site.tape
    if len(dims) != 3:
        raise ValueError(
            f"next_token needs logits [batch, tokens, words]; {site.output!r} has rank {len(dims)}"
        )
    ids, *mask = (tape.tensor(name).cast(np.int64) for name in site.criterion.reads)
    if site.criterion.takes_target:
        labels = site.input("target", dims[:2], np.int64)
    else:
        labels = site.fitted(ids, dims[:2], "there must be logits for each token")
    following = labels.op("Pad", [0, -1, 0, 1], np.int64(IGNORE_INDEX))
    for own in mask:  # It may begin with the tokens in a cache.
        real = own.op("Slice", 0 - labels.op("Shape", start=1), [2**62], [1])
        real = site.fitted(real, dims[:2], "the mask must have the shape of the ids")
        following = (real * real.op("Pad", [0, -1, 0, 1])).equals(0).where(IGNORE_INDEX, following)
    tape.follow()
    return _mean_at(site, logits, tape.assume(following, dims[:2]), axis, shifted=True)


def _log_probabilities(logits: Tensor, axis: int, weights: Tensor | None) -> Tensor:
    """Each times its class's weight. `axis` counts from the end."""
    log_p = logits.op("LogSoftmax", axis=axis)
    return log_p if weights is None else log_p * weights.op("Reshape", [-1] + [1] * (-1 - axis))


def _mean_at(
    site: Site,
    logits: Tensor,
    target: Tensor,
    axis: int,
    weights: Tensor | None = None,
    shifted: bool = False,
) -> Tensor:
    """With `shifted`, a weight for each token belongs to the loss of the one before it."""
    tape, dims = site.tape, site.dims(site.predictions[0])
    classes, axis = tape.vector([dims[axis]]).op("Squeeze"), axis - len(dims)
    counted = ~target.equals(IGNORE_INDEX)
    labels = target * counted.cast(np.int64)
    invalid = (labels < 0) | (labels >= classes)
    each = {"labels": invalid.where(classes, labels)}  # ONNX would count from the end.
    shares = counted.cast(np.float32)
    if weights is not None:
        each["shares"] = weights.op("Gather", invalid.where(np.int64(0), labels))
        shares = shares * each["shares"]
    if site.criterion.weight_rank is not None:
        given = site.sample_weights(site.dims(target)).op("Expand", target.op("Shape"))
        each["samples"] = given.op("Pad", [0, -1, 0, 1]) if shifted else given

    def total(logits: Tensor, counted: Tensor, *values: Tensor) -> Tensor:
        own = dict(zip(each, values, strict=True))
        losses = site.cross_entropy(
            logits, own["labels"], axis, "each target must be a class or -100"
        )
        losses = losses * own["shares"] if "shares" in own else losses
        losses = counted.where(
            site.smoothed(losses, _log_probabilities(logits, axis, weights), axis), 0
        )
        return (losses * own["samples"] if "samples" in own else losses).sum()

    tape.follow()
    if axis == -1 and (head := blockwise.head_of(tape, logits.name)):
        value = blockwise.summed(tape, head, counted, [*each.values()], total)
    else:
        value = total(logits, counted, *each.values())
    count = shares.sum()
    # A GPU does not check indices, so there a bad class shows as a loss that is not finite.
    return (invalid.where(np.float32("nan"), 0).sum() + value) / count.equals(0).where(1, count)


def ctc(site: Site) -> Tensor:
    """Connectionist temporal classification (Graves et al., 2006), by its forward recursion."""
    (logits, dims, _), tape, blank = _logits(site, -1), site.tape, site.options.blank
    if len(dims) != 3:
        raise ValueError(
            f"ctc needs logits [batch, time, classes]; {site.output!r} has rank {len(dims)}"
        )
    if isinstance(dims[2], int) and blank >= dims[2]:
        raise ValueError(f"blank is {blank}, and {site.output!r} has {dims[2]} classes")
    target = site.input("target", 2, np.int64)
    target = site.fitted(target, (dims[0], site.dims(target)[1]), "each sample must have a target")
    batch, time, classes = (tape.vector([size]) for size in dims)
    real = ~target.equals(IGNORE_INDEX)
    counts = real.cast(np.int64).op("ReduceSum", [1])
    is_late = ~(count_up_to(target.op("Shape", start=1)) < counts)
    wrong = real & (is_late | (target < 0) | (target >= classes) | target.equals(blank))
    nan = site.refused(
        wrong, "a target of ctc must have classes other than the blank, and then -100"
    )

    # The states are the labels, with a blank before, between and after them.
    labels = (real & ~wrong).where(target, blank).op("Unsqueeze", [2])
    states = labels.op("Pad", [0, 0, 1, 0, 0, 0], np.int64(blank)).op("Flatten")
    states = states.op("Pad", [0, 0, 0, 1], np.int64(blank))
    size = states.op("Shape", start=1)
    everywhere = states.op("Unsqueeze", [1]).op("Expand", batch.op("Concat", time, size, axis=0))
    emitted = logits.op("LogSoftmax").op("GatherElements", everywhere, axis=2)
    repeats = states.equals(_later(states, 2, np.int64(blank)))
    skips = repeats.where(IMPOSSIBLE, np.float32(0))
    frames, nan = _frames(site, dims, nan)
    running = count_up_to(time).op("Reshape", [-1, 1, 1]) < frames.op("Reshape", [1, -1, 1])
    start = count_up_to(size).equals(0).where(np.float32(0), IMPOSSIBLE)
    given = [
        start.op("Expand", states.op("Shape")),
        emitted.op("Transpose", perm=[1, 0, 2]),
        running,
    ]
    tape.follow()
    grid = (dims[0], site.dims(states)[1])
    for x, own in zip(
        (skips, *given), (grid, grid, (dims[1], *grid), (dims[1], dims[0], 1)), strict=True
    ):
        tape.assume(x, own)

    turn = so_far, now, is_running = [tape.recorder.fresh("turn", x.dtype) for x in given]

    def step() -> list[Tensor]:
        ways = so_far, _later(so_far, 1, IMPOSSIBLE), _later(so_far, 2, IMPOSSIBLE) + skips
        return [is_running.where((_log_sum(*ways) + now).op("Max", IMPOSSIBLE), so_far)]

    graph, _ = tape.recorder.subgraph("frame", step, turn)
    declare_ranks(graph, [2])
    last = tape.recorder.op("Scan", *given, body=graph, num_scan_inputs=2)
    tape.follow()
    last = tape.assume(last, grid)
    ends = (x.op("GatherElements", 2 * counts, axis=1) for x in (last, _later(last, 1, IMPOSSIBLE)))
    losses = -_log_sum(*ends) / counts.op("Max", 1).cast(np.float32)
    losses = (losses > 1e20).where(np.float32("inf"), losses)  # Too few frames for the target.
    return site.mean(tape.reshape(losses + nan, dims[:1]))


def _frames(site: Site, dims: Dims, nan: Tensor) -> tuple[Tensor, Tensor]:
    """How many frames of each sample count, and `nan` with any further fault added."""
    tape, time = site.tape, site.tape.vector(dims[1:2])
    if site.options.lengths is not None:
        frames = tape.tensor(site.options.lengths).cast(np.int64).op("Reshape", [-1])
        frames = site.fitted(frames, dims[:1], "ctc's lengths must have a number for each sample")
        message = "ctc's lengths must be between 0 and the number of frames"
        return frames, nan + site.refused((frames < 0) | (frames > time), message)
    if "attention_mask" not in tape.shapes.types:
        return time, nan
    mask = tape.tensor("attention_mask").cast(np.int64)
    is_by_frame = mask.op("Shape", start=-1).equals(time)
    message = "padded samples must come with their numbers of frames: see lengths= of ctc"
    nan += site.refused(mask.equals(0) & ~is_by_frame, message)
    return is_by_frame.where(mask.sum(-1), time), nan


def _later(x: Tensor, places: int, fill: np.generic) -> Tensor:
    """Each row of `x`, moved on by so many places."""
    return x.op("Pad", [0, places, 0, 0], fill).op("Slice", [0], [-places], [1])


def _log_sum(*terms: Tensor) -> Tensor:
    stacked = terms[0].recorder.op("Concat", *(x.op("Unsqueeze", [0]) for x in terms), axis=0)
    return stacked.op("ReduceLogSumExp", [0], keepdims=0)
