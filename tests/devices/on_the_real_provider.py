"""Print what ORT's CUDA provider makes of the cases in a file. See test_real_provider.py."""

import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gpu_models import ON_THE_HOST
from small_models import parse

import ort_optim as oo
from ort_optim.ir import edges
from ort_optim.runtime.binding import Binding

opened, open_session = [], onnxruntime.InferenceSession.__init__


def saving(session, model, options, **others):
    options.optimized_model_filepath = "placed.onnx"
    open_session(session, model, options, **others)
    opened.append(onnx.load("placed.onnx").graph)


def attempt(call, *arguments):
    """No kernel runs, and some say so."""
    try:
        call(*arguments)
    except (ValueError, RuntimeError) as error:
        if "capture" in str(error):
            raise


def placed(model, options, batch, call="step", **more):
    """The copies of that call's graph in each direction, and its warnings."""
    opened.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        trainer = oo.Trainer(model, oo.AdamW(), device="cuda", kernels="fused", **options | more)
        attempt(getattr(trainer, call), *batch)
    kinds = [node.op_type for node in edges.walk(opened[-1].node)]
    counts = {way: kinds.count(f"Memcpy{way}") for way in ("ToHost", "FromHost")}
    return counts | {"warnings": [str(own.message) for own in caught]}


def check_that_nodes_on_the_cpu_read_the_current_weights():
    """The weight is set by hand. What the CPU's nodes would read is what was bound last."""
    bound, bind = {}, onnxruntime.IOBinding.bind_input

    def noting(binding, name, device, index, dtype, shape, pointer):
        bound[name] = oo.devices.foreign.Memory(pointer, shape, dtype, None, None).on_host().copy()
        bind(binding, name, device, index, dtype, shape, pointer)

    onnxruntime.IOBinding.bind_input = noting
    for name, (model, x) in ON_THE_HOST.items():
        trainer = oo.Trainer(model, oo.SGD(), device="cuda", kernels="portable")
        target = oo.Trainer(model, oo.SGD()).predict({"x": x})
        for value in (1, 2, 3):
            trainer.params["w"] = np.full(trainer.params["w"].shape, value)
            attempt(trainer.step, {"x": x}, target)
            assert (bound["w"] == value).all(), name

    # This loss is computed on the CPU from end to end, so its value is real.
    model = parse("(float[1] x) => (float[1] y) { y = Atan(w) }", w=np.float32([0]))
    trainer = oo.Trainer(model, oo.SGD(), device="cuda", kernels="portable", loss="y")
    trainer.predict({})
    [predictor], weight = trainer._sessions.kept(), trainer._store.tensor("w")
    program, result = Binding(predictor.binding.session, weight.device), weight.enlarged(1)
    program.bind_input("w", weight)
    program.bind_output("y", result)
    for value in (1, 2):
        weight.assign(np.float32([value]))
        program.run()
        assert result.read() == pytest.approx(np.arctan(value))


if __name__ == "__main__":
    onnxruntime.InferenceSession.__init__, found = saving, {}
    for key, (case, more) in pickle.loads(Path(sys.argv[1]).read_bytes()).items():
        try:
            found[key] = placed(*case, **more)
        except Exception as error:
            found[key] = {"error": str(error)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check_that_nodes_on_the_cpu_read_the_current_weights()
    print(json.dumps(found))
