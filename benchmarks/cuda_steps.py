"""Steps on a GPU, beside PyTorch, and FBGEMM where its CUDA build is installed."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import click_model
import image_models
import numpy as np
import peers
import torch
from dense_steps import BYTES_AN_ELEMENT
from harness import Step, interleave, report, zipf

import ort_optim as oo


def timed(steps: Mapping[str, Step]) -> dict[str, float]:
    """Until the GPU is done, since that is when our `step` returns."""

    def waiting(step: Step) -> Step:
        return lambda call: (step(call), torch.cuda.synchronize())

    return interleave({name: waiting(step) for name, step in steps.items()})


def dense_contenders(
    count: int, size: int, device: str, **variants: dict[str, Any]
) -> dict[str, Step]:
    grads = {f"p{i}": torch.randn(size, device=device) for i in range(count)}

    def ours(options: dict[str, Any]) -> Step:
        params = {name: torch.full_like(grad, 0.1) for name, grad in grads.items()}
        optimizer = oo.Optimizer(params, oo.Adagrad(), device=device, kernels="fused", **options)
        return lambda _: optimizer.step(grads)

    steps = {name: ours(options) for name, options in variants.items()}
    for kind in ("foreach", "fused"):
        try:
            step = peers.dense_adagrad(list(grads.values()), **{kind: True})
            step(0)
        except RuntimeError:
            continue  # Not every release has a fused Adagrad for CUDA. The report names the peer.
        steps[f"PyTorch {kind}"] = step
    return steps


def fastest_pytorch(seconds: Mapping[str, float]) -> tuple[str, float]:
    return min(((n, s) for n, s in seconds.items() if n.startswith("PyTorch")), key=lambda p: p[1])


def dense(device: str) -> None:
    size = 2**28
    source, target = torch.randn(2, 2 * size, device=device)
    steps = dense_contenders(1, size, device, allow={"nonfinite": "allow"}, checked={})
    seconds = timed(steps | {"copy": lambda _: target.copy_(source)})
    report(
        'dense, 268M elements, nonfinite="allow"',
        seconds["allow"],
        *fastest_pytorch(seconds),
        faster=1,
    )
    moved, limit = size * BYTES_AN_ELEMENT / seconds["allow"], 2 * source.nbytes / seconds["copy"]
    verdict = "met" if moved >= 0.85 * limit else "MISSED"
    print(
        f"  {moved / 1e9:.0f} GB/s, {moved / limit:.0%} of a copy's {limit / 1e9:.0f} GB/s"
        f"  [target 85%: {verdict}]"
    )
    report("dense, 268M elements", seconds["checked"], *fastest_pytorch(seconds))

    for count, size in [(1, 2**24), (1, 4096), (100, 4096)]:
        seconds = timed(
            dense_contenders(count, size, device, plain={}, captured={"cuda_graph": True})
        )
        for name in ("plain", "captured"):
            report(
                f"dense, {count} x {size:,} elements, {name}",
                seconds[name],
                *fastest_pytorch(seconds),
            )


def rowwise(device: str) -> None:
    rows, width, entries, batches = 10_000_000, 128, 1_000_000, 16
    random = np.random.default_rng(0)
    values = torch.randn(entries, width, device=device)
    for name, drawn in [
        ("Zipf", zipf(random, rows, (batches, entries))),
        ("uniform", random.integers(0, rows, (batches, entries))),
    ]:
        indices = torch.from_numpy(drawn).to(device)
        table = torch.full((rows, width), 0.1, device=device)

        def ours(weights: torch.Tensor, kernels: str, indices: torch.Tensor = indices) -> Step:
            optimizer = oo.Optimizer(
                {"t": weights}, oo.RowwiseAdagrad(), device=device, kernels=kernels
            )
            return lambda call: optimizer.step(
                {"t": oo.SparseGrad(indices[call % batches], values)}
            )

        variants = {
            "fused": ours(table, "fused"),
            "fused float16": ours(table.half(), "fused"),
            "portable": ours(table, "portable"),
        }
        peer, step, target = sparse_peer(table, indices, values)
        seconds = timed(variants | {peer: step})
        for variant in variants:
            work = f"{variant} rowwise, 10M x 128, 1M {name} indices"
            report(
                work,
                seconds[variant],
                peer,
                seconds[peer],
                faster=target if variant == "fused" else None,
            )


def tables(device: str) -> None:
    if not find_spec("fbgemm_gpu"):
        return print("26 tables are not measured: FBGEMM's CUDA build is not installed")
    random, batch, width, batches = np.random.default_rng(0), 16_384, 128, 8
    sizes = np.geomspace(1000, 1_000_000, 26).astype(int).tolist()
    indices = torch.from_numpy(np.stack([zipf(random, n, (batches, batch)) for n in sizes], 1))
    indices, values = indices.to(device), torch.randn(len(sizes), batch, width, device=device)
    params = {f"t{i}": torch.full((n, width), 0.1, device=device) for i, n in enumerate(sizes)}
    optimizer = oo.Optimizer(params, oo.RowwiseAdagrad(), device=device, kernels="fused")
    grads = [dict(zip(params, map(oo.SparseGrad, own, values), strict=True)) for own in indices]
    module = peers.fbgemm_tables([(rows, width) for rows in sizes], 0.01, device=device)
    offsets, joined = torch.arange(indices[0].numel() + 1, device=device), torch.cat([*values], 1)
    outputs = [module(own.ravel(), offsets) for own in indices]
    seconds = timed(
        {
            "ours": lambda call: optimizer.step(grads[call % batches]),
            "peer": lambda call: outputs[call % batches].backward(joined, retain_graph=True),
        }
    )
    report("rowwise, 26 tables x 128", seconds["ours"], "FBGEMM", seconds["peer"], faster=1.2)


def whole_steps(device: str) -> None:
    """Both sides use TF32, and ours is captured."""
    torch.set_float32_matmul_precision("high")
    options = {"device": device, "cuda_graph": device != "cpu", "precision": "tf32"}
    fbgemm = bool(find_spec("fbgemm_gpu"))
    contenders = {
        "recommender": lambda: (
            click_model.ours(1, 250_000, 1, **options),
            click_model.pytorch(1, 250_000, 1, fbgemm=fbgemm, device=device),
        ),
        "ResNet-18": lambda: (
            image_models.ours(1, "ResNet-18", **options),
            image_models.pytorch(1, "ResNet-18", channels_last=True, device=device),
        ),
    }
    for name, build in contenders.items():
        seconds = timed(dict(zip(("ours", "peer"), build(), strict=True)))
        report(
            f"training step, {name}", seconds["ours"], "torch.compile", seconds["peer"], faster=1
        )


def sparse_peer(
    table: torch.Tensor, indices: torch.Tensor, values: torch.Tensor
) -> tuple[str, Step, float]:
    """Its name, its step, and how many times as fast we aim to be."""
    try:
        tables = peers.fbgemm_tables([tuple(table.shape)], 0.01, device=str(table.device))
    except ImportError:
        return "PyTorch", peers.sparse_adagrad(table, indices, values, 0.01), 5
    offsets = torch.arange(len(values) + 1, device=table.device)
    outputs = [tables(batch, offsets) for batch in indices]
    return (
        "FBGEMM",
        lambda call: outputs[call % len(outputs)].backward(values, retain_graph=True),
        1.2,
    )
