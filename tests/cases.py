"""The table of rules and gradient kinds that every path is tested on, and shared assertions."""

import numpy as np
import onnx
from onnx import numpy_helper

import ort_optim as oo

_PERIODS = {"lr": 0.3, "step_ema": 2, "step_swap": 3, "ema_decay": 0.7}

RULES = {
    "adagrad": oo.Adagrad(lr=0.3),
    "adagrad-options": oo.Adagrad(
        lr=2.0, eps=1e-3, lr_decay=0.1, weight_decay=0.05, initial_accumulator_value=0.1,
        maximize=True,
    ),
    "rowwise": oo.RowwiseAdagrad(lr=0.3),
    "rowwise-l2": oo.RowwiseAdagrad(lr=2.0, weight_decay=0.1, initial_accumulator_value=0.2),
    "rowwise-decoupled-max-norm": oo.RowwiseAdagrad(
        lr=0.3, weight_decay=0.1, weight_decay_mode="decoupled", max_norm=1.5
    ),
    **{
        f"ensemble-{mode}{suffix}": oo.EnsembleRowwiseAdagrad(mode=mode, **_PERIODS, **options)
        for mode in ("counter", "iteration", "table")
        for suffix, options in {
            "": {},
            "-late": {"step_start": 3, "weight_decay": 0.1, "max_norm": 2.0},
            "-cold": {"step_start": 2, "warm_start": False},
        }.items()
    },
    "adamw": oo.AdamW(lr=0.1, betas=(0.8, 0.99), weight_decay=0.1, maximize=True),
    "sgd": oo.SGD(lr=0.1, weight_decay=0.1),
    "sgd-damped": oo.SGD(lr=0.1, momentum=0.9, dampening=0.3, maximize=True),
    "sgd-nesterov": oo.SGD(lr=0.1, momentum=0.8, nesterov=True),
}  # fmt: skip

# What `Param` needs to know of each kind that `gradient` draws.
KINDS = {
    "dense": {},
    "sparse": {"gradient": "sparse"},
    "sparse-padded-weighted": {"gradient": "sparse", "padding_idx": 0, "weighted": True},
    "sum": {"gradient": "pooled", "weighted": True},
    "mean-padded": {"gradient": "pooled", "pooling": "mean", "padding_idx": -1},
}


def normal(random, *shape):
    return np.asarray(random.standard_normal(shape), np.float32)


def gradient(random, kind, shape, n=None):
    """A gradient with repeated rows, empty bags, and a batch size that varies."""
    if kind == "dense":
        return normal(random, *shape)
    spec = KINDS[kind]
    n = int(random.integers(1, 2 * shape[0] + 2)) if n is None else n
    indices = random.integers(min(spec.get("padding_idx", 0), 0), shape[0], n)
    options = {"padding_idx": spec.get("padding_idx")}
    if spec.get("weighted"):
        options["weights"] = normal(random, n)
    if spec["gradient"] == "sparse":
        return oo.SparseGrad(indices, normal(random, n, *shape[1:]), **options)
    bags = n // 2 + 1
    offsets = np.sort(np.r_[0, random.integers(0, n + 1, bags - 1), n])
    values = normal(random, bags, *shape[1:])
    return oo.SparseGrad(indices, values, offsets=offsets, pooling=spec.get("pooling"), **options)


def assert_matches(optimizer, name, reference, tolerance=2e-5):
    close = {"rtol": tolerance, "atol": tolerance}
    np.testing.assert_allclose(np.asarray(optimizer.params[name]), reference.weights, **close)
    assert set(optimizer.state[name]) == set(reference.state)
    for slot, expected in reference.state.items():
        actual = np.asarray(optimizer.state[name][slot])
        np.testing.assert_allclose(actual, expected.reshape(actual.shape), err_msg=slot, **close)


def snapshot(optimizer):
    """Everything that a step changes, comparable bit for bit with `==`."""
    arrays = {name: np.asarray(array).tobytes() for name, array in optimizer.params.items()}
    for name, slots in optimizer.state.items():
        arrays |= {(name, slot): np.asarray(array).tobytes() for slot, array in slots.items()}
    return optimizer.step_count, arrays


TOWER = """
<ir_version: 8, opset_import: ["" : 17]>
tower (int64[batch] ids) => (float[batch, 3] scores) {
    rows = Gather (table, ids)
    wide = Cast <to = 1> (rows)
    scores = MatMul (wide, head)
}
"""


def tower(dtype=np.float32):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(TOWER)
    weights = {"table": normal(random, 10, 4).astype(dtype), "head": normal(random, 4, 3)}
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model, weights


def batch(seed, size=6):
    random = np.random.default_rng(seed)
    return {"ids": random.integers(0, 10, size)}, random.integers(0, 3, size)
