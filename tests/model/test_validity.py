"""A broken model gets a `ValueError` that says what is wrong."""

import contextlib

import numpy as np
import onnx
import pytest
from cases import tower
from hypothesis import given, settings
from hypothesis import strategies as st

import ort_optim as oo

HEAD = '<ir_version: 9, opset_import: ["" : 18, "my" : 1]> g (float[2] x, bool c) => (float[2] y)'
FUNCTION = '<domain: "my", opset_import: ["" : 18, "my" : 1]> f (a) => (b)'


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ z = Relu(x) }", "the model has the output 'y', which no node makes"),
        ("{ y = Relu(z) }", "reads 'z' before it has a value"),
        (
            "{ y = If(c) <then_branch = t () => (float[2] u) {v = Neg(x)},"
            " else_branch = e () => (float[2] u) {u = Neg(x)}> }",
            "a subgraph of .* has the output 'u', which no node makes",
        ),
        (f"{{ y = my.f(x) }} {FUNCTION} {{ other = Neg(a) }}", "'f' has the output 'b', which no"),
        (f"{{ y = my.f(x) }} {FUNCTION} {{ b = my.f(a) }}", "'f' calls itself, or is more than 32"),
    ],
)
def test_broken_structure(body, message):
    with pytest.raises(ValueError, match=message):
        oo.Trainer(onnx.parser.parse_model(f"{HEAD} {body}"), oo.SGD())


def test_a_shape_far_beyond_its_values_allocates_nothing():
    model = tower()[0]
    model.graph.initializer[0].dims[0] = 2**50
    with pytest.raises(ValueError, match="the values of 'table' do not fill its shape"):
        oo.Trainer(model, oo.SGD())


@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_a_damaged_file_builds_or_gets_a_value_error(tmp_path_factory, seed):
    random, data = np.random.default_rng(seed), bytearray(tower()[0].SerializeToString())
    for _ in range(random.integers(1, 3)):
        data[random.integers(len(data))] = random.integers(128)
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(data)
    with contextlib.suppress(ValueError):
        assert oo.Trainer(path, oo.SGD(), loss="cross_entropy").step_count == 0
