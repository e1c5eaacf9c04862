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
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import ort_optim as oo

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
GENRES = ["Comedy", "Documentary", "Drama", "Horror"]
WIDTH, BATCH = 384, 32

# Averages the tokens that the mask keeps, and scores each genre.
HEAD = """
head (float[batch, length, 384] last_hidden_state, int64[batch, length] attention_mask)
    => (float[batch, classes] logits) {
    kept = Cast <to = 1> (attention_mask)
    kept_count = ReduceMean <axes = [1]> (kept)
    shares = Div (kept, kept_count)
    token_shares = Unsqueeze <axes = [2]> (shares)
    weighted = Mul (last_hidden_state, token_shares)
    pooled = ReduceMean <axes = [1], keepdims = 0> (weighted)
    logits = Gemm (pooled, classifier_weight, classifier_bias)
}
"""


def classifier(classes: int) -> onnx.ModelProto:
    """The encoder as published, at opset 11, with `HEAD` on top."""
    model = onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    head = onnx.parser.parse_graph(HEAD)
    model.graph.node.extend(head.node)
    del model.graph.output[:]
    model.graph.output.extend(head.output)
    weight = 0.02 * np.random.default_rng(0).standard_normal((WIDTH, classes), np.float32)
    for name, array in (("weight", weight), ("bias", np.zeros(classes, np.float32))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"classifier_{name}"))
    return model


def labelled_titles(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The films that MovieLens lists under exactly one of GENRES, shuffled."""
    films = movielens.load_table().drop_duplicates("movieId").dropna(subset=["title"])
    marks = np.array([[genre in listed for genre in GENRES] for listed in films["genres"]])
    chosen = random.permutation(np.flatnonzero(marks.sum(axis=1) == 1))
    return films["title"].to_numpy()[chosen], marks[chosen].argmax(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--films", type=int, help="use only this many")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()

    random = np.random.default_rng(0)
    titles, labels = (column[: args.films] for column in labelled_titles(random))
    test, train = np.split(np.arange(len(titles)), [len(titles) // 10])
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(32)
    tokenizer.enable_padding()

    def encode(films: np.ndarray) -> dict[str, list[list[int]]]:
        encoded = tokenizer.encode_batch(list(titles[films]))
        return {
            "input_ids": [title.ids for title in encoded],
            "attention_mask": [title.attention_mask for title in encoded],
            "token_type_ids": [title.type_ids for title in encoded],
        }

    batches = math.ceil(len(train) / BATCH)
    steps = args.epochs * batches

    def schedule(peak: float) -> oo.LinearLR:
        return oo.LinearLR(initial_lr=peak, warmup_step_count=steps // 10, total_step_count=steps)

    rules = {
        "*word_embeddings*": oo.RowwiseAdagrad(lr=schedule(2e-3)),
        "classifier_*": oo.AdamW(lr=schedule(2e-3)),
        "*": oo.AdamW(lr=schedule(5e-5)),
    }
    model = classifier(len(GENRES))
    trainer = oo.Trainer(model, rules, loss="cross_entropy", clip_norm=1.0, device=args.device)
    print(f"{len(train)} titles, {len(trainer.params)} tensors, {trainer.kernels} kernels")

    for epoch in range(1, args.epochs + 1):
        losses = []
        for films in np.array_split(random.permutation(train), batches):
            losses.append(trainer.step(encode(films), labels[films]))
            if trainer.step_count % 50 == 0:
                print(
                    f"  step {trainer.step_count}/{steps}  loss {np.mean(losses[-50:]):.3f}",
                    flush=True,
                )
        accuracy = np.mean(trainer.predict(encode(test)).argmax(axis=1) == labels[test])
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}, held-out accuracy {accuracy:.1%}")

    commonest = np.bincount(labels[train]).argmax()
    print(f"always answering {GENRES[commonest]} scores {np.mean(labels[test] == commonest):.1%}")
    args.out.mkdir(parents=True, exist_ok=True)
    trainer.export(args.out / "minilm-genres.onnx")
    print(f"wrote {args.out / 'minilm-genres.onnx'}")


if __name__ == "__main__":
    main()
