import numpy as np

CASES = {"adam": {"lr": 0.1, "betas": (0.8, 0.99), "weight_decay": 0.1, "maximize": True}}


def start(rule, w):
    return {"exp_avg": np.zeros_like(w), "exp_avg_sq": np.zeros_like(w)}


def update(rule, w, state, row, g, lr, t):
    m, v, (b1, b2) = state["exp_avg"], state["exp_avg_sq"], rule.betas
    g = (-g if rule.maximize else g) + rule.weight_decay * w[row]
    m[row] = b1 * m[row] + (1 - b1) * g
    v[row] = b2 * v[row] + (1 - b2) * g * g
    w[row] -= lr * m[row] / (1 - b1**t) / (np.sqrt(v[row] / (1 - b2**t)) + rule.eps)
