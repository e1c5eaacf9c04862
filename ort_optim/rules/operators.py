"""Which operator stands for a rule in a graph. A kernel of that name replaces its portable body."""

from __future__ import annotations

import inspect
import re
from dataclasses import fields
from typing import Any

from ort_optim.rules.base import Rule

CUSTOM = "Custom"  # No kernel's name starts with this.

# Stored graphs may call a user's own rule by its bare name, so no later kernel may take one.
_BARE = frozenset({"Adagrad", "RowwiseAdagrad", "EnsembleRowwiseAdagrad", "AdamW", "SGD"})


def built_in(rule: Rule) -> type[Rule] | None:
    """The class of this package that `rule` computes exactly as; a subclass may change anything."""
    changed: set[str] = set()
    for kind in type(rule).__mro__:
        if kind.__module__.startswith(f"{__package__}."):
            changed -= {field.name for field in fields(kind)}
            own = [name for name in changed if hasattr(kind, name) and not name.startswith("__")]
            return None if inspect.isabstract(kind) or own else kind
        changed |= vars(kind).keys() - {"_abc_impl"}
    return None


def operator_name(rule: Rule) -> str:
    if (kind := built_in(rule)) is None:
        return CUSTOM + re.sub(r"\W|_", "", type(rule).__name__, flags=re.ASCII)
    return kind.__name__ if kind.__name__ in _BARE else f"Update{kind.__name__}"


def operator_attributes(rule: Rule) -> dict[str, Any]:
    """The options that a kernel reads. A portable body has them inside it."""
    if (kind := built_in(rule)) is None:
        return {}
    added = {field.name for field in fields(rule)} - {field.name for field in fields(kind)}
    return {name: value for name, value in rule.attributes().items() if name not in added}
