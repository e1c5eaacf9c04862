"""LoRA on SmolLM2-135M beside PEFT: the time to a first step, and a step's time and memory.

Each contender is a process of its own, so that its peak is its own and its imports count.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import interleave, report

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = np.random.default_rng(0).integers(100, 40_000, (1, 2048))


def module():
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32", use_cache=False)


def export(path: Path, newer: bool) -> None:
    """With each of PyTorch's exporters, as a model's publisher would have done."""
    import torch

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module()

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask=attention_mask).logits

    ids, names = torch.from_numpy(IDS[:, :8]).repeat(2, 1), ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Logits().eval(), (ids, torch.ones_like(ids)), path, input_names=names, dynamo=newer,
            verbose=False, **{"dynamic_shapes" if newer else "dynamic_axes": axes},
        )  # fmt: skip


def quantize(folder: Path) -> Path:
    """As onnxruntime-genai's model builder does for a CPU."""
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", NAME, "-o", folder]
    command += [
        "-p",
        "int4",
        "-e",
        "cpu",
        "-c",
        folder / "cache",
        "--extra_options",
        "hf_token=false",
    ]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "model.onnx"


def ours(path: str, threads: int, ids: np.ndarray, recompute: bool):
    import ort_optim as oo

    options = {"lora": oo.LoRA(rank=8), "threads": threads, "recompute": recompute}
    trainer = oo.Trainer(path, oo.AdamW(lr=1e-4), loss="next_token", **options)
    return lambda: trainer.step({"input_ids": ids})


def peft(_: str, threads: int, ids: np.ndarray, recompute: bool):
    import peft
    import torch

    torch.set_num_threads(threads)
    model = module().train()
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer, tokens = torch.optim.AdamW(trained, lr=1e-4, fused=True), torch.from_numpy(ids)

    def step() -> float:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


class Contender:
    """A process that takes a step whenever it is asked to."""

    def __init__(self, path: Path | None, threads: int, tokens: int, recompute: bool = False):
        arguments = map(str, (path or "", threads, tokens, int(recompute)))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([sys.executable, __file__, *arguments], **pipes)
        self.first_loss = self.step()

    def step(self, _: int = 0) -> float:
        print(file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def end(self) -> float:
        """Its peak memory, in MiB."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        self._process.communicate()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024


def first_step(threads: int, rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {way: Path(folder) / f"{way}.onnx" for way in ("older", "newer")}
        for way, path in paths.items():
            export(path, way == "newer")
        runs, losses = paths | {"peft": None}, []
        seconds = {name: [] for name in runs}
        for name, path in [*runs.items()] * rounds:
            start, contender = time.time(), Contender(path, threads, 256)
            seconds[name].append(time.time() - start)
            losses.append(contender.first_loss)
            contender.end()
    np.testing.assert_allclose(losses, losses[-1], 1e-4)
    for way in paths:
        work = f"SmolLM2-135M to the end of a step, {way} exporter, {threads} threads"
        ours, theirs = (statistics.median(seconds[name]) for name in (way, "peft"))
        report(work, ours, "PEFT", theirs, faster=1)


def steps(threads: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        export(floats := Path(folder) / "floats.onnx", newer=True)
        compare(floats, quantize(Path(folder) / "4-bit"), threads)


def compare(floats: Path, narrow: Path, threads: int, rounds: int = 3) -> None:
    for recompute in (True, False):
        paths = {"ours": floats, "PEFT": None, "ours at 4 bits": narrow}
        running = {name: Contender(path, threads, 768, recompute) for name, path in paths.items()}
        np.testing.assert_allclose(running["ours"].first_loss, running["PEFT"].first_loss, 1e-4)
        times = interleave(
            {name: own.step for name, own in running.items()}, rounds, 1, warm_up=False
        )
        work = f"SmolLM2-135M, LoRA, 768 tokens, recompute={recompute}"
        report(work, times["ours"], "PEFT", times["PEFT"], faster=1.3)
        report(f"{work}, 4 bits", times["ours at 4 bits"], "float32", times["ours"], at_most=1.15)
        print("  peak MiB:", ", ".join(f"{name} {own.end():,.0f}" for name, own in running.items()))
    long = Contender(narrow, threads, 2048, recompute=True)
    long.step()
    print(f"  peak MiB at 4 bits, 2,048 tokens, recompute=True: {long.end():,.0f}")


if __name__ == "__main__":
    path, threads, tokens, recompute = sys.argv[1], *map(int, sys.argv[2:])
    step = (ours if path else peft)(path, threads, IDS[:, :tokens], bool(recompute))
    for _ in sys.stdin:
        print(step(), flush=True)
