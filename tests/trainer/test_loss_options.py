"""Each loss and option against PyTorch: its value, its gradient, and a whole step."""

import numpy as np
import pytest
from cases import snapshot, tower
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import normal, parse, scaled

import ort_optim as oo

torch = pytest.importorskip("torch")
F = torch.nn.functional
RANDOM = np.random.default_rng(0)
CLASSES, UNIT = np.array([0, 2, -100, 1, 2, 2]), RANDOM.random((6, 3), np.float32)
SOFT, WEIGHTS, PER_CLASS = UNIT / UNIT.sum(1, keepdims=True), UNIT[:, 0] * 3, [0.2, 1.0, 3.0]
tensor = torch.tensor


def check(loss, expected, target=None, weights=None, shape=(6, 3), **options):
    """`expected` is PyTorch's loss, as a function of the prediction."""
    x, w = 2 * normal(*shape), normal(*shape[1:], seed=1)
    trainer = oo.Trainer(scaled(w), oo.SGD(lr=1), loss=loss, **options)
    leaf = tensor(w, requires_grad=True)
    value = expected(tensor(x) * leaf)
    value.backward()
    close = {"rel": 1e-4, "abs": 1e-6}
    assert trainer.evaluate({"x": x}, target, weights) == pytest.approx(value.item(), **close)
    found, grads = trainer.gradients({"x": x}, target, weights)
    assert found == pytest.approx(value.item(), **close)
    np.testing.assert_allclose(grads["w"], leaf.grad, atol=2e-5, rtol=1e-4)
    assert trainer.step({"x": x}, target, weights) == pytest.approx(value.item(), **close)
    np.testing.assert_allclose(trainer.params["w"], w - leaf.grad.numpy(), atol=2e-5, rtol=1e-4)


POINTWISE = {
    "mse": (oo.Loss("mse"), F.mse_loss, {}),
    "l1": (oo.Loss("l1"), F.l1_loss, {}),
    "huber": (oo.Loss("huber", delta=0.7), F.huber_loss, {"delta": 0.7}),
    "positives": (
        oo.Loss("bce_with_logits", pos_weight=2.5),
        F.binary_cross_entropy_with_logits,
        {"pos_weight": tensor(2.5)},
    ),
    "positives by column": (
        oo.Loss("bce_with_logits", pos_weight=tensor(PER_CLASS)),
        F.binary_cross_entropy_with_logits,
        {"pos_weight": tensor(PER_CLASS)},
    ),
    "function": (lambda p, y: abs(p - y) ** 3, lambda p, y, **_: (p - y).abs() ** 3, {}),
}


@pytest.mark.parametrize("weights", [None, WEIGHTS, WEIGHTS[:, None], UNIT], ids=np.shape)
@pytest.mark.parametrize("case", POINTWISE)
def test_pointwise_losses(case, weights):
    loss, peer, options = POINTWISE[case]
    factors = 1 if weights is None else tensor(weights).reshape(6, -1)
    check(
        loss,
        lambda p: (peer(p, tensor(UNIT), reduction="none", **options) * factors).mean(),
        UNIT,
        weights,
    )


@given(st.booleans(), st.sampled_from([None, PER_CLASS]), st.sampled_from([0, 0.2]), st.booleans())
def test_cross_entropy(soft, class_weight, smoothing, weighted):
    target, by_class = SOFT if soft else CLASSES, class_weight and tensor(class_weight)
    options = {"weight": by_class, "label_smoothing": smoothing}

    def expected(p):
        mean = F.cross_entropy(p, tensor(target), **options)
        each = F.cross_entropy(p, tensor(target), reduction="none", **options)
        return (each * tensor(WEIGHTS)).sum() * (mean / each.sum()).detach() if weighted else mean

    loss = oo.Loss("cross_entropy", class_weight=class_weight, label_smoothing=smoothing)
    check(loss, expected, target, WEIGHTS if weighted else None)


@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_with_classes_in_the_middle(soft, backend):
    target = RANDOM.random((4, 3, 5), np.float32) if soft else RANDOM.integers(0, 3, (4, 5))
    options = {"weight": tensor(PER_CLASS), "label_smoothing": 0.1}
    loss = oo.Loss("cross_entropy", class_weight=PER_CLASS, label_smoothing=0.1)
    check(
        loss,
        lambda p: F.cross_entropy(p, tensor(target), **options),
        target,
        shape=(4, 3, 5),
        class_axis=1,
        **backend,
    )


