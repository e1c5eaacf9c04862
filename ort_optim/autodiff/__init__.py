"""Reverse-mode differentiation of an ONNX inference model into standard operators."""

from ort_optim.autodiff.backward import Gradients, differentiate
from ort_optim.autodiff.forward import Forward, prepare
from ort_optim.autodiff.losses import LOSSES, conform_target
from ort_optim.autodiff.tape import Rows

__all__ = ["LOSSES", "Forward", "Gradients", "Rows", "conform_target", "differentiate", "prepare"]
