"""Fine-tune MiniLM to tell a film's genre from its title, on plain ONNX Runtime.

    python examples/minilm.py

Downloads `Xenova/all-MiniLM-L6-v2` (90 MB, Apache-2.0) from Hugging Face, adds a classifier, and
trains all of it: rowwise Adagrad for the word embeddings, AdamW for the rest.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import movielens
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Encoding, Tokenizer

import ort_optim as oo

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
GENRES = ["Comedy", "Documentary", "Drama", "Horror"]
BATCH = 32


def labelled_titles(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The films that MovieLens lists under exactly one of GENRES, shuffled."""
    films = movielens.load_table().drop_duplicates("movieId").dropna(subset=["title"])
    marks = np.array([[genre in listed for genre in GENRES] for listed in films["genres"]])
    chosen = random.permutation(np.flatnonzero(marks.sum(axis=1) == 1))
    return films["title"].to_numpy()[chosen], marks[chosen].argmax(axis=1)


def fine_tune(backbone: Path, args: argparse.Namespace, lora: oo.LoRA | None = None) -> float:
    """Train a classifier on the encoder, write it to `args.out`, and return its accuracy."""
    random = np.random.default_rng(0)
    titles, labels = (column[: args.films] for column in labelled_titles(random))
    test, train = np.split(np.arange(len(titles)), [len(titles) // 10])
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(32)
    tokenizer.enable_padding()

    def batches(films: np.ndarray) -> list[tuple[list[Encoding], np.ndarray]]:
        parts = np.array_split(films, math.ceil(len(films) / BATCH))
        return [(tokenizer.encode_batch(list(titles[part])), labels[part]) for part in parts]

    steps = args.epochs * math.ceil(len(train) / BATCH)

    def schedule(peak: float) -> oo.LinearLR:
        return oo.LinearLR(initial_lr=peak, warmup_step_count=steps // 10, total_step_count=steps)

    rules = {
        "head.*": oo.AdamW(lr=schedule(2e-3)),
        "*": oo.AdamW(lr=schedule(3e-3 if lora else 5e-5)),
    }
    if lora is None:
        rules = {"*word_embeddings*": oo.RowwiseAdagrad(lr=schedule(2e-3)), **rules}
    trainer = oo.Trainer(
        oo.with_head(backbone, "last_hidden_state", outputs=len(GENRES)),
        rules, loss="cross_entropy", lora=lora, clip_norm=1.0, device=args.device,
    )  # fmt: skip
    print(f"{len(train)} titles, {len(trainer.state)} tensors to train, {trainer.kernels} kernels")

    def report(epoch: int, measures: dict[str, float]) -> None:
        loss, accuracy = measures["loss"], measures["val_accuracy"]
        print(f"epoch {epoch + 1}: loss {loss:.3f}, held-out accuracy {accuracy:.1%}", flush=True)

    history = trainer.fit(
        lambda _: batches(random.permutation(train)),
        epochs=args.epochs, validation=batches(test), metrics=["accuracy"], callback=report,
    )  # fmt: skip
    commonest = np.bincount(labels[train]).argmax()
    print(f"always answering {GENRES[commonest]} scores {np.mean(labels[test] == commonest):.1%}")
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"minilm-genres{'-lora' if lora else ''}.onnx"
    trainer.export(path)
    print(f"wrote {path}", flush=True)
    return history["val_accuracy"][-1]


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--films", type=int, help="use only this many")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--out", type=Path, default=Path("out"))
    return parser.parse_args()


def download() -> Path:
    return Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))


if __name__ == "__main__":
    fine_tune(download(), parse_arguments(__doc__))
