"""Matrix products. The gradient of a weight matrix is one Gemm, with no transpose in memory."""

from __future__ import annotations

import numpy as np

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.ir import nodes
from ort_optim.model.shapes import Dims, broadcast, explicit
from ort_optim.recorder import Tensor, count_up_to


@derivative("Gemm")
def gemm(node: Node, g: Tensor) -> list[Tensor | None]:
    a, b = node.input(0), node.input(1)
    alpha, beta = (node.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    trans_a, trans_b = (node.attributes.get(name, 0) for name in ("transA", "transB"))

    def product(left: Tensor, right: Tensor, trans_left: int, trans_right: int) -> Tensor:
        return left.op("Gemm", right, alpha=alpha, transA=trans_left, transB=trans_right)

    da = product(b, g, trans_b, 1) if trans_a else product(g, b, 0, 1 - trans_b)
    db = product(g, a, 1, trans_a) if trans_b else product(a, g, 1 - trans_a, 0)
    dc = node.sum_to(g, 2) if node.has(2) else None
    return [da, db, dc if dc is None or beta == 1 else dc * beta]


@derivative("MatMul")
def matmul(node: Node, g: Tensor) -> list[Tensor]:
    if len(node.dims(1)) == 2:
        return _times_matrix(node, g)
    a, b = node.inputs
    a_dims, b_dims = node.dims(0), node.dims(1)
    a_is_vector, b_is_vector = len(a_dims) == 1, len(b_dims) == 1
    if b_is_vector:
        b, g, b_dims = b.op("Unsqueeze", [-1]), g.op("Unsqueeze", [-1]), (*b_dims, 1)
    if a_is_vector:
        a, g, a_dims = a.op("Unsqueeze", [0]), g.op("Unsqueeze", [-2]), (1, *a_dims)
    batch = broadcast(a_dims[:-2], b_dims[:-2])
    da = node.sum_between(g.op("MatMul", _swapped(b, b_dims)), batch + a_dims[-2:], a_dims)
    db = node.sum_between(_swapped(a, a_dims).op("MatMul", g), batch + b_dims[-2:], b_dims)
    return [
        da.op("Squeeze", [0]) if a_is_vector else da,
        db.op("Squeeze", [-1]) if b_is_vector else db,
    ]


def _swapped(x: Tensor, dims: Dims) -> Tensor:
    """Transpose the last two axes, which the runtime folds into the MatMul that follows."""
    rank = len(dims)
    return x.op("Transpose", perm=[*range(rank - 2), rank - 1, rank - 2])


def _times_matrix(node: Node, g: Tensor) -> list[Tensor]:
    """A linear layer: all the leading axes of the input are rows of one matrix."""
    a, b = node.inputs
    is_matrix = node.tape.shapes.rank(node.proto.input[0]) == 2
    if not is_matrix:
        a, g = a.op("Flatten", axis=-1), g.op("Flatten", axis=-1)
    writer = node.tape.writers.get(node.proto.input[1])
    if writer and writer.op_type == "Transpose" and nodes.attributes(writer).get("perm") != [0, 1]:
        # For x @ W.T, this Transpose cancels against the one in the gradient of W.T.
        da = g.op("Gemm", node.tape.tensor(writer.input[0]))
        db = g.op("Gemm", a, transA=1).op("Transpose", perm=[1, 0])
    else:
        da, db = g.op("Gemm", b, transB=1), a.op("Gemm", g, transA=1)
    return [da if is_matrix else node.reshape_to(da), db]


@derivative("Einsum")
def einsum(node: Node, g: Tensor) -> list[Tensor]:
    """The gradient of an operand is the same sum, with that operand and the result exchanged."""
    shapes = [node.dims(index) for index in range(len(node.inputs))]
    terms, result = explicit(node.attributes["equation"], [len(dims) for dims in shapes])
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("its equation takes a diagonal")
    sizes = [dict(zip(*pair, strict=True)) for pair in zip(terms, shapes, strict=True)]

    gradients = []
    for index, term in enumerate(terms):
        others = [other for other in range(len(terms)) if other != index]
        given = ",".join([result, *(terms[other] for other in others)])
        equation = f"{given}->{''.join(label for label in term if label in given)}"
        gradient = node.op("Einsum", g, *map(node.input, others), equation=equation)
        if summed := [axis for axis, label in enumerate(term) if label not in given]:
            gradient = gradient.op("Unsqueeze", summed)
        full = tuple(broadcast(*((s.get(label, 1),) for s in sizes))[0] for label in term)
        gradient = node.sum_between(gradient, full, shapes[index])
        if not set(term) <= set(result):
            gradient = gradient.op("Expand", node.shape(index))
        gradients.append(gradient)
    return gradients


@derivative("Det")
def determinant(node: Node, g: Tensor) -> Tensor:
    """ONNX has no inverse. A cofactor is the determinant with its row replaced by a unit vector."""
    steps = count_up_to(node.x.op("Shape", start=-1))
    identity = steps.op("Unsqueeze", [1]).equals(steps)
    units = identity.cast(np.float32).op("Unsqueeze", [1])
    replaced = identity.op("Unsqueeze", [1, 3]).where(units, node.x.op("Unsqueeze", [-4, -3]))
    return replaced.op("Det") * g.op("Unsqueeze", [-2, -1])
