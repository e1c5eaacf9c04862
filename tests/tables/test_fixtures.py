"""A file of each format that tables use, as it was first written, and what it must still give."""

from pathlib import Path

import numpy as np
import pytest
from table_models import assert_alike, raw_ratings, recommender, served

import ort_optim as oo
from ort_optim.runtime.checkpoint import read_summary

DATA = Path(__file__).parents[1] / "data"
RISING = oo.LRRangeTest(lr_range_test_min_lr=0.05, lr_range_test_step_size=3)
RULE = oo.EnsembleRowwiseAdagrad(lr=RISING, step_ema=2, step_swap=4)


def batch(seed, strings):
    inputs, target = raw_ratings(seed, 12)
    return inputs | ({"item": inputs["item"].astype(str).astype(object)} if strings else {}), target


def after(steps, strings=False):
    keys = {"items": oo.Keys(capacity=17, min_count=2)}
    trainer = oo.Trainer(recommender(), RULE, keys=keys, clip_norm=1)
    for seed in range(steps):
        trainer.step(*batch(seed, strings))
    return trainer


@pytest.mark.parametrize(
    ("files", "steps", "strings"),
    [
        (["keys-v3.safetensors"], 6, False),
        (["keys-v3.safetensors", "changes-v3.safetensors"], 7, False),
        (["strings-v3.safetensors"], 6, True),
        (["folder-v3"], 6, False),
    ],
)
def test_a_checkpoint_goes_on_as_its_run_would(files, steps, strings):
    loaded = after(0)
    for name in files:
        assert read_summary(DATA / name, verify=True).version == 3
        loaded.load(DATA / name)
    for seed in range(steps, 12):
        loaded.step(*batch(seed, strings))
    expected = after(12, strings)
    assert loaded.ids("items").tolist() == expected.ids("items").tolist()
    assert_alike(loaded, expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "error"),
    {
        "keys-v1": 1e-5,
        "strings-v1": 1e-5,
        "keys-v2": 1e-5,
        "int8-v2": 5e-3,
        "int4-v2": 0.08,
    }.items(),
)
def test_an_exported_model_is_served_and_followed(name, error):
    strings = name.startswith("strings")
    path, inputs = DATA / f"{name}.onnx", batch(6, strings)[0]
    np.testing.assert_allclose(served(path, inputs), after(6, strings).predict(inputs), atol=error)
    replica = oo.Replica(path)
    replica.apply(DATA / f"{'strings' if strings else 'changes'}-v3.safetensors")
    expected = after(6 if strings else 7, strings).predict(inputs)
    np.testing.assert_allclose(replica.run(None, inputs)[0], expected, atol=error)
