"""A recommender with 8 tables of width 64 and a 512-64-1 MLP, in ONNX and in PyTorch."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from harness import Step, zipf

import ort_optim as oo

TABLES, WIDTH, BATCH, BATCHES, LR = 8, 64, 2048, 16, 0.01
RULES = {"table*": oo.RowwiseAdagrad(lr=LR), "*": oo.Adagrad(lr=LR)}


def batches(rows: int, bag: int) -> tuple[np.ndarray, np.ndarray]:
    """Ids [BATCHES, TABLES, BATCH * bag], and labels [BATCHES, BATCH, 1]."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, (BATCHES, BATCH, 1)).astype(np.float32)
    return zipf(random, rows, (BATCHES, TABLES, BATCH * bag)), labels


def _lookup(i: int, bag: int) -> str:
    """A bag is the loop that PyTorch's older exporter writes for `nn.EmbeddingBag`."""
    if bag == 1:
        return f"rows{i} = Gather (table{i}, ids{i})"
    return f"""rows{i} = Loop (bags, going)
    <body = each (int64 n, bool on) => (bool again, float[{WIDTH}] sum) {{
        again = Identity (on)
        start = Gather (offsets, n) first = Unsqueeze (start, zero)
        end = Gather (ends, n) last = Unsqueeze (end, zero)
        part = Slice (ids{i}, first, last, zero)
        found = Gather (table{i}, part)
        sum = ReduceSum <keepdims = 0> (found, zero)
    }}>"""


def write_model(folder: Path, rows: int, bag: int) -> Path:
    """The tables are external data, since they may pass 2 GB."""
    each = range(TABLES)
    offsets = """zero = Constant <value_ints = [0]> () one = Constant <value_ints = [1]> ()
        far = Constant <value_ints = [1000000000]> () going = Constant <value = bool {1}> ()
        ends = Slice (offsets, one, far) bags = Size (ends)"""
    inputs = [f"int64[n] ids{i}" for i in each] + ["int64[starts] offsets"] * (bag > 1)
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 18]>
        clicks ({", ".join(inputs)}) => (float[batch, 1] logit) {{
            {offsets if bag > 1 else ""}
            {" ".join(_lookup(i, bag) for i in each)}
            features = Concat <axis = 1> ({", ".join(f"rows{i}" for i in each)})
            hidden = Gemm <transB = 1> (features, weight1, bias1)
            active = Relu (hidden)
            logit = Gemm <transB = 1> (active, weight2, bias2)
        }}""")
    random = np.random.default_rng(0)
    layers = {"weight1": (64, TABLES * WIDTH), "bias1": (64,), "weight2": (1, 64), "bias2": (1,)}
    for name, shape in layers.items():
        values = 0.05 * random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    for i in each:
        np.full((rows, WIDTH), 0.1, np.float32).tofile(folder / f"table{i}")
        table = model.graph.initializer.add(
            name=f"table{i}", dims=(rows, WIDTH), data_type=onnx.TensorProto.FLOAT
        )
        table.data_location = onnx.TensorProto.EXTERNAL
        table.external_data.add(key="location", value=f"table{i}")
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def ours(threads: int, rows: int, bag: int, precision: str = "float32", **options: Any) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        trainer = oo.Trainer(
            write_model(Path(folder), rows, bag),
            RULES,
            loss="bce_with_logits",
            kernels="fused",
            threads=threads,
            **options,
            **{"precision": precision} if precision != "float32" else {},  # Releases lack it.
        )
    ids, labels = batches(rows, bag)
    offsets = {"offsets": np.arange(BATCH + 1) * bag} if bag > 1 else {}
    feeds = [{f"ids{i}": column for i, column in enumerate(batch)} | offsets for batch in ids]
    return lambda call: trainer.step(feeds[call % BATCHES], labels[call % BATCHES])


def pytorch(
    threads: int,
    rows: int,
    bag: int,
    *,
    fbgemm: bool = False,
    autocast: bool = False,
    device: str = "cpu",
) -> Step:
    """On a GPU its layers are compiled, and each batch comes from the host, as ours does."""
    import peers  # Imported here, so that our peak memory is measured without PyTorch.
    import torch

    torch.set_num_threads(threads)
    ids, labels = map(torch.from_numpy, batches(rows, bag))
    layers = torch.nn.Sequential(
        torch.nn.Linear(TABLES * WIDTH, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    ).to(device)
    optimizers = [torch.optim.Adagrad(layers.parameters(), lr=LR, fused=device == "cpu" or None)]
    layers = layers if device == "cpu" else torch.compile(layers)
    if fbgemm:
        fused = peers.fbgemm_tables([(rows, WIDTH)] * TABLES, LR, device=device)
        offsets = torch.arange(TABLES * BATCH + 1, device=device) * bag

        def look_up(batch: torch.Tensor) -> torch.Tensor:
            return fused(batch.reshape(-1), offsets)
    else:
        tables = [
            torch.full((rows, WIDTH), 0.1, requires_grad=True, device=device) for _ in range(TABLES)
        ]
        optimizers.append(torch.optim.Adagrad(tables, lr=LR))
        torch.sparse.check_sparse_tensor_invariants.disable()

        def look_up(batch: torch.Tensor) -> torch.Tensor:
            embed = torch.nn.functional.embedding
            return torch.cat(
                [embed(i, t, sparse=True) for i, t in zip(batch, tables, strict=True)], 1
            )

    def step(call: int) -> None:
        features = look_up(ids[call % BATCHES].to(device))
        with torch.autocast("cpu", enabled=autocast):
            logits = layers(features)
        torch.nn.functional.binary_cross_entropy_with_logits(
            logits.float(), labels[call % BATCHES].to(device)
        ).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def pytorch_with_fbgemm(threads: int, rows: int, bag: int) -> Step:
    return pytorch(threads, rows, bag, fbgemm=True)


def training_session(threads: int, rows: int, bag: int) -> Step:
    import sessions

    with tempfile.TemporaryDirectory() as folder:
        step = sessions.stock(write_model(Path(folder), rows, bag), "bce_with_logits", threads)
    ids, labels = batches(rows, bag)
    return lambda call: step(*ids[call % BATCHES], labels[call % BATCHES])
