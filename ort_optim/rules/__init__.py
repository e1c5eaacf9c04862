"""The update rules, one file each."""

from ort_optim.rules.adagrad import Adagrad
from ort_optim.rules.adam import Adam, AdamW, OrtAdamW
from ort_optim.rules.base import Rate, Rule, Slot, State, Step
from ort_optim.rules.ensemble import EnsembleRowwiseAdagrad
from ort_optim.rules.partial_rowwise_adam import PartialRowwiseAdam
from ort_optim.rules.row_history import (
    CounterRowwiseAdagrad,
    CowClipRowwiseAdagrad,
    GlobalDecayRowwiseAdagrad,
)
from ort_optim.rules.rowwise_adagrad import RowwiseAdagrad
from ort_optim.rules.sgd import SGD

RULES: dict[str, type[Rule]] = {
    rule.__name__: rule
    for rule in (
        Adagrad,
        RowwiseAdagrad,
        EnsembleRowwiseAdagrad,
        CounterRowwiseAdagrad,
        CowClipRowwiseAdagrad,
        GlobalDecayRowwiseAdagrad,
        Adam,
        AdamW,
        OrtAdamW,
        PartialRowwiseAdam,
        SGD,
    )
}


def trial_rules(lr: float) -> dict[str, Rule]:
    """Each listed rule with each of its `trials`, under a label."""
    rules = {}
    for name, kind in RULES.items():
        for options in kind.trials():
            label = f"{name} ({next(iter(options.values()))})" if len(kind.trials()) > 1 else name
            rules[label] = kind(lr=lr, **options)
    return rules


__all__ = [
    "RULES",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CounterRowwiseAdagrad",
    "CowClipRowwiseAdagrad",
    "EnsembleRowwiseAdagrad",
    "GlobalDecayRowwiseAdagrad",
    "OrtAdamW",
    "PartialRowwiseAdam",
    "Rate",
    "RowwiseAdagrad",
    "Rule",
    "Slot",
    "State",
    "Step",
]
