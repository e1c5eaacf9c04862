"""What a graph needs to know of a parameter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from ort_optim import arguments
from ort_optim.rules import Rule, Slot

WEIGHT_TYPES = ("float32", "float16", "bfloat16")
GradientKind = Literal["dense", "sparse", "pooled", "rows"]


@dataclass(frozen=True)
class Param:
    """A parameter's shape and type, and the kind of gradient that it gets.

    A dimension given as a string is symbolic. The gradient is `"dense"`; `"sparse"`, indices
    with a row of values each; `"pooled"`, indices in bags with a row of values a bag; or
    `"rows"`, a dense gradient of which only the listed rows count, each once. `weighted` adds
    a weight for each index, and indices equal to `padding_idx` are dropped.
    """

    shape: Sequence[int | str]
    gradient: GradientKind = "dense"
    _: KW_ONLY
    dtype: Any = "float32"
    pooling: Literal["sum", "mean"] = "sum"
    weighted: bool = False
    padding_idx: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.shape, str) or not isinstance(self.shape, Sequence | np.ndarray):
            raise TypeError(f"shape must be a sequence of sizes, got {self.shape!r}")
        shape = tuple(
            size
            if isinstance(size, str) and size
            else arguments.integer("a size", size, at_least=1)
            for size in self.shape
        )
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        object.__setattr__(self, "weighted", arguments.flag("weighted", self.weighted))
        arguments.choice("dtype", self.dtype, WEIGHT_TYPES)
        arguments.choice("gradient", self.gradient, ("dense", "sparse", "pooled", "rows"))
        arguments.choice("pooling", self.pooling, ("sum", "mean"))

        if self.gradient != "dense" and not shape:
            raise ValueError(f"a scalar has no rows, so its gradient cannot be {self.gradient}")
        if self.pooling == "mean" and self.gradient != "pooled":
            raise ValueError(f"mean pooling needs a pooled gradient, not a {self.gradient} one")
        if self.weighted and (self.gradient in ("dense", "rows") or self.pooling == "mean"):
            raise ValueError("per-index weights need a sparse gradient or sum pooling")
        if self.padding_idx is not None:
            if self.gradient == "dense":
                raise ValueError("padding_idx needs a gradient with indices, not a dense one")
            last = shape[0] - 1 if isinstance(shape[0], int) else 2**62
            index = arguments.integer("padding_idx", self.padding_idx, at_least=-1, at_most=last)
            object.__setattr__(self, "padding_idx", index)

    def slot_shape(self, slot: Slot) -> Sequence[int | str]:
        return self.shape[:1] if slot.per_row else self.shape

    def has_at_most(self, elements: int) -> bool:
        sizes = [size for size in self.shape if isinstance(size, int)]
        return len(sizes) == len(self.shape) and math.prod(sizes) <= elements

    def needs_seed(self, rule: Rule) -> bool:
        """Whether `rule` rounds any tensor of this parameter at random."""
        types = {self.dtype, *(slot.dtype for slot in rule.slots())}
        return rule.rounding == "stochastic" and bool(types & {"float16", "bfloat16"})


def with_any_rows(name: str, param: Param) -> Param:
    """For a table whose number of rows may differ from one run to the next."""
    return replace(param, shape=(f"{name}.rows", *param.shape[1:]))
