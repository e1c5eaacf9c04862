"""Rules from outside the package, and subclasses of ours."""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np
import onnxruntime
import pytest
from cases import gradient, normal, snapshot
from contracts import Driver
from own_rules import OWN_RULES, Lion
from reference import summed_rows

import ort_optim as oo
from ort_optim.rules import Rule, Slot

pytestmark = pytest.mark.filterwarnings("ignore:.* has no fused kernel")


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("name", OWN_RULES)
@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_an_own_rule_trains_in_place_and_resumes(name, kernels, tmp_path):
    rule, random = OWN_RULES[name], np.random.default_rng(0)
    specs = {"a": ("dense", (5, 3)), "b": ("sparse", (5, 3)), "c": ("dense", (4, 2, 2))}
    params = {key: normal(random, *shape) for key, (_, shape) in specs.items()}
    rows = {
        key: [(w.astype(float), {slot.name: slot.initial for slot in rule.slots()}) for w in array]
        for key, array in params.items()
    }
    optimizer = oo.Optimizer(params, rule, kernels=kernels)
    for t in range(1, 6):
        grads = {key: gradient(random, *spec) for key, spec in specs.items()}
        optimizer.step(grads)
        optimizer.save(tmp_path / "run")
        optimizer = oo.Optimizer({k: 0 * w for k, w in params.items()}, rule, kernels=kernels)
        optimizer.load(tmp_path / "run")
        for key, (_, shape) in specs.items():
            for row, g in summed_rows(grads[key], shape).items():
                w, state = rows[key][row]
                w, changed = rule.by_hand(w, g, state, t)
                rows[key][row] = w, state | changed
    for key, expected in rows.items():
        for row, (w, state) in enumerate(expected):
            np.testing.assert_allclose(optimizer.params[key][row], w, atol=1e-5)
            for slot, value in state.items():
                np.testing.assert_allclose(optimizer.state[key][slot][row], value, atol=1e-5)


def test_a_rule_without_a_kernel_says_so():
    with pytest.raises(ValueError, match="Lion has no fused kernel"):
        oo.Optimizer({"t": ones(2, 2)}, Lion(), kernels="fused")
    with pytest.warns(UserWarning, match="Lion has no fused kernel") as caught:
        oo.Optimizer({"t": ones(2, 2)}, Lion())
    assert [warning.filename for warning in caught] == [__file__]


def constant_step(name, base, size):
    def update(self, w, g, state, step):
        return w + size, {}

    return type(name, (base,), {"update": update, "slots": lambda self: ()})()


@pytest.mark.parametrize(
    ("name", "base"), [("SGD", oo.SGD), ("SGD_2", Rule), ("Gate", Rule), ("UpdateAdam", oo.Adam)]
)
def test_a_name_of_ours_does_not_bring_our_kernel(name, base):
    rules = {
        "a": constant_step(name, base, 2),
        "b": constant_step(name, base, 3),
        "c": oo.SGD(lr=1),
    }
    grads = dict.fromkeys(rules, ones(1))
    optimizer = oo.Optimizer({key: ones(1) for key in rules}, rules)
    optimizer.step(grads)
    assert [w.item() for w in optimizer.params.values()] == [3, 4, 0]

    model = oo.build_graph(dict.fromkeys(rules, oo.Param((1,))), rules)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(oo.library_path()))
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    names = [output.name for output in model.graph.output]
    driver = Driver(model, grads, lambda f: dict(zip(names, session.run(None, f), strict=True)))
    driver.step(grads)
    assert [driver.weights(key).item() for key in rules] == [3, 4, 0]


def test_a_subclass_that_changes_no_arithmetic_keeps_the_kernel():
    @dataclass(frozen=True, kw_only=True)
    class Tuned(oo.SGD):
        lr: float = 0.5
        notes: dict = field(default_factory=dict)

    optimizer = oo.Optimizer({"w": ones(1)}, Tuned(), kernels="fused")
    optimizer.step({"w": [1]})
    assert optimizer.params["w"].item() == 0.5


def test_an_option_added_later_is_its_default_in_an_old_checkpoint(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Later(Lion):
        shrink: tuple = (1, 2)

    Later.__name__ = "Lion"
    old = oo.Optimizer({"w": ones(2)}, Lion())
    old.step({"w": [1, -1]})
    old.save(tmp_path / "run")
    new = oo.Optimizer({"w": ones(2)}, Later())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        new.load(tmp_path / "run")
    assert snapshot(new) == snapshot(old)
    with pytest.raises(ValueError, match=r"shrink=\[1, 2\] in the checkpoint, and shrink=\[3\]"):
        oo.Optimizer({"w": ones(2)}, replace(Later(), shrink=(3,))).load(tmp_path / "run")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"update": lambda self, w, *_: w}, "must return the new weights, and a dictionary"),
        ({"update": lambda self, w, *_: (w, {"m": w})}, "any of its slots: 'momentum'"),
        ({"slots": lambda self: (Slot("m"), Slot("m"))}, "have the same name"),
        ({"slots": lambda self: (Slot("weights"),)}, "a name other than 'weights'"),
        ({"__post_init__": lambda self: vars(self).update(betas=(abs, 1))}, "'betas' of Faulty"),
    ],
)
def test_a_faulty_rule_is_told_why(members, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rule = type("Faulty", (Lion,), members)()
        rule.options()
        oo.build_graph({"w": oo.Param((2,))}, rule)
