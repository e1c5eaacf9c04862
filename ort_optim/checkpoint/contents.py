"""What a checkpoint holds of an optimizer: the names of its tensors, and its metadata."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import numpy as np

from ort_optim import arguments, schedules
from ort_optim.devices.buffers import Buffer, HostBuffer
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.contract import describe_rate
from ort_optim.graph.groups import Group
from ort_optim.rules import Rate


@dataclass(frozen=True)
class Progress:
    """What changes during a run, besides its tensors. `rates` has one entry a group.

    `streak` counts the steps since an adaptive loss scale last changed.
    """

    step_count: int
    skipped_steps: int
    seed: int
    loss_scale: float | None
    rates: Sequence[Rate]
    streak: int = 0


@dataclass(frozen=True)
class Untrained:
    """A model's tensors that no rule updates, and what else a checkpoint must know of the model.

    Attributes:
        saved: Those that a checkpoint holds: what steps move, and what a load or the user has set.
        once_trained, added, separated, tied, unadapted: For older checkpoints; see `Roles`.
        base: The `fingerprint` of each of the model's frozen weights.
        lora_scales: The `alpha / rank` of each tensor of an adapter.
    """

    tensors: dict[str, Buffer] = field(default_factory=dict)
    saved: set[str] = field(default_factory=set)
    once_trained: Collection[str] = ()
    added: Collection[str] = ()
    separated: Mapping[str, str] = field(default_factory=dict)
    tied: Mapping[str, str] = field(default_factory=dict)
    unadapted: Collection[str] = ()
    base: Mapping[str, str] = field(default_factory=dict)
    lora_scales: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Section:
    """Work that is under way, such as a sum of gradients: plain JSON, and arrays by name."""

    metadata: Any
    arrays: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Contents:
    """A live optimizer, as a checkpoint sees it.

    `keyed` says of each table that takes raw ids whether it has just those that it was given.
    """

    weights: Mapping[str, Buffer]
    state: Mapping[str, Mapping[str, Buffer]]
    groups: Sequence[Group]
    options: StepOptions
    progress: Progress
    untrained: Untrained
    keyed: Mapping[str, bool] = field(default_factory=dict)
    sections: Mapping[str, Section] = field(default_factory=dict)
    weights_only: bool = False

    def tensors(self) -> dict[str, Buffer]:
        untrained = self.untrained
        return (
            {weights_key(name): buffer for name, buffer in self.weights.items()}
            | {
                state_key(n, slot): b
                for n, slots in ({} if self.weights_only else self.state).items()
                for slot, b in slots.items()
            }
            | {
                buffer_key(name): b
                for name, b in untrained.tensors.items()
                if name in untrained.saved
            }
            | {
                f"{title}/{name}": HostBuffer(np.asarray(array, order="C"))
                for title, section in self.sections.items()
                for name, array in section.arrays.items()
                if array.size
            }
        )

    def metadata(self) -> dict[str, Any]:
        progress, sections = self.progress, {k: s.metadata for k, s in self.sections.items()}
        untrained = self.untrained
        optional = {
            "lora_scales": dict(untrained.lora_scales),
            "base": {
                name: own for name, own in untrained.base.items() if name not in untrained.saved
            },
            "restored": [*untrained.separated, *untrained.tied],
            "loss_scale_streak": progress.streak,
            "sections": sections,
            "weights_only": self.weights_only,
        }
        return {
            "step_count": progress.step_count,
            "skipped_steps": progress.skipped_steps,
            "seed": progress.seed,
            **self.options.saved(),
            "loss_scale": progress.loss_scale,
            "groups": [
                {
                    "pattern": group.pattern,
                    "parameters": list(group.names),
                    "rule": type(group.rule).__name__,
                    "options": group.rule.options(),
                    "learning_rate": describe_rate(rate),
                }
                for group, rate in zip(self.groups, progress.rates, strict=True)
            ],
            **{key: value for key, value in optional.items() if value},
        }


# A tensor's own name comes last, so it may hold anything and still collide with nothing.
def weights_key(name: str) -> str:
    return f"params/{name}"


def state_key(name: str, slot: str) -> str:
    return f"state/{quote(slot, safe='')}/{name}"


def buffer_key(name: str) -> str:
    return f"buffers/{name}"


def rows_key(name: str) -> str:
    return f"rows/{name}"


def owner(key: str) -> str:
    """The name in any of those keys."""
    return key.split("/", 2 if key.startswith("state/") else 1)[-1]


def fingerprint(array: np.ndarray) -> str:
    """What tells one model's weights from another's. It reads only 16 stretches of a large one."""
    flat, digest = array.reshape(-1), hashlib.sha256(repr(array.shape).encode())
    for start in range(0, flat.size, max(flat.size // 16, 1024)):
        digest.update(flat[start : start + 1024].tobytes())
    return digest.hexdigest()[:16]


def can_save(rate: Rate) -> bool:
    """Whether `rate` is a number or a built-in schedule."""
    return describe_rate(rate) is not None


def decode_rate(saved: Any) -> Rate | None:
    """A group's `learning_rate`; None stands for a function of the user's own."""
    if isinstance(saved, dict):
        return schedules.schedule_from_config(saved)
    return None if saved is None else arguments.number("learning_rate", saved)


def checked_metadata(saved: Any) -> dict[str, Any]:
    """`saved`, with defaults for the options that it lacks, since it may be older than they are.

    Raises a `KeyError`, `TypeError` or `ValueError` unless `Contents` could have written it.
    """
    defaults = {"skipped_steps": 0, "seed": 0, **StepOptions().saved(), "loss_scale": None}
    metadata = saved | {key: value for key, value in defaults.items() if key not in saved}
    for name in ("step_count", "skipped_steps", "seed"):
        if type(metadata[name]) is not int:
            raise TypeError(f"{name} must be an integer, got {metadata[name]!r}")
        arguments.integer(name, metadata[name], at_most=2**32 - 1 if name == "seed" else 2**62)
    arguments.integer("loss_scale_streak", metadata.get("loss_scale_streak", 0), at_most=2**24)
    StepOptions(metadata["nonfinite"], metadata["clip_norm"], metadata["clip_value"])
    if (scale := metadata["loss_scale"]) is not None:
        arguments.number("1 / loss_scale", 1 / arguments.number("loss_scale", scale, positive=True))
    for name in ("sections", "lora_scales", "base"):
        if not isinstance(metadata.get(name, {}), dict):
            raise TypeError(f"{name} must be an object")
    if not isinstance(metadata.get("restored", []), list):
        raise TypeError("restored must be a list")
    if not isinstance(metadata.get("sections", {}).get("keys", {}), dict):
        raise TypeError("keys must be an object")
    for group in metadata["groups"]:
        match group:
            case {
                "pattern": str(),
                "rule": str(),
                "options": dict(),
                "parameters": list(names),
            } if all(isinstance(name, str) for name in names):
                decode_rate(group["learning_rate"])
            case _:
                raise ValueError(f"a group is malformed: {group!r}")
    return metadata
