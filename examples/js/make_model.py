"""Write a tiny recommender, `model.onnx`, and made-up ratings, `batches.json`, for train.mjs.

Usage: python examples/js/make_model.py FOLDER
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
import onnx

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
recommender (int64[batch] user, int64[batch] item) => (float[batch] rating) {
    taste = Gather(users, user)
    traits = Gather(items, item)
    products = Mul(taste, traits)
    axis = Constant<value_ints = [1]>()
    score = ReduceSum<keepdims = 0>(products, axis)
    rating = Add(score, bias)
}
"""
USERS, ITEMS, WIDTH = 20, 30, 4


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(MODEL)
    for name, shape in {"users": (USERS, WIDTH), "items": (ITEMS, WIDTH), "bias": (1,)}.items():
        start = random.normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(start, name))

    ratings = 3 + random.normal(size=(USERS, 1)) * random.normal(size=ITEMS)
    batches = []
    for _ in range(100):
        user, item = random.integers(USERS, size=64), random.integers(ITEMS, size=64)
        inputs = {"user": user.tolist(), "item": item.tolist()}
        batches.append({"inputs": inputs, "target": ratings[user, item].tolist()})

    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "batches.json").write_text(json.dumps(batches))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
