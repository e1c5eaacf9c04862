"""Teach SmolLM2-135M, at 4 bits, to recite the Zen of Python, and write its adapter.

    pip install onnxruntime-genai transformers torch    # Only to make the model and to generate.
    python examples/smollm.py

The text is PEP 20, by Tim Peters, which is in the public domain and comes with Python. With
`--bundle`, `node examples/smollm.js` goes on training under Node.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

import ort_optim as oo

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 4


def lessons() -> dict[str, str]:
    """Each prompt, in the model's form for a chat, with its answer."""
    lines = subprocess.check_output([sys.executable, "-m", "this"], text=True).splitlines()[2:]
    prompt = (
        "<|im_start|>user\nWhat follows in the Zen of Python? {}<|im_end|>\n<|im_start|>assistant\n"
    )
    return dict(zip(map(prompt.format, lines), lines[1:], strict=False))


def batch_of(pairs: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, np.ndarray]:
    """Padded to the longest. Only the answers count in the loss."""
    ids = np.zeros((len(pairs), max(len(prompt) + len(answer) for prompt, answer in pairs)), int)
    mask, labels = np.zeros_like(ids), np.full_like(ids, -100)
    for row, (prompt, answer) in enumerate(pairs):
        end = len(prompt) + len(answer)
        ids[row, :end], mask[row, :end], labels[row, len(prompt) : end] = (
            [*prompt, *answer],
            1,
            answer,
        )
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def show_answers(folder: Path, expected: dict[str, str]) -> None:
    """As onnxruntime-genai generates them, with its cache."""
    model, right = genai.Model(str(folder)), 0
    tokenizer, options = genai.Tokenizer(model), genai.GeneratorParams(model)
    options.set_search_options(max_length=72, do_sample=False)
    for number, (prompt, line) in enumerate(expected.items()):
        generator, ids = genai.Generator(model, options), tokenizer.encode(prompt)
        generator.append_tokens(ids)
        while not generator.is_done():
            generator.generate_next_token()
        answer = tokenizer.decode(generator.get_sequence(0)[len(ids) :])
        right += answer == line
        if number < 3:
            print(f"  {prompt.splitlines()[1].removesuffix('<|im_end|>')}\n    {answer!r}")
    print(f"  right answers: {right} of {len(expected)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--bundle", action="store_true", help="also write one, for smollm.js")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    folder, text = args.out / "smollm", lessons()
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", NAME, "-o", folder]
    options = [
        "-p",
        "int4",
        "-e",
        "cpu",
        "-c",
        args.out / "cache",
        "--extra_options",
        "hf_token=false",
    ]
    subprocess.run([*command, *options], check=True, capture_output=True)
    print("Before:")
    show_answers(folder, text)

    encode = genai.Tokenizer(genai.Model(str(folder))).encode
    pairs = [(encode(prompt), encode(f"{line}<|im_end|>")) for prompt, line in text.items()]
    starts, random = range(0, len(pairs), BATCH), np.random.default_rng(0)

    def batches(_: int) -> list[dict[str, np.ndarray]]:
        order = random.permutation(len(pairs))
        return [batch_of([pairs[i] for i in order[start : start + BATCH]]) for start in starts]

    steps = args.epochs * len(starts) + 2
    rule = oo.AdamW(lr=oo.LinearLR(warmup_step_count=1, total_step_count=steps, initial_lr=2e-3))
    trainer = oo.Trainer(
        folder / "model.onnx", rule, loss="next_token", lora=oo.LoRA(), recompute=True, clip_norm=1
    )
    if args.bundle:
        trainer.bundle(args.out / "smollm-bundle", example=batches(0)[0])
        (args.out / "smollm-batches.json").write_text(
            json.dumps(batches(0), default=np.ndarray.tolist)
        )
    trainer.fit(
        batches,
        epochs=args.epochs,
        callback=lambda n, own: print(f"epoch {n}: loss {own['loss']:.3f}"),
    )
    trainer.export_adapter(args.out / "smollm-adapter")
    trainer.export(folder / "model.onnx")
    print("After:")
    show_answers(folder, text)
    print(f"PEFT loads the adapter from {args.out / 'smollm-adapter'}")


if __name__ == "__main__":
    main()
