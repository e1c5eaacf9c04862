"""A tiny run of the fused kernels beside the portable graphs, before the former are trusted."""

from __future__ import annotations

from typing import Any

import numpy as np

from ort_optim.devices.base import Device
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.contract import DOMAIN
from ort_optim.kernels import Library
from ort_optim.program.graphs import GraphBuilder
from ort_optim.recorder import value_info
from ort_optim.rules import trial_rules
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.runner import Runner
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.store import Store
from ort_optim.runtime.updates import apply_gradients


def _weights_after_two_steps(device: Device, library: Library | None) -> dict[str, np.ndarray]:
    random, rules = np.random.default_rng(0), trial_rules(lr=0.1)
    params = {name: random.standard_normal((7, 12), np.float32) for name in rules}
    store, sessions = Store(params, rules, device, StepOptions()), Sessions(device, library, 1)
    for _ in range(2):
        values = random.standard_normal((7, 12), np.float32)
        indices = random.integers(0, 7, 7)
        sparse = SparseGrad(indices, values)
        pooled = SparseGrad(indices, values[:2], offsets=[0, 3, 7], pooling="mean")
        kinds = [values, sparse, pooled]
        apply_gradients(store, sessions, {name: kinds[i % 3] for i, name in enumerate(rules)})
    return {name: np.asarray(buffer.exposed) for name, buffer in store.tensors.weights.items()}


def _layers(device: Device, library: Library) -> tuple[np.ndarray, np.ndarray]:
    """The gradient of a softmax on bags beside rows: from the kernels, and from NumPy."""
    random = np.random.default_rng(0)
    table, y = random.random((7, 12), np.float32), random.random((2, 24), np.float32)
    values = {"table": table, "ids": np.array([6, 0, 3]), "two": np.array([5, 1]), "y": y}
    values["offsets"] = np.array([0, 2, 3])
    builder = GraphBuilder()
    given = {key: builder.input(key, array.dtype, None) for key, array in values.items()}
    inputs = [given[key] for key in ("table", "ids", "offsets", "table", "two")]
    parts: dict[str, Any] = {"parts": 2, "part0.inputs": 3, "part1.inputs": 2}
    g = builder.recorder.op("LookupBags", *inputs, domain=DOMAIN, **parts)
    builder.declared.append(value_info(g, None))
    builder.output("result", given["y"].op("SoftmaxGradient", g, domain=DOMAIN))
    runner = Runner.open(Sessions(device, library, 1), "layers", builder.finish())
    rows = np.hstack([[table[6] + table[0], table[3]], table[[5, 1]]])
    return runner.run(values)["result"], y * (rows - (rows * y).sum(1, keepdims=True))


def compare_kernels(device: Device, library: Library) -> str | None:
    """What is wrong with the fused kernels, or None. A device that cannot run at all raises."""
    expected = _weights_after_two_steps(device, None)
    try:
        actual = _weights_after_two_steps(device, library)
        actual["lookup"], expected["lookup"] = _layers(device, library)
    except Exception as error:  # ORT's errors share no other base.
        return f"the fused kernels failed on {device}: {error}"
    for name in expected:
        if not np.allclose(actual[name], expected[name], rtol=1e-4, atol=1e-5):
            return f"the fused {name} kernel gave wrong numbers on {device}"
    return None
