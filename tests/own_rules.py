"""Rules as a user writes them, each with its update of whole rows in NumPy as `by_hand`."""

from dataclasses import dataclass

import numpy as np

from ort_optim.rules import Rule, Slot


@dataclass(frozen=True, kw_only=True)
class Lion(Rule):
    """The weights read the old momentum, and the new momentum does not depend on them."""

    betas: tuple = (0.9, 0.99)

    def slots(self):
        return (Slot("momentum"),)

    def update(self, w, g, state, step):
        (b1, b2), m = self.betas, state["momentum"]
        return w - step.lr * (b1 * m + (1 - b1) * g).op("Sign"), {"momentum": b2 * m + (1 - b2) * g}

    def by_hand(self, w, g, state, t):
        (b1, b2), m = self.betas, state["momentum"]
        return w - self.lr * np.sign(b1 * m + (1 - b1) * g), {"momentum": b2 * m + (1 - b2) * g}


@dataclass(frozen=True, kw_only=True)
class Swap(Rule):
    """Each tensor takes the old value of another, and one is overwritten without being read."""

    def slots(self):
        return Slot("other", initial=2), Slot("grad"), Slot("step", per_row=True, dtype="int64")

    def update(self, w, g, state, step):
        return state["other"] * 1, {"other": w - state["grad"], "grad": g, "step": step.t}

    def by_hand(self, w, g, state, t):
        return state["other"], {"other": w - state["grad"], "grad": g, "step": t}


@dataclass(frozen=True, kw_only=True)
class RowNormed(Rule):
    """It uses rows without saying so, and leaves one slot out of its result."""

    limits: tuple = ((np.float32(0.5), float("inf")),)
    note: str | None = None

    def slots(self):
        return (Slot("count", initial=3),)

    def update(self, w, g, state, step):
        return w - step.lr * state["count"] * g / (step.row_squares(g, False) + 1), {}

    def by_hand(self, w, g, state, t):
        return w - self.lr * state["count"] * g / (np.sum(g * g) + 1), {}


OWN_RULES = {"lion": Lion(lr=0.1), "swap": Swap(), "row-normed": RowNormed(lr=0.1)}
