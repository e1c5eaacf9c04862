"""The reverse sweep: from a loss back to each trainable weight."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx
from onnx import helper

from ort_optim import arguments
from ort_optim.autodiff import losses
from ort_optim.autodiff.dependence import is_smooth, smooth_inputs
from ort_optim.autodiff.derivatives import DERIVATIVES
from ort_optim.autodiff.forward import Forward
from ort_optim.autodiff.tape import Node, Rows, Tape, Unsupported
from ort_optim.ir import edges, nodes
from ort_optim.ir.recorder import Recorder, Tensor
from ort_optim.names import listed

_KEEPS_ROWS = ("Identity", "Cast")  # A table is still a table behind these.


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
    """

    loss: Tensor
    gradients: dict[str, Tensor | Rows]
    inputs: tuple[onnx.ValueInfoProto, ...]
    target: onnx.ValueInfoProto | None
    weights: tuple[onnx.ValueInfoProto, ...]


def differentiate(
    forward: Forward,
    recorder: Recorder,
    loss: str = "mse",
    *,
    output: str | None = None,
    class_axis: int = -1,
    scale: Tensor | None = None,
) -> Gradients:
    """Record the forward pass, the loss and the backward pass.

    Data inputs and weights keep their names. Every other value gets a name free in `recorder`.

    Args:
        forward: The model.
        recorder: Where the nodes go.
        loss: One of `LOSSES`, or the name of a scalar output of the model.
        output: The output that is the prediction, if the model has several.
        class_axis: The axis of the classes, for "cross_entropy".
        scale: A float32 scalar of `recorder` that multiplies every gradient.
    """
    graph = forward.model.graph
    output = _choose_output([value.name for value in graph.output], loss, output)
    tape = Tape(graph, [output])
    if tape.tensor(output).dtype != np.float32:
        raise ValueError(f"the output {output!r} is {tape.shapes.dtype(output)}, not a float")
    if loss in losses.LOSSES:
        axis = arguments.integer("class_axis", class_axis, at_least=-32, at_most=32)
        value, target = losses.record(tape, loss, output, axis)
    else:
        value, target = _as_scalar(tape, output), None
    tape.follow()

    # Deriving the seed from the loss orders every gradient after the whole forward pass. It also
    # stops the runtime from simplifying `1 * w` into a gradient that is the weight's own memory.
    factor = tape.recorder.fresh("scale", np.float32)
    seed = value * 0 + (1 if scale is None else factor)
    gradients = _Sweep(tape, forward.trainable).run(value.name, seed)
    if not gradients:
        raise ValueError(
            f"nothing to train: {output!r} depends differentiably on no weight that is not frozen"
        )

    tensors = [t for g in gradients.values() for t in _tensors(g)]
    body = edges.prune(tape.recorder.nodes, [value.name, *(tensor.name for tensor in tensors)])
    for item in graph.input:
        recorder.tensor(item.name, np.float32)
    names = {} if scale is None else {factor.name: scale.name}
    if target is not None:
        names[target.name] = recorder.claim("target")
        target = helper.make_value_info(names[target.name], target.type)
    copies = nodes.renamed(body, recorder, names)
    nodes.name_all(copies)
    recorder.nodes.extend(copies)

    def moved(tensor: Tensor) -> Tensor:
        return recorder.tensor(names.get(tensor.name, tensor.name), tensor.dtype)

    read = {name for node in body for name in edges.reads(node)} | gradients.keys()
    used = [item for item in graph.input if item.name in read]
    return Gradients(
        moved(value),
        {
            name: Rows(moved(g.indices), moved(g.values)) if isinstance(g, Rows) else moved(g)
            for name, g in gradients.items()
        },
        tuple(item for item in used if item.name not in forward.weights),
        target,
        tuple(item for item in used if item.name in forward.weights),
    )


def _choose_output(outputs: list[str], loss: str, output: str | None) -> str:
    if arguments.choice("loss", loss, [*losses.LOSSES, *outputs]) not in losses.LOSSES:
        if output not in (None, loss):
            raise ValueError(f"output={output!r} has no use when the loss is the output {loss!r}")
        return loss
    if output is None and len(outputs) > 1:
        raise ValueError(f"the model has the outputs {outputs}; name the prediction with output=")
    return arguments.choice("output", outputs[0] if output is None else output, outputs)


