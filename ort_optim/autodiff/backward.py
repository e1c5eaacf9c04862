"""Record a model's forward pass, its loss and its backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from ort_optim import arguments
from ort_optim.autodiff import losses, shortcuts
from ort_optim.autodiff.rows import Pooled, Rows
from ort_optim.autodiff.sweep import Blocked, Sweep
from ort_optim.autodiff.tape import Tape, UnknownRank, UnknownRankError
from ort_optim.ir import edges, nodes
from ort_optim.ir.recorder import Recorder, Tensor
from ort_optim.model import storage
from ort_optim.model.body import Check, checks_of
from ort_optim.model.recovery import Forward
from ort_optim.names import listed

_MOST_NAMES = 12


@dataclass(frozen=True, eq=False)
class Gradients:
    """What `differentiate` recorded.

    Attributes:
        loss: A float32 scalar, not scaled. Every gradient is computed after it.
        gradients: For each trainable weight that the loss depends on, a float32 tensor of its
            shape, or `Rows`. None shares memory with a weight, but two may be the same tensor.
        inputs: The data inputs that the nodes read.
        target: The input that takes the target; None if the model computes its own loss.
        weights: The weights that the nodes read, trained or not.
        statistics: The value after this step of each running statistic that it moves.
        checks: Boolean scalars that are true if the batch is at fault, and what each means.
        declared: The types of the values that kernels make, for the graph's `value_info`.
    """

    loss: Tensor
    gradients: dict[str, Tensor | Rows]
    inputs: tuple[onnx.ValueInfoProto, ...]
    target: onnx.ValueInfoProto | None
    weights: tuple[onnx.ValueInfoProto, ...]
    statistics: dict[str, Tensor] = field(default_factory=dict)
    checks: tuple[tuple[Tensor, Check], ...] = ()
    declared: tuple[onnx.ValueInfoProto, ...] = ()


def differentiate(
    forward: Forward,
    recorder: Recorder,
    loss: str = "mse",
    *,
    output: str | None = None,
    class_axis: int = -1,
    scale: Tensor | None = None,
    random_key: Callable[[], Tensor] | None = None,
    ranks: Mapping[str, int] | None = None,
    fused: Collection[str] = (),
) -> Gradients:
    """Record the forward pass in training mode, the loss and the backward pass.

    Data inputs and weights keep their names. Every other value gets a name free in `recorder`.
    The nodes are of the opset of `forward.model`.

    Args:
        forward: The model.
        recorder: Where the nodes go.
        loss: One of `LOSSES`, or the name of a scalar output of the model.
        output: The output that is the prediction, if the model has several.
        class_axis: The axis of the classes, for "cross_entropy".
        scale: A float32 scalar of `recorder` that multiplies every gradient.
        random_key: Records the int64 scalar that dropout draws from; by default a random one.
        ranks: Those of values for which neither inference nor the file gives one.
        fused: The operators of ours that the session will have kernels for.
    """
    training, graph = forward.training, forward.training.graph
    output = choose_output(forward, loss, output)
    tape, checks, statistics = _taped(forward, output, ranks)
    if tape.tensor(output).dtype != np.float32:
        raise ValueError(f"the output {output!r} is {tape.shapes.dtype(output)}, not a float")
    if loss in losses.LOSSES:
        axis = arguments.integer("class_axis", class_axis, at_least=-32, at_most=32)
        value, target = losses.record(tape, loss, output, axis)
    else:
        value, target = _as_scalar(tape, output), None
    tape.follow()
    swept = tape.forward
    if shortcuts.LOOKUP in fused:
        tables = [name for name, array in forward.weights.items() if array.dtype in storage.FLOATS]
        swept = shortcuts.take_shortcuts(tape, set(tables), training.norms)

    # Deriving the seed from the loss orders every gradient after the whole forward pass. It also
    # stops the runtime from simplifying `1 * w` into a gradient that is the weight's own memory.
    factor = tape.recorder.fresh("scale", np.float32)
    seed = value * 0 + (1 if scale is None else factor)
    sparse = set(forward.trainable) - forward.roles.dense
    try:
        gradients = Sweep(tape, swept, forward.trainable, sparse).run([(value.name, seed)])
    except Blocked as blocked:
        raise _refusal(blocked, forward.trainable) from None
    if not gradients:
        raise ValueError(
            f"nothing to train: {output!r} depends differentiably on no weight that is not frozen"
        )

    results = [value.name, *statistics.values(), *(check.flag for check in checks)]
    results += [tensor.name for g in gradients.values() for tensor in _tensors(g)]
    body = edges.prune(tape.recorder.nodes, results)
    read = {name for node in body for name in edges.reads(node)} | gradients.keys()
    for item in forward.model.graph.input:
        recorder.tensor(item.name, np.float32)
    names = {} if scale is None else {factor.name: scale.name}
    if training.key in read:
        names[training.key] = (_any_key(recorder) if random_key is None else random_key()).name
    if target is not None:
        names[target.name] = recorder.claim("target")
        target = helper.make_value_info(names[target.name], target.type)
    copies = nodes.renamed(body, recorder, names)
    nodes.name_all(copies)
    recorder.nodes.extend(copies)

    def moved(tensor: Tensor) -> Tensor:
        return recorder.tensor(names.get(tensor.name, tensor.name), tensor.dtype)

    used = [item for item in graph.input if item.name in read and item.name != training.key]
    return Gradients(
        moved(value),
        {name: _moved(g, moved) for name, g in gradients.items()},
        tuple(item for item in used if item.name not in forward.weights),
        target,
        tuple(item for item in used if item.name in forward.weights),
        {n: recorder.tensor(names[new], forward.weights[n].dtype) for n, new in statistics.items()},
        tuple((recorder.tensor(names[check.flag], np.bool_), check) for check in checks),
        tuple(
            helper.make_value_info(names[v.name], v.type) for v in tape.declared if v.name in names
        ),
    )


def choose_output(forward: Forward, loss: str, output: str | None) -> str:
    """The output that is the loss, or that the loss is taken of."""
    declared = {
        value.name: value.type.tensor_type.elem_type for value in forward.model.graph.output
    }
    outputs = list(declared)
    if arguments.choice("loss", loss, [*losses.LOSSES, *outputs]) not in losses.LOSSES:
        if output not in (None, loss):
            raise ValueError(f"output={output!r} has no use when the loss is the output {loss!r}")
        return loss
    floats = [
        n for n in outputs if storage.DTYPES.get(declared[n], np.dtype(bool)) in storage.FLOATS
    ]
    if output is None and len(floats or outputs) > 1:
        raise ValueError(f"the model has the outputs {outputs}; name the prediction with output=")
    return arguments.choice("output", (floats or outputs)[0] if output is None else output, outputs)


def _taped(
    forward: Forward, output: str, ranks: Mapping[str, int] | None
) -> tuple[Tape, list[Check], dict[str, str]]:
    """The nodes behind `output`, with the checks and running statistics that belong to them."""
    training = forward.training
    body = edges.prune(training.graph.node, [output])
    made = {name for node in body for name in node.output}
    checks = checks_of(forward.checks, body)
    statistics = {name: new for name, (new, layers) in training.statistics.items() if layers & made}
    results = [output, *statistics.values(), *(check.flag for check in checks)]
    tape = Tape(training.graph, results, forward.model.opset_import[0].version, ranks)
    tape.padding.update(training.padding)
    tape.bags.update(training.bags)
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


def _as_scalar(tape: Tape, output: str) -> Tensor:
    dims = tape.shapes.dims(output) or ()
    if math.prod(size for size in dims if isinstance(size, int)) != 1:
        shape = [size if isinstance(size, int) else "any" for size in dims]
        raise ValueError(f"the loss {output!r} must be a scalar, but has shape {shape}")
    scalar = tape.tensor(output).op("Reshape", [])
    tape.recorder.nodes[-1].name = "the loss must be a scalar"
    return scalar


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
    return Rows(move(g.indices), move(g.values), g.padding_idx, pooled)
