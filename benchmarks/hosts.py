"""The JavaScript host on one thread, and the C++ host beside Python.

python benchmarks/hosts.py js
python benchmarks/hosts.py cpp LIBRARY    # the path of libort_optim.so
"""

from __future__ import annotations

import ctypes
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click_model
import language_model
import numpy as np
import onnx
import text_model
from harness import Step, interleave, report, thread_counts
from trainer_steps import peak_mebibytes

import ort_optim as oo

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import movielens
from recommender import BATCH, build_model


def _factors(users: int, items: int, **options: Any) -> oo.Trainer:
    model = build_model(users, items, 3.5, np.random.default_rng(0))
    return oo.Trainer(model, oo.Adagrad(lr=0.1), loss="loss", **options)


def _movielens() -> list[tuple]:
    batches = movielens.load_ratings()[0].batches(BATCH, np.random.default_rng(0))[:200]
    return [({"user": b.users, "item": b.items, "rating": b.ratings},) for b in batches]


def javascript(folder: Path) -> None:
    def write(name: str, trainer: oo.Trainer, batches: list[tuple]) -> None:
        trainer.bundle(folder / name)
        (folder / f"{name}.json").write_text(json.dumps(batches, default=np.ndarray.tolist))

    def measured(task: str) -> dict[str, float]:
        command = ["node", Path(__file__).with_name("js") / "steps.js", task, folder]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    ratings, random = _movielens(), np.random.default_rng(0)
    for name, rows in {"small": 100_000, "large": 2_000_000}.items():
        batches = [(b | {"item": random.integers(0, rows, BATCH)},) for (b,) in ratings]
        write(name, _factors(671, rows), batches)
    times = measured("rows")
    report("Factors, 2M rows", times["large"], "100k rows", times["small"], at_most=1.5)

    write("movielens", _factors(671, 9066), ratings)
    times = measured("movielens")
    report("MovieLens", times["ours"], "TensorFlow.js", times["TensorFlow.js"], faster=30)

    write("minilm", text_model.trainer(1), [text_model.batch(32)])
    times, python = measured("minilm"), peak_mebibytes(text_model.ours, (1, 32))
    report("MiniLM, 16 x 32", times["step"], "its forward pass", times["forward"], at_most=3.6)
    print(
        f"  peak memory: {times['peak']:.0f} MiB, {times['peak'] / python:.2f}x Python's {python}"
    )
    print(f"  the first step, which opens its sessions: {times['first']:.1f} s")

    options = {"loss": "next_token", "lora": oo.LoRA(), "recompute": True}
    trainer = oo.Trainer(language_model.quantize(folder / "4-bit"), oo.AdamW(lr=1e-4), **options)
    ids = language_model.IDS[:, :256]
    write("lora", trainer, [({"input_ids": ids, "attention_mask": np.ones_like(ids)},)])
    times = measured("lora")
    print(f"SmolLM2-135M at 4 bits, 256 tokens: {times['step']:.1f} s, {times['peak']:.0f} MiB")


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p), ("type", ctypes.c_int32), ("rank", ctypes.c_int32),
        ("shape", ctypes.c_void_p), ("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t),
    )  # fmt: skip


def _in_cpp(library: ctypes.CDLL, bundle: Path, threads: int, batches: list[tuple]) -> Step:
    def check(status: int) -> None:
        if status:
            raise RuntimeError(library.ort_optim_last_error().decode())

    def tensors(arrays: dict[Any, np.ndarray]) -> list[int]:
        own = (_Tensor * len(arrays))()
        for i, (name, a) in enumerate(arrays.items()):
            kind, shape = onnx.helper.np_dtype_to_tensor_dtype(a.dtype), np.array(a.shape)
            own[i] = (
                name and name.encode(),
                kind,
                a.ndim,
                shape.ctypes.data,
                a.ctypes.data,
                a.nbytes,
            )
            kept.append((own, shape))
        return [ctypes.addressof(own), len(own)]

    trainer, kept = ctypes.c_void_p(), []
    check(library.ort_optim_open(bytes(bundle), threads, ctypes.byref(trainer)))
    made = [
        (ctypes.c_size_t * 6)(*tensors(inputs), *tensors({None: target[0]} if target else {}))
        for inputs, *target in batches
    ]
    return lambda call: (
        kept and check(library.ort_optim_step(trainer, made[call % len(made)], None))
    )


def cpp(folder: Path, path: str) -> None:
    library = ctypes.CDLL(path)
    library.ort_optim_last_error.restype = ctypes.c_char_p

    def compare(work: str, trainer: oo.Trainer, batches: list[tuple], calls: int) -> None:
        trainer.bundle(folder / "bundle")
        steps = {"C++": _in_cpp(library, folder / "bundle", threads, batches)}
        steps["Python"] = lambda call: trainer.step(*batches[call % len(batches)])
        times = interleave(steps, 8, calls)
        report(f"{work}, threads: {threads}", times["C++"], "Python", times["Python"], at_most=1)

    ids, labels = click_model.batches(100_000, 1)
    clicks = [
        ({f"ids{i}": c for i, c in enumerate(b)}, y) for b, y in zip(ids, labels, strict=True)
    ]
    model = click_model.write_model(folder, 100_000, 1)
    for threads in thread_counts():
        compare("MovieLens", _factors(671, 9066, threads=threads), _movielens(), 50)
        trainer = oo.Trainer(model, click_model.RULES, loss="bce_with_logits", threads=threads)
        compare("Recommender, 8 tables", trainer, clicks, 16)
        compare("MiniLM, 16 x 32", text_model.trainer(threads), [text_model.batch(32)], 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"js": javascript, "cpp": cpp}[sys.argv[1]](Path(scratch), *sys.argv[2:])