def _as_scalar(tape: Tape, output: str) -> Tensor:
    dims = tape.shapes.dims(output) or ()
    if math.prod(size for size in dims if isinstance(size, int)) != 1:
        shape = [size if isinstance(size, int) else "any" for size in dims]
        raise ValueError(f"the loss {output!r} must be a scalar, but has shape {shape}")
    scalar = tape.tensor(output).op("Reshape", [])
    tape.recorder.nodes[-1].name = "the loss must be a scalar"
    return scalar


def _tensors(gradient: Tensor | Rows) -> list[Tensor]:
    return [gradient.indices, gradient.values] if isinstance(gradient, Rows) else [gradient]


class _Sweep:
    def __init__(self, tape: Tape, trainable: Sequence[str]) -> None:
        self.tape = tape
        self.trainable = trainable
        self.parts: dict[str, list[Tensor | Rows]] = defaultdict(list)
        # For each value that varies smoothly with trainable weights, those weights.
        self.sources = {name: frozenset([name]) for name in trainable}
        tables = set(trainable)
        for node in tape.forward:
            found = [self.sources[name] for name in smooth_inputs(node) if name in self.sources]
            if found:
                outputs = [n for n in node.output if n and is_smooth(node, tape.shapes.dtype(n))]
                self.sources.update(dict.fromkeys(outputs, frozenset().union(*found)))
            if nodes.operator(node) in _KEEPS_ROWS and node.input[0] in tables:
                tables.add(node.output[0])
        self.tables = frozenset(tables)

    def run(self, loss: str, seed: Tensor) -> dict[str, Tensor | Rows]:
        if loss in self.sources:
            self.parts[loss].append(seed)
        for node in reversed(self.tape.forward):
            if reached := [name for name in node.output if name in self.parts]:
                try:
                    self._pull_back(node)
                except Unsupported as reason:
                    blocked = [name for name in self.trainable if name in self.sources[reached[0]]]
                    raise ValueError(
                        f"cannot differentiate {nodes.describe(node)}: {reason}. To train the "
                        f"rest, freeze the parameters before it: [{listed(blocked, 200)}]"
                    ) from None
        return {name: self._total(name) for name in self.trainable if name in self.parts}

    def _pull_back(self, node: onnx.NodeProto) -> None:
        op_type = nodes.operator(node)
        if op_type in _KEEPS_ROWS:
            self.parts[node.input[0]] += self.parts.pop(node.output[0])
            return
        if op_type not in DERIVATIVES:
            raise Unsupported("it has no gradient rule")
        outputs = node.output if op_type == "Split" else node.output[:1]
        if any(name in self.parts for name in node.output[len(outputs) :]):
            raise Unsupported("only its first output has a gradient rule")
        upstream = [self._dense(name) for name in outputs]
        results = DERIVATIVES[op_type](Node(self.tape, node, self.tables), *upstream)
        gradients = results if isinstance(results, Sequence) else [results]
        for name, gradient in zip(node.input, gradients, strict=False):
            if gradient is not None and name in self.sources:
                self.parts[name].append(gradient)

    def _total(self, name: str) -> Tensor | Rows:
        rows = [part for part in self.parts[name] if isinstance(part, Rows)]
        return _joined(rows) if len(rows) == len(self.parts[name]) else self._dense(name)

    def _dense(self, name: str) -> Tensor:
        parts = self.parts.get(name, [])
        dense = [part for part in parts if isinstance(part, Tensor)]
        total = reduce(Tensor.__add__, dense) if dense else self.tape.zeros(name)
        if rows := [part for part in parts if isinstance(part, Rows)]:
            joined, rank = _joined(rows), len(self.tape.shapes.dims(name) or ())
            total = self.tape.scatter_add(total, joined.indices, joined.values, 0, rank)
        return total


def _joined(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    recorder = parts[0].indices.recorder
    return Rows(
        recorder.op("Concat", *(part.indices for part in parts), axis=0),
        recorder.op("Concat", *(part.values for part in parts), axis=0),
    )
