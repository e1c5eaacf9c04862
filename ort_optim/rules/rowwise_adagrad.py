"""Adagrad with one accumulator a row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from ort_optim import arguments
from ort_optim.recorder import Tensor
from ort_optim.rules.base import SMALLEST_EPS, Rule, Slot, State, Step


@dataclass(frozen=True, kw_only=True)
class RowwiseAdagrad(Rule):
    """Rowwise Adagrad, as FBGEMM's `EXACT_ROWWISE_ADAGRAD`. Axis 0 is the rows, at any rank.

        h    = g + weight_decay * w     in mode "l2", else g
        sum += mean(h * h)
        w    = keep * w - lr / (sqrt(sum) + eps) * h

    `keep` is `1 - lr * weight_decay` in mode `"decoupled"`, else 1. If `max_norm` is above 0, a
    touched row that ends longer than that is scaled back to it.
    """

    eps: float = 1e-8
    weight_decay: float = 0.0
    weight_decay_mode: Literal["l2", "decoupled"] = "l2"
    max_norm: float = 0.0
    initial_accumulator_value: float = 0.0

    rowwise: ClassVar[bool] = True
    _DECAY_MODES: ClassVar[tuple[str, ...]] = ("l2", "decoupled")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("eps", "weight_decay", "max_norm", "initial_accumulator_value"):
            self._check(name, arguments.number)
        self._check("weight_decay_mode", arguments.choice, allowed=self._DECAY_MODES)

    def slots(self) -> tuple[Slot, ...]:
        return (Slot("sum", per_row=True, initial=self.initial_accumulator_value),)

    def update(self, w: Tensor, g: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        decay = step.decay(self.weight_decay)
        if decay is not None and self.weight_decay_mode == "l2":
            g = g + decay * w
        elif decay is not None:
            w = (1 - step.lr * decay) * w
        s = state["sum"] + step.row_squares(g, True)
        w = w - step.lr / (s.sqrt() + max(self.eps, SMALLEST_EPS)) * g
        return self._limited(w, step), {"sum": s}

    def _limited(self, w: Tensor, step: Step) -> Tensor:
        if not self.max_norm:
            return w
        norm = step.row_squares(w, False).sqrt()
        return w * (self.max_norm / norm.op("Max", self.max_norm))
