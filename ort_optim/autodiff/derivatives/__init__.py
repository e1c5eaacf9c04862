"""One gradient rule for each operator, in a module for each family."""

from ort_optim.autodiff.derivatives import (  # noqa: F401 - Importing a family registers its rules.
    activations,
    arithmetic,
    control,
    indexing,
    layers,
    layout,
    native,
    normalization,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
    sampling,
    spectra,
    windows,
)
from ort_optim.autodiff.derivatives.registry import DERIVATIVES as DERIVATIVES
from ort_optim.autodiff.derivatives.registry import STOPS as STOPS
