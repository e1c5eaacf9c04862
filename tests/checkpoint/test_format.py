"""The file itself: what other readers see, damage, and the frozen version 1."""

import dataclasses
import hashlib
import json
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from cases import assert_matches, snapshot
from reference import Reference

import ort_optim as oo
from ort_optim.runtime.checkpoint import read_summary

# Written once, from `trained()`. Never regenerate it: every later release must read this file.
VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoint-v1.safetensors"

PERIODS = {"lr": 0.3, "step_ema": 2, "step_swap": 3}
RULES = {
    "adagrad": oo.Adagrad(lr=oo.OneCycle(0.1, 0.5, cycle_first_step_size=4), lr_decay=0.1),
    "rowwise": oo.RowwiseAdagrad(lr=0.2, weight_decay=0.1),
    "half": oo.RowwiseAdagrad(lr=0.1),
    "ensemble": oo.EnsembleRowwiseAdagrad(**PERIODS),
    "ensemble_table": oo.EnsembleRowwiseAdagrad(mode="table", **PERIODS),
    "adamw": oo.AdamW(lr=0.05),
    "sgd": oo.SGD(lr=0.01, momentum=0.9),
}
CYCLE_RATES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.4, 0.3]
OPTIONS = {"kernels": "portable", "nonfinite": "skip", "clip_value": 100.0}


def wave(phase):
    return np.sin(phase + np.arange(6, dtype=np.float32)).reshape(3, 2)


def tables(values):
    return {name: values.astype(np.float16 if name == "half" else np.float32) for name in RULES}


def trained():
    optimizer = oo.Optimizer(tables(wave(0)), RULES, seed=7, loss_scale=4, **OPTIONS)
    optimizer.step(dict.fromkeys(RULES, wave(0) * np.nan))
    for step in range(5):
        optimizer.step(dict.fromkeys(RULES, 4 * wave(step + 1)))
    return optimizer


def blank():
    rules = {name: dataclasses.replace(rule, lr=9) for name, rule in RULES.items()}
    return oo.Optimizer(tables(np.zeros((3, 2))), rules, loss_scale=1, **OPTIONS)


def assert_at_step(optimizer, steps):
    assert optimizer.step_count == steps
    for name, rule in RULES.items():
        reference = Reference(wave(0), rule)
        for step in range(steps):
            reference.step(wave(step + 1), CYCLE_RATES[step] if name == "adagrad" else None)
        assert_matches(optimizer, name, reference, 5e-3 if name == "half" else 2e-5)


def split(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:-32]


def rewritten(path, edit):
    """The version 1 file with `edit` applied to its header, and a checksum that is right."""
    header, tensors = split(VERSION_1.read_bytes())
    edit(header)
    text = json.dumps(header).encode()
    body = len(text).to_bytes(8, "little") + text + tensors
    path.write_bytes(body + hashlib.sha256(body).digest())
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_version_1_opens_whole_and_continues():
    optimizer = blank()
    optimizer.load(VERSION_1)
    assert (optimizer.skipped_steps, optimizer.loss_scale) == (1, 4)
    assert_at_step(optimizer, 5)
    for step in (5, 6):
        optimizer.step(dict.fromkeys(RULES, 4 * wave(step + 1)))
    assert_at_step(optimizer, 7)


def test_saving_writes_version_1_byte_for_byte(path):
    optimizer = blank()
    optimizer.load(VERSION_1)
    optimizer.save(path)
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_the_safetensors_package_opens_a_checkpoint(path):
    safetensors = pytest.importorskip("safetensors")
    optimizer = trained()
    optimizer.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["format_version"] == "1"
        assert json.loads(file.metadata()["optimizer"])["step_count"] == 5
        assert (
            file.get_tensor("sha256").tobytes() == hashlib.sha256(path.read_bytes()[:-32]).digest()
        )
        for name, slots in optimizer.state.items():
            arrays = {f"state/{slot}/{name}": array for slot, array in slots.items()}
            for key, array in {f"params/{name}": optimizer.params[name], **arrays}.items():
                np.testing.assert_array_equal(file.get_tensor(key), array, strict=True)


def test_the_summary_describes_the_file():
    summary = read_summary(VERSION_1, verify=True)
    assert (summary.version, summary.metadata["seed"], summary.metadata["clip_value"]) == (
        1,
        7,
        100,
    )
    assert summary.metadata["groups"][0]["learning_rate"]["type"] == "OneCycle"
    tensors = {t.name: (t.dtype, t.shape, t.nbytes) for t in summary.tensors}
    assert len(tensors) == 18
    assert tensors["params/half"] == ("float16", (3, 2), 12)
    assert tensors["state/counter/ensemble"] == ("int64", (3,), 24)


def test_the_summary_reads_the_data_only_to_verify_it(path):
    data = bytearray(VERSION_1.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)
    assert read_summary(path) == read_summary(VERSION_1)
    with pytest.raises(ValueError, match="do not match its checksum"):
        read_summary(path, verify=True)


