"""The update rules in plain NumPy, row by row and in float64. Shares no code with the package."""

import numpy as np


def summed_rows(grad, shape):
    """{row: its gradient} for a dense array, or for the fields of a sparse gradient."""
    if isinstance(grad, np.ndarray):
        return dict(enumerate(np.atleast_1d(grad).astype(np.float64)))
    indices = np.asarray(grad.indices).reshape(-1)
    values = np.asarray(grad.values, np.float64).reshape(-1, *shape[1:])
    offsets = range(len(indices) + 1) if grad.offsets is None else grad.offsets
    rows = {}
    for bag, value in enumerate(values):
        kept = [i for i in range(offsets[bag], offsets[bag + 1]) if indices[i] != grad.padding_idx]
        for i in kept:
            factor = 1 / len(kept) if grad.pooling == "mean" else 1.0
            if grad.weights is not None:
                factor *= np.asarray(grad.weights).reshape(-1)[i]
            rows[int(indices[i])] = rows.get(int(indices[i]), 0.0) + factor * value
    return rows


class Reference:
    """One parameter under one rule, whose options are read as plain attributes."""

    def __init__(self, weights, rule):
        self.rule, self.kind, self.t = rule, type(rule).__name__, 0
        self.shape = np.shape(weights)
        self.w = np.array(weights, np.float64, ndmin=1)
        rows = len(self.w)
        if self.kind == "Adagrad":
            self.state = {"sum": np.full_like(self.w, rule.initial_accumulator_value)}
        elif self.kind == "AdamW":
            self.state = {"exp_avg": np.zeros_like(self.w), "exp_avg_sq": np.zeros_like(self.w)}
        elif self.kind == "SGD":
            self.state = {"momentum_buffer": np.zeros_like(self.w)} if rule.momentum else {}
        else:
            self.state = {"sum": np.full(rows, float(rule.initial_accumulator_value))}
        if self.kind == "EnsembleRowwiseAdagrad":
            self.state["slow"] = self.w.copy() if rule.warm_start else np.zeros_like(self.w)
            if rule.mode != "table":
                self.state["counter"] = np.zeros(rows, np.int64)

    @property
    def weights(self):
        return self.w.reshape(self.shape)

    def step(self, grad, lr=None, transform=lambda g: g):
        """`transform` clips or unscales each row's summed gradient."""
        self.t += 1
        if getattr(self.rule, "mode", None) == "table":
            self.sweep()
        for row, g in summed_rows(grad, self.w.shape).items():
            getattr(self, self.kind)(row, transform(g), self.rule.lr if lr is None else lr)

    def Adagrad(self, row, g, lr):
        rule, s = self.rule, self.state["sum"]
        g = (-g if rule.maximize else g) + rule.weight_decay * self.w[row]
        s[row] += g * g
        self.w[row] -= lr / (1 + (self.t - 1) * rule.lr_decay) * g / (np.sqrt(s[row]) + rule.eps)

    def RowwiseAdagrad(self, row, g, lr):
        rule, s = self.rule, self.state["sum"]
        l2 = rule.weight_decay_mode == "l2"
        h = g + rule.weight_decay * self.w[row] if l2 else g
        s[row] += np.mean(h * h)
        step = lr / (np.sqrt(s[row]) + rule.eps)
        self.w[row] = (1 - (step if l2 else lr) * rule.weight_decay) * self.w[row] - step * g
        norm = np.sqrt(np.sum(self.w[row] ** 2))
        if 0 < rule.max_norm < norm:
            self.w[row] *= rule.max_norm / norm

    def EnsembleRowwiseAdagrad(self, row, g, lr):
        rule, slow = self.rule, self.state["slow"]
        self.RowwiseAdagrad(row, g, lr)
        if rule.mode == "table":
            return
        c = self.state["counter"]
        if rule.mode == "counter":
            c[row] += 1
        n = c[row] if rule.mode == "counter" else self.t

        def due(period):
            return n % period == 0 if rule.mode == "counter" else n // period > c[row] // period

        k = 0 if n <= rule.step_start else rule.ema_decay
        if due(rule.step_ema) and (rule.warm_start or n > rule.step_start):
            slow[row] = k * slow[row] + (1 - k) * self.w[row]
        if due(rule.step_swap) and n > rule.step_start:
            self.w[row] = slow[row]
        c[row] = n

    def sweep(self):
        rule, slow = self.rule, self.state["slow"]
        k = 0 if self.t <= rule.step_start else rule.ema_decay
        if self.t % rule.step_ema == 0:
            slow[...] = k * slow + (1 - k) * self.w
        if self.t % rule.step_swap == 0:
            self.w[...] = slow

    def AdamW(self, row, g, lr):
        rule, m, v = self.rule, self.state["exp_avg"], self.state["exp_avg_sq"]
        b1, b2 = rule.betas
        g = -g if rule.maximize else g
        m[row] = b1 * m[row] + (1 - b1) * g
        v[row] = b2 * v[row] + (1 - b2) * g * g
        self.w[row] *= 1 - lr * rule.weight_decay
        root = np.sqrt(v[row] / (1 - b2**self.t)) + rule.eps
        self.w[row] -= lr * m[row] / (1 - b1**self.t) / root

    def SGD(self, row, g, lr):
        rule = self.rule
        g = (-g if rule.maximize else g) + rule.weight_decay * self.w[row]
        if rule.momentum:
            b = self.state["momentum_buffer"]
            b[row] = g if self.t == 1 else rule.momentum * b[row] + (1 - rule.dampening) * g
            g = g + rule.momentum * b[row] if rule.nesterov else b[row]
        self.w[row] -= lr * g
