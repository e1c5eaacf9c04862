"""A tiny run of the fused kernels beside the portable graphs, before the former are trusted."""

from __future__ import annotations

import numpy as np

from ort_optim.rules import SGD, Adagrad, AdamW, EnsembleRowwiseAdagrad, RowwiseAdagrad, Rule
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.optimizer import Optimizer

_RULES: dict[str, Rule] = {
    "adagrad": Adagrad(lr=0.1),
    "rowwise": RowwiseAdagrad(lr=0.1),
    "ensemble": EnsembleRowwiseAdagrad(lr=0.1, step_ema=1, step_swap=2),
    "adamw": AdamW(lr=0.1),
    "sgd": SGD(lr=0.1, momentum=0.5),
}


def _weights_after_two_steps(device: str, kernels: str) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    params = {name: random.standard_normal((7, 12), np.float32) for name in _RULES}
    optimizer = Optimizer(params, _RULES, device=device, kernels=kernels, threads=1)
    for _ in range(2):
        values = random.standard_normal((7, 12), np.float32)
        indices = random.integers(0, 7, 7)
        sparse = SparseGrad(indices, values)
        pooled = SparseGrad(indices, values[:2], offsets=[0, 3, 7], pooling="mean")
        optimizer.step(dict(zip(_RULES, [values, sparse, pooled, values, values], strict=True)))
    return {name: np.asarray(array) for name, array in optimizer.params.items()}


def compare_kernels(device: str) -> str | None:
    """What is wrong with the fused kernels, or None. A device that cannot run at all raises."""
    expected = _weights_after_two_steps(device, "portable")
    try:
        actual = _weights_after_two_steps(device, "fused")
    except Exception as error:  # ORT's errors share no other base.
        return f"the fused kernels failed on {device}: {error}"
    for name, rule in _RULES.items():
        if not np.allclose(actual[name], expected[name], rtol=1e-4, atol=1e-5):
            return f"the fused {type(rule).__name__} kernel gave wrong numbers on {device}"
    return None
