"""Calls as JSON, which each host's `replay` makes, and which `in_python` makes of a `Trainer`.

A call has its name in `call`, and its arguments. A tensor is its ONNX `type`, `shape` and `bytes`,
with a `name` if it has one. A result is null, a number, a tensor, or `{"error": message}`.
"""

import json
import subprocess

import numpy as np
from onnx import helper


def call(name, inputs=None, target=None, sample_weight=None, **options):
    given = {"inputs": inputs, "target": target, "sample_weight": sample_weight}
    return {"call": name, **{k: v for k, v in (given | options).items() if v is not None}}


def _tensors(given):
    arrays = given.items() if isinstance(given, dict) else [(None, given)]
    return [
        {
            "type": helper.np_dtype_to_tensor_dtype(a.dtype),
            "shape": a.shape,
            "bytes": [*a.tobytes()],
        }
        | ({"name": name} if name else {})
        for name, a in arrays
    ]


def _arrays(result):
    if result.keys() != {"type", "shape", "bytes"}:
        return result
    dtype = helper.tensor_dtype_to_np_dtype(result["type"])
    return np.frombuffer(bytes(result["bytes"]), dtype).reshape(result["shape"])


def through(*command, **options):
    """A function from calls to their results, by that program."""

    def replay(calls, folder):
        batch = ("inputs", "target", "sample_weight")
        encoded = [{k: _tensors(v) if k in batch else v for k, v in c.items()} for c in calls]
        (folder / "calls.json").write_text(json.dumps(encoded, default=str))
        done = subprocess.run(
            [*command, folder / "calls.json"], capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout, object_hook=_arrays)

    return replay


def in_python(trainer, calls):
    def made(call, inputs=None, target=None, sample_weight=None, **options):
        match call:
            case "step" | "evaluate":
                return getattr(trainer, call)(inputs, target, sample_weight)
            case "predict":
                return trainer.predict(inputs, **options)
            case "get_rate":
                return trainer.get_learning_rate(**options)
            case "set_rate":
                return trainer.set_learning_rate(options["rate"], options.get("group"))
            case "counts":
                return [trainer.step_count, trainer.skipped_steps]
            case "weights":
                return {name: np.array(array) for name, array in trainer.params.items()}
            case "set_weights":
                return trainer.params.__setitem__(*next(iter(inputs.items())))
            case "load":
                return trainer.load(**options) or None
        return getattr(trainer, call)(**options)

    return [made(**each) for each in calls]


def assert_agree(actual, expected, tolerance=1e-4, where="results"):
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), f"{where}: {actual}"
        for key, own in expected.items():
            assert_agree(actual[key], own, tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_agree(ours, theirs, tolerance, f"{where}[{i}]")
    elif expected is None or (np.ndim(expected) == 0 and np.isnan(expected)):
        assert actual is None, f"{where}: {actual}"
    else:
        assert not isinstance(actual, dict), f"{where}: {actual}"
        ours, theirs = (np.asarray(x).astype(np.float64) for x in (actual, expected))
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, False, where, strict=True)
