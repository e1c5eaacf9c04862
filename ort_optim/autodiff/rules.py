"""The public path of the table of gradient rules, which is in `derivatives`."""

from ort_optim.autodiff.derivatives import DERIVATIVES as RULES
from ort_optim.autodiff.derivatives import STOPS

__all__ = ["RULES", "STOPS"]
