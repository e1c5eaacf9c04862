"""Export from PyTorch to `Trainer`, or step in a PyTorch loop. Only this package needs PyTorch."""

from ort_optim.torch.exporting import export
from ort_optim.torch.optimizer import Optimizer

__all__ = ["Optimizer", "export"]
