"""The recommender in TorchRec, on two processes over gloo, with FBGEMM's fused rowwise Adagrad."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection

import numpy as np
from click_model import LR, TABLES, WIDTH
from harness import Step


def on_two_ranks(rows: int, ids: np.ndarray, labels: np.ndarray, cores: int) -> Step:
    context, pipes = multiprocessing.get_context("spawn"), []
    meeting = os.path.join(tempfile.mkdtemp(), "meeting")
    for rank in range(2):
        ours, theirs = context.Pipe()
        given = theirs, rank, meeting, rows, ids, labels, max(cores // 2, 1)
        context.Process(target=_serve, args=given, daemon=True).start()
        theirs.close()
        pipes.append(ours)

    def step(call: int) -> list[float]:
        for pipe in pipes:
            pipe.send(call % len(ids))
        return [pipe.recv() for pipe in pipes]

    return step


def _serve(
    pipe: Connection, rank: int, meeting: str, rows: int, ids: np.ndarray, labels: np.ndarray,
    threads: int,
) -> None:  # fmt: skip
    os.environ.update(GLOO_SOCKET_IFNAME="lo", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", RANK=str(rank))
    import torch
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel

    torch.set_num_threads(threads)
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    names = [f"ids{i}" for i in range(TABLES)]

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            tables = [
                torchrec.EmbeddingBagConfig(rows, WIDTH, f"table_{name}", feature_names=[name])
                for name in names
            ]
            self.tables = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(TABLES * WIDTH, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
            )

        def forward(self, features: torchrec.KeyedJaggedTensor) -> torch.Tensor:
            return self.layers(self.tables(features).values())

    model = Model()
    _apply_optimizer_in_backward(
        torchrec.optim.RowWiseAdagrad, model.tables.parameters(), {"lr": LR}
    )
    optimizer = torch.optim.Adagrad(model.layers.parameters(), lr=LR, fused=True)
    sharded = DistributedModelParallel(model, device=torch.device("cpu"))
    own = torch.from_numpy(np.split(ids, 2, 2)[rank].reshape(len(ids), -1))
    targets = torch.from_numpy(np.split(labels, 2, 1)[rank])
    lengths = torch.ones(own.shape[1], dtype=torch.int32)
    while True:
        try:
            batch = pipe.recv()
        except EOFError:
            return
        logits = sharded(torchrec.KeyedJaggedTensor(names, own[batch], lengths=lengths))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.send(loss.item())
