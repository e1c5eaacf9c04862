"""What a step's kernels do for one another: ids, concatenations, and the bounds of gradients."""

import numpy as np
import pytest
from cases import snapshot
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import normal, parse

import ort_optim as oo

JOINS = {
    "side by side": "h = Concat<axis=-1>(p, x, q)",
    "stacked": """a = Unsqueeze(p, one) b = Unsqueeze(x, one) c = Unsqueeze(q, one)
        s = Concat<axis=1>(a, b, c) h = Flatten(s)""",
}
START = {"users": normal(7, 16), "items": normal(9, 16, seed=1), "w": normal(48, 32, seed=2) / 7}


def trainer(join="side by side", **options):
    text = f"""(int64[b] user, float[b, 16] x, int64[b] item) => (float[b, 32] y) {{
        p = Gather(users, user) q = Gather(items, item) {JOINS[join]} y = MatMul(h, w)
    }}"""
    return oo.Trainer(parse(text, one=[1], **START), oo.SGD(lr=1), kernels="fused", **options)


def batch(size, seed=0):
    random = np.random.default_rng(seed)
    ids = {"user": random.integers(0, 7, size), "item": random.integers(0, 9, size)}
    return ids | {"x": normal(size, 16, seed=seed)}, normal(size, 32, seed=seed)


@pytest.mark.parametrize("join", JOINS)
def test_lookups_and_updates_use_the_concatenation(join):
    own = trainer(join, negative_ids="wrap")
    graph = own._engine.program(own._plans.usual).step().model.graph
    assert {"Lookup", "Split", "Concat"}.isdisjoint(
        node.op_type
        for node in graph.node
        if {"h", "s", "p"} & {*node.output} or node.op_type == "Split"
    )

    @settings(max_examples=8)
    @given(st.integers(1, 3000), st.integers(0, 99))
    def check(size, seed):
        (inputs, target), expected = batch(size, seed), {n: np.float64(a) for n, a in START.items()}
        inputs["item"][0] = -2
        for name, array in START.items():
            own.params[name] = array
        h = np.c_[expected["users"][inputs["user"]], inputs["x"], expected["items"][inputs["item"]]]
        g = 2 * (h @ expected["w"] - target) / target.size
        np.subtract.at(expected["users"], inputs["user"], g @ expected["w"][:16].T)
        np.subtract.at(expected["items"], inputs["item"], g @ expected["w"][32:].T)
        expected["w"] -= h.T @ g
        own.step(inputs, target)
        for name, array in expected.items():
            np.testing.assert_allclose(own.params[name], array, atol=1e-5, err_msg=name)

    check()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"item": np.array([0, -1])}, IndexError, "an id for 'items' is negative"),
        ({"user": np.array([0, 7])}, IndexError, "index 7 is out of range for 'users'"),
        ({"item": np.array([0])}, ValueError, "does not fit"),
    ],
)
def test_a_bad_id_names_its_table(change, kind, message):
    own, (inputs, target) = trainer(), batch(2)
    before = snapshot(own)
    with pytest.raises(kind, match=message):
        own.step(inputs | change, target)
    assert snapshot(own) == before


@pytest.mark.parametrize(("x", "w", "name"), [(1e30, 1e-30, "w"), (0, 1e24, "users")])
def test_a_gradient_that_its_product_finds_too_large_is_refused(x, w, name):
    own, (inputs, target) = trainer(), batch(5)
    own.params["w"] = START["w"] * np.float32(w)
    own.params["users"], own.params["items"] = 0 * START["users"], 0 * START["items"]
    before = snapshot(own)
    with pytest.raises(ValueError, match=f"{name!r} is too large"):
        own.step(inputs | {"x": inputs["x"] * np.float32(x)}, target)
    assert snapshot(own) == before


@pytest.mark.parametrize("library", ["pyarrow", "polars", "pandas"])
def test_strings_in_a_column_are_those_of_a_list(library):
    arrow, module = pytest.importorskip("pyarrow"), pytest.importorskip(library)
    inputs, target = batch(6)
    inputs |= {"x": inputs["x"].tolist(), "item": ["tea", "thé", "", "tea", "milk", "thé"]}
    table = arrow.concat_tables([arrow.table(inputs)[:2], arrow.table(inputs)[2:]])
    frame = table if module is arrow else module.DataFrame(inputs)
    ours, expected = (trainer(keys={"items": oo.Keys(capacity=4)}) for _ in range(2))
    assert ours.fit([(frame, target)] * 2) == expected.fit([(inputs, target)] * 2)
    assert ours.ids("items").tolist() == ["tea", "thé", "", "milk"]
    assert ours.gradients(frame, target)[1]["items"].indices.tolist() == inputs["item"]
    np.testing.assert_array_equal(ours.predict(frame), expected.predict(inputs))
    with pytest.raises(ValueError, match="a null in row 1"):
        ours.step(inputs | {"item": arrow.array(["a", None] * 3)}, target)