def test_smoothing_of_binary_targets():
    peer = F.binary_cross_entropy_with_logits
    loss = oo.Loss("bce_with_logits", label_smoothing=0.2)
    check(loss, lambda p: peer(p, tensor(np.where(UNIT > 0.5, 0.9, 0.1)).float()), UNIT > 0.5)


def test_ranking_losses_of_one_output():
    check("bpr", lambda p: -F.logsigmoid(p[:, :1] - p[:, 1:]).mean())
    check("bpr", lambda p: -(F.logsigmoid(p) * tensor(WEIGHTS)).mean(), None, WEIGHTS, shape=(6,))
    loss = oo.Loss("in_batch_softmax", temperature=0.5, label_smoothing=0.1)
    check(
        loss, lambda p: F.cross_entropy(p * 2, torch.arange(4), label_smoothing=0.1), shape=(4, 4)
    )


TOWERS = """(int64[b] user, int64[b] item)
    => (float[b, 4] u, float[b, 4] v, float[b] dot, float l1) {
    u = Gather(users, user)  v = Gather(items, item)  uv = Mul(u, v)
    last = Constant<value_ints = [1]>()  dot = ReduceSum<keepdims = 0>(uv, last)
    l1 = ReduceL1<keepdims = 0>(v) }"""
IDS = {"user": np.array([0, 1, 1, 4]), "item": np.array([2, 2, 3, 0])}


def towers(loss, **options):
    tables = {"users": normal(5, 4), "items": normal(6, 4)}
    trainer = oo.Trainer(parse(TOWERS, **tables), oo.SGD(lr=1), loss=loss, **options)
    leaves = {name: tensor(table, requires_grad=True) for name, table in tables.items()}
    return trainer, leaves, leaves["users"][IDS["user"]], leaves["items"][IDS["item"]]


def test_several_losses_on_several_outputs(backend):
    losses = [
        oo.Loss("in_batch_softmax", output=["u", "v"], weight=0.5),
        oo.Loss("bpr", output=("u", "v")),
        oo.Loss("huber", output="dot", weight=2),
        oo.Loss("mse", output="v", weight=0),
        oo.Loss("l1", weight=0.1),  # The model's output of that name.
    ]
    trainer, leaves, u, v = towers(losses, **backend)
    y, z = normal(4), normal(4, 4)
    again = tensor(IDS["item"][:, None] == IDS["item"]).bool() & ~torch.eye(4, dtype=torch.bool)
    expected = {
        "u": F.cross_entropy((u @ v.T).masked_fill(again, -torch.inf), torch.arange(4)),
        "u_2": -F.logsigmoid(u - v).mean(),
        "dot": F.huber_loss((u * v).sum(1), tensor(y)),
        "v": F.mse_loss(v, tensor(z)),
        "l1": v.abs().sum(),
    }
    total = sum(loss.weight * value for loss, value in zip(losses, expected.values(), strict=True))
    total.backward()
    assert trainer.evaluate(IDS, [y, z]) == pytest.approx(total.item(), 1e-5)
    assert trainer.step(IDS, {"v": z, "dot": y}) == pytest.approx(total.item(), 1e-5)
    assert trainer.losses == pytest.approx({k: x.item() for k, x in expected.items()}, 1e-5)
    for name, leaf in leaves.items():
        np.testing.assert_allclose(trainer.params[name], (leaf - leaf.grad).detach(), atol=1e-5)
    for target, message in [
        (y[:3], "in a dictionary"),
        ({"dot": y}, "on 'v' needs"),
        ({"w": y}, "names 'w'"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.step(IDS, target)


def test_a_function_of_two_outputs_and_one_with_a_target_of_its_own_shape():
    trainer, _, u, v = towers(oo.Loss(lambda a, b: (a - b).op("Relu").sum(1), output=["u", "v"]))
    assert trainer.step(IDS) == pytest.approx((u - v).relu().sum(1).mean().item(), 1e-5)
    y = normal(6)
    check(lambda p, t: (p.sum(1) - t) ** 2, lambda p: F.mse_loss(p.sum(1), tensor(y)), y)
    # A column does not broadcast against a vector.
    check(
        lambda p, t: ((p - t) ** 2).mean(),
        lambda p: F.mse_loss(p[:, 0], tensor(y)),
        y,
        shape=(6, 1),
    )


def test_the_logarithm_of_a_probability_stays_finite_in_a_function():
    trainer = oo.Trainer(scaled(np.float32([1])), oo.SGD(), loss=lambda p: -p.sigmoid().log())
    assert trainer.gradients({"x": [[-200]]})[1]["w"] == pytest.approx(200)


def test_a_binary_target_out_of_range_is_refused():
    trainer = oo.Trainer(scaled(normal(1)), oo.SGD(), loss="bce_with_logits")
    with pytest.raises(ValueError, match=r"column 'y' has a label outside \[0, 1\] in row 1"):
        trainer.step({"x": normal(2, 1), "y": [1, -1]}, "y")
    assert trainer.step_count == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: oo.Loss("mse", pos_weight=2), "pos_weight is an option of 'bce_with_logits'"),
        (lambda: oo.Loss("cross_entropy", class_weight={0: 1}), "a list of numbers"),
        (lambda: oo.Loss("cross_entropy", class_weight=[1, -1, 1]), "at least 0"),
        (lambda: oo.Loss("cross_entropy", class_weight=[1, 2]), "2 entries, and 'scores' has 3"),
        (lambda: oo.Loss("cross_entropy", label_smoothing=2), "at most 1"),
        (lambda: oo.Loss("mse", output=["scores"] * 2), "cannot take the outputs"),
        (lambda: F.mse_loss, "another framework's"),
        (lambda: lambda p, y, z: p, "1 prediction and perhaps a target"),
        (lambda: lambda p, y: 0.5, "must return a float32 tensor"),
        (list, "empty list"),
    ],
)
def test_a_bad_loss_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oo.Trainer(tower()[0], oo.SGD(), loss=make())


