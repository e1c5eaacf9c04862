import numpy as np

CASES = {
    "sgd": {"lr": 0.1, "weight_decay": 0.1},
    "sgd-damped": {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "maximize": True},
    "sgd-nesterov": {"lr": 0.1, "momentum": 0.8, "nesterov": True},
}


def start(rule, w):
    return {"momentum_buffer": np.zeros_like(w)} if rule.momentum else {}


def update(rule, w, state, row, g, lr, t):
    g = (-g if rule.maximize else g) + rule.weight_decay * w[row]
    if rule.momentum:
        b = state["momentum_buffer"]
        b[row] = g if t == 1 else rule.momentum * b[row] + (1 - rule.dampening) * g
        g = g + rule.momentum * b[row] if rule.nesterov else b[row]
    w[row] -= lr * g
