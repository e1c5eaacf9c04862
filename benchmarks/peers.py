"""PyTorch and FBGEMM, set up to do the same work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from harness import Step


def fbgemm_tables(
    shapes: Sequence[tuple[int, int]], lr: float, dtype: str = "float32", device: str = "cpu"
) -> Any:
    """Sum-pooled tables whose backward pass applies rowwise Adagrad."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    place = (tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)
    if device != "cpu":
        place = (tables.EmbeddingLocation.DEVICE, tables.ComputeDevice.CUDA)
    module = tables.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *place) for shape in shapes],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=lr,
        weights_precision=SparseType.FP16 if dtype == "float16" else SparseType.FP32,
        device=torch.device(device),
    )
    for weights in module.split_embedding_weights():
        weights.fill_(0.1)
    return module


def sparse_adagrad(
    table: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, lr: float
) -> Step:
    """`indices` has a row for each batch."""
    optimizer = torch.optim.Adagrad([table], lr=lr)
    with torch.sparse.check_sparse_tensor_invariants(False):
        grads = [torch.sparse_coo_tensor(batch[None], values, table.shape) for batch in indices]

    def step(call: int) -> None:
        table.grad = grads[call % len(grads)]
        with torch.sparse.check_sparse_tensor_invariants(False):
            optimizer.step()

    return step


def dense_adagrad(grads: Sequence[torch.Tensor], **options: Any) -> Step:
    params = [torch.full_like(grad, 0.1) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer = torch.optim.Adagrad(params, **options)
    return lambda _: optimizer.step()
