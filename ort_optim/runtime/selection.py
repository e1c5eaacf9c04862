"""Choose the device, and between fused kernels and portable graphs. No choice is silent."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Sequence

from ort_optim import arguments, kernels
from ort_optim.devices.base import Cpu, Device
from ort_optim.devices.cuda import Cuda
from ort_optim.devices.ort import onnxruntime
from ort_optim.graph.groups import Group


def open_device(name: object) -> Device:
    """`name` may also be a `torch.device`."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {name!r}")
    onnxruntime()
    return Cpu() if match[0] == "cpu" else Cuda(int(match[1] or 0))


def choose_library(wanted: str, device: Device, groups: Sequence[Group]) -> kernels.Library | None:
    arguments.choice("kernels", wanted, ("auto", "fused", "portable"))
    if wanted == "portable":
        return None
    library = kernels.load(device.kind) if wanted == "fused" else _automatic(str(device))
    for rule in {type(group.rule).__name__ for group in groups} - kernels.OPERATORS:
        if wanted == "fused":
            raise ValueError(f"{rule} has no fused kernel; use kernels='auto' or 'portable'")
        if library is not None:
            warnings.warn(f"{rule} has no fused kernel, so its portable body runs", stacklevel=4)
    return library


@functools.cache
def _automatic(device: str) -> kernels.Library | None:
    """Cached, so that the check runs and the warning is given once a process."""
    try:
        library = kernels.load(device.partition(":")[0])
    except kernels.MissingKernelsError as error:
        problem: str | None = str(error)
    else:
        problem = None if device == "cpu" else _disagreement(device)
        if problem is None:
            return library
    warnings.warn(f"{problem}. Using the slower portable graphs", RuntimeWarning, stacklevel=5)
    return None


def _disagreement(device: str) -> str | None:
    from ort_optim.runtime.selfcheck import compare_kernels  # It builds optimizers.

    return compare_kernels(device)