@pytest.mark.parametrize(
    ("loss", "weights", "message"),
    [
        ("mse", [1.0], "sample_weight's shape must fit"),
        ("mse", np.ones((2, 2)), r"sample_weight must have shape \[any, 3\]"),
        ("mse", [1, np.nan], "not finite"),
        (lambda p, y: (p - y).mean(), [1, 1], "leave out its mean"),
    ],
)
def test_bad_sample_weights_change_nothing(loss, weights, message):
    trainer = oo.Trainer(tower()[0], oo.Adagrad(), loss=loss)
    before = snapshot(trainer)
    with pytest.raises(ValueError, match=message):
        trainer.step({"ids": [1, 2]}, np.ones((2, 3)), weights)
    assert snapshot(trainer) == before


def test_two_losses_on_one_output_share_a_target_or_take_one_each():
    check(["mse", "l1"], lambda p: F.mse_loss(p, tensor(UNIT)) + F.l1_loss(p, tensor(UNIT)), UNIT)
    expected = lambda p: F.mse_loss(p, tensor(UNIT)) + F.cross_entropy(p, tensor(CLASSES))  # noqa: E731
    for target in ([UNIT, CLASSES], {"y": UNIT, "y_2": CLASSES}):
        check(["mse", "cross_entropy"], expected, target)


def linear(weight, inputs="float[n, t, 4] x", output="float[n, t, k] y"):
    return parse(f"({inputs}) => ({output}) {{ y = MatMul(x, weight) }}", weight=weight)


@settings(max_examples=12)
@given(st.integers(0, 2**16), st.integers(0, 3), st.booleans())
def test_ctc_is_pytorchs(seed, blank, padded):
    random = np.random.default_rng(seed)
    x, weight, counts = normal(3, 9, 4, seed=seed), normal(4, 4), random.integers(0, 4, 3)
    labels = (random.integers(1, 3, (3, 3)) + blank) % 4
    frames = random.integers(6, 10, 3) if padded else np.full(3, 9)
    leaf = torch.tensor(weight, requires_grad=True)
    log_p = (torch.tensor(x) @ leaf).log_softmax(-1).transpose(0, 1)
    expected = F.ctc_loss(log_p, *map(torch.tensor, (labels, frames, counts)), blank)
    expected.backward()
    loss = oo.Loss("ctc", blank=blank, lengths="frames" if padded else None)
    batch = {"x": x, "frames": frames} if padded else {"x": x}
    target = np.where(np.arange(3) < counts[:, None], labels, -100)
    value, gradients = oo.Trainer(linear(weight), oo.SGD(), loss=loss).gradients(batch, target)
    assert value == pytest.approx(expected.item(), 1e-5)
    np.testing.assert_allclose(gradients["weight"], leaf.grad, atol=1e-4)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([1, 0], "other than the blank"),
        ([-100, 1], "and then -100"),
        ([4, 1], "classes"),
        ([1, 1], "finite|inf"),
    ],
)
def test_ctc_refuses_a_target_that_cannot_be(target, message):
    trainer = oo.Trainer(linear(normal(4, 4)), oo.SGD(), loss="ctc")
    with pytest.raises(ValueError, match=message):
        trainer.step({"x": normal(1, 2, 4)}, np.array([target]))
    assert trainer.step_count == 0


