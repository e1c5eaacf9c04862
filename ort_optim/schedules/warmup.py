"""Schedules that warm up, then hold or decay."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from ort_optim.arguments import choice, integer, number
from ort_optim.schedules.arithmetic import Number, at_most, between, fraction, log, sin, where
from ort_optim.schedules.base import Schedule


@dataclass(frozen=True, kw_only=True)
class _Warmup(Schedule):
    """The warm-up that DeepSpeed's three schedules share."""

    warmup_num_steps: int = 1000
    warmup_type: Literal["log", "linear"] = "log"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("warmup_num_steps", integer)
        self._check("warmup_type", choice, allowed=("log", "linear"))
        if self.warmup_num_steps < 2:
            self._override("warmup_num_steps", 2, "acts as 2, as in DeepSpeed")

    def _warmth(self, p: Number) -> Number:
        """From 0 at the start to 1 at the end of the warm-up, and 1 after it."""
        if self.warmup_type == "linear":
            return fraction(p, self.warmup_num_steps)
        return at_most(log(p + 1) / math.log(self.warmup_num_steps), 1.0)


@dataclass(frozen=True, kw_only=True)
class WarmupLR(_Warmup):
    """Rise from `warmup_min_lr` to `warmup_max_lr`, and stay there. As in DeepSpeed.

    Over `n = warmup_num_steps` steps, the part of the rise done is `log(p + 1) / log(n)`, or
    `p / n` with `warmup_type="linear"`.
    """

    warmup_min_lr: float = 0.0
    warmup_max_lr: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("warmup_min_lr", "warmup_max_lr")

    def _rate(self, p: Number) -> Number:
        return between(self.warmup_min_lr, self.warmup_max_lr, self._warmth(p))


@dataclass(frozen=True, kw_only=True)
class WarmupDecayLR(_Warmup):
    """Rise as `WarmupLR`, then fall linearly to `warmup_min_lr` at `total_num_steps`.

    As in DeepSpeed.
    """

    total_num_steps: int
    warmup_min_lr: float = 0.0
    warmup_max_lr: float = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("warmup_min_lr", "warmup_max_lr")
        _check_total(self, "total_num_steps", "warmup_num_steps")

    def _rate(self, p: Number) -> Number:
        warmup, total = self.warmup_num_steps, self.total_num_steps
        x = where(p < warmup, self._warmth(p), fraction(total - p, total - warmup))
        return between(self.warmup_min_lr, self.warmup_max_lr, x)


@dataclass(frozen=True, kw_only=True)
class WarmupCosineLR(_Warmup):
    """Rise as `WarmupLR`, then fall along half a cosine. As in DeepSpeed.

    Args:
        lr: the peak, which DeepSpeed takes from the optimizer.
        total_num_steps: the last of this many steps is the first at the final rate.
        warmup_min_ratio: the first rate, as a part of `lr`.
        cos_min_ratio: the final rate, as a part of `lr`.
    """

    lr: float
    total_num_steps: int
    warmup_min_ratio: float = 0.0
    cos_min_ratio: float = 0.0001

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("lr", number)
        self._check("warmup_min_ratio", number, at_most=1)
        self._check("cos_min_ratio", number, at_most=1)
        _check_total(self, "total_num_steps", "warmup_num_steps")

    def _rate(self, p: Number) -> Number:
        warmup, total = self.warmup_num_steps, self.total_num_steps
        # (1 + cos(pi * t)) / 2 as sin(pi / 2 * (1 - t)) ** 2: ONNX Runtime 1.19 has no float64 Cos.
        wave = sin(math.pi / 2 * fraction(total - 1 - p, total - warmup))
        rising = between(self.lr * self.warmup_min_ratio, self.lr, self._warmth(p))
        falling = between(self.lr * self.cos_min_ratio, self.lr, wave * wave)
        return where(p < warmup, rising, falling)


@dataclass(frozen=True, kw_only=True)
class LinearLR(Schedule):
    """Rise linearly from 0 to `initial_lr`, then fall to 0 at `total_step_count`.

    As ONNX Runtime's C++ `LinearLRScheduler`; not PyTorch's class of this name.
    """

    warmup_step_count: int
    total_step_count: int
    initial_lr: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("initial_lr", number)
        self._check("warmup_step_count", integer)
        _check_total(self, "total_step_count", "warmup_step_count")

    def _rate(self, p: Number) -> Number:
        warmup, total = self.warmup_step_count, self.total_step_count
        x = where(p < warmup, fraction(p, warmup), fraction(total - p, total - warmup))
        return self.initial_lr * x


def _check_total(schedule: Schedule, total: str, warmup: str) -> None:
    """Check the option named `total`. A warm-up that outlasts it still runs to its own end."""
    schedule._check(total, integer, at_least=1)
    steps = getattr(schedule, warmup)
    if getattr(schedule, total) < steps:
        reason = f"has no effect below {warmup}={steps}: the rate drops when the warm-up ends"
        schedule._override(total, steps, reason)
