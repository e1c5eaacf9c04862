"""Learning-rate schedules: pure functions of the step, in Python or as ONNX graphs."""

from ort_optim.schedules.base import Schedule
from ort_optim.schedules.from_config import schedule_from_config
from ort_optim.schedules.lr_range import LRRangeTest
from ort_optim.schedules.one_cycle import OneCycle
from ort_optim.schedules.warmup import LinearLR, WarmupCosineLR, WarmupDecayLR, WarmupLR

__all__ = [
    "LRRangeTest",
    "LinearLR",
    "OneCycle",
    "Schedule",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
    "schedule_from_config",
]
