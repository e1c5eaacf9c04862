"""Our step beside ORT's own AdamW step, on the same training `Module`.

python benchmarks/training_session.py     # needs the `training` extra, and torch
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from harness import interleave, report, thread_counts
from onnx import numpy_helper, parser
from onnxruntime.training import api
from onnxruntime.training.artifacts import OptimType
from trainer_steps import beside_a_training_session

import ort_optim as oo
from ort_optim.training import Optimizer, generate_artifacts

LAYERS, WIDTH = 8, 1024
ROWS, DIM, INDICES = 1_000_000, 64, 4096

random = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def build_model(graph: str, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def dense_model() -> onnx.ModelProto:
    layers = " ".join(f"h{i + 1} = Gemm(h{i}, w{i}, b{i})" for i in range(LAYERS))
    weights = {f"w{i}": normal(WIDTH, WIDTH) / WIDTH**0.5 for i in range(LAYERS)}
    weights |= {f"b{i}": normal(WIDTH) for i in range(LAYERS)}
    graph = f"dense (float[n, {WIDTH}] h0) => (float[n, {WIDTH}] h{LAYERS}) {{ {layers} }}"
    return build_model(graph, weights)


def table_model() -> onnx.ModelProto:
    graph = f"lookup (int64[n] ids) => (float[n, {DIM}] y) {{ y = Gather(table, ids) }}"
    return build_model(graph, {"table": normal(ROWS, DIM)})


def open_module(folder: Path, threads: int, batch: tuple[np.ndarray, ...]) -> api.Module:
    """A module that holds the gradients of `batch`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    module(*batch)
    return module


def time_steps(
    folder: Path,
    threads: int,
    rule: oo.Adagrad | oo.RowwiseAdagrad,
    batch: tuple[np.ndarray, ...],
    rows: list[dict[str, np.ndarray] | None],
) -> tuple[dict[str, float], Optimizer]:
    module = open_module(folder / "adamw", threads, batch)
    adamw = api.Optimizer(folder / "adamw/optimizer_model.onnx", module)
    ours = Optimizer(module, rule, kernels="fused")
    # Two stock optimizers on one module would share their moments.
    other = open_module(folder / "ours", threads, batch)
    stock = api.Optimizer(folder / "ours/optimizer_model.onnx", other)
    steps = {
        "adamw": lambda call: adamw.step(),
        "ours": lambda call: ours.step(rows[call % len(rows)]),
        "stock": lambda call: stock.step(),
    }
    return interleave(steps, rounds=3, calls=4), ours


def compare(
    work: str,
    model: onnx.ModelProto,
    rule: oo.Adagrad | oo.RowwiseAdagrad,
    batch: tuple[np.ndarray, ...],
    rows: list[dict[str, np.ndarray] | None],
    faster: float,
) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, rules in {"adamw": OptimType.AdamW, "ours": rule}.items():
            generate_artifacts(model, loss="mse", optimizer=rules, artifact_directory=folder / kind)
        for threads in thread_counts():
            seconds, ours = time_steps(folder, threads, rule, batch, rows)
            label, peer = f"{work}, threads={threads}", ("ORT AdamW", seconds["adamw"])
            report(label, seconds["ours"], *peer, faster=faster)
            report(f"{label}, stock Optimizer", seconds["stock"], *peer)
    state = sum(array.nbytes for slots in ours.state.values() for array in slots.values())
    moments = 2 * sum(array.nbytes for array in ours.params.values())
    print(f"{work}: state {state / 1e6:.1f} MB, {state / moments:.2%} of ORT AdamW's", flush=True)


def main() -> None:
    batch = normal(32, WIDTH), normal(32, WIDTH)
    compare("Adagrad, 8.4M weights", dense_model(), oo.Adagrad(), batch, [None], faster=2)

    # Each call gets other rows, so that none is in the cache.
    indices = random.integers(0, ROWS, (32, INDICES))
    rows: list[dict[str, np.ndarray] | None] = [{"table": ids} for ids in indices]
    batch = indices[0], normal(INDICES, DIM)
    compare("Rowwise, 1M x 64, 4096 rows", table_model(), oo.RowwiseAdagrad(), batch, rows, 50)

    for threads in thread_counts():
        beside_a_training_session(threads)


if __name__ == "__main__":
    main()
