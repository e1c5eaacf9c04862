"""Find the logits behind a prediction that a model gives as probabilities."""

from __future__ import annotations

from collections.abc import Sequence

from ort_optim.autodiff.tape import UnknownRankError
from ort_optim.ir.recorder import Tensor
from ort_optim.model.body import Body
from ort_optim.model.shapes import Dims, Size
from ort_optim.model.stability import RESHAPES, behind, is_one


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
