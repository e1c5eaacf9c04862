import dataclasses
import json
import math
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from ort_optim.schedules import (
    LinearLR,
    LRRangeTest,
    OneCycle,
    WarmupCosineLR,
    WarmupDecayLR,
    WarmupLR,
    schedule_from_config,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FLOAT32_MAX = float(np.finfo(np.float32).max)
LAST_STEP = 2**63 - 2
VECTORS = (Path(__file__).parents[1] / "data" / "schedules.jsonl").read_text().splitlines()
recorded = pytest.mark.parametrize(
    "case", [json.loads(line) for line in VECTORS], ids=lambda case: case["type"]
)
seeded = settings(derandomize=True, database=None, deadline=None)


def quietly(build, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return build(*args, **options)


def from_case(case, **extra):
    block = {"type": case["type"], "params": case["params"] | extra}
    return quietly(schedule_from_config, block, lr=case["optimizer_lr"])


def curve(function, steps):
    return [function(p) for p in range(steps)]


def runners(schedule):
    """Functions from `p` to the exported graph's outputs, in ONNX Runtime and in the reference."""
    model = schedule.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return [
        lambda p, runtime=runtime: runtime.run(None, {"step": np.array(p + 1, np.int64)})
        for runtime in (session, ReferenceEvaluator(model))
    ]


@recorded
def test_values_match_deepspeed(case):
    schedule = from_case(case)
    steps = len(case["lr"])
    assert curve(schedule, steps) == pytest.approx(case["lr"], rel=1e-7)
    momentum = pytest.approx(case["momentum"], rel=1e-7) if "momentum" in case else [None] * steps
    assert curve(schedule.momentum, steps) == momentum


@recorded
def test_graphs_match_deepspeed(case):
    expected = np.transpose([case[key] for key in ("lr", "momentum") if key in case])
    for run in runners(from_case(case)):
        np.testing.assert_allclose(curve(run, len(expected)), expected, rtol=2e-7)


@recorded
def test_last_batch_iteration_starts_part_way(case):
    assert curve(from_case(case, last_batch_iteration=4), 25) == pytest.approx(case["lr"][5:])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (
            LinearLR(warmup_step_count=2, total_step_count=6, initial_lr=8),
            [0, 4, 8, 6, 4, 2, 0, 0],
        ),
        (LinearLR(warmup_step_count=0, total_step_count=4, initial_lr=8), [8, 6, 4, 2, 0, 0]),
        (LinearLR(warmup_step_count=2, total_step_count=2, initial_lr=8), [0, 4, 0, 0]),
        (LRRangeTest(lr_range_test_min_lr=2, lr_range_test_step_size=4), [2, 2.5, 3, 3.5, 4, 4.5]),
        (
            WarmupDecayLR(warmup_max_lr=1, warmup_num_steps=4, total_num_steps=6),
            [0, 0.5, math.log(3, 4), 1, 1, 0.5, 0, 0],
        ),
        (
            WarmupCosineLR(
                lr=8,
                warmup_num_steps=2,
                total_num_steps=5,
                warmup_min_ratio=0.25,
                cos_min_ratio=0.5,
            ),
            [2, 8, 7, 5, 4, 4],
        ),
        (
            OneCycle(0, 8, cycle_first_step_size=4, cycle_first_stair_count=2),
            [0, 0, 4, 4, 8, 4, 4, 0, 0, 0],
        ),
        # 1 / 49 * 49 is below 1 in floating point.
        (OneCycle(0, 49, cycle_first_step_size=49, cycle_first_stair_count=49), list(range(50))),
    ],
)
def test_values_worked_from_the_formulas(schedule, expected):
    assert curve(schedule, len(expected)) == pytest.approx(expected)


def test_defaults_are_deepspeeds():
    cycle = OneCycle(0.1, 0.5)
    assert [cycle(p) for p in (1000, 2000, 4000, 10**18)] == pytest.approx([0.3, 0.5, 0.1, 0.1])
    assert [cycle.momentum(p) for p in (0, 2000, 10**18)] == pytest.approx([0.9, 0.8, 0.9])
    assert WarmupLR(warmup_max_lr=3)(9) == pytest.approx(1)
    assert WarmupDecayLR(total_num_steps=3000)(2000) == pytest.approx(0.0005)
    assert LRRangeTest()(3000) == pytest.approx(0.0025)


def test_momentum_grows_past_one_as_in_deepspeed():
    schedule = OneCycle(0, 1, cycle_first_step_size=1, decay_step_size=1, decay_mom_rate=0.5)
    assert schedule.momentum(4) == pytest.approx(1.8)


