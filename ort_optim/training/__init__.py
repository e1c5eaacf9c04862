"""Our rules in ONNX Runtime's training sessions, in Python and on a device.

Importing this needs no ONNX Runtime. Using it needs the `training` extra.
"""

from ort_optim.training.artifacts import generate_artifacts
from ort_optim.training.session import Optimizer

__all__ = ["Optimizer", "generate_artifacts"]
