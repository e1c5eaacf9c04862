import numpy as np
from references import RowwiseAdagrad

_PERIODS = {"lr": 0.3, "step_ema": 2, "step_swap": 3, "ema_decay": 0.7}
CASES = {
    f"ensemble-{mode}{suffix}": {"mode": mode, **_PERIODS, **options}
    for mode in ("counter", "iteration", "table")
    for suffix, options in {
        "": {},
        "-late": {"step_start": 3, "weight_decay": 0.1, "max_norm": 2.0},
        "-cold": {"step_start": 2, "warm_start": False},
    }.items()
}


def start(rule, w):
    state = RowwiseAdagrad.start(rule, w)
    state["slow"] = w.copy() if rule.warm_start else np.zeros_like(w)
    if rule.mode != "table":
        state["counter"] = np.zeros(len(w), np.int64)
    return state


def update(rule, w, state, row, g, lr, t):
    RowwiseAdagrad.update(rule, w, state, row, g, lr, t)
    if rule.mode == "table":
        return
    slow, c = state["slow"], state["counter"]
    if rule.mode == "counter":
        c[row] += 1
    n = c[row] if rule.mode == "counter" else t

    def due(period):
        return n % period == 0 if rule.mode == "counter" else n // period > c[row] // period

    k = 0 if n <= rule.step_start else rule.ema_decay
    if due(rule.step_ema) and (rule.warm_start or n > rule.step_start):
        slow[row] = k * slow[row] + (1 - k) * w[row]
    if due(rule.step_swap) and n > rule.step_start:
        w[row] = slow[row]
    c[row] = n


def sweep(rule, w, state, t):
    if rule.mode != "table":
        return
    slow, k = state["slow"], 0 if t <= rule.step_start else rule.ema_decay
    if t % rule.step_ema == 0:
        slow[...] = k * slow + (1 - k) * w
    if t % rule.step_swap == 0:
        w[...] = slow
