"""From PyTorch to `Trainer`. Only this package needs PyTorch."""

from ort_optim.torch.exporting import export

__all__ = ["export"]