@pytest.mark.parametrize(
    ("cycled", "outputs"), [(True, ["learning_rate", "momentum"]), (False, ["learning_rate"])]
)
def test_graph_interface(cycled, outputs):
    schedule = OneCycle(0.1, 0.5, cycle_momentum=cycled)
    model = schedule.to_onnx()
    scalar = onnx.helper.make_tensor_value_info
    assert list(model.graph.input) == [scalar("step", onnx.TensorProto.INT64, [])]
    assert list(model.graph.output) == [scalar(n, onnx.TensorProto.FLOAT, []) for n in outputs]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert schedule_from_config(json.loads(metadata["ort_optim.schedule"])) == schedule


def test_a_graph_gives_the_first_rate_below_step_one():
    for run in runners(WarmupLR(warmup_min_lr=0.25, warmup_max_lr=1)):
        assert run(-1) == run(-9) == [0.25]


def test_schedules_are_values():
    plain = OneCycle(0.5, 1.0, cycle_first_step_size=1000)
    from_numpy = OneCycle(np.float32(0.5), np.int64(1), cycle_first_step_size=1e3)
    assert len({plain, from_numpy, OneCycle(0.5, 1.0)}) == 2
    assert json.dumps(from_numpy.to_config()) == json.dumps(plain.to_config())
    assert type(plain(np.int64(3))) is float
    with pytest.raises(dataclasses.FrozenInstanceError):
        plain.cycle_max_lr = 2.0


@st.composite
def schedules(draw, longest):
    """Any accepted schedule whose counts are at most `longest`."""

    def count(least=0):
        return draw(st.integers(least, 5) | st.integers(least, longest))

    def rate():
        return draw(st.sampled_from([0, FLOAT32_MAX]) | st.floats(0, 2) | st.floats(0, FLOAT32_MAX))

    def maybe(value):
        return draw(st.sampled_from([None, value]))

    low, high = sorted([rate(), rate()])
    small, large = sorted(draw(st.floats(0, 0.9999999)) for _ in range(2))
    warmup = {
        "warmup_num_steps": count(1),
        "warmup_type": draw(st.sampled_from(["log", "linear"])),
    }
    bounds = {"warmup_min_lr": low, "warmup_max_lr": high}
    options = {
        OneCycle: lambda: {
            "cycle_min_lr": low,
            "cycle_max_lr": high,
            "cycle_first_step_size": count(1),
            "cycle_second_step_size": maybe(count()),
            "cycle_first_stair_count": count(),
            "cycle_second_stair_count": maybe(count()),
            "decay_step_size": count(),
            "decay_lr_rate": rate(),
            "decay_mom_rate": rate(),
            "cycle_momentum": draw(st.booleans()),
            "cycle_min_mom": small,
            "cycle_max_mom": large,
        },
        WarmupLR: lambda: warmup | bounds,
        WarmupDecayLR: lambda: warmup | bounds | {"total_num_steps": count(1)},
        WarmupCosineLR: lambda: {
            **warmup,
            "lr": high,
            "total_num_steps": count(1),
            "warmup_min_ratio": draw(st.floats(0, 1)),
            "cos_min_ratio": draw(st.floats(0, 1)),
        },
        LRRangeTest: lambda: {
            "lr_range_test_min_lr": high,
            "lr_range_test_step_size": count(1),
            "lr_range_test_step_rate": rate(),
            "lr_range_test_staircase": draw(st.booleans()),
        },
        LinearLR: lambda: {
            "warmup_step_count": count(),
            "total_step_count": count(1),
            "initial_lr": high,
        },
    }
    kind = draw(st.sampled_from(list(options)))
    start = draw(st.just(-1) | st.integers(-1, longest))
    return quietly(kind, last_batch_iteration=start, **options[kind]())


def telling_steps(schedule):
    """The first and last steps, and those around every place where a phase can end."""
    counts = [value for value in dataclasses.asdict(schedule).values() if type(value) is int]
    ends = {a + b - schedule.last_batch_iteration - 1 for a in counts for b in [0, *counts]}
    near = {end + offset for end in ends for offset in (-1, 0, 1)}
    return sorted(p for p in {0, 1, 2**24 + 1, 2**32, LAST_STEP, *near} if 0 <= p <= LAST_STEP)


@settings(seeded, max_examples=300)
@given(schedules(longest=2**62), st.integers(0, LAST_STEP))
def test_every_schedule_is_finite_and_not_negative_at_every_step(schedule, step):
    for p in [step, *telling_steps(schedule)]:
        assert 0 <= schedule(p) <= FLOAT32_MAX
        assert 0 <= (schedule.momentum(p) or 0) <= FLOAT32_MAX


