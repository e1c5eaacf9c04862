"""The built-in losses. Each is a mean, recorded as forward nodes and differentiated with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike

from ort_optim.autodiff.tape import Tape, UnknownRankError
from ort_optim.ir.recorder import Tensor, exactly, value_info
from ort_optim.model import storage
from ort_optim.model.body import Body
from ort_optim.model.shapes import Dims, Size
from ort_optim.model.stability import RESHAPES, behind, is_one

IGNORE_INDEX = -100


def _mse(prediction: Tensor, target: Tensor) -> Tensor:
    error = prediction - target
    return error * error


def _bce_with_logits(logits: Tensor, target: Tensor) -> Tensor:
    return target * (-logits).op("Softplus") + (1 - target) * logits.op("Softplus")


_POINTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": _mse,
    "bce_with_logits": _bce_with_logits,
}
LOSSES = (*_POINTWISE, "cross_entropy")


def record(
    tape: Tape, loss: str, output: str, class_axis: int
) -> tuple[Tensor, onnx.ValueInfoProto]:
    """Record `loss` of the model's `output`. Returns it and the input that takes the target."""
    prediction, dims = tape.tensor(output), tape.shapes.dims(output)
    if loss in _POINTWISE:
        if loss == "bce_with_logits":
            logits = before_sigmoid(tape, output)
            prediction = prediction if logits is None else logits
            tape.follow()
        if dims is None and tape.shapes.can_ask:
            raise UnknownRankError(f"the rank of {output!r} is not known before the model runs")
        if dims is None:  # After a Squeeze without axes, the rank depends on the batch size.
            prediction = prediction.op("Reshape", [-1])
            tape.follow()
            dims = tape.shapes.dims(prediction.name) or ()
        target, declared = _target(tape, dims, np.float32)
        return _POINTWISE[loss](prediction, target).op("ReduceMean", keepdims=0), declared

    axis = checked_class_axis(output, dims, class_axis)
    assert dims is not None
    target, declared = _target(tape, dims[:axis] + dims[axis + 1 :], np.int64)
    classes = tape.vector([dims[axis]]).op("Squeeze")
    logits = before_softmax(tape, output, axis)
    return _cross_entropy(prediction if logits is None else logits, target, axis, classes), declared


def checked_class_axis(output: str, dims: Sequence[Size] | None, class_axis: int) -> int:
    """The axis of the classes, counted from the front."""
    if not dims or not -len(dims) <= class_axis < len(dims):
        raise (UnknownRankError if dims is None else ValueError)(
            f"cross_entropy needs classes on axis {class_axis} of {output!r}, "
            f"whose rank is {'not known' if dims is None else len(dims)}"
        )
    if dims[class_axis] == 1:
        raise ValueError(f"{output!r} has one class, so nothing to learn; use bce_with_logits")
    return class_axis % len(dims)


def before_sigmoid(body: Body, name: str) -> Tensor | None:
    """The logits, if `name` holds their sigmoid."""
    return behind(body, name, RESHAPES, lambda n: n.x if n.proto.op_type == "Sigmoid" else None)


def before_softmax(body: Body, name: str, axis: int) -> Tensor | None:
    """The logits, if `name` holds probabilities along `axis`."""
    node = body.writer(name, "Softmax", "Concat", *RESHAPES, past=())
    dims, given = body.shapes.dims(name), node and node.known_dims()
    if node is None or not dims or not given:
        return None
    op_type = node.proto.op_type
    if op_type == "Softmax":  # Before opset 13, it works on all the axes from its own on.
        flattens = body.shapes.opset < 13
        own = node.attributes.get("axis", 1 if flattens else -1) % len(dims)
        return node.x if own == axis and not (flattens and axis < len(dims) - 1) else None
    if op_type == "Concat":  # Two classes as [1 - p, p].
        rest, p = node.source(0, "Sub"), node.has(1) and node.source(1, "Sigmoid")
        same = (
            rest
            and is_one(rest, 0)
            and (q := rest.source(1, "Sigmoid"))
            and p
            and q.proto is p.proto
        )
        if not (p and same and dims[axis] == 2 and given[axis] == 1):
            return None
        return (p.x * 0).op("Concat", p.x, axis=axis)
    if op_type == "Transpose":
        places = [node.attributes.get("perm", range(len(dims))[::-1])[axis]]
    else:  # An axis survives a reshape if it keeps its size, and so does all that follows it.
        places = [i for i in range(len(given)) if _tail(given, i) == _tail(dims, axis)]
    logits = before_softmax(body, node.proto.input[0], places[0]) if places else None
    return logits if logits is None or op_type == "Cast" else node.again(logits)


def _tail(dims: Dims, axis: int) -> tuple[Size, list[Size]]:
    return dims[axis], [size for size in dims[axis + 1 :] if size != 1]


def _cross_entropy(logits: Tensor, target: Tensor, axis: int, classes: Tensor) -> Tensor:
    counted = ~target.equals(IGNORE_INDEX)
    labels = target * counted.cast(np.int64)
    invalid = (labels < 0) | (labels >= classes)
    labels = invalid.where(classes, labels)  # ONNX would count a negative class from the end.
    log_p = logits.op("LogSoftmax", axis=axis)
    picked = log_p.op("GatherElements", labels.op("Unsqueeze", [axis]), axis=axis)
    logits.recorder.nodes[-1].name = "each target must be a class or -100"
    total = counted.where(picked.op("Squeeze", [axis]), 0).op("ReduceSum", keepdims=0)
    count = counted.cast(np.float32).op("ReduceSum", keepdims=0).op("Max", 1)
    # A GPU does not check indices, so there a bad class shows as a loss that is not finite.
    poison = invalid.where(np.float32("nan"), 0).op("ReduceSum", keepdims=0)
    return total / (poison - count)


def _target(tape: Tape, dims: Dims, dtype: type) -> tuple[Tensor, onnx.ValueInfoProto]:
    """A new input, behind a Reshape that fails unless its shape is exactly `dims`."""
    target = tape.recorder.fresh("target", dtype)
    declared = value_info(target, [size if isinstance(size, int) else None for size in dims])
    tape.shapes.declare([declared])
    if any(isinstance(size, str) for size in dims):
        checked = exactly(target, tape.vector(dims))
        tape.recorder.nodes[-1].name = "the target's shape must fit the prediction's"
        tape.follow()
        tape.shapes.assume(checked.name, dims)
        target = checked
    return target, declared


def conform_target(declared: onnx.ValueInfoProto, target: ArrayLike) -> np.ndarray:
    """`target` in the type and rank of `Gradients.target`: [batch] and [batch, 1] both serve."""
    array = np.asarray(target)
    dtype = storage.DTYPES[declared.type.tensor_type.elem_type]
    if dtype.kind == "i" and array.dtype.kind not in "iu":
        raise TypeError(f"target must hold integer classes, got {array.dtype}")
    if array.dtype.kind not in "biuf" and array.dtype not in storage.FLOATS:
        raise TypeError(f"target must hold real numbers, got {array.dtype}")
    dims = declared.type.tensor_type.shape.dim
    sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]
    shape = array.shape + (1,) * (len(sizes) - array.ndim)
    expected = sizes + [1] * (array.ndim - len(sizes))
    if any(size not in (None, given) for size, given in zip(expected, shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(f"target must have shape [{wanted}], got {list(array.shape)}")
    return np.asarray(array.reshape(shape[: len(sizes)]), dtype, order="C")
