"""What a graph tells its host: the metadata that describes it, and its `status` codes."""

from __future__ import annotations

import json
from enum import IntEnum
from typing import Any

import onnx

from ort_optim import bounded_json, schedules
from ort_optim.rules import Rate

DOMAIN = "ort_optim"
METADATA_KEY = "ort_optim"
VERSION = 1
_LONGEST = 1 << 26  # Enough for 100,000 parameters.

# status = STATUS_BASE * (number of the parameter, or of the group for RATE) + cause
STATUS_BASE = 100


class Cause(IntEnum):
    """Why a step was refused. Of several, the lowest is reported. Mirrored in `status.h`."""

    STEP = 1
    LOSS_SCALE = 2
    INDEX = 3
    OFFSETS = 4
    RATE = 5
    NONFINITE = 6
    OVERFLOW = 7
    NORM = 8

    @property
    def skippable(self) -> bool:
        """Whether this is one of the faults that `nonfinite=` governs."""
        return self >= Cause.RATE


def describe_rate(rate: Rate) -> float | dict[str, Any] | None:
    """A rate as JSON: a number, a built-in schedule's config, or None for any other function."""
    if not callable(rate):
        return rate
    # A subclass of a built-in schedule may compute anything.
    built_in = getattr(schedules, type(rate).__name__, None) is type(rate)
    return rate.to_config() if built_in and isinstance(rate, schedules.Schedule) else None


def write_contract(model: onnx.ModelProto, contract: dict[str, Any]) -> None:
    model.metadata_props.add(key=METADATA_KEY, value=json.dumps({"version": VERSION, **contract}))


def read_contract(model: onnx.ModelProto) -> dict[str, Any]:
    for entry in model.metadata_props:
        if entry.key == METADATA_KEY:
            contract: dict[str, Any] = bounded_json.parse(entry.value, _LONGEST)
            if contract["version"] > VERSION:
                raise ValueError(
                    f"the graph has contract version {contract['version']}, and this release "
                    f"reads up to {VERSION}; upgrade ort-optim"
                )
            return contract
    raise ValueError(f"not an ort-optim graph: its metadata has no {METADATA_KEY!r} entry")