def test_the_summary_needs_neither_onnxruntime_nor_safetensors():
    program = (
        "import sys; sys.modules.update(onnxruntime=None, safetensors=None)\n"
        "from ort_optim.runtime.checkpoint import read_summary\n"
        "print(read_summary(sys.argv[1], verify=True).metadata['step_count'])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, VERSION_1]).strip() == b"5"


def damaged(data):
    """Each byte of the length and of the data, and a sample of the header, flipped or cut at."""
    random = np.random.default_rng(0)
    end = 8 + int.from_bytes(data[:8], "little")
    for at in (*range(9), *random.integers(9, end, 400), *range(end - 8, len(data))):
        flipped = data[at] ^ 1 << int(random.integers(8))
        yield data[:at] + bytes([flipped]) + data[at + 1 :], "corrupted|truncated|newer format"
        yield data[:at], "truncated"
    yield data + b"\0", "corrupted"
    yield data.replace(b'step_count\\": 5', b'step_count\\": 6'), "checksum"


def test_any_damage_is_refused_and_changes_nothing(path):
    optimizer = blank()
    before = snapshot(optimizer)
    for number, (data, message) in enumerate(damaged(VERSION_1.read_bytes())):
        copy = path.with_stem(str(number))
        copy.write_bytes(data)
        with pytest.raises(ValueError, match=f"safetensors' .*({message})"):
            optimizer.load(copy)
        copy.unlink()
    assert snapshot(optimizer) == before
    assert (optimizer.get_learning_rate(), optimizer.loss_scale) == (9, 1)


def test_a_newer_format_is_refused_whatever_else_it_changes(path):
    def edit(header):
        header.clear()
        header["__metadata__"] = {"format": "ort-optim", "format_version": "4"}

    with pytest.raises(ValueError, match="newer format version 4, and this release reads up to 3"):
        blank().load(rewritten(path, edit))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step_count": -1}, "step_count must be at least 0"),
        ({"seed": 1.0}, "seed must be an integer"),
        ({"loss_scale": 1e-40}, "loss_scale must be"),
        ({"groups": [{"pattern": "*"}]}, "a group is malformed"),
    ],
)
def test_metadata_from_a_faulty_writer_is_refused(change, message, path):
    def edit(header):
        marks = header["__metadata__"]
        marks["optimizer"] = json.dumps(json.loads(marks["optimizer"]) | change)

    optimizer = blank()
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load(rewritten(path, edit))
    assert snapshot(optimizer) == before


def test_other_kinds_of_file_are_refused(path):
    with pytest.raises(ValueError, match="is not an ort-optim checkpoint"):
        blank().load(rewritten(path, lambda header: header.pop("__metadata__")))
    path.write_bytes(pickle.dumps({"step_count": 5}))
    with pytest.raises(ValueError, match="not a checkpoint"):
        blank().load(path)


def test_what_an_older_file_lacks_is_the_default(path):
    def edit(header):
        saved = json.loads(header["__metadata__"]["optimizer"])
        del saved["clip_norm"], saved["groups"][0]["learning_rate"]["params"]["decay_lr_rate"]
        for group in saved["groups"]:
            del group["options"]["rounding"]
            group["options"].pop("eps", None)
        header["__metadata__"]["optimizer"] = json.dumps(saved)

    optimizer = blank()
    optimizer.load(rewritten(path, edit))
    optimizer.save(path)
    assert path.read_bytes() == VERSION_1.read_bytes()


def nested(depth):
    return "[" * depth + "]" * depth


def marked(metadata):
    marks = {"format": "ort-optim", "format_version": "1", "optimizer": metadata}
    return json.dumps({"__metadata__": marks})


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (lambda: '{"a":[' + "[]," * 33_000_000 + "0]}", "and the limit is 16,777,216"),
        (lambda: '{"a":[' + "[]," * 5_000_000 + "0]}", "more than 2,796,202 values"),
        (lambda: '{"a":' + nested(100_000) + "}", "the limit is 32 levels"),
        (lambda: marked(nested(100_000)), "the limit is 32 levels"),
        (lambda: marked(nested(500)), "the limit is 32 levels"),
    ],
)
def test_a_huge_or_deep_header_is_refused_in_little_memory(header, message, path):
    text, optimizer = header().encode(), blank()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    for read in (read_summary, optimizer.load):
        tracemalloc.start()
        with pytest.raises(ValueError, match=message):
            read(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**26
    path.unlink()


def test_an_optimizer_loads_its_own_header_however_long(path):
    name = "w" * 2**23
    first, second = (oo.Optimizer({name: np.full(1, n, "f")}, oo.Adagrad()) for n in (1, 2))
    first.save(path)
    second.load(path)
    assert second.params[name].item() == 1
