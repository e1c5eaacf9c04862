"""Plot a training run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def plot_curves(path: Path, title: str, errors: Sequence[float], rates: Sequence[float]) -> None:
    """`errors` has a value for the start and for each epoch; `rates` one for each step."""
    epochs = len(errors) - 1
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(errors, marker="o", markersize=3)
    left.annotate(
        f"{errors[-1]:.3f}", (epochs, errors[-1]), (0, 6), textcoords="offset points", ha="right"
    )
    right.plot(np.linspace(0, epochs, len(rates)), rates, color="tab:orange")
    right.set_ylim(bottom=0)
    for axes, label in ((left, "held-out RMSE"), (right, "learning rate")):
        axes.set(xlabel="epoch", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