def test_a_loss_on_arrays_matches_boxes():
    x, weight, boxes = normal(2, 3, 4), normal(4, 4), [normal(2, 4, seed=1), normal(1, 4, seed=2)]

    def matched(prediction, target):
        gradient = np.zeros_like(prediction)
        for own, guesses, wanted in zip(gradient, prediction, target, strict=True):
            for box in wanted:
                nearest = ((guesses - box) ** 2).sum(1).argmin()
                own[nearest] += guesses[nearest] - box
        return sum(
            ((p[:, None] - t) ** 2).sum(2).min(0).sum()
            for p, t in zip(prediction, target, strict=True)
        ) / 2, gradient

    leaf = torch.tensor(weight, requires_grad=True)
    pairs = zip(torch.tensor(x) @ leaf, map(torch.tensor, boxes), strict=True)
    expected = sum(torch.cdist(*pair).min(0)[0].square().sum() for pair in pairs) / 2
    expected.backward()
    trainer = oo.Trainer(linear(weight), oo.SGD(lr=1), loss=oo.Loss(matched, arrays=True))
    assert trainer.evaluate({"x": x}, boxes) == pytest.approx(expected.item(), 1e-5)
    assert trainer.step({"x": x}, boxes) == pytest.approx(expected.item(), 1e-5)
    np.testing.assert_allclose(weight - trainer.params["weight"], leaf.grad, atol=1e-4)
    wrong = oo.Trainer(linear(weight), oo.SGD(), loss=oo.Loss(lambda y: (0, y[0]), arrays=True))
    with pytest.raises(ValueError, match="must have the shapes"):
        wrong.step({"x": x})


def test_a_loss_on_arrays_sees_the_dropout_of_its_step():
    text = "(float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, weight) y = Dropout(h, rate, on) }"
    model = parse(text, weight=normal(4, 4), rate=np.float32(0.5), on=np.array(True))
    losses = oo.Loss(lambda y: ((y * y).mean(), 2 * y / y.size), arrays=True), lambda y: y * y
    trainers = [oo.Trainer(model, oo.SGD(lr=0.1), loss=loss, accumulate=2) for loss in losses]
    for _ in range(5):
        ours, expected = (trainer.step({"x": normal(6, 4)}) for trainer in trainers)
        assert ours == pytest.approx(expected, 1e-5)


def test_a_function_reads_the_models_inputs():
    x, weight = normal(2, 3, 4), normal(4, 4)
    trainer = oo.Trainer(linear(weight), oo.SGD(), loss=lambda y, *, x: abs(y - x))
    assert trainer.step({"x": x}) == pytest.approx(abs(x @ weight - x).mean())


def test_one_encoder_trains_on_pairs():
    x, weight, mask = normal(6, 3, 4), normal(4, 5), np.tri(6, 3, dtype=int)
    model = oo.with_head(
        linear(weight, "float[n, t, 4] x, int64[n, t] attention_mask"), "y", normalize=True
    )
    leaf = torch.tensor(weight, requires_grad=True)
    first, second = F.normalize(
        (torch.tensor(x) @ leaf * torch.tensor(mask)[..., None]).sum(1)
    ).chunk(2)
    (expected := F.cross_entropy(first @ second.T / 0.1, torch.arange(3))).backward()
    trainer = oo.Trainer(
        model, oo.SGD(), loss=oo.Loss("in_batch_softmax", temperature=0.1, pairs=True)
    )
    value, gradients = trainer.gradients({"x": x, "attention_mask": mask})
    assert value == pytest.approx(expected.item(), 1e-5)
    np.testing.assert_allclose(gradients["weight"], leaf.grad, atol=1e-4)
    with pytest.raises(ValueError, match="even number"):
        trainer.step({"x": x[:5], "attention_mask": mask[:5]})
