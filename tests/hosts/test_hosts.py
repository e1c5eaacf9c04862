"""The JavaScript and C++ hosts beside PyTorch's records, and beside `Trainer`."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import routes
from hosts.calls import assert_agree, call, in_python
from small_models import normal, parse, tiny_gradients
from table_models import assert_alike, ratings, recommender, served

import ort_optim as oo
from ort_optim.bundle import web
from ort_optim.cli import main

pytestmark = pytest.mark.slow

DATA = Path(__file__).parents[1] / "data"
RECORDED = {
    "recommender": (oo.Adagrad(lr=0.2, eps=1e-10), {"loss": "bce_with_logits"}),
    "cnn": (oo.AdamW(lr=0.05, eps=1e-4, weight_decay=0.1), {"loss": "cross_entropy"}),
    "transformer": (oo.SGD(lr=0.5), {"loss": "cross_entropy", "clip_norm": 0.5}),
}
CYCLE = oo.OneCycle(0.02, 0.2, cycle_first_step_size=3, cycle_second_step_size=8)
RULES = {"items": oo.RowwiseAdagrad(lr=0.1), "*": oo.Adam(lr=CYCLE)}


def everywhere(test):
    test.hosts = ("node", "browser", "cpp", "arm64")
    return test


def also(*hosts):
    def mark(test):
        test.hosts = (*getattr(test, "hosts", ("node", "cpp")), *hosts)
        return test

    return mark


def recorded(name):
    """The calls of a case, and what PyTorch gave for them."""
    arrays = np.load(DATA / f"cases/{name}.npz")

    def part(stem):
        return {k.partition("/")[2]: arrays[k] for k in arrays if k.startswith(f"{stem}/")}

    batches = [part(step) for step in range(len(arrays["losses"]))]
    calls = [call("step", inputs, inputs.pop("target")) for inputs in batches]
    calls += [call("weights"), call("predict", batches[-1])]
    return calls, [*arrays["losses"], part("weights"), arrays["prediction"]]


@also("webgpu")
@everywhere
def test_the_recorded_cases(host, tmp_path):
    calls, expected = [], []
    for name, (rule, options) in RECORDED.items():
        trainer, (own, results) = (
            oo.Trainer(DATA / f"cases/{name}.onnx", rule, **options),
            recorded(name),
        )
        trainer.bundle(tmp_path / name)
        assert_agree(in_python(trainer, own), results, 3e-4)
        ends = [
            call("save", path=tmp_path / f"{name}.c"),
            call("export", path=tmp_path / f"{name}.m"),
        ]
        calls += [call("open", path=tmp_path / name), *own, *ends]
        expected += [None, *results, None, None]
    assert_agree(host(calls), expected, 3e-4)
    for name, (rule, options) in RECORDED.items():
        trainer, (own, results) = (
            oo.Trainer(DATA / f"cases/{name}.onnx", rule, **options),
            recorded(name),
        )
        trainer.load(tmp_path / f"{name}.c")
        assert_agree(in_python(trainer, own[-2:]), results[-2:], 3e-4)
        assert_agree(served(tmp_path / f"{name}.m", own[-1]["inputs"]), results[-1], 3e-4)


@pytest.mark.xdist_group("js")
def test_adapters_at_4_bits_train_on_webgpu(webgpu, monkeypatch, tmp_path):
    host = functools.partial(webgpu, folder=tmp_path)
    test_a_language_model_of_4_bits_takes_ids_alone(host, "q4", monkeypatch, tmp_path)


@pytest.mark.parametrize("form", ["genai", "q4f16"])
def test_a_language_model_of_4_bits_takes_ids_alone(host, form, monkeypatch, tmp_path):
    shipped = pytest.importorskip("shipped_models")
    shipped.use_small_blocks(monkeypatch)
    if form == "genai":
        path = shipped.built_by_genai("llama", "int4", tmp_path)
    else:
        path = shipped.converted("qwen/model.onnx", form, tmp_path)
    trainer = oo.Trainer(path, oo.SGD(lr=1), loss="next_token", lora=oo.LoRA(), recompute=True)
    trainer.bundle(tmp_path / "bundle")
    ids = np.arange(3, 21).reshape(2, 9)
    batch = {"input_ids": ids, "attention_mask": np.int64(ids < 19)}
    calls = [*[call("step", batch)] * 3, call("evaluate", batch)]
    results = host([call("open", path=tmp_path / "bundle"), *calls])
    assert_agree(results[1:], in_python(trainer, calls), 2e-3)


@everywhere
@pytest.mark.parametrize("name", RECORDED)
def test_a_bundle_of_format_1_still_trains(host, name):
    calls, expected = recorded(name)
    assert_agree(host([call("open", path=DATA / f"bundle-v1/{name}"), *calls])[1:], expected, 3e-4)


LAYERS = """(int64[b] user, int64[b] item) => (float[b] y, float[b, 3] z) {
    p = Gather(users, user)
    next = Sub(item, one)
    q = Gather(items, next)
    both = Mul(p, q)
    n, m, v = BatchNormalization<training_mode=1>(both, scale, bias, mean, var)
    kept = Dropout(n, ratio, training)
    z = MatMul(kept, mix)
    y = MatMul(z, head)
}"""
PENALISED = """(int64[b] user, int64[b] item) => (float[b] y, float size) {
    p = Gather(users, user) q = Gather(items, item) both = Mul(p, q) y = MatMul(both, head)
    size = ReduceSumSquare<keepdims=0>(items)
}"""


def layers():
    arrays = {name: normal(3, seed=i) for i, name in enumerate(["scale", "bias", "mean", "head"])}
    arrays |= {"users": normal(7, 3), "items": normal(9, 3), "mix": normal(3, 3)}
    return parse(LAYERS, **arrays, var=np.ones(3, "f"), one=1, ratio=np.float32(0.3), training=True)


def penalised():
    return parse(PENALISED, users=normal(7, 3), items=normal(9, 3), head=normal(3))


def weighted(seed):
    inputs, target = ratings(seed, 5 + seed % 3)
    return inputs, target, np.linspace(0, 2, len(target), dtype=np.float32)


def two_targets(seed):
    inputs, target = ratings(seed)
    return inputs, {"y": target, "z": inputs["item"] % 3}


ON_Y, NEAREST = {"output": "y", "negative_ids": "wrap"}, {"lr": 0.1, "rounding": "nearest"}
ENSEMBLE = {"step_ema": 2, "step_swap": 3, "mode": "table"}
TWO = [oo.Loss("huber", output="y", weight=0.5), oo.Loss("cross_entropy", output="z")]
FEATURES = {
    "dropout and BatchNorm": (layers, RULES, {**ON_Y, "seed": 5}, ratings),
    "those, accumulated": (layers, RULES, {**ON_Y, "accumulate": 3, "clip_norm": 1}, weighted),
    "two losses": (layers, RULES, {"loss": TWO, "negative_ids": "wrap"}, two_targets),
    "sparse and dense terms": (
        penalised, RULES, {"loss": [oo.Loss("mse", output="y"), "size"], "accumulate": 2}, weighted
    ),
    "adapters": (layers, oo.AdamW(), {**ON_Y, "lora": oo.LoRA(rank=2, targets=["mix"])}, ratings),
    "sweeps": (
        recommender, oo.EnsembleRowwiseAdagrad(lr=0.1, **ENSEMBLE), {}, lambda s: ratings(s, 2)
    ),
    "float16": (lambda: recommender(dtype=np.float16), oo.Adagrad(**NEAREST), {}, ratings),
    "bfloat16": (
        lambda: recommender(dtype=ml_dtypes.bfloat16),
        oo.EnsembleRowwiseAdagrad(**NEAREST, **ENSEMBLE, slow_dtype="bfloat16"),
        {"accumulate": 2}, ratings,
    ),
}  # fmt: skip


@pytest.mark.xdist_group("js")
@pytest.mark.parametrize("feature", ["those, accumulated", "sweeps"])
def test_a_run_passes_between_python_and_webgpu(webgpu, feature, tmp_path, monkeypatch):
    monkeypatch.setattr(web, "LARGEST_ON_GPU", 100)  # One table stays on the host.
    test_a_run_passes_between_python_and_a_host(lambda c: webgpu(c, tmp_path), feature, tmp_path)


@pytest.mark.parametrize("feature", FEATURES)
def test_a_run_passes_between_python_and_a_host(host, feature, tmp_path):
    model, rules, options, batch = FEATURES[feature]
    trainer, other = (oo.Trainer(model(), rules, **options) for _ in range(2))
    trainer.bundle(tmp_path / "bundle", example=batch(0))
    close, inputs = 2e-2 if "float16" in feature else 2e-4, batch(20)[0]

    def steps(*seeds):
        return [call("step", *batch(seed)) for seed in seeds]

    in_python(other, [*steps(*range(30, 35)), call("save", path=tmp_path / "theirs")])
    calls = [*steps(0, 1, 2, 3), call("evaluate", *batch(4)), call("predict", inputs)]
    calls += [call("apply"), call("weights"), call("load", path=tmp_path / "theirs"), *steps(5, 6)]
    calls += [call("counts"), call("weights")]
    ends = [call("save", path=tmp_path / "ours"), call("export", path=tmp_path / "m.onnx")]
    results = host([call("open", path=tmp_path / "bundle"), *calls, *ends])
    assert_agree(results, [None, *in_python(trainer, calls), None, None], close)
    assert_agree(served(tmp_path / "m.onnx", inputs), trainer.predict(inputs), close)
    other.load(tmp_path / "ours")
    assert_agree(*(in_python(each, steps(7, 8)) for each in (other, trainer)), close)
    assert_alike(other, trainer, close)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", [name for name in routes.CASES if name != "raw ids"])
def test_a_host_takes_the_steps_that_python_takes(host, name, accumulate, tmp_path):
    case = routes.CASES[name]
    results = routes.outcome_on_a_host(host, case, accumulate, tmp_path / "bundle")
    routes.assert_equal_to_the_plain_step(results, case)


@also("webgpu", "native_node")
def test_rates_weights_and_a_bundle_from_the_middle_of_a_run(host, tmp_path):
    rules = {
        "items": oo.EnsembleRowwiseAdagrad(lr=0.1, **ENSEMBLE),
        "*": oo.SGD(lr=CYCLE, momentum=0.5),
    }
    trainer, other = (oo.Trainer(recommender(), rules, frozen=["head"]) for _ in range(2))
    other.params["items"] = normal(9, 3, seed=9)
    other.save(tmp_path / "weights", weights_only=True)
    trainer.step(*ratings(0))
    trainer.bundle(tmp_path / "bundle")
    step, rate = call("step", *ratings(1)), call("get_rate", group="*")
    calls = [rate, step, rate, call("set_rate", rate=0.03, group="items"), step, rate]
    calls += [call("set_weights", {"head": normal(3, seed=4)}), step]
    calls += [call("set_weights", {"users": normal(7, 3, seed=4)}), call("set_rate", rate=0.25)]
    calls += [call("get_rate"), step, call("load", path=tmp_path / "weights", weights_only=True)]
    calls += [step, step, call("weights")]
    ends = [call("export", path=tmp_path / "m.onnx", slow=True), call("save", path=tmp_path / "c")]
    ends += [call("save", path=tmp_path / "w", weights_only=True)]
    results = host([call("open", path=tmp_path / "bundle"), *calls, *ends])
    assert_agree(results, [None, *in_python(trainer, calls), None, None, None])
    inputs = ratings(2)[0]
    assert_agree(served(tmp_path / "m.onnx", inputs), trainer.predict(inputs, slow=True))
    other.load(tmp_path / "w", weights_only=True)
    assert_agree(dict(other.params), dict(trainer.params))
    other.load(tmp_path / "c")
    assert_alike(other, trainer, 1e-4)
    assert other.get_learning_rate() == 0.25


@pytest.mark.xdist_group("js")
@pytest.mark.parametrize("name", ["webgpu", "native_node"])
def test_other_runtimes_refuse_alike(name, request, tmp_path):
    host = functools.partial(request.getfixturevalue(name), folder=tmp_path)
    test_a_refused_call_names_its_cause_and_changes_nothing(host, {}, tmp_path)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"dense": ["*s"]}])
def test_a_refused_call_names_its_cause_and_changes_nothing(host, options, tmp_path):
    def saved(name, rules=RULES, model=recommender, **how):
        oo.Trainer(model(), rules, keys=how.pop("keys", None)).save(tmp_path / name, **how)
        return call("load", path=tmp_path / name)

    oo.Trainer(recommender(), RULES, **options).bundle(tmp_path / "bundle")
    inputs, target = ratings(0)
    huge = np.full((7, 3), 1e-30, np.float32), np.full(3, 1e30, np.float32)
    saved("good")
    good = (tmp_path / "good").read_bytes()
    for name, data in {
        "short": good[:-9], "flipped": good[:-40] + b"?" + good[-39:], "empty": b"",
        "newer": good.replace(b'version":"1', b'version":"4'),
    }.items():  # fmt: skip
        (tmp_path / name).write_bytes(data)
    refused = {
        "index 9 is out of range for 'items'": call(
            "step", inputs | {"item": np.full(8, 9)}, target
        ),
        "index -8 is out of range for 'users'": call("predict", inputs | {"user": np.full(8, -8)}),
        "the loss is not finite": call("step", inputs, target * np.float32("nan")),
        "input 'item' is missing": call("step", {"user": inputs["user"]}, target),
        "no input 'film'": call("step", inputs | {"film": target}, target),
        r"'item' must have shape \[any\], got \[4, 2\]": call(
            "step", inputs | {"item": inputs["item"].reshape(4, 2)}, target
        ),
        "does not fit the model": call("step", inputs, target[:1]),
        "needs a target": call("step", inputs),
        "takes no sample_weight": call("step", inputs, target, target),
        "learning rates differ": call("get_rate"),
        "no group 'item'": call("set_rate", rate=1, group="item"),
        "at least 0": call("set_rate", rate=-1),
        r"'head' must have shape \[3\]": call("set_weights", {"head": target}),
        "no weights 'tail'": call("set_weights", {"tail": target}),
        "needs a parameter under Ensemble": call("export", path=tmp_path / "m", slow=True),
        "is truncated: it has": call("load", path=tmp_path / "short"),
        "truncated": call("load", path=tmp_path / "empty"),
        "do not match its checksum": call("load", path=tmp_path / "flipped"),
        "newer format version 4": call("load", path=tmp_path / "newer"),
        "'items'|state/sum/items": saved("rule", oo.Adam()),
        "'items' has (the )?eps": saved("option", RULES | {"items": oo.RowwiseAdagrad(eps=1)}),
        "a schedule in it that the bundle lacks": saved(
            "schedule", RULES | {"items": oo.RowwiseAdagrad(lr=CYCLE)}
        ),
        "'params/items' is float32 .10, ?3.": saved("shape", model=lambda: recommender(items=10)),
        "weights alone": saved("weights", weights_only=True),
        "raw ids": saved("keys", keys={"items": oo.Keys()}),
    }
    before = [call("open", path=tmp_path / "bundle"), call("step", inputs, target)]
    before += [call("save", path=tmp_path / "before")]
    after = [call("save", path=tmp_path / "after")]
    after += [call("set_weights", {n: a}) for n, a in zip(("users", "head"), huge, strict=True)]
    results = host([*before, *refused.values(), *after, call("step", inputs, target)])
    for message, result in zip(refused, results[len(before) :], strict=False):
        assert isinstance(result, dict), message
        assert re.search(message, result["error"])
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
    assert "the gradient of 'users' is too large" in results[-1]["error"]


def test_a_checkpoint_of_another_alpha_is_refused_both_ways(host, tmp_path):
    trainer, other = (
        oo.Trainer(layers(), oo.SGD(), lora=oo.LoRA(rank=2, alpha=alpha, targets=["mix"]), **ON_Y)
        for alpha in (3, 5)
    )
    trainer.bundle(tmp_path / "bundle")
    other.save(tmp_path / "theirs")
    calls = [call("open", path=tmp_path / "bundle"), call("save", path=tmp_path / "ours")]
    calls += [call("load", path=tmp_path / "theirs", weights_only=only) for only in (False, True)]
    for result in host(calls)[2:]:
        assert "alpha / rank = 2.5 in it, and 1.5 in the bundle" in result["error"]
    with pytest.raises(ValueError, match=r"alpha / rank = 1\.5 in the checkpoint, and 2\.5"):
        other.load(tmp_path / "ours")


def test_what_would_train_wrongly_is_refused(host, tmp_path):
    options, (inputs, target) = {"loss": "bce_with_logits", "frozen": ["head"]}, ratings(0)
    other, labels = recommender(), (target > 0).astype(np.float32)
    [head] = (tensor for tensor in other.graph.initializer if tensor.name == "head")
    head.raw_data = np.float32([1, 2, 3]).tobytes()
    oo.Trainer(recommender(), oo.SGD(), **options).bundle(tmp_path / "bundle")
    oo.Trainer(other, oo.SGD(), **options).save(tmp_path / "base")
    oo.Trainer(recommender(), oo.SGD(lr=lambda _: 1), **options).save(tmp_path / "schedule")
    refused = {
        "'items' is negative": call("step", inputs | {"item": inputs["item"] * 0 - 1}, labels),
        "must be between 0 and 1": call("step", inputs, labels - 1),
        "another base model": call("load", path=tmp_path / "base"),
        "custom schedule": call("load", path=tmp_path / "schedule"),
    }
    calls = [call("open", path=tmp_path / "bundle"), *refused.values(), call("counts")]
    *results, counts = host(calls)[1:]
    for message, result in zip(refused, results, strict=True):
        assert message in result["error"]
    assert counts == [0, 0]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_empty_batches_and_the_loss_scale_mean_what_they_do_in_python(host, accumulate, tmp_path):
    (model, batch), options = tiny_gradients(), {"accumulate": accumulate, "loss_scale": 2.0**60}
    trainer = oo.Trainer(model, oo.SGD(lr=1e20), loss="y", **options)
    trainer.bundle(tmp_path / "a")
    full, empty = call("step", batch), call("step", {k: x[:0] for k, x in batch.items()})
    calls = [empty, empty, full, empty, empty, call("apply"), call("counts"), call("weights")]
    expected = in_python(trainer, calls)
    assert_agree(expected[-2:], [[1, 0], {"w": np.float32([-1])}])
    (other := oo.Trainer(recommender(), RULES, accumulate=accumulate)).bundle(tmp_path / "b")
    more = [call("step", *ratings(0, size)) for size in (0, 3, 0, 0, 2)] + calls[-3:]
    results = host(
        [call("open", path=tmp_path / "a"), *calls, call("open", path=tmp_path / "b"), *more]
    )
    assert_agree(results, [None, *expected, None, *in_python(other, more)])


@pytest.mark.slow
@pytest.mark.xdist_group("js")
def test_onnx_runtime_in_a_proxy_worker(proxy, tmp_path):
    trainer = oo.Trainer(layers(), RULES, frozen=["head"], **ON_Y)
    trainer.bundle(tmp_path / "bundle")
    step = call("step", *ratings(0))
    calls = [step, step, call("set_weights", {"head": normal(3)}), step, call("weights")]
    results = proxy([call("open", path=tmp_path / "bundle"), *calls], tmp_path)
    assert_agree(results[1:], in_python(trainer, calls))


def test_a_damaged_bundle_is_refused(host, tmp_path):
    oo.Trainer(recommender(), RULES, frozen=["head"]).bundle(tmp_path / "whole")
    manifest, expected = json.loads((tmp_path / "whole/manifest.json").read_text()), {}
    edits = {
        "corrupted": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        "truncated": lambda data: data[:-9],
        "read": None,
    }
    # JavaScript fetches only the graphs that it runs.
    names = [n for n in ("manifest.json", *manifest["files"]) if not re.match("webgpu|nat|avx", n)]
    cases = [(name, *edit) for name in names for edit in edits.items()]
    newer = json.dumps(manifest | {"version": 2}).encode()
    for name, message, edit in [
        *cases,
        ("manifest.json", "newer format version 2", lambda _: newer),
    ]:
        path = shutil.copytree(tmp_path / "whole", tmp_path / f"{len(expected)}") / name
        path.write_bytes(edit(path.read_bytes())) if edit else path.unlink()
        expected[path.parent] = [message, "upgrade" if "newer" in message else name]
    results = host([call("open", path=folder) for folder in expected])
    for words, result in zip(expected.values(), results, strict=True):
        assert all(word in result["error"] for word in words), (words, result)


@pytest.mark.xdist_group("js")
def test_every_sixteen_bit_number_is_read_and_rounded_as_in_numpy(node, tmp_path):
    for dtype in (np.float16, ml_dtypes.bfloat16):
        exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
        exact = np.sort(exact[np.isfinite(exact)])[::3]
        values = np.r_[exact, np.inf, -1e-42, 65519, 65520].astype(np.float32)
        steps = np.nextafter(exact.astype(dtype), dtype(0)).astype(np.float32)
        values = np.r_[values, exact / 2 + steps / 2, exact * np.float32(0.9999)][:, None]
        model = recommender(items=len(values), width=1, dtype=dtype)
        oo.Trainer(model, oo.SGD()).bundle(tmp_path / "b")
        calls = [call("open", path=tmp_path / "b"), call("set_weights", {"items": values})]
        with np.errstate(over="ignore"):
            expected = values.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(
            node([*calls, call("weights")], tmp_path)[2]["items"], expected
        )


@pytest.mark.xdist_group("js")
def test_what_only_javascript_has(installed, tmp_path):
    oo.Trainer(recommender(), RULES, negative_ids="wrap").bundle(tmp_path)
    for number in (1, 2):
        text = "(float[b, 64] x) => (float[b, 64] y) { z = MatMul(x, w) y = Add(z, bias) }"
        model = parse(text, w=np.full((64, 64), number, "f"), bias=np.zeros(64, "f"))
        oo.Trainer(model, oo.SGD(), frozen=["w"]).bundle(f"{tmp_path}-{number}")
    environment = os.environ | {"BUNDLE": str(tmp_path)}
    subprocess.run(
        ["node", "--liftoff-only", "calls.test.js"], cwd=installed, env=environment, check=True
    )


@pytest.mark.xdist_group("cpp")
def test_the_readers_outlast_a_fuzzer(cpp_build, tmp_path):
    rule = oo.EnsembleRowwiseAdagrad(lr=0.1, slow_dtype="bfloat16", initial_accumulator_value=1)
    trainer = oo.Trainer(recommender(), rule, frozen=["head"], accumulate=2)
    trainer.bundle(tmp_path / "bundle")
    trainer.step(*ratings(0))
    trainer.save(tmp_path / "c")
    rounds = int(os.environ.get("FUZZ_ROUNDS", 100))
    command = [cpp_build / "fuzz", tmp_path / "bundle", tmp_path / "c", "1", str(rounds)]
    bundles, checkpoints = map(int, subprocess.check_output(command).split())
    assert 0 < bundles < rounds
    assert 0 < checkpoints < 8 * rounds


def test_the_command_line_writes_a_bundle(host, tmp_path):
    (tmp_path / "m.onnx").write_bytes(layers().SerializeToString())
    flags = "--target bundle --loss mse --prediction y --rule Adam,lr=0.1 --accumulate 2"
    flags += " --lora mix,rank=2 --negative-ids wrap --clip-norm 1"
    assert (
        main(["export", str(tmp_path / "m.onnx"), *flags.split(), "-o", str(tmp_path / "b")]) == 0
    )
    options = {"accumulate": 2, "lora": oo.LoRA(rank=2, targets=["mix"]), "clip_norm": 1, **ON_Y}
    calls = [*(call("step", *ratings(seed)) for seed in range(5)), call("weights")]
    expected = in_python(oo.Trainer(layers(), oo.Adam(lr=0.1), **options), calls)
    assert_agree(host([call("open", path=tmp_path / "b"), *calls])[1:], expected)


def test_webgpu_without_an_adapter_is_an_error():
    program = """
    const { Trainer } = await import(process.argv[1]);
    await Trainer.open("bundle", { device: "webgpu" }).catch((error) => console.log(error.message));
    """
    source = str(Path(__file__).parents[2] / "hosts/js/src/trainer.js")
    output = subprocess.check_output(["node", "--input-type=module", "-e", program, source])
    assert b'device "webgpu" cannot be used' in output
