"""Elementwise arithmetic. At a kink, each rule takes the slope that PyTorch does."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from ort_optim.autodiff.rules.registry import rule
from ort_optim.autodiff.tape import Node
from ort_optim.recorder import Tensor


@rule("Add", "Sum")
def add(node: Node, g: Tensor) -> list[Tensor]:
    return [node.sum_to(g, index) for index in range(len(node.inputs))]


@rule("Mean")
def mean(node: Node, g: Tensor) -> list[Tensor]:
    return add(node, g / len(node.inputs))


@rule("Sub")
def subtract(node: Node, g: Tensor) -> list[Tensor]:
    return [node.sum_to(g, 0), -node.sum_to(g, 1)]


@rule("Mul")
def multiply(node: Node, g: Tensor) -> list[Tensor]:
    a, b = node.inputs
    return [node.sum_to(g * b, 0), node.sum_to(g * a, 1)]


@rule("Div")
def divide(node: Node, g: Tensor) -> list[Tensor]:
    quotient = g / node.input(1)
    return [node.sum_to(quotient, 0), -node.sum_to(quotient * node.y, 1)]


@rule("Mod")
def remainder(node: Node, g: Tensor) -> list[Tensor]:
    a, b = node.inputs
    return [node.sum_to(g, 0), node.sum_to(g * ((node.y - a) / b).op("Round"), 1)]


@rule("Pow")
def power(node: Node, g: Tensor) -> list[Tensor]:
    x, p = (tensor.cast(np.float32) for tensor in node.inputs)
    exponent = node.constant(1)
    if exponent is not None and exponent.size == 1 and exponent.item() != 0:
        n = float(exponent.item())
        return [node.sum_to(g * n * (x if n == 2 else x ** (n - 1)), 0)]
    slope = p.equals(0).where(0, p * x ** (p - 1))
    log_x = x.equals(0).where(0, x.op("Log"))
    return [node.sum_to(g * slope, 0), node.sum_to(g * node.y * log_x, 1)]


@rule("Min", "Max")
def extreme(node: Node, g: Tensor) -> list[Tensor]:
    """Ties share the gradient equally."""
    chosen = [x.equals(node.y) for x in node.inputs]
    share = g / reduce(Tensor.__add__, (mask.cast(np.float32) for mask in chosen))
    return [node.sum_to(node.masked(share, mask), index) for index, mask in enumerate(chosen)]


@rule("Clip")
def clip(node: Node, g: Tensor) -> list[Tensor | None]:
    inside = node.x.equals(node.y)
    gradients: list[Tensor | None] = [node.masked(g, inside), None, None]
    for index in filter(node.has, (1, 2)):
        gradients[index] = node.sum_to(
            node.masked(g, ~inside & node.y.equals(node.input(index))), index
        )
    return gradients


@rule("Where")
def where(node: Node, g: Tensor) -> list[Tensor | None]:
    chosen, otherwise = node.masked(g, node.x), node.masked(g, ~node.x)
    return [None, node.sum_to(chosen, 1), node.sum_to(otherwise, 2)]


@rule("Neg")
def negate(node: Node, g: Tensor) -> Tensor:
    return -g


@rule("Abs")
def absolute(node: Node, g: Tensor) -> Tensor:
    return g * node.x.op("Sign")


@rule("Reciprocal")
def reciprocal(node: Node, g: Tensor) -> Tensor:
    return -g * node.y * node.y


@rule("Sqrt")
def sqrt(node: Node, g: Tensor) -> Tensor:
    return g / (2 * node.y)


@rule("Exp")
def exp(node: Node, g: Tensor) -> Tensor:
    return g * node.y


@rule("Log")
def log(node: Node, g: Tensor) -> Tensor:
    return g / node.x


@rule("Erf")
def erf(node: Node, g: Tensor) -> Tensor:
    return g * (math.log(2 / math.sqrt(math.pi)) - node.x * node.x).op("Exp")


@rule("Sin")
def sin(node: Node, g: Tensor) -> Tensor:
    return g * node.x.op("Cos")


@rule("Cos")
def cos(node: Node, g: Tensor) -> Tensor:
    return -g * node.x.op("Sin")


@rule("Tan")
def tan(node: Node, g: Tensor) -> Tensor:
    return g * (1 + node.y * node.y)


@rule("Asin")
def asin(node: Node, g: Tensor) -> Tensor:
    return g / (1 - node.x * node.x).sqrt()


@rule("Acos")
def acos(node: Node, g: Tensor) -> Tensor:
    return -asin(node, g)


@rule("Atan")
def atan(node: Node, g: Tensor) -> Tensor:
    return g / (1 + node.x * node.x)


@rule("Sinh")
def sinh(node: Node, g: Tensor) -> Tensor:
    return g * node.x.op("Cosh")


@rule("Cosh")
def cosh(node: Node, g: Tensor) -> Tensor:
    return g * node.x.op("Sinh")
