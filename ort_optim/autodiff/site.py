"""What the formula of a loss works with: its predictions, and the inputs that it adds."""

from __future__ import annotations

import numpy as np
import onnx

from ort_optim.autodiff.criteria import Criterion
from ort_optim.autodiff.tape import Tape, UnknownRankError
from ort_optim.graph.coalesce import any_true
from ort_optim.model import layers
from ort_optim.model.shapes import Dims, fixed_sizes
from ort_optim.recorder import Tensor, exactly, value_info


class Site:
    """One loss on a tape. `inputs` has those that it has added, by role."""

    def __init__(self, tape: Tape, criterion: Criterion) -> None:
        self.tape, self.criterion, self.options = tape, criterion, criterion.options
        self.output = criterion.outputs[0]
        self.predictions = [tape.tensor(name) for name in criterion.outputs]
        self.inputs: dict[str, onnx.ValueInfoProto] = {}
        self.probability = False

    def dims(self, value: Tensor) -> Dims:
        self.tape.follow()
        if (dims := self.tape.shapes.dims(value.name)) is None:
            raise UnknownRankError(
                f"the rank of {self.output!r} is not known before the model runs"
            )
        return dims

    def logits(self, found: Tensor | None) -> Tensor:
        self.probability = found is not None
        return self.predictions[0] if found is None else found

    def with_target(self, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """The prediction, and a target of the same shape."""
        shaped = self.predictions[0]
        if self.tape.shapes.dims(self.output) is None and not self.tape.shapes.can_ask:
            # After a Squeeze without axes, the rank depends on the batch size.
            shaped = prediction = prediction.op("Reshape", [-1])
        return prediction, self.input("target", self.dims(shaped), np.float32)

    def error(self) -> Tensor:
        prediction, target = self.with_target(self.predictions[0])
        return prediction - target

    def cross_entropy(self, logits: Tensor, classes: Tensor, axis: int, message: str) -> Tensor:
        """The loss at each of `classes`, which lack `axis`. `message` says why it may fail."""
        picks = classes.op("Unsqueeze", [axis])
        [each] = layers.record("CrossEntropy", logits, picks, axis=None if axis == -1 else axis)
        self.demands(message)
        return each.op("Squeeze", [axis])

    def smoothed(self, losses: Tensor, log_p: Tensor, axis: int) -> Tensor:
        """The losses at the targets, with the smoothing's share spread over all classes."""
        share = self.options.label_smoothing
        return losses * (1 - share) - log_p.mean(axis) * share if share else losses

    def input(self, role: str, dims: Dims | int, dtype: type) -> Tensor:
        """A new input of any shape of that rank, or one that fails unless it is exactly `dims`."""
        tape, value = self.tape, self.tape.recorder.fresh(role, dtype)
        sizes = [None] * dims if isinstance(dims, int) else dims
        self.inputs[role] = value_info(value, fixed_sizes(sizes))
        tape.shapes.declare([self.inputs[role]])
        if isinstance(dims, int):
            return value
        return self.fitted(value, dims, f"the {role}'s shape must fit the prediction's")

    def demands(self, message: str) -> None:
        """Say what a failure of the latest node means. ORT's error quotes its name."""
        self.tape.recorder.nodes[-1].name = self.tape.recorder.claim(message)

    def refused(self, faults: Tensor, message: str) -> Tensor:
        """A scalar to add to the loss, which is 0. If any of `faults` is true, the run fails.

        A GPU does not check the index that does this, and gets a NaN instead.
        """
        invalid = any_true(faults.op("Reshape", [-1])).op("Reshape", [1])
        poison = self.tape.recorder.op("Gather", np.zeros(1, "f"), invalid.cast(np.int64))
        self.demands(message)
        return invalid.where(np.float32("nan"), poison).op("Reshape", [])

    def fitted(self, value: Tensor, dims: Dims, message: str) -> Tensor:
        if not any(isinstance(size, str) for size in dims):
            return value
        checked = exactly(value, self.tape.vector(dims))
        self.demands(message)
        self.tape.follow()
        self.tape.shapes.assume(checked.name, dims)
        return checked

    def per_class(self, option: str, dims: Dims, axis: int) -> Tensor:
        """An option's weights as a vector, which must be as long as `axis`."""
        weights, size = getattr(self.options, option), dims[axis] if dims else 1
        if isinstance(size, int) and size != len(weights):
            raise ValueError(
                f"{option} has {len(weights)} entries, and {self.output!r} has {size} classes"
            )
        vector = self.tape.recorder.constant(weights, np.float32)
        return self.fitted(vector, (size,), f"{option} must have an entry for each class")

    def weighted(self, losses: Tensor) -> Tensor:
        """Each of `losses` times its sample's weight."""
        if self.criterion.weight_rank is None:
            return losses
        return losses * self.sample_weights(self.dims(losses))

    def sample_weights(self, dims: Dims) -> Tensor:
        """Those for losses of that shape, to which they can be broadcast."""
        rank = self.criterion.weight_rank or 0
        if rank and not dims:
            raise ValueError(
                f"sample_weight needs a loss for each sample, but that of {self.output!r} is one "
                "number; a function should leave out its mean"
            )
        weights = self.input("sample_weight", dims[:rank], np.float32)
        spare = list(range(rank, len(dims)))
        return weights.op("Unsqueeze", spare) if spare else weights

    def mean(self, losses: Tensor) -> Tensor:
        return self.weighted(losses).mean()
