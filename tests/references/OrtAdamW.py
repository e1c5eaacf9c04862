import numpy as np
from references.AdamW import start  # noqa: F401

CASES = {"ort-adamw": {"lr": 0.1, "eps": 0.01, "weight_decay": 0.5, "maximize": True}}


def update(rule, w, state, row, g, lr, t):
    m, v, (b1, b2) = state["exp_avg"], state["exp_avg_sq"], rule.betas
    m[row] = b1 * m[row] + (1 - b1) * (-g if rule.maximize else g)
    v[row] = b2 * v[row] + (1 - b2) * g * g
    w[row] -= lr * np.sqrt(1 - b2**t) / (1 - b1**t) * m[row] / (np.sqrt(v[row]) + rule.eps)
    w[row] *= 1 - lr * rule.weight_decay
