"""The table of gradient rules.

Each takes a node and `g`, the gradient of its output. It returns the gradients of the node's
inputs in their order and shapes: just one if only the first input has any, and None to skip one.
It need not ask which are wanted, since nodes that nothing reads are pruned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from ort_optim.autodiff.rows import Rows
from ort_optim.recorder import Tensor

Derivative: TypeAlias = Callable[..., Tensor | Rows | Sequence[Tensor | Rows | None]]
D = TypeVar("D", bound=Derivative)

DERIVATIVES: dict[str, Derivative] = {}
EVERY_OUTPUT: set[str] = set()  # Their rules take a gradient, or None, for each output.

# No graph has this operator. It stands for the nodes that sum a table's rows over bags.
BAG = "SumOfBags"

# Operators whose result is flat in their inputs wherever it has a slope at all.
STOPS = frozenset(
    {"Ceil", "Floor", "Round", "Sign", "Hardmax", "Shape", "Size"}
    | {"Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike", "ai.onnx.ml.Binarizer"}
)


def derivative(*op_types: str, every_output: bool = False) -> Callable[[D], D]:
    def register(function: D) -> D:
        DERIVATIVES.update(dict.fromkeys(op_types, function))
        EVERY_OUTPUT.update(op_types if every_output else ())
        return function

    return register