@settings(seeded, max_examples=60)
@given(schedules(longest=2**50), st.integers(0, LAST_STEP))
@example(WarmupCosineLR(lr=FLOAT32_MAX, total_num_steps=1000, cos_min_ratio=1e-60), 0)
@example(
    OneCycle(0, 1, cycle_min_mom=0, cycle_max_mom=1e-50, decay_mom_rate=1e38, decay_step_size=1), 0
)
def test_every_graph_agrees_with_python(schedule, step):
    steps = [step, *telling_steps(schedule)]
    expected = [[x for x in (schedule(p), schedule.momentum(p)) if x is not None] for p in steps]
    for run in runners(schedule):
        np.testing.assert_allclose([run(p) for p in steps], expected, rtol=3e-7, atol=1e-37)


@settings(seeded, max_examples=100)
@given(schedules(longest=2**62))
def test_every_config_reads_back_equal_and_without_warnings(schedule):
    config = json.loads(json.dumps(schedule.to_config(), allow_nan=False))
    assert schedule_from_config(config) == schedule_from_config(config, lr=0.123) == schedule


CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": 0.5}
COSINE = {"lr": 0.1, "total_num_steps": 2000}
LINEAR = {"warmup_step_count": 4, "total_step_count": 8, "initial_lr": 0.1}


@pytest.mark.parametrize(
    ("kind", "options", "name", "value"),
    [
        (OneCycle, CYCLE, "decay_lr_rate", 0.5),
        (OneCycle, CYCLE, "decay_mom_rate", 0.5),
        (OneCycle, CYCLE, "decay_step_size", 10),
        (OneCycle, CYCLE | {"cycle_momentum": False}, "cycle_min_mom", 0.95),
        (OneCycle, CYCLE | {"cycle_second_step_size": 0}, "cycle_second_stair_count", 3),
        (LRRangeTest, {"lr_range_test_step_rate": 0}, "lr_range_test_staircase", True),
        (WarmupCosineLR, COSINE, "total_num_steps", 999),
        (WarmupDecayLR, {}, "total_num_steps", 999),
        (LinearLR, LINEAR, "total_step_count", 3),
    ],
)
def test_an_option_with_no_effect_warns_once_at_the_callers_line(kind, options, name, value):
    params = options | {name: value}
    block = {"type": kind.__name__, "params": params}
    for build in (lambda: kind(**params), lambda: schedule_from_config(block)):
        with pytest.warns(UserWarning, match=f"{name}={value} has no effect") as caught:
            build()
        assert [warning.filename for warning in caught] == [__file__]


def test_short_phases_keep_their_peers_numbers():
    with pytest.warns(UserWarning, match="warmup_num_steps=1 acts as 2"):
        schedule = WarmupLR(warmup_max_lr=1, warmup_num_steps=1, warmup_type="linear")
    assert curve(schedule, 4) == [0, 0.5, 1, 1]
    schedule = quietly(LinearLR, warmup_step_count=4, total_step_count=2, initial_lr=4)
    assert curve(schedule, 6) == [0, 1, 2, 3, 0, 0]


@pytest.mark.parametrize(
    ("kind", "options", "name", "value", "error"),
    [
        (OneCycle, CYCLE, "cycle_min_lr", -0.1, ValueError),
        (OneCycle, CYCLE, "cycle_min_lr", 0.6, ValueError),
        (OneCycle, CYCLE, "cycle_max_lr", math.nan, ValueError),
        (OneCycle, CYCLE, "cycle_max_lr", 1e39, ValueError),
        (OneCycle, CYCLE, "cycle_max_lr", "0.5", TypeError),
        (OneCycle, CYCLE, "cycle_first_step_size", 0, ValueError),
        (OneCycle, CYCLE, "cycle_first_step_size", 2.5, TypeError),
        (OneCycle, CYCLE, "cycle_second_step_size", -1, ValueError),
        (OneCycle, CYCLE, "cycle_first_stair_count", -1, ValueError),
        (OneCycle, CYCLE, "cycle_second_stair_count", -1, ValueError),
        (OneCycle, CYCLE, "decay_step_size", -1, ValueError),
        (OneCycle, CYCLE, "decay_lr_rate", -1, ValueError),
        (OneCycle, CYCLE, "decay_mom_rate", -1, ValueError),
        (OneCycle, CYCLE, "cycle_momentum", "false", TypeError),
        (OneCycle, CYCLE, "cycle_max_mom", 1, ValueError),
        (OneCycle, CYCLE, "cycle_min_mom", 0.95, ValueError),
        (OneCycle, CYCLE, "last_batch_iteration", -2, ValueError),
        (OneCycle, CYCLE, "cycle_length", 5, TypeError),
        (WarmupLR, {"warmup_max_lr": 0.1}, "warmup_min_lr", 0.2, ValueError),
        (WarmupLR, {"warmup_max_lr": 0.1}, "warmup_num_steps", -1, ValueError),
        (WarmupLR, {"warmup_max_lr": 0.1}, "warmup_type", "cosine", ValueError),
        (WarmupDecayLR, {}, "total_num_steps", 0, ValueError),
        (WarmupCosineLR, COSINE, "cos_min_ratio", 1.5, ValueError),
        (WarmupCosineLR, COSINE, "warmup_min_ratio", -0.5, ValueError),
        (LRRangeTest, {}, "lr_range_test_step_size", 0, ValueError),
        (LRRangeTest, {}, "lr_range_test_step_rate", -1, ValueError),
        (LinearLR, LINEAR, "initial_lr", math.inf, ValueError),
    ],
)
def test_a_bad_option_is_refused_by_name(kind, options, name, value, error):
    with pytest.raises(error, match=name):
        kind(**options | {name: value})


