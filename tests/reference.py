"""The update rules in plain NumPy, row by row and in float64. Shares no code with the package.

Each rule has one file in references/, named after its class, with `start`, `update`, perhaps
`sweep`, and `CASES`: the options that every path is tested with.
"""

import importlib
from pathlib import Path

import numpy as np

RULES = {
    path.stem: importlib.import_module(f"references.{path.stem}")
    for path in sorted(Path(__file__).with_name("references").glob("*.py"))
}


def summed_rows(grad, shape):
    """{row: its gradient} for a dense array, or for the fields of a sparse gradient."""
    if isinstance(grad, np.ndarray):
        return dict(enumerate(np.atleast_1d(grad).astype(np.float64)))
    indices = np.asarray(grad.indices).reshape(-1)
    values = np.asarray(grad.values, np.float64).reshape(-1, *shape[1:])
    offsets = range(len(indices) + 1) if grad.offsets is None else grad.offsets
    rows = {}
    for bag, value in enumerate(values):
        kept = [i for i in range(offsets[bag], offsets[bag + 1]) if indices[i] != grad.padding_idx]
        for i in kept:
            factor = 1 / len(kept) if grad.pooling == "mean" else 1.0
            if grad.weights is not None:
                factor *= np.asarray(grad.weights).reshape(-1)[i]
            rows[int(indices[i])] = rows.get(int(indices[i]), 0.0) + factor * value
    return rows


class Reference:
    """One parameter under one rule, whose options are read as plain attributes."""

    def __init__(self, weights, rule):
        self.rule, self.maths, self.t = rule, RULES[type(rule).__name__], 0
        self.shape = np.shape(weights)
        self.w = np.array(weights, np.float64, ndmin=1)
        self.state = self.maths.start(rule, self.w)

    @property
    def weights(self):
        return self.w.reshape(self.shape)

    def step(self, grad, lr=None, transform=lambda g: g):
        """`transform` clips or unscales each row's summed gradient."""
        self.t += 1
        if hasattr(self.maths, "sweep"):
            self.maths.sweep(self.rule, self.w, self.state, self.t)
        lr = self.rule.lr if lr is None else lr
        for row, g in summed_rows(grad, self.w.shape).items():
            self.maths.update(self.rule, self.w, self.state, row, transform(g), lr, self.t)
