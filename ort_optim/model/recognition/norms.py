"""Find LayerNorm and RMSNorm over the last axis."""

from __future__ import annotations

from collections.abc import Iterator

from ort_optim.model import layers
from ort_optim.model.body import View
from ort_optim.model.recognition.algebra import Formula
from ort_optim.recorder import Tensor


def layer_norm(node: View) -> Tensor | None:
    """ONNX's own operator, unless its statistics are asked for."""
    last = (-1, len(node.known_dims() or ()) - 1)
    if node.attributes.get("axis", -1) not in last or any(node.proto.output[1:]):
        return None
    return _norm(
        node, "LayerNorm", [x.name for x in node.inputs], node.attributes.get("epsilon", 1e-5)
    )


def spelled_layer_norm(node: View) -> Tensor | None:
    """(x - mean) * factor + bias, or x * factor + (bias - mean * factor), as TensorFlow has it."""
    formula = Formula(node)
    for first, second in formula.terms(node.y.name):
        for value, scale, root, (squared, epsilon) in _scalings(formula, first):
            x = _uncentered(formula, squared)
            if x and _uncentered(formula, value) == x:
                return _norm(node, "LayerNorm", [x, scale, second], epsilon)
            if x == value and (shift := formula.made_by(second, "Sub")):
                for own in formula.products(shift.proto.input[1]):
                    means = [name for name in own.at(1) if _averaged(formula, name) == x]
                    if means and own == (1, {means[0]: 1, scale: 1, root: -0.5}):
                        return _norm(node, "LayerNorm", [x, scale, shift.x.name], epsilon)
    return None


def rms_norm(node: View) -> Tensor | None:
    formula = Formula(node)
    for x, scale, _, (squared, epsilon) in _scalings(formula, node.y.name):
        if squared == x and not _uncentered(formula, x):
            return _norm(node, "RMSNorm", [x, scale], epsilon)
    return None


def _norm(node: View, name: str, inputs: list[str], epsilon: float) -> Tensor | None:
    """`inputs` are x, and those that must have a value for each element of its rows."""
    dims = node.body.shapes.dims
    row = (dims(inputs[0]) or ())[-1:]
    if not row or any(dims(own) != row for own in inputs[1:]):
        return None
    return layers.record(name, *map(node.body.tensor, inputs), epsilon=epsilon)[0]


def _scalings(formula: Formula, name: str) -> Iterator[tuple[str, str, str, tuple[str, float]]]:
    """Each way to read it as value * scale / sqrt(root), with root = mean(squared**2) + epsilon."""
    for own in formula.products(name):
        factors, roots = own.at(1), own.at(-0.5)
        if (own.coefficient, len(factors), len(roots), len(own.powers)) != (1, 2, 1, 3):
            continue
        mean, epsilon = formula.plus_a_number(roots[0]) or ("", 0.0)
        if squared := _spread(formula, mean) or _squared(formula, _averaged(formula, mean)):
            for value, scale in (factors, factors[::-1]):
                yield value, scale, roots[0], (squared, epsilon)


def _squared(formula: Formula, name: str | None) -> str | None:
    """What it is the square of."""
    found = (own for own in formula.products(name) if own.coefficient == 1) if name else ()
    return next((own.at(2)[0] for own in found if list(own.powers.values()) == [2]), None)


def _spread(formula: Formula, name: str) -> str | None:
    """c, if it is max(mean(c**2) - mean(c)**2, 0) and c is centred already, as Keras has it."""
    larger = formula.made_by(name, "Max")
    if not larger or [formula.number(own) for own in larger.proto.input[1:]] != [0]:
        return None
    if not (difference := formula.made_by(larger.x.name, "Sub")):
        return None
    c = _squared(formula, _averaged(formula, difference.x.name))
    mean = _squared(formula, difference.proto.input[1])
    return c if c and mean and _averaged(formula, mean) == c and _uncentered(formula, c) else None


def _averaged(formula: Formula, name: str) -> str | None:
    """What it is the mean of, over the last axis, which it keeps."""
    node = formula.made_by(name, "ReduceMean", "GlobalAveragePool")
    if node is None or not (rank := len(node.known_dims() or ())):
        return None
    axes = list(range(2, rank))
    if node.proto.op_type == "ReduceMean":
        given = node.constant(1) if node.has(1) and node.attributes.get("keepdims", 1) else None
        axes = [] if given is None else given.tolist()
    return formula.origin(node.x.name) if axes in ([-1], [rank - 1]) else None


def _uncentered(formula: Formula, name: str) -> str | None:
    """x, if it is x - mean(x)."""
    if (node := formula.made_by(name, "Sub")) is None:
        return None
    x = formula.origin(node.x.name)
    return x if _averaged(formula, node.proto.input[1]) == x else None
