"""Read nodes as a formula, so that a finder need not know the order of its factors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ort_optim.ir import nodes
from ort_optim.model import storage
from ort_optim.model.body import Body, View


class Product(NamedTuple):
    """A number times some values, each to a power."""

    coefficient: float
    powers: dict[str, float]

    def times(self, other: Product, exponent: int) -> Product:
        powers = dict(self.powers)
        for name, power in other.powers.items():
            powers[name] = powers.get(name, 0) + power * exponent
        return Product(self.coefficient * other.coefficient**exponent, powers)

    def at(self, power: float) -> list[str]:
        return [name for name, own in self.powers.items() if own == power]


class Formula:
    """Looks back from values of a graph. Numbers are equal to within the precision of `node`."""

    def __init__(self, node: View) -> None:
        self.body: Body = node.body
        self._tolerance = 1e-6 if node.y.dtype == np.float32 else 1e-2

    def origin(self, name: str) -> str:
        """The value behind all that passes it on. We compute 16-bit floats in float32."""
        shapes, writers = self.body.shapes, self.body.writers
        while name in writers and (node := writers[name]).op_type in ("Identity", "Cast"):
            types = (shapes.dtype(own) for own in (name, node.input[0]))
            if node.op_type == "Cast" and not all(t in storage.FLOATS[:3] for t in types):
                break
            name = node.input[0]
        return name

    def made_by(self, name: str, *op_types: str) -> View | None:
        node = self.body.writers.get(self.origin(name))
        return View(self.body, node) if node and nodes.operator(node) in op_types else None

    def number(self, name: str) -> float | None:
        """Its value, if it is one number that the file decides, and adds no axes."""
        shapes, node = self.body.shapes, self.body.writers.get(name)
        if shapes.dims(name) not in ((), (1,)):
            return None
        if (value := shapes.constant(name)) is not None:
            return float(value.item())
        if (
            node is None
            or node.op_type not in _ON_NUMBERS
            or self.body.tensor(name).dtype.kind in "iub"
        ):
            return None
        operands = [self.number(own) for own in node.input]
        with np.errstate(all="ignore"):
            return None if None in operands else float(_ON_NUMBERS[node.op_type](*operands))

    def equals(self, number: float | None, wanted: float) -> bool:
        return number is not None and math.isclose(number, wanted, rel_tol=self._tolerance)

    def products(self, name: str, depth: int = 3) -> Iterator[Product]:
        """Each way to read it as a product. Which factors are themselves products is open."""
        if number := self.number(name):
            yield Product(number, {})
            return
        yield Product(1.0, {self.origin(name): 1})
        node = self.made_by(name, "Mul", "Div", "Neg", "Reciprocal", "Sqrt", "Pow")
        op_type, inputs = (node.proto.op_type, node.proto.input) if node else ("", [])
        if op_type in ("Mul", "Div") and depth:
            for left, right in product(*(self.products(own, depth - 1) for own in inputs)):
                yield left.times(right, 1 if op_type == "Mul" else -1)
        elif op_type in ("Neg", "Reciprocal"):
            start = Product(-1.0 if op_type == "Neg" else 1.0, {})
            for inner in self.products(inputs[0], depth):
                yield start.times(inner, 1 if op_type == "Neg" else -1)
        elif op_type in ("Sqrt", "Pow") and (
            power := 0.5 if op_type == "Sqrt" else self.number(inputs[1])
        ):
            yield Product(1.0, {self.origin(inputs[0]): power})

    def is_product(self, name: str, coefficient: float, powers: dict[str, float]) -> bool:
        return any(
            own.powers == powers and self.equals(own.coefficient, coefficient)
            for own in self.products(name)
        )

    def terms(self, name: str) -> list[tuple[str, str]]:
        """The two terms of a sum, in both orders."""
        node = self.made_by(name, "Add", "Sum")
        if node is None or len(node.proto.input) != 2:
            return []
        first, second = map(self.origin, node.proto.input)
        return [(first, second), (second, first)]

    def plus_a_number(self, name: str) -> tuple[str, float] | None:
        found = ((term, self.number(other)) for term, other in self.terms(name))
        return next(((term, number) for term, number in found if number is not None), None)


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Identity": float, "Cast": float, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal,
    "Mul": np.multiply, "Div": np.divide, "Pow": np.power,
}  # fmt: skip


def bounds(node: View | None) -> list[int | None]:
    """The start, the end and the axis of a slice along one axis with no step, as far as known."""
    if node is None or not node.has(3) or node.known_dims(1) != (1,):
        return []
    arrays = [node.constant(i) if node.has(i) else np.ones(1) for i in range(1, 5)]
    *numbers, step = (None if array is None else int(array.item()) for array in arrays)
    return numbers if step == 1 else []
