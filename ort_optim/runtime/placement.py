"""Find out from ORT's own trace which provider ran each node."""

from __future__ import annotations

import json
import math
import tempfile
from pathlib import Path

import numpy as np

from ort_optim.rules import Rule
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.optimizer import Optimizer

# ORT keeps arithmetic on shapes on the CPU by design. No shape has this many entries.
_DATA_ELEMENTS = 9


class _Traced(Optimizer):
    def events(self) -> list[dict]:
        paths = (Path(step.program.session.end_profiling()) for step in self._steps.values())
        return [event for path in paths for event in json.loads(path.read_text())]


def data_nodes_on_cpu(rule: Rule, device: str, kernels: str) -> set[str]:
    """The operators that read tensor data on the CPU, in steps with every kind of gradient."""
    values, indices = np.ones((20, 12), np.float32), np.arange(20) % 13
    grads = {
        "dense": values,
        "half": SparseGrad(indices, values, weights=indices, padding_idx=0),
        "pooled": SparseGrad(indices, values[:10], offsets=np.arange(11) * 2, pooling="mean"),
    }
    params = {name: values.astype("float16" if name == "half" else "float32") for name in grads}
    with tempfile.TemporaryDirectory() as folder:
        optimizer = _Traced(params, rule, device=device, kernels=kernels, clip_norm=1, loss_scale=2)
        optimizer._trace_prefix = str(Path(folder) / "trace")
        for _ in range(2):
            optimizer.step(grads)
        runs = [event.get("args", {}) for event in optimizer.events()]
    return {
        run["op_name"]
        for run in runs
        if run.get("provider") == "CPUExecutionProvider"
        for tensor in run.get("input_type_shape", ())
        if any(math.prod(shape) >= _DATA_ELEMENTS for shape in tensor.values())
    }
