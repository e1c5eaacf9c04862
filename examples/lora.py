"""Fine-tune a 4-bit MiniLM with LoRA, and compare that with training all of the float model.

    python examples/lora.py

The task is that of minilm.py. ONNX Runtime's own quantizer makes the 4-bit model, and each run
has a process of its own, so that its peak memory can be read. That needs Linux or macOS.
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import minilm

import ort_optim as oo


def quantize(source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    quantizer = MatMulNBitsQuantizer(str(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def measured(backbone: Path, args: argparse.Namespace, lora: oo.LoRA | None) -> str:
    accuracy = minilm.fine_tune(backbone, args, lora)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # In bytes on macOS, else in KiB.
    peak >>= 20 if sys.platform == "darwin" else 10
    return f"accuracy {accuracy:.1%}, peak memory {peak} MiB"


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    args, backbone = minilm.parse_arguments(__doc__), minilm.download()
    args.out.mkdir(parents=True, exist_ok=True)
    apart(quantize, backbone, args.out / "minilm-q4.onnx")
    lora = oo.LoRA(rank=8, alpha=16)
    adapted = apart(measured, args.out / "minilm-q4.onnx", args, lora)
    full = apart(measured, backbone, args, None)
    print(f"LoRA on 4 bits:  {adapted}\nall, in float32: {full}")


if __name__ == "__main__":
    main()
