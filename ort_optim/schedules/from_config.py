"""Build a schedule from DeepSpeed's `scheduler` block."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

from ort_optim.arguments import choice, number
from ort_optim.config import read_json, with_numbers
from ort_optim.names import listed
from ort_optim.schedules.base import Schedule
from ort_optim.schedules.lr_range import LRRangeTest
from ort_optim.schedules.one_cycle import OneCycle
from ort_optim.schedules.warmup import LinearLR, WarmupCosineLR, WarmupDecayLR, WarmupLR

_TYPES: dict[str, type[Schedule]] = {
    kind.__name__: kind
    for kind in (OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR, LRRangeTest, LinearLR)
}

# The options that the optimizer's rate stands in for.
_PEAK_RATES = ("warmup_max_lr", "lr", "initial_lr")


def schedule_from_config(
    config: Mapping[str, Any] | str | os.PathLike[str], lr: float | None = None
) -> Schedule:
    """The schedule that a DeepSpeed configuration describes.

    Args:
        config: a `scheduler` block, `{"type": ..., "params": {...}}`; a whole configuration
            that holds one; or the path of a JSON file with either.
        lr: the optimizer's rate, by default a whole configuration's `optimizer.params.lr`. It
            stands in for a peak rate that is `"auto"`, or required and left out.
    """
    if isinstance(config, str | os.PathLike):
        config = read_json(config)
    config = _mapping("config", config)
    if lr is not None:
        lr = number("lr", lr)
    if "scheduler" in config:
        lr = _optimizer_rate(config) if lr is None else lr
        config = _mapping("scheduler", config["scheduler"])
    if "type" not in config:
        raise ValueError(
            "expected a scheduler block with a 'type', or a configuration with a 'scheduler'; "
            f"got the keys {list(config)}"
        )
    _refuse_unknown("the scheduler block", config, ["type", "params"])
    kind = _TYPES[choice("the scheduler's type", config["type"], list(_TYPES))]
    params = _mapping("the scheduler's params", config.get("params", {}))
    return kind(**_options(kind, with_numbers(params), lr))


def _options(kind: type[Schedule], params: Mapping[str, Any], lr: float | None) -> dict[str, Any]:
    """The arguments for `kind`, with "auto" and a missing peak rate filled in."""
    _refuse_unknown(kind.__name__, params, sorted(field.name for field in fields(kind)))
    options = dict(params)
    for field in fields(kind):
        name, value = field.name, params.get(field.name)
        auto = isinstance(value, str) and value == "auto"
        missing = value is None and field.default is MISSING
        if name in _PEAK_RATES and (auto or missing):
            if lr is None:
                state = '"auto"' if auto else "missing"
                raise ValueError(
                    f"{kind.__name__}: {name} is {state}; give it a number, or pass the "
                    "optimizer's rate as lr"
                )
            options[name] = lr
        elif auto and name == "warmup_min_lr":
            options[name] = 0.0
        elif auto:
            raise ValueError(f'{kind.__name__}: {name} is "auto", which cannot be inferred; set it')
        elif missing:
            raise ValueError(f"{kind.__name__}: {name} is missing")
        elif isinstance(value, list | tuple):
            raise TypeError(
                f"{kind.__name__}: {name} must be one value, got {value!r}; "
                "give each group a schedule of its own"
            )
    return options


def _optimizer_rate(config: Mapping[str, Any]) -> float | None:
    match config:
        case {"optimizer": {"params": {"lr": lr}}} if lr != "auto":
            return number("optimizer.params.lr", with_numbers(lr))
    return None


def _mapping(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a JSON object or a dictionary, got {value!r}")
    return value


def _refuse_unknown(owner: str, given: Mapping[str, Any], known: Sequence[str]) -> None:
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"{owner} does not take {listed(unknown)}; it takes {', '.join(known)}")
