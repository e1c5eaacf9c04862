"""ORT's own training session, with its AdamW, as a peer."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np


def stock(model: Path, loss: str, threads: int) -> Callable[..., None]:
    """A step, which takes the inputs and then the target. Artifacts go beside the model."""
    import onnxruntime
    from onnxruntime.training import api, artifacts

    from ort_optim.training import generate_artifacts

    options, folder = onnxruntime.SessionOptions(), model.parent
    options.intra_op_num_threads = threads
    generate_artifacts(
        model, loss=loss, optimizer=artifacts.OptimType.AdamW, artifact_directory=folder
    )
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)

    def step(*arrays: np.ndarray) -> None:
        module(*arrays)
        optimizer.step()
        module.lazy_reset_grad()

    return step
