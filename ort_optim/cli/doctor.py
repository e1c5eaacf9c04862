"""`ort-optim doctor`: show what is installed, and check that it steps correctly."""

from __future__ import annotations

import platform
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from ort_optim import __version__, kernels
from ort_optim.devices.cuda import Cuda
from ort_optim.devices.ort import onnxruntime
from ort_optim.rules import SGD, Adagrad, AdamW, EnsembleRowwiseAdagrad, RowwiseAdagrad, Rule
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.optimizer import Optimizer
from ort_optim.runtime.placement import data_nodes_on_cpu
from ort_optim.runtime.selection import open_device

START = np.array([[1, 2], [3, 4]], np.float32)
GRADIENT = np.array([[1, -2], [3, 0.5]], np.float32)
STEPS = 3

_ensemble = partial(EnsembleRowwiseAdagrad, lr=0.5, step_ema=1, step_swap=2)

# The weights after steps with the gradients 1, 2 and 3 times GRADIENT, worked out in float64.
KNOWN: list[tuple[Rule, list[float]]] = [
    (Adagrad(lr=0.5), [-0.348105, 3.348105, 1.651895, 2.651895]),
    (RowwiseAdagrad(lr=0.5), [0.147383, 3.705234, 1.119431, 3.686572]),
    (_ensemble(mode="counter"), [0.430931, 3.138138, 1.744836, 3.790806]),
    (_ensemble(mode="iteration"), [0.430931, 3.138138, 1.744836, 3.790806]),
    (_ensemble(mode="table"), [0.33712, 3.32576, 1.537923, 3.75632]),
    (AdamW(lr=0.5), [-0.469116, 3.424341, 1.501033, 2.486108]),
    (SGD(lr=0.5, momentum=0.5), [-2.875, 9.75, -8.625, 2.0625]),
]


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
        paths.append("fused")
        faults += _check("fused kernels load", partial(_library_problem, opened.kind))

    for path in paths:
        for rule, expected in KNOWN:
            mode = f" ({rule.mode})" if isinstance(rule, EnsembleRowwiseAdagrad) else ""
            label = f"{path} {type(rule).__name__}{mode}"
            faults += _check(label, partial(_numbers_problem, rule, expected, device, path))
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


def _numbers_problem(rule: Rule, expected: list[float], device: str, path: str) -> str | None:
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
    for kind, weights in optimizer.params.items():
        actual = np.asarray(weights).ravel()
        if not np.allclose(actual, expected, rtol=0, atol=1e-4):
            return f"a {kind} gradient gave {actual}, not {expected}"
    return None


def _placement_problem(rule: Rule, device: str, path: str) -> str | None:
    stray = data_nodes_on_cpu(rule, device, path)
    return f"{', '.join(sorted(stray))} ran on the CPU" if stray else None
