import numpy as np

CASES = {"partial-adam": {"lr": 0.1, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.1}}


def start(rule, w):
    return {"exp_avg": np.zeros_like(w), "exp_avg_sq": np.zeros(len(w))}


def update(rule, w, state, row, g, lr, t):
    m, v, (b1, b2) = state["exp_avg"], state["exp_avg_sq"], rule.betas
    m[row] = b1 * m[row] + (1 - b1) * g
    v[row] = b2 * v[row] + (1 - b2) * np.mean(g * g)
    direction = m[row] / (1 - b1**t) / (np.sqrt(v[row] / (1 - b2**t)) + rule.eps)
    w[row] -= lr * (direction + rule.weight_decay * w[row])
