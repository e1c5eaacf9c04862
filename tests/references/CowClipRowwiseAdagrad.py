import numpy as np
from references.CounterRowwiseAdagrad import start, touch  # noqa: F401

CASES = {
    "cowclip": {"lr": 0.3, "weight_decay": 0.2, "weight_norm_coefficient": 0.3, "lower_bound": 0.5}
}


def update(rule, w, state, row, g, lr, t):
    _, count, h, rate = touch(rule, w, state, row, g, lr, t)
    weights, norm = np.sqrt(np.sum(w[row] ** 2)), np.sqrt(np.sum(h * h))
    if norm > (limit := count * max(rule.weight_norm_coefficient * weights, rule.lower_bound)):
        rate *= limit / norm
    w[row] -= (rate if rule.weight_decay_mode == "l2" else lr) * rule.weight_decay * w[
        row
    ] + rate * g