@pytest.mark.parametrize("step", [-1, math.nan, None, "3"])
def test_a_bad_step_is_refused(step):
    schedule = OneCycle(**CYCLE)
    for function in (schedule, schedule.momentum):
        with pytest.raises((TypeError, ValueError), match="step must be"):
            function(step)


def block(kind, **params):
    return {"type": kind, "params": params}


def test_a_whole_config_is_read_from_a_file_and_lends_its_rate(tmp_path):
    config = {
        "train_batch_size": "auto",
        "optimizer": {"type": "Adam", "params": {"lr": 0.25}},
        "scheduler": block("WarmupLR", warmup_min_lr="auto", warmup_max_lr="auto"),
    }
    path = tmp_path / "ds_config.json"
    path.write_text(json.dumps(config, indent=2), encoding="utf-8-sig", newline="\r\n")
    for source in (config, path, str(path)):
        assert schedule_from_config(source) == WarmupLR(warmup_max_lr=0.25)
        assert schedule_from_config(source, lr=0.5) == WarmupLR(warmup_max_lr=0.5)


@pytest.mark.parametrize(
    ("config", "peak"),
    [
        ({"type": "WarmupLR"}, 0.5),
        (block("WarmupLR", warmup_max_lr=None), 0.5),
        (block("WarmupLR", warmup_max_lr=0.25), 0.25),
        (block("WarmupDecayLR", total_num_steps=2000), 0.001),
        (block("WarmupDecayLR", total_num_steps=2000, warmup_max_lr="auto"), 0.5),
        (block("LinearLR", warmup_step_count=1000, total_step_count=2000), 0.5),
    ],
)
def test_the_optimizers_rate_fills_only_an_open_peak(config, peak):
    assert schedule_from_config(config, lr=0.5)(1000) == peak


@pytest.mark.parametrize(
    ("config", "error", "cause"),
    [
        (block("StepLR"), ValueError, "one of 'OneCycle'.*got 'StepLR'"),
        (block("OneCycle", **CYCLE, gamma=1), ValueError, "OneCycle does not take 'gamma'"),
        (block("OneCycle", cycle_min_lr=0.1), ValueError, "cycle_max_lr is missing"),
        (block("OneCycle", cycle_min_lr=0, cycle_max_lr="auto"), ValueError, 'max_lr is "auto"'),
        (block("WarmupDecayLR", total_num_steps="auto"), ValueError, 'total_num_steps is "auto"'),
        (block("WarmupCosineLR", total_num_steps=2000), ValueError, "lr is missing.*optimizer's"),
        (block("WarmupLR", warmup_max_lr=[0.1, 0.2]), TypeError, "warmup_max_lr.*each group"),
        (
            {
                "optimizer": {"params": {"lr": "auto"}},
                "scheduler": block("WarmupLR", warmup_max_lr="auto"),
            },
            ValueError,
            'warmup_max_lr is "auto"',
        ),
        ({"type": "LRRangeTest", "param": {}}, ValueError, "does not take 'param'"),
        ({"type": "LRRangeTest", "params": []}, TypeError, "params must be"),
        ({"train_batch_size": 8}, ValueError, "'scheduler'.*train_batch_size"),
        ({"scheduler": None}, TypeError, "scheduler must be"),
        (None, TypeError, "config must be"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(config, error, cause):
    with pytest.raises(error, match=cause):
        schedule_from_config(config)


def test_a_configuration_as_people_write_it(tmp_path):
    path = tmp_path / "config.json"
    path.write_text("""{
        "optimizer": {"params": {"lr": "5e-1"}},  // The peak.
        "scheduler": {"type": "WarmupDecayLR", "params": {
            "warmup_max_lr": "auto", "warmup_num_steps": 0, "warmup_type": "linear",
            "total_num_steps": "6",
        }},
    }""")
    with pytest.warns(UserWarning, match="warmup_num_steps=0 acts as 2"):
        schedule = schedule_from_config(path)
    assert [schedule(p) for p in range(7)] == [0, 0.25, 0.5, 0.375, 0.25, 0.125, 0]
