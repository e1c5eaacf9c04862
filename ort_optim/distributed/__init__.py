"""Train on several machines. Only this package needs Ray."""

try:
    import ray  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ort_optim.distributed needs Ray: pip install 'ort-optim[ray]'", name="ray"
    ) from error

from ort_optim.distributed.recovery import RolledBack
from ort_optim.distributed.trainer import RayTrainer

__all__ = ["RayTrainer", "RolledBack"]
