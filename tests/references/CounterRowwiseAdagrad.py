import numpy as np

_DECAY = {"lr": 0.3, "weight_decay": 0.2}
CASES = {
    "counter-l2": {**_DECAY, "counter_halflife": 3, "adjustment_iter": 2, "max_norm": 4.0},
    "counter-adagradw": {**_DECAY, "weight_decay_mode": "adagradw"},
}


def start(rule, w):
    state = {"sum": np.full(len(w), float(rule.initial_accumulator_value))}
    return state | {"prev_iter": np.zeros(len(w), np.int64), "row_counter": np.zeros(len(w))}


def touch(rule, w, state, row, g, lr, t):
    """Returns the gap, the count, `h` and the plain rate."""
    gap, halflife = (
        t - state["prev_iter"][row] if state["prev_iter"][row] else 1,
        rule.counter_halflife,
    )
    left = 0.5 ** (gap / halflife) if halflife > 0 else 0 if halflife == 0 else 1
    state["row_counter"][row], state["prev_iter"][row] = 1 + left * state["row_counter"][row], t
    h = g + rule.weight_decay * w[row] * (rule.weight_decay_mode == "l2")
    state["sum"][row] += np.mean(h * h)
    return gap, state["row_counter"][row], h, lr / (np.sqrt(state["sum"][row]) + rule.eps)


def update(rule, w, state, row, g, lr, t):
    gap, count, _, rate = touch(rule, w, state, row, g, lr, t)
    mode, halflife = rule.weight_decay_mode, rule.counter_halflife
    if t <= rule.adjustment_iter:
        w[row] -= rate * g
    elif mode == "adagradw":
        kept = 1 - lr * rule.weight_decay
        w[row] = kept * w[row] - rate * (np.sqrt(count) if halflife == -1 else 1) * g
        w[row] *= kept ** (min(gap, t - rule.adjustment_iter) - 1)
    else:
        decay = rule.weight_decay * (halflife / count if halflife > 0 else 1)
        w[row] -= (rate if mode == "l2" else lr) * decay * w[row] + rate * g
    if 0 < rule.max_norm < (norm := np.sqrt(np.sum(w[row] ** 2))):
        w[row] *= rule.max_norm / norm
