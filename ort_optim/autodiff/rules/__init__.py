"""One gradient rule for each operator, in a module for each family."""

from ort_optim.autodiff.rules import (  # noqa: F401 - Importing a family registers its rules.
    activations,
    arithmetic,
    indexing,
    layout,
    normalization,
    products,
    reductions,
)
from ort_optim.autodiff.rules.registry import RULES, STOPS

__all__ = ["RULES", "STOPS"]
