"""What a bundle stores, and what it refuses. tests/hosts runs them."""

import json

import numpy as np
import onnx
import pytest
from table_models import ratings, recommender

import ort_optim as oo


@pytest.mark.parametrize("frozen", [["items"], ["users", "head"]])
def test_weights_are_stored_once_and_fresh_state_never(frozen, tmp_path):
    trainer = oo.Trainer(recommender(4000, 4000, 64), oo.Adam(), frozen=frozen, accumulate=2)
    trainer.bundle(tmp_path)
    weights = sum(array.nbytes for array in trainer.params.values())
    assert weights < sum(path.stat().st_size for path in tmp_path.iterdir()) < weights + 200_000

    manifest = json.loads((tmp_path / "manifest.json").read_text())
    for graph in manifest["graphs"]["web"].values():
        assert "buffers/head" not in graph["inputs"].values()
        assert not any(key.startswith("buffers/") for key in graph["outputs"].values())
    graph = manifest["graphs"]["web"]["accumulate"]
    assert graph["tables"].keys() == {"users", "items"}
    stored = onnx.load(tmp_path / graph["file"]).graph.initializer
    expected = [trainer.params["head"]] * ("head" in frozen)
    np.testing.assert_array_equal([onnx.numpy_helper.to_array(t) for t in stored], expected)


def test_a_table_in_files_gives_the_same_bundle(tmp_path):
    for name, options in {"a": {}, "b": {"table_dir": tmp_path / "tables"}}.items():
        trainer = oo.Trainer(recommender(), oo.Adagrad(), **options)
        trainer.step(*ratings(0))
        trainer.bundle(tmp_path / name)
    assert (tmp_path / "a/manifest.json").read_text() == (tmp_path / "b/manifest.json").read_text()


@pytest.mark.parametrize(
    ("rule", "options", "arguments", "message"),
    [
        (oo.SGD(lr=lambda step: 0.1), {}, {}, r"schedule of group '\*', which is a custom"),
        (oo.SGD(), {"keys": {"items": oo.Keys()}}, {}, "raw ids of 'items'"),
        (oo.SGD(), {}, {"outputs": ["z"]}, "each of outputs"),
    ],
)
def test_what_it_cannot_carry_is_refused_by_name(rule, options, arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        oo.Trainer(recommender(), rule, **options).bundle(tmp_path / "bundle", **arguments)
    assert not list(tmp_path.iterdir())
