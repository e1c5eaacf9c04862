"""`ort-optim doctor`: show what is installed, and check that it steps correctly."""

from __future__ import annotations

import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ort_optim import __version__, kernels
from ort_optim.cli.placement import data_nodes_on_cpu
from ort_optim.devices.cuda import Cuda
from ort_optim.devices.ort import onnxruntime
from ort_optim.graph.build import build_graph
from ort_optim.graph.contract import read_contract
from ort_optim.graph.params import Param
from ort_optim.rules import (
    Rule,
    trial_rules,
)
from ort_optim.rules.operators import operator_name
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.optimizer import Optimizer
from ort_optim.runtime.selection import open_device

START = np.array([[1, 2], [3, 4]], np.float32)
GRADIENT = np.array([[1, -2], [3, 0.5]], np.float32)
STEPS = 3
RATE = 0.5


def expected_weights(rule: Rule) -> np.ndarray:
    """After steps with the gradients 1, 2, ... times GRADIENT, by ONNX's own NumPy evaluator."""
    model = build_graph({"w": Param(START.shape)}, rule)
    evaluator, [entry] = ReferenceEvaluator(model), read_contract(model)["parameters"]
    feeds: dict[str, Any] = {"w": START, "learning_rate": np.array(RATE, np.float32)}
    feeds["momentum"] = np.array(rule.initial_momentum() or 0, np.float32)
    for slot in entry["state"].values():
        initial = START if slot["initial"] == "weights" else slot["initial"]
        feeds[slot["input"]] = np.full(slot["shape"], initial, slot["dtype"])
    tensors = [entry["weights"], *entry["state"].values()]
    for step in range(1, STEPS + 1):
        feeds |= {"step": np.array(step), entry["gradient"]["inputs"]["values"]: step * GRADIENT}
        results = evaluator.run([tensor["output"] for tensor in tensors], feeds)
        feeds |= zip((tensor["input"] for tensor in tensors), results, strict=True)
    return feeds["w"].ravel()


def run_doctor(device: str) -> int:
    """Returns 0 if all is well. Kernels that were never built are reported, and are no fault."""
    runtime = onnxruntime()
    print(f"ort-optim {__version__}, Python {platform.python_version()} on {platform.machine()}")
    print(f"onnxruntime {runtime.__version__}, onnx {onnx.__version__}, numpy {np.__version__}")
    print(f"providers: {', '.join(runtime.get_available_providers())}")
    opened = open_device(device)
    print(f"device: {opened}" + (f" ({opened.name})" if isinstance(opened, Cuda) else ""))

    paths, faults = ["portable"], 0
    try:
        kernels.library_path(opened.kind)
    except kernels.MissingKernelsError as error:
        print(f"fused kernels: none; {error}")
    else:
        faults += _check("fused kernels load", partial(_library_problem, opened.kind))
        paths += [] if faults else ["fused"]

    for path in paths:
        for name, rule in trial_rules(RATE).items():
            label = f"{path} {name}"
            if path == "fused" and operator_name(rule) not in kernels.load(opened.kind).operators:
                print(f"none  {label}: it has only its portable body")
                continue
            faults += _check(label, partial(_numbers_problem, rule, device, path))
            if opened.kind == "cuda":
                problem = partial(_placement_problem, rule, device, path)
                faults += _check(f"{label} keeps its data on the GPU", problem)
    print(f"faults: {faults or 'none'}")
    return 1 if faults else 0


def _check(label: str, find_problem: Callable[[], str | None]) -> bool:
    try:
        problem = find_problem()
    except Exception as error:  # Whatever it is, report it and go on to the next check.
        problem = " ".join(str(error).split())
    print(f"ok    {label}" if problem is None else f"FAULT {label}: {problem}", flush=True)
    return problem is not None


def _library_problem(kind: str) -> None:
    library = kernels.load(kind)
    print(f"fused kernels: {library.variant}, from {library.path}")


def _numbers_problem(rule: Rule, device: str, path: str) -> str | None:
    params = {kind: START.copy() for kind in ("dense", "sparse", "pooled")}
    optimizer = Optimizer(params, rule, device=device, kernels=path)
    for step in range(1, STEPS + 1):
        g = step * GRADIENT
        optimizer.step(
            {
                "dense": g,
                "sparse": SparseGrad([1, 0, 1], [g[1] / 2, g[0], g[1] / 2]),
                "pooled": SparseGrad([0, 0, 1], g, offsets=[0, 2, 3], pooling="mean"),
            }
        )
    expected = expected_weights(rule)
    for kind, weights in optimizer.params.items():
        actual = np.asarray(weights).ravel()
        if not np.allclose(actual, expected, rtol=0, atol=1e-4):
            return f"a {kind} gradient gave {actual}, not {expected}"
    return None


def _placement_problem(rule: Rule, device: str, path: str) -> str | None:
    stray = data_nodes_on_cpu(rule, device, path)
    return f"{', '.join(sorted(stray))} ran on the CPU" if stray else None
