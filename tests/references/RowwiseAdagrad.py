import numpy as np

CASES = {
    "rowwise": {"lr": 0.3},
    "rowwise-l2": {"lr": 2.0, "weight_decay": 0.1, "initial_accumulator_value": 0.2},
    "rowwise-decoupled-max-norm": {
        "lr": 0.3,
        "weight_decay": 0.1,
        "weight_decay_mode": "decoupled",
        "max_norm": 1.5,
    },
}


def start(rule, w):
    return {"sum": np.full(len(w), float(rule.initial_accumulator_value))}


def update(rule, w, state, row, g, lr, t):
    s, l2 = state["sum"], rule.weight_decay_mode == "l2"
    h = g + rule.weight_decay * w[row] if l2 else g
    s[row] += np.mean(h * h)
    step = lr / (np.sqrt(s[row]) + rule.eps)
    w[row] = (1 - (step if l2 else lr) * rule.weight_decay) * w[row] - step * g
    norm = np.sqrt(np.sum(w[row] ** 2))
    if 0 < rule.max_norm < norm:
        w[row] *= rule.max_norm / norm
