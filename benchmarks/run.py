"""Measure whole `step()` calls beside their peers. `scripts/benchmark` sets up and runs this."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import building
import cuda_steps
import dense_steps
import language_model
import large_tables
import limits
import onnxruntime
import serving
import sparse_steps
import torch
import trainer_steps
from harness import thread_counts

SUITES: dict[str, dict[str, Callable[[Any], None]]] = {
    "cpu": {
        "rowwise": sparse_steps.rowwise,
        "tables": sparse_steps.tables,
        "adagrad": sparse_steps.adagrad,
        "torch": sparse_steps.in_pytorch,
        "ensemble": sparse_steps.ensemble,
        "scaling": sparse_steps.scaling,
        "dense": dense_steps.dense,
        "recommender": trainer_steps.recommender,
        "bfloat16": trainer_steps.in_bfloat16,
        "minilm": trainer_steps.minilm,
        "images": trainer_steps.images,
        "build": building.build,
        "first-step": language_model.first_step,
        "lora": language_model.steps,
        "keys": large_tables.keys,
        "strings": large_tables.strings,
        "files": large_tables.files,
        "saves": large_tables.saves,
        "serving": serving.requests,
    },
    "cuda": {
        "dense": cuda_steps.dense,
        "rowwise": cuda_steps.rowwise,
        "tables": cuda_steps.tables,
        "whole": cuda_steps.whole_steps,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default all of: {', '.join(SUITES['cpu'])}")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=int, nargs="+", default=thread_counts())
    args = parser.parse_args()
    suites = SUITES["cpu" if args.device == "cpu" else "cuda"]
    if unknown := set(args.suites) - set(suites):
        parser.error(f"no suite {unknown.pop()!r} on {args.device}; there are {', '.join(suites)}")
    chosen = [suites[name] for name in args.suites or suites]

    print(f"onnxruntime {onnxruntime.__version__}, PyTorch {torch.__version__}")
    if args.device != "cpu":
        torch.cuda.set_device(torch.device(args.device).index or 0)
        print(torch.cuda.get_device_name())
        for suite in chosen:
            suite(args.device)
        return
    print(limits.describe_machine())
    for threads in args.threads:
        print(f"\nThreads: {threads}")
        torch.set_num_threads(threads)
        for suite in chosen:
            suite(threads)


if __name__ == "__main__":
    main()
