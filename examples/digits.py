"""Train a small convolutional network on scikit-learn's handwritten digits, with no PyTorch.

python examples/digits.py
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ort_optim as oo

EPOCHS, BATCH = 20, 32

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] probabilities) {
    edges = Conv <pads = [1, 1, 1, 1]> (image, first_weight, first_bias)
    active = Relu (edges)
    strokes = Conv <pads = [1, 1, 1, 1]> (active, second_weight, second_bias)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (strokes)
    maps = Relu (pooled)
    features = Flatten (maps)
    scores = Gemm <transB = 1> (features, head_weight, head_bias)
    probabilities = Softmax (scores)
}
"""
LAYERS = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "head": (10, 32 * 4 * 4)}


def build_model(random: np.random.Generator) -> onnx.ModelProto:
    model = onnx.parser.parse_model(MODEL)
    for name, shape in LAYERS.items():
        weight = random.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        for role, array in (("weight", weight), ("bias", np.zeros(shape[0], np.float32))):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"{name}_{role}"))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()

    digits, random = load_digits(), np.random.default_rng(0)
    images, held_images, labels, held_labels = train_test_split(
        digits.images[:, None].astype(np.float32) / 16, digits.target, random_state=0
    )
    rule = oo.AdamW(lr=3e-3)
    trainer = oo.Trainer(build_model(random), rule, loss="cross_entropy", device=args.device)

    def epoch(_: int) -> list[tuple[dict[str, np.ndarray], np.ndarray]]:
        batches = np.array_split(random.permutation(len(labels)), len(labels) // BATCH)
        return [({"image": images[rows]}, labels[rows]) for rows in batches]

    held = [({"image": held_images}, held_labels)]
    history = trainer.fit(epoch, epochs=EPOCHS, validation=held, metrics=["accuracy"])
    print(f"loss {history['loss'][-1]:.4f}, held-out accuracy {history['val_accuracy'][-1]:.4f}")

    args.out.mkdir(parents=True, exist_ok=True)
    trainer.export(args.out / "digits.onnx")
    print(f"wrote {args.out / 'digits.onnx'}")


if __name__ == "__main__":
    main()
