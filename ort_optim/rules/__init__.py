"""The update rules, one file each."""

from ort_optim.rules.adagrad import Adagrad
from ort_optim.rules.adamw import AdamW
from ort_optim.rules.base import Rate, Rule, Slot, State, Step
from ort_optim.rules.ensemble import EnsembleRowwiseAdagrad
from ort_optim.rules.rowwise_adagrad import RowwiseAdagrad
from ort_optim.rules.sgd import SGD

RULES: dict[str, type[Rule]] = {
    rule.__name__: rule for rule in (Adagrad, RowwiseAdagrad, EnsembleRowwiseAdagrad, AdamW, SGD)
}

__all__ = [
    "RULES",
    "SGD",
    "Adagrad",
    "AdamW",
    "EnsembleRowwiseAdagrad",
    "Rate",
    "RowwiseAdagrad",
    "Rule",
    "Slot",
    "State",
    "Step",
]
