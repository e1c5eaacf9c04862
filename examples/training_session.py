"""Predict MovieLens ratings in an ONNX Runtime training session; stop, resume and export.

python examples/training_session.py     # needs the `training` and `examples` extras, and torch
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from movielens import Ratings, counts, load_ratings
from onnx import numpy_helper, parser
from onnxruntime.training.api import CheckpointState, Module

import ort_optim as oo
from ort_optim.training import Optimizer, generate_artifacts

EMBEDDING, HIDDEN = 16, 32
EPOCHS, BATCH_SIZE = 3, 1024

Batch = tuple[np.ndarray, np.ndarray]

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
ratings (int64[batch, 2] ids) => (float[batch, 1] rating) {
    rows = Gather(table, ids)
    pair = Flatten(rows)
    hidden = Gemm(pair, hidden_weight, hidden_bias)
    active = Tanh(hidden)
    rating = Gemm(active, output_weight, output_bias)
}
"""


def initial_weights(rows: int, mean_rating: float) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    weights = {
        "table": random.normal(0, 0.05, (rows, EMBEDDING)),
        "hidden_weight": random.normal(0, (2 * EMBEDDING) ** -0.5, (2 * EMBEDDING, HIDDEN)),
        "hidden_bias": np.zeros(HIDDEN),
        "output_weight": random.normal(0, HIDDEN**-0.5, (HIDDEN, 1)),
        "output_bias": np.full(1, mean_rating),
    }
    return {name: array.astype(np.float32) for name, array in weights.items()}


def build_model(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    model = parser.parse_model(MODEL)
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def as_batch(ratings: Ratings, users: int) -> Batch:
    """One table holds the users' rows, then the films'."""
    return np.stack([ratings.users, users + ratings.items], axis=1), ratings.ratings[:, None]


def open_session(folder: Path, steps: int) -> tuple[Module, Optimizer]:
    def cycle(peak: float) -> oo.OneCycle:
        up = steps // 4
        return oo.OneCycle(
            peak / 10, peak, cycle_first_step_size=up, cycle_second_step_size=steps - up
        )

    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    module = Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    rules = {"table": oo.RowwiseAdagrad(lr=cycle(0.03)), "*": oo.Adagrad(lr=cycle(0.02))}
    return module, Optimizer(module, rules)


def train(module: Module, optimizer: Optimizer, batches: Sequence[Batch]) -> list[float]:
    losses = []
    for ids, ratings in batches:
        losses.append(float(module(ids, ratings)))
        optimizer.step(rows={"table": ids})
        module.lazy_reset_grad()
        if optimizer.step_count % 44 == 0:
            print(f"step {optimizer.step_count:4}  loss {np.mean(losses[-44:]):.4f}")
    return losses


def run(weights: dict[str, np.ndarray], batches: Sequence[Batch], folder: Path) -> list[float]:
    """Train in two sittings, write `folder/inference.onnx`, and return each step's loss."""
    generate_artifacts(build_model(weights), loss="mse", artifact_directory=folder)

    module, optimizer = open_session(folder, len(batches))
    losses = train(module, optimizer, batches[: len(batches) // 2])
    optimizer.save(folder / "run.safetensors")

    module, optimizer = open_session(folder, len(batches))
    optimizer.load(folder / "run.safetensors")  # The weights too, straight into the module.
    print(f"resumed after step {optimizer.step_count}")
    losses += train(module, optimizer, batches[optimizer.step_count :])

    module.export_model_for_inferencing(folder / "inference.onnx", ["rating"])
    return losses


def prepare() -> tuple[dict[str, np.ndarray], list[Batch], Batch]:
    """The initial weights, every epoch's batches, and the held-out ratings."""
    seen, held_out = load_ratings()
    users, items = counts(seen, held_out)
    random = np.random.default_rng(1)
    batches = [as_batch(b, users) for _ in range(EPOCHS) for b in seen.batches(BATCH_SIZE, random)]
    weights = initial_weights(users + items, float(seen.ratings.mean()))
    return weights, batches, as_batch(held_out, users)


def main() -> None:
    folder = Path("out/training_session")
    weights, batches, (ids, ratings) = prepare()
    run(weights, batches, folder)
    (predicted,) = onnxruntime.InferenceSession(folder / "inference.onnx").run(None, {"ids": ids})
    error = np.sqrt(np.mean((predicted - ratings) ** 2))
    print(f"held-out RMSE {error:.4f}; guessing the mean gives {ratings.std():.4f}")


if __name__ == "__main__":
    main()
