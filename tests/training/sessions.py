"""Small models in real ORT training sessions. Importing this skips where the package is missing."""

import numpy as np
import pytest
from cases import normal
from onnx import TensorProto, helper, numpy_helper

import ort_optim as oo

api = pytest.importorskip(
    "onnxruntime.training.api", reason="needs onnxruntime-training-cpu and torch"
)
artifacts = pytest.importorskip("onnxruntime.training.artifacts")


def floats(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model_of(nodes, inputs, outputs, weights, opset=18):
    """Stamped with the IR version of the installed `onnx`, as a user's model would be."""
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "model", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def probe_model(weights):
    """loss = the sum of w * x over all weights, so each input is its weight's gradient."""
    nodes, inputs, total = [helper.make_node("Constant", [], ["zero"], value_float=0.0)], [], "zero"
    for name, array in weights.items():
        inputs.append(floats(f"x.{name}", array.shape))
        nodes += [
            helper.make_node("Mul", [name, f"x.{name}"], [f"product.{name}"]),
            helper.make_node("ReduceSum", [f"product.{name}"], [f"sum.{name}"], keepdims=0),
            helper.make_node("Add", [total, f"sum.{name}"], [f"total.{name}"]),
        ]
        total = f"total.{name}"
    return model_of(nodes, inputs, [floats(total, [])], weights)


def embedding_weights(random):
    shapes = {"table": (20, 4), "dense": (4, 3), "bias": (3,), "frozen": (3,)}
    return {name: normal(random, *shape) for name, shape in shapes.items()}


def embedding_model(weights, opset=18):
    """y = table[ids] @ dense + bias + frozen"""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Gemm", ["rows", "dense", "bias"], ["hidden"]),
        helper.make_node("Add", ["hidden", "frozen"], ["y"]),
    ]
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch"])
    return model_of(nodes, [ids], [floats("y", ["batch", 3])], weights, opset)


def predict(weights, ids):
    return weights["table"][ids] @ weights["dense"] + weights["bias"] + weights["frozen"]


def mse_gradients(weights, ids, target):
    error = 2 * (predict(weights, ids) - target) / target.size
    return {
        "table": oo.SparseGrad(ids, error @ weights["dense"].T),
        "dense": weights["table"][ids].T @ error,
        "bias": error.sum(axis=0),
    }


class Session:
    def __init__(self, folder, checkpoint="checkpoint", prefix="", suffix="onnx"):
        self._path = lambda name: folder / f"{prefix}{name}_model.{suffix}"
        self.state = api.CheckpointState.load_checkpoint(folder / f"{prefix}{checkpoint}")
        self.module = api.Module(self._path("training"), self.state, self._path("eval"))

    def stock_optimizer(self, lr):
        optimizer = api.Optimizer(self._path("optimizer"), self.module)
        optimizer.set_learning_rate(lr)
        return optimizer

    def backward(self, *inputs):
        self.module.lazy_reset_grad()
        return self.module(*inputs)

    def weights(self):
        return {name: np.array(parameter.data) for name, parameter in self.state.parameters}

    def bytes(self):
        return {name: array.tobytes() for name, array in self.weights().items()}


def assert_close(actual, expected, tolerance=2e-5):
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, tolerance, tolerance, err_msg=name)
