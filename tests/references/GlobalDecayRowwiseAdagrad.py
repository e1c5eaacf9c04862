import numpy as np
from references import RowwiseAdagrad

CASES = {"global-decay": {"lr": 0.3, "weight_decay": 0.5, "start_iter": 2, "lower_bound": 0.7}}


def start(rule, w):
    return RowwiseAdagrad.start(rule, w) | {"prev_iter": np.zeros(len(w), np.int64)}


def update(rule, w, state, row, g, lr, t):
    if last := state["prev_iter"][row]:
        w[row] *= max(rule.lower_bound, (1 - lr * rule.weight_decay) ** (t - last - 1))
    if t >= rule.start_iter:
        state["prev_iter"][row] = t
    RowwiseAdagrad.update(rule, w, state, row, g, lr, t)
