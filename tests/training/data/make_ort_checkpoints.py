"""Write the checkpoints in `ort/` with onnxruntime-training 1.19.2, and ORT's next weights.

Run it from the folder `tests`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.training import api, artifacts

sys.path.insert(0, ".")
from checkpoint.test_ort_training import FOLDER, TRAINED, batch, model

for name in ("AdamW", "SGD"):
    with tempfile.TemporaryDirectory() as place:
        folder, kind = Path(place), getattr(artifacts.OptimType, name)
        artifacts.generate_artifacts(
            model(), TRAINED, ["frozen"], artifacts.LossType.MSELoss, kind, folder
        )
        update = onnx.load(folder / "optimizer_model.onnx")
        update.ir_version, update.opset_import[-1].version = (
            9,
            min(update.opset_import[-1].version, 18),
        )
        onnx.save(update, folder / "optimizer_model.onnx")
        state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
        module = api.Module(folder / "training_model.onnx", state)
        optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.05)
    state.parameters["frozen"] = state.parameters["frozen"].data * 2
    for seed in range(4):
        if seed == 3:
            api.CheckpointState.save_checkpoint(state, FOLDER / name, True)
            api.CheckpointState.save_checkpoint(state, FOLDER / "weights", False)
        module.lazy_reset_grad()
        module(batch(seed)[0]["ids"], batch(seed)[1])
        optimizer.step()
    np.savez(FOLDER / f"{name}.npz", **{n: state.parameters[n].data for n in TRAINED})
