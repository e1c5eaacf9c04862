"""MiniLM with a classifier, at batch 16, in ONNX and in PyTorch."""

from __future__ import annotations

import numpy as np
from harness import Step

import ort_optim as oo

CLASSES = 4


def batch(length: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    random = np.random.default_rng(0)
    ids = random.integers(1000, 30_000, (16, length))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return inputs, random.integers(0, CLASSES, 16)


def trainer(threads: int) -> oo.Trainer:
    from huggingface_hub import hf_hub_download  # The oldest environment lacks it.

    backbone = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    rules = {"*word_embeddings*": oo.RowwiseAdagrad(lr=1e-5), "*": oo.AdamW(lr=1e-6)}
    return oo.Trainer(
        oo.with_head(backbone, "last_hidden_state", CLASSES),
        rules,
        loss="cross_entropy",
        kernels="fused",
        threads=threads,
    )


def ours(threads: int, length: int) -> Step:
    made, (inputs, labels) = trainer(threads), batch(length)
    return lambda _: made.step(inputs, labels)


def pytorch(threads: int, length: int, compiled: bool = False) -> Step:
    """Without dropout as the ONNX model is; sparse Adagrad and fused AdamW."""
    import torch  # Imported here, so that our peak memory is measured without PyTorch.
    import transformers

    torch.set_num_threads(threads)
    torch.sparse.check_sparse_tensor_invariants.disable()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = "sentence-transformers/all-MiniLM-L6-v2"
    encoder = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    head, words = torch.nn.Linear(384, CLASSES), encoder.embeddings.word_embeddings
    words.sparse = True
    others = [p for p in (*encoder.parameters(), *head.parameters()) if p is not words.weight]
    optimizers = [
        torch.optim.Adagrad([words.weight], lr=1e-5),
        torch.optim.AdamW(others, lr=1e-6, fused=True),
    ]
    arrays, labels = batch(length)
    inputs = {key: torch.from_numpy(array) for key, array in arrays.items()}
    if compiled:  # The sparse lookup stays outside, since it cannot be compiled.
        encoder.encoder = torch.compile(encoder.encoder)

    def step(_: int) -> None:
        mask = inputs["attention_mask"][..., None]
        pooled = (encoder(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
        torch.nn.functional.cross_entropy(head(pooled), torch.from_numpy(labels)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def pytorch_compiled(threads: int, length: int) -> Step:
    return pytorch(threads, length, compiled=True)
