import numpy as np

CASES = {
    "adagrad": {"lr": 0.3},
    "adagrad-options": {
        "lr": 2.0,
        "eps": 1e-3,
        "lr_decay": 0.1,
        "weight_decay": 0.05,
        "initial_accumulator_value": 0.1,
        "maximize": True,
    },
}


def start(rule, w):
    return {"sum": np.full_like(w, rule.initial_accumulator_value)}


def update(rule, w, state, row, g, lr, t):
    s = state["sum"]
    g = (-g if rule.maximize else g) + rule.weight_decay * w[row]
    s[row] += g * g
    w[row] -= lr / (1 + (t - 1) * rule.lr_decay) * g / (np.sqrt(s[row]) + rule.eps)
