"""Find GELU, gated activations and cross entropy."""

from __future__ import annotations

from ort_optim.graph.contract import DOMAIN
from ort_optim.model import layers
from ort_optim.model.body import View
from ort_optim.model.layers.activations import CUBIC, TANH_SCALE
from ort_optim.model.recognition.algebra import Formula
from ort_optim.recorder import Tensor


def gelu(node: View) -> Tensor | None:
    """x * (1 + erf(x / sqrt(2))) / 2, or its approximation by tanh."""
    formula = Formula(node)
    for own in formula.products(node.y.name):
        if len(factors := own.at(1)) == len(own.powers) == 2 and own.coefficient == 0.5:
            for x, rest in (factors, factors[::-1]):
                if (kind := _kind_of_gelu(formula, x, rest)) and node.body.shapes.dims(x):
                    return layers.activations.activated(node.body.tensor(x), kind)
    return None


def _kind_of_gelu(formula: Formula, x: str, rest: str) -> str | None:
    """If `rest` is 1 plus the odd function of `x` that makes a GELU."""
    (odd, one), sign = formula.plus_a_number(rest) or ("", None), 1
    if minus := formula.made_by(rest, "Sub"):  # As erfc is said.
        odd, one, sign = minus.proto.input[1], formula.number(minus.proto.input[0]), -1
    if one != 1 or not (node := formula.made_by(odd, "Erf", "Tanh")):
        return None
    if node.proto.op_type == "Erf":
        return "gelu" if formula.is_product(node.x.name, sign * 2**-0.5, {x: 1}) else None
    for own in formula.products(node.x.name):  # x + c x**3, or x (1 + c x**2).
        outside = own.powers.pop(x, 0)
        is_scaled = formula.equals(own.coefficient, sign * TANH_SCALE)
        if is_scaled and outside in (0, 1) and list(own.powers.values()) == [1]:
            for first, second in formula.terms(*own.powers):
                is_linear = formula.number(first) == 1 if outside else first == x
                if is_linear and formula.is_product(second, CUBIC, {x: 3 - outside}):
                    return "tanh gelu"
    return None


def gated(node: View) -> Tensor | None:
    """An activation of one value, times another."""
    formula, inputs = Formula(node), node.proto.input
    for side in (0, 1):
        value = formula.origin(inputs[1 - side])
        gate, activation = _activation(formula, inputs[side], value)
        dims = node.body.shapes.dims
        if gate and dims(value) and dims(value) == dims(gate) and value in node.body.writers:
            gate_and_value = (node.body.tensor(name) for name in (gate, value))
            return layers.record("GatedActivation", *gate_and_value, activation=activation)[0]
    return None


def _activation(formula: Formula, name: str, value: str) -> tuple[str, str]:
    """What `name` is an activation of, and which. Other sigmoids may be probabilities."""
    if node := formula.made_by(name, f"{DOMAIN}.Gelu"):
        return node.x.name, "tanh gelu" if node.attributes else "gelu"
    if node := formula.made_by(name, "Sigmoid"):
        halves = all(formula.made_by(own, "Split", "Slice") for own in (node.x.name, value))
        return (
            (node.x.name, "sigmoid")
            if halves and formula.origin(node.x.name) != value
            else ("", "")
        )
    if node := formula.made_by(name, "Mul"):
        for x, other in (node.proto.input, node.proto.input[::-1]):
            sigmoid = formula.made_by(other, "Sigmoid")
            if sigmoid and formula.origin(sigmoid.x.name) == formula.origin(x):
                return x, "silu"
    return "", ""


def cross_entropy(node: View) -> Tensor | None:
    """Some of a `LogSoftmax`'s results, along its own axis."""
    log_p, rank = Formula(node).made_by(node.x.name, "LogSoftmax"), len(node.known_dims() or ())
    axis = node.attributes.get("axis", 0)
    if not log_p or not rank or (axis - log_p.attributes.get("axis", -1)) % rank:
        return None
    loss = layers.record("CrossEntropy", log_p.x, node.input(1), axis=axis % rank)[0]
    node.recorder.nodes[-1].name = node.proto.name
    return -loss
