"""A graph exported with contract version 1 must keep its meaning. Never regenerate the file.

It has every rule, gradient kind and optional input, and parameters whose names collide with
other inputs. The host below knows only what `docs/graphs.md` says.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import gradient, normal
from reference import Reference, summed_rows

import ort_optim as oo
from ort_optim.cli import main

PATH = Path(__file__).parents[1] / "data" / "graph-v1.onnx"
LOSS_SCALE, CLIP_NORM, CLIP_VALUE = 4.0, 8.0, 1.5

# The keys are those of `cases.KINDS`.
KINDS = {
    "dense": "dense",
    "dense.sum": "dense",
    "step": "dense",
    "sparse": "sparse-padded-weighted",
    "pooled": "sum",
    "mean": "mean-padded",
    "table": "sparse",
    "half": "sparse",
}


class Host:
    """Steps the graph with every output bound onto its input."""

    def __init__(self, fused, random):
        model, options = onnx.load(PATH), onnxruntime.SessionOptions()
        if fused:
            options.register_custom_ops_library(str(oo.library_path()))
            del model.functions[:]  # The session cannot open unless the library has every call.
        self.session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self.contract = json.loads(self.session.get_modelmeta().custom_metadata_map["ort_optim"])
        self.parameters = {entry["name"]: entry for entry in self.contract["parameters"]}
        self.arrays, self.input_of = {}, {}
        for parameter in self.parameters.values():
            weights = normal(random, *sized(parameter["weights"]["shape"]))
            for tensor in (parameter["weights"], *parameter["state"].values()):
                start = tensor.get("initial", "weights")
                start = weights if start == "weights" else np.full(sized(tensor["shape"]), start)
                self.arrays[tensor["input"]] = start.astype(tensor["dtype"])
                self.input_of[tensor["output"]] = tensor["input"]

    def weights(self, name):
        return self.arrays[self.parameters[name]["weights"]["input"]]

    def gradients(self, random):
        return {name: gradient(random, KINDS[name], self.weights(name).shape) for name in KINDS}

    def step(self, step, gradients, loss_scale=LOSS_SCALE):
        scalars = {
            "step": np.int64(step),
            "seed": np.int64(7),
            "loss_scale": np.float32(loss_scale),
        }
        feeds = {name: scalars[role] for role, name in self.contract["inputs"].items()}
        for group in self.contract["groups"]:
            feeds |= {name: np.float32(group[role]) for role, name in group["inputs"].items()}
        for name, grad in gradients.items():
            for role, source in self.parameters[name]["gradient"]["inputs"].items():
                feeds[source] = grad if isinstance(grad, np.ndarray) else getattr(grad, role)
        feeds = {name: np.asarray(value) for name, value in feeds.items()} | self.arrays

        binding = self.session.io_binding()
        for name, array in feeds.items():
            binding.bind_input(name, *location(array))
        for output, name in self.input_of.items():
            binding.bind_output(output, *location(self.arrays[name]))
        status = np.array(-1, np.int64)
        binding.bind_output(self.contract["status"], *location(status))
        self.session.run_with_iobinding(binding)
        return int(status)


def sized(shape):
    return [7 if size == "rows" else size for size in shape]


def location(array):
    return "cpu", 0, array.dtype, array.shape, array.ctypes.data


@pytest.fixture(params=[False, True], ids=["portable", "fused"])
def host(request):
    return Host(request.param, np.random.default_rng(0))


def test_steps_match_the_reference(host):
    random, references, factors = np.random.default_rng(1), {}, []
    for name, parameter in host.parameters.items():
        group = host.contract["groups"][parameter["group"]]
        rule = type(group["rule"], (SimpleNamespace,), {})
        options = rule(lr=group["learning_rate"], **group["options"])
        references[name] = Reference(host.weights(name), options)

    for step, loss_scale in enumerate([LOSS_SCALE, 0.5] * 4, 1):
        gradients = host.gradients(random)
        assert host.step(step, gradients, loss_scale) == 0
        rows = [summed_rows(grad, references[name].w.shape) for name, grad in gradients.items()]
        norm = np.sqrt(sum(np.sum(g**2) for summed in rows for g in summed.values())) / loss_scale
        factors.append(min(1, CLIP_NORM / (norm + 1e-6)))
        for name, reference in references.items():
            scale = factors[-1] / loss_scale
            reference.step(
                gradients[name],
                transform=lambda g, k=scale: np.clip(k * g, -CLIP_VALUE, CLIP_VALUE),
            )
    assert min(factors) < max(factors) == 1, "some steps should be clipped, and some not"

    for name, reference in references.items():
        # Each of 8 steps may round a float16 below 4 by 2**-9.
        close = {"rtol": 2e-5, "atol": 8 * 2**-9 if name == "half" else 2e-5, "err_msg": name}
        np.testing.assert_allclose(host.weights(name), reference.weights, **close)
        state = host.parameters[name]["state"]
        assert state.keys() == reference.state.keys()
        for slot, expected in reference.state.items():
            np.testing.assert_allclose(host.arrays[state[slot]["input"]], expected, **close)


def test_each_refusal_has_its_status_and_changes_nothing(host):
    good = host.gradients(np.random.default_rng(1))
    before = {name: array.tobytes() for name, array in host.arrays.items()}
    one = np.ones((1, 2), np.float32)

    def status(name, grad):
        return host.step(1, {**good, name: grad})

    def bag(offsets):
        return SimpleNamespace(indices=[1], values=one, offsets=offsets)

    assert host.step(0, good) == 1
    assert host.step(1, good, loss_scale=np.inf) == 2
    assert status("table", SimpleNamespace(indices=[5], values=one)) == 603
    assert status("mean", bag([0, 2])) == 504
    assert status("step", np.full(4, np.nan, np.float32)) == 206
    assert status("dense.sum", np.full(2, 1e30, np.float32)) == 107
    assert status("dense", np.full((3, 2), 6e19, np.float32)) == 8
    host.contract["groups"][3]["learning_rate"] = -1
    assert host.step(1, good) == 305
    assert {name: array.tobytes() for name, array in host.arrays.items()} == before


def test_inspect_reads_it(capsys):
    assert main(["inspect", str(PATH)]) == 0
    assert capsys.readouterr().out.startswith("Optimizer graph, contract version 1\n")
