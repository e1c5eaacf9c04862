"""The public path of `ort_optim.ir.recorder`."""

from ort_optim.ir.recorder import Recorder, Tensor, make_model, value_info

__all__ = ["Recorder", "Tensor", "make_model", "value_info"]
