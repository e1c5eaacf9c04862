"""Checkpoints that ORT 1.19.2's training package wrote, opened without that package."""

from pathlib import Path

import numpy as np
import pytest
from small_models import normal, parse
from table_models import assert_alike, everything

import ort_optim as oo

FOLDER, TRAINED = Path(__file__).parents[1] / "training/data/ort", ["table", "dense", "bias"]


def model(rows=9):
    text = """(int64[b] ids) => (float[b, 3] y) {
        x = Gather(table, ids) h = MatMul(x, frozen) g = MatMul(h, dense) y = Add(g, bias) }"""
    shapes = {"table": (rows, 4), "frozen": (4, 4), "dense": (4, 3), "bias": (3,)}
    made = parse(text, **{n: normal(*own, seed=len(n)) / 30 for n, own in shapes.items()})
    made.ir_version = 9
    return made


def batch(seed):
    return {"ids": np.random.default_rng(seed).integers(0, 9, 5)}, normal(5, 3, seed=seed) / 30


def trainer(rule=None, rows=9, **options):
    options = {"frozen": ["frozen"], "dense": ["table"]} | options
    return oo.Trainer(model(rows), rule or oo.OrtAdamW(lr=0.05), **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_the_next_step_is_orts(name, backend, tmp_path):
    rule = oo.SGD(lr=0.05) if name == "SGD" else None
    ours, again = trainer(rule, **backend), trainer(rule, **backend)
    ours.load(FOLDER / name)
    ours.save(tmp_path / "run")
    again.load(tmp_path / "run")
    for own in (ours, again):
        own.step(*batch(3))
    assert ours.step_count == 4
    assert_alike(again, ours)
    for key, expected in np.load(FOLDER / f"{name}.npz").items():
        np.testing.assert_allclose(np.asarray(ours.params[key]), expected, atol=1e-6)


def test_weights_alone_serve_any_rule():
    whole, ours = trainer(), trainer(oo.RowwiseAdagrad(), dense=[], frozen=[])
    whole.load(FOLDER / "AdamW")
    ours.load(FOLDER / "AdamW", weights_only=True)
    assert ours.step_count == 0
    np.testing.assert_equal(dict(ours.params), dict(whole.params))
    with pytest.warns(UserWarning, match="moved every row of 'table'; .* dense="):
        trainer(dense=[]).load(FOLDER / "AdamW")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("weights", {}, "pass weights_only=True"),
        ("AdamW", {"rule": oo.Adagrad()}, "needs the rule OrtAdamW"),
        ("AdamW", {"rule": oo.PartialRowwiseAdam()}, "has the shape"),
        ("AdamW", {"rows": 10}, r"'table' has the shape \(9, 4\) in it"),
        ("AdamW", {"frozen": []}, "'frozen' was frozen in it"),
    ],
)
def test_a_misfit_changes_nothing(name, options, message):
    before = everything(ours := trainer(**options))
    with pytest.raises(ValueError, match=message):
        ours.load(FOLDER / name)
    assert everything(ours) == before


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    data, before = (FOLDER / "AdamW").read_bytes(), everything(ours := trainer())
    for length in range(8, len(data) - 8, 13):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(ValueError, match="a checkpoint of ORT's, cannot be used"):
            ours.load(tmp_path / "cut")
    assert everything(ours) == before
