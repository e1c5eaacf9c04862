"""The optimizers that ONNX Runtime lacks."""

# The manual gives paths in these modules, which `import ort_optim` alone makes available.
import ort_optim.runtime.checkpoint
import ort_optim.training  # noqa: F401
from ort_optim.autodiff.criteria import Loss
from ort_optim.graph.build import build_graph
from ort_optim.graph.params import Param
from ort_optim.kernels import library_path
from ort_optim.model.adapters import LoRA
from ort_optim.model.heads import with_head
from ort_optim.model.joining import joined
from ort_optim.rules import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    CounterRowwiseAdagrad,
    CowClipRowwiseAdagrad,
    EnsembleRowwiseAdagrad,
    GlobalDecayRowwiseAdagrad,
    OrtAdamW,
    PartialRowwiseAdam,
    RowwiseAdagrad,
)
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.optimizer import Optimizer
from ort_optim.schedules import (
    LinearLR,
    LRRangeTest,
    OneCycle,
    WarmupCosineLR,
    WarmupDecayLR,
    WarmupLR,
    schedule_from_config,
)
from ort_optim.tables.keys import Keys
from ort_optim.tables.replica import Replica
from ort_optim.trainer.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CounterRowwiseAdagrad",
    "CowClipRowwiseAdagrad",
    "EnsembleRowwiseAdagrad",
    "GlobalDecayRowwiseAdagrad",
    "Keys",
    "LRRangeTest",
    "LinearLR",
    "LoRA",
    "Loss",
    "OneCycle",
    "Optimizer",
    "OrtAdamW",
    "Param",
    "PartialRowwiseAdam",
    "Replica",
    "RowwiseAdagrad",
    "SparseGrad",
    "Trainer",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
    "build_graph",
    "joined",
    "library_path",
    "schedule_from_config",
    "with_head",
]
