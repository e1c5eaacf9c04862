"""Train a recommender on the MovieLens ratings with `Trainer`, on plain ONNX Runtime.

    python examples/recommender.py --optimizer rowwise

The model is matrix factorisation with biases. Writes the trained ONNX model and a plot to out/.
"""

from __future__ import annotations

import argparse
import math
import time
from pathlib import Path

import movielens
import numpy as np
import onnx
from curves import plot_curves

import ort_optim as oo

FACTORS, BATCH, L2 = 32, 256, 0.1

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
recommender (int64[batch] user, int64[batch] item, float[batch] rating)
    => (float[batch] prediction, float loss) {
    columns = Constant <value_ints = [1]> ()
    mean = Constant <value_float = %f> ()
    l2 = Constant <value_float = %f> ()
    p = Gather (user_factors, user)
    q = Gather (item_factors, item)
    a = Gather (user_bias, user)
    b = Gather (item_bias, item)
    products = Mul (p, q)
    affinity = ReduceSum <keepdims = 0> (products, columns)
    prediction = Sum (affinity, a, b, mean)

    error = Sub (prediction, rating)
    misfit = ReduceSumSquare <keepdims = 0> (error)
    factors = Concat <axis = 1> (p, q)
    size = ReduceSumSquare <keepdims = 0> (factors)
    penalty = Mul (l2, size)
    loss = Add (misfit, penalty)
}
"""


def build_model(
    users: int, items: int, mean: float, random: np.random.Generator
) -> onnx.ModelProto:
    """The model computes its own loss: squared error, plus L2 on the factors that a batch uses."""
    model = onnx.parser.parse_model(MODEL % (mean, L2))
    for name, rows in (("user", users), ("item", items)):
        factors = 0.05 * random.standard_normal((rows, FACTORS), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(factors, f"{name}_factors"))
        bias = np.zeros(rows, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(bias, f"{name}_bias"))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--optimizer", choices=["adagrad", "rowwise", "ensemble"], default="rowwise"
    )
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")

    random = np.random.default_rng(0)
    train, test = movielens.load_ratings()
    mean = float(train.ratings.mean())
    model = build_model(*movielens.counts(train, test), mean, random)

    steps = args.epochs * math.ceil(len(train.ratings) / BATCH)
    cycle = oo.OneCycle(
        0.02, 0.08, cycle_first_step_size=steps // 4, cycle_second_step_size=steps - steps // 4
    )
    rule = {
        "adagrad": oo.Adagrad(lr=cycle),
        "rowwise": oo.RowwiseAdagrad(lr=cycle),
        "ensemble": oo.EnsembleRowwiseAdagrad(lr=cycle, step_ema=50, step_swap=200, ema_decay=0.5),
    }[args.optimizer]
    trainer = oo.Trainer(model, rule, loss="loss", device=args.device)
    print(f"{type(rule).__name__} on {trainer.kernels} kernels, on {trainer.device}")

    def held_out_rmse() -> float:
        predicted = trainer.predict({"user": test.users, "item": test.items})
        return float(np.sqrt(np.mean((predicted.clip(0.5, 5) - test.ratings) ** 2)))

    def epoch(_: int) -> list[dict[str, np.ndarray]]:
        batches = train.batches(BATCH, random)
        return [{"user": b.users, "item": b.items, "rating": b.ratings} for b in batches]

    def report(number: int, measures: dict[str, float]) -> None:
        errors.append(held_out_rmse())
        print(
            f"epoch {number + 1:2}  loss {measures['loss'] / BATCH:.4f}  held-out {errors[-1]:.4f}"
        )

    errors, start = [held_out_rmse()], time.perf_counter()
    trainer.fit(epoch, epochs=args.epochs, callback=report)
    seconds = time.perf_counter() - start

    baseline = float(np.sqrt(np.mean((mean - test.ratings) ** 2)))
    print(
        f"held-out RMSE {errors[-1]:.4f} after {steps} steps in {seconds:.1f} s "
        f"(the mean scores {baseline:.4f})"
    )
    args.out.mkdir(parents=True, exist_ok=True)
    stem = args.out / f"recommender-{args.optimizer}"
    trainer.export(stem.with_suffix(".onnx"), outputs=["prediction"])
    rates = [cycle(step) for step in range(steps)]
    plot_curves(stem.with_suffix(".png"), f"{type(rule).__name__} on MovieLens", errors, rates)
    print(f"wrote {stem}.onnx and {stem}.png")


if __name__ == "__main__":
    main()
