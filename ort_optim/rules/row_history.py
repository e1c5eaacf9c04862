"""Forms of rowwise Adagrad whose decay or rate follows how often, and when, a row was touched."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from ort_optim import arguments
from ort_optim.recorder import Tensor
from ort_optim.rules.base import SMALLEST_EPS, Slot, State, Step
from ort_optim.rules.rowwise_adagrad import RowwiseAdagrad


class _Row(NamedTuple):
    """What plain rowwise Adagrad has found. `gap` is the steps since a row's last, or else 1."""

    w: Tensor
    h: Tensor
    decay: Tensor | float
    rate: Tensor
    gap: Tensor


@dataclass(frozen=True, kw_only=True)
class _Timed(RowwiseAdagrad):
    """Keeps the step at which each row was last touched, and moves it to `keep * w - rate * g`."""

    def slots(self) -> tuple[Slot, ...]:
        return (*super().slots(), Slot("prev_iter", per_row=True, dtype="int64", initial=0))

    @abstractmethod
    def _factors(self, row: _Row, state: State, step: Step) -> tuple[Tensor, Tensor, State]:
        """`keep`, `rate`, and the new state other than `sum`."""

    def update(self, w: Tensor, g: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        decay, last = step.decay(self.weight_decay), state["prev_iter"]
        h = g + decay * w if decay is not None and self.weight_decay_mode == "l2" else g
        s = state["sum"] + step.row_squares(h, True)
        rate = step.lr / (s.sqrt() + max(self.eps, SMALLEST_EPS))
        gap = last.equals(0).where(1.0, (step.t - last).cast(np.float32).op("Max", 1.0))
        row = _Row(w, h, 0.0 if decay is None else decay, rate, gap)
        keep, rate, new = self._factors(row, state, step)
        return self._limited(keep * w - rate * g, step), {"sum": s, **new}


@dataclass(frozen=True, kw_only=True)
class _Counted(_Timed):
    """Also counts each row's steps. A count halves in `counter_halflife` steps; at -1, never."""

    counter_halflife: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("counter_halflife", arguments.integer, at_least=-1)

    def slots(self) -> tuple[Slot, ...]:
        return (*super().slots(), Slot("row_counter", per_row=True))

    def _counted(self, row: _Row, state: State, step: Step) -> State:
        halflife = self.counter_halflife
        left = (row.gap * (-math.log(2) / halflife)).op("Exp") if halflife > 0 else -halflife
        now = step.t.op("Expand", state["prev_iter"].op("Shape"))
        return {"row_counter": state["row_counter"] * left + 1, "prev_iter": now}


@dataclass(frozen=True, kw_only=True)
class CounterRowwiseAdagrad(_Counted):
    """Rowwise Adagrad that decays rare rows more at each touch: FBGEMM's `WeightDecayMode.COUNTER`.

        w = (1 - halflife / count * weight_decay * rate) * w - rate * g    in mode "l2"
        w = (1 - halflife / count * weight_decay * lr) * w - rate * g      in mode "decoupled"

    Without a positive `counter_halflife`, that quotient is 1. Mode `"adagradw"` makes up for the
    decay of the steps that a row has missed. Rows decay only after step `adjustment_iter`.
    """

    weight_decay_mode: Literal["l2", "decoupled", "adagradw"] = "l2"  # type: ignore[assignment]
    adjustment_iter: int = -1

    _DECAY_MODES: ClassVar[tuple[str, ...]] = ("l2", "decoupled", "adagradw")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("adjustment_iter", arguments.integer, at_least=-1)

    @classmethod
    def trials(cls) -> Sequence[Mapping[str, Any]]:
        return [{"weight_decay": 0.1, "counter_halflife": 2}]

    def _factors(self, row: _Row, state: State, step: Step) -> tuple[Tensor, Tensor, State]:
        new, rate, halflife = self._counted(row, state, step), row.rate, self.counter_halflife
        since = (step.t - self.adjustment_iter).cast(np.float32)
        if self.weight_decay_mode == "adagradw":
            kept = 1 - step.lr * row.decay
            missed = kept.op("Pow", row.gap.op("Min", since) - 1)
            rate = rate * missed * (new["row_counter"].sqrt() if halflife < 0 else 1)
            keep = kept * missed
        else:
            rarity = halflife / new["row_counter"] if halflife > 0 else 1
            keep = 1 - (rate if self.weight_decay_mode == "l2" else step.lr) * row.decay * rarity
        return (since > 0).where(keep, 1.0), (since > 0).where(rate, row.rate), new


@dataclass(frozen=True, kw_only=True)
class CowClipRowwiseAdagrad(_Counted):
    """Rowwise Adagrad that clips each row's step by its norm: FBGEMM's `WeightDecayMode.COWCLIP`.

        limit = count * max(weight_norm_coefficient * norm(w), lower_bound)
        rate *= min(1, limit / norm(h))

    The defaults are those of Zheng et al., "CowClip" (2023). At FBGEMM's, of 0, nothing would move.
    """

    weight_norm_coefficient: float = 1.0
    lower_bound: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("weight_norm_coefficient", "lower_bound"):
            self._check(name, arguments.number)

    def _factors(self, row: _Row, state: State, step: Step) -> tuple[Tensor, Tensor, State]:
        new = self._counted(row, state, step)
        w, h = (step.row_squares(x, False).sqrt() for x in (row.w, row.h))
        limit = new["row_counter"] * (self.weight_norm_coefficient * w).op("Max", self.lower_bound)
        rate = (h > limit).where(limit / h, 1.0) * row.rate
        return 1 - (rate if self.weight_decay_mode == "l2" else step.lr) * row.decay, rate, new


@dataclass(frozen=True, kw_only=True)
class GlobalDecayRowwiseAdagrad(_Timed):
    """Rowwise Adagrad whose rows catch up on decay: FBGEMM's `WeightDecayMode.DECOUPLE_GLOBAL`.

        w *= max(lower_bound, (1 - lr * weight_decay) ** missed)

    `missed` are the steps since the row was last touched, and a step in mode `"decoupled"` follows.
    Touches count from step `start_iter` on.
    """

    weight_decay_mode: Literal["decoupled"] = "decoupled"
    start_iter: int = 0
    lower_bound: float = 0.0

    _DECAY_MODES: ClassVar[tuple[str, ...]] = ("decoupled",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("start_iter", arguments.integer)
        self._check("lower_bound", arguments.number, at_most=1)

    @classmethod
    def trials(cls) -> Sequence[Mapping[str, Any]]:
        return [{"weight_decay": 0.1}]

    def _factors(self, row: _Row, state: State, step: Step) -> tuple[Tensor, Tensor, State]:
        kept, last = 1 - step.lr * row.decay, state["prev_iter"]
        missed = kept.op("Pow", row.gap - 1).op("Max", self.lower_bound)
        moved = (step.t - last) * (step.t >= self.start_iter).cast(np.int64)
        return kept * missed, row.rate, {"prev_iter": last + moved}
