"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_optim import arguments
from ort_optim.recorder import Tensor
from ort_optim.rules.base import SMALLEST_EPS, Rate, Rule, Slot, State, Step


def _betas(name: str, value: Any) -> tuple[float, ...]:
    if np.shape(value) != (2,):
        raise TypeError(f"{name} must be a pair of numbers, got {value!r}")
    return tuple(arguments.number(f"{name}[{i}]", beta, below=1) for i, beta in enumerate(value))


@dataclass(frozen=True, kw_only=True)
class Moments(Rule):
    """What Adam's family shares. `b1` is the `momentum` input, which a schedule can cycle."""

    lr: Rate = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("betas", _betas)
        self._check("eps", arguments.number)
        self._check("weight_decay", arguments.number)

    def slots(self) -> tuple[Slot, ...]:
        return Slot("exp_avg"), Slot("exp_avg_sq", per_row=self.rowwise)

    def initial_momentum(self) -> float:
        return self.betas[0]

    def attributes(self) -> dict[str, Any]:
        attributes = self.options()
        attributes["beta2"] = attributes.pop("betas")[1]
        return attributes

    def _decayed(self, w: Tensor, step: Step) -> Tensor:
        decay = step.decay(self.weight_decay)
        return w if decay is None else (1 - step.lr * decay) * w

    def _root(self, v: Tensor, unbias: Tensor) -> Tensor:
        return v.sqrt() / unbias + max(self.eps, SMALLEST_EPS)

    def _moved(self, w: Tensor, g: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        b1, b2, t = step.momentum, np.float32(self.betas[1]), step.t.cast("float32")
        m = b1 * state["exp_avg"] + (1 - b1) * g
        kept, share = b2 * state["exp_avg_sq"], float(1 - b2)
        v = kept + (share * step.row_squares(g, True) if self.rowwise else share * g * g)
        root = self._root(v, (1 - b2**t).sqrt())
        return w - step.lr / (1 - b1**t) * (m / root), {"exp_avg": m, "exp_avg_sq": v}


@dataclass(frozen=True, kw_only=True)
class Adam(Moments):
    """Adam, as `torch.optim.Adam`.

        g += weight_decay * w
        m  = b1 * m + (1 - b1) * g
        v  = b2 * v + (1 - b2) * g * g
        w -= lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)

    With a sparse gradient only the touched rows change: the moments of the others do not decay.
    """

    maximize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("maximize", arguments.flag)

    def update(self, w: Tensor, g: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        if self.maximize:
            g = -g
        if (decay := step.decay(self.weight_decay)) is not None:
            g = g + decay * w
        return self._moved(w, g, state, step)


@dataclass(frozen=True, kw_only=True)
class AdamW(Moments):
    """AdamW, as `torch.optim.AdamW`.

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g * g
        w = (1 - lr * weight_decay) * w - lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)

    With a sparse gradient only the touched rows change: the moments of the others do not decay.
    """

    weight_decay: float = 0.01
    maximize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("maximize", arguments.flag)

    def update(self, w: Tensor, g: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        if self.maximize:
            g = -g
        return self._moved(self._decayed(w, step), g, state, step)


@dataclass(frozen=True, kw_only=True)
class OrtAdamW(AdamW):
    """AdamW as ONNX Runtime's training package has it, to go on with a run of that package.

    w -= lr * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + eps)
    w *= 1 - lr * weight_decay
    """

    eps: float = 1e-6
    weight_decay: float = 0.0

    def _root(self, v: Tensor, unbias: Tensor) -> Tensor:
        return (v.sqrt() + max(self.eps, SMALLEST_EPS)) / unbias

    def update(self, w: Tensor, g: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        w, new = self._moved(w, -g if self.maximize else g, state, step)
        return self._decayed(w, step), new
