"""Choose the device, and between fused kernels and portable graphs. No choice is silent."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from ort_optim import arguments, kernels
from ort_optim.devices.base import Device
from ort_optim.devices.cpu import Cpu
from ort_optim.devices.cuda import Cuda
from ort_optim.devices.ort import onnxruntime
from ort_optim.devices.webgpu import WebGpu
from ort_optim.graph.groups import Group
from ort_optim.notices import warn
from ort_optim.rules.operators import operator_name
from ort_optim.runtime.selfcheck import compare_kernels


def open_device(name: object) -> Device:
    """`name` may also be a `torch.device`."""
    if isinstance(name, Device):
        return name
    match = re.fullmatch(r"cpu|webgpu|cuda(?::(\d+))?", str(name))
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'webgpu', got {name!r}")
    onnxruntime()
    if match[0] == "webgpu":
        return WebGpu()
    return Cpu() if match[0] == "cpu" else Cuda(int(match[1] or 0))


def choose_library(wanted: str, device: Device, groups: Sequence[Group]) -> kernels.Library | None:
    arguments.choice("kernels", wanted, ("auto", "fused", "portable"))
    if device.kind == "webgpu" and wanted == "fused":
        raise ValueError("WebGPU has no fused kernels; use kernels='auto' or 'portable'")
    if wanted == "portable" or device.kind == "webgpu":
        return None
    library = kernels.load(device.kind) if wanted == "fused" else _automatic(str(device))
    if library is None:
        return None
    plain = [group.rule for group in groups if operator_name(group.rule) not in library.operators]
    for rule in dict.fromkeys(type(rule).__name__ for rule in plain):
        if wanted == "fused":
            raise ValueError(f"{rule} has no fused kernel; use kernels='auto' or 'portable'")
        warn(f"{rule} has no fused kernel, so its portable body runs")
    return library


@functools.cache
def check_precision(precision: str, device: str, library: kernels.Library | None) -> None:
    """Warn, once a process, if that kind of device will compute in float32 instead."""
    if precision == "float32" or device == "cuda":
        return
    if precision != "bfloat16" or device != "cpu":
        reason = f"is not for device={device!r}"
    elif library is None:
        reason = "needs the fused kernels"
    elif not library.function("has_bfloat16", "")():
        reason = "needs AVX-512 BF16, AMX or Arm's BFMMLA, which this processor or build lacks"
    else:
        return
    warn(f"precision={precision!r} {reason}, so products are computed in float32", RuntimeWarning)


@functools.cache
def _automatic(device: str) -> kernels.Library | None:
    """Cached, so that the check runs and the warning is given once a process."""
    try:
        library = kernels.load(device.partition(":")[0])
    except kernels.MissingKernelsError as error:
        problem: str | None = str(error)
    else:
        problem = None if device == "cpu" else compare_kernels(open_device(device), library)
        if problem is None:
            return library
    warn(f"{problem}. Using the slower portable graphs", RuntimeWarning)
    return None
