"""Export a PyTorch module in each way, and train the result beside it."""

import contextlib
import io
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import ort_optim as oo

torch = pytest.importorskip("torch")


def exported(module, example, way, **options):
    """`way` is "older", "newer" or "ours". The first two keep what they can for training."""
    args = tuple(example.values())
    if way != "older":
        pytest.importorskip("onnxscript", reason="PyTorch's newer exporter needs onnxscript")
    if way == "ours":
        from ort_optim.torch import export

        return export(module, args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if way == "newer":
            shapes = [{0: torch.export.Dim.AUTO} for _ in args]
            options = {"optimize": False, "dynamic_shapes": shapes, "verbose": False} | options
            return torch.onnx.export(module, args, **options).model_proto
        file, axes = io.BytesIO(), {name: {0: f"{name}_size"} for name in example}
        keep = {"do_constant_folding": False, "training": torch.onnx.TrainingMode.PRESERVE}
        torch.onnx.export(
            module, args, file, dynamo=False, input_names=list(example), dynamic_axes=axes,
            **keep | options,
        )  # fmt: skip
    return onnx.load_from_string(file.getvalue())


def assert_near(actual, expected, tolerance, name=""):
    expected = np.asarray(expected.detach() if torch.is_tensor(expected) else expected)
    scale = max(np.abs(expected).max(initial=0), 0.1)
    assert np.shape(actual) == expected.shape, name
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, False, name)


def clear_the_kinks(module, inputs):
    """Move BatchNorm's biases, by at most 0.01, so that no ReLU's input is near a kink.

    Rounding decides the side of an input that is. In ResNet-50, one such input has put PyTorch's
    own float32 gradient a tenth away from its float64 one.
    """
    biases, shifts = [], torch.linspace(-0.01, 0.01, 21)

    def clear(layer, args):
        values = args[0].transpose(0, 1).flatten(1)
        if isinstance(layer, torch.nn.ReLU6):
            values = torch.where(values > 3, values - 6, values)
        shift = shifts[(values[..., None] + shifts).abs().amin(1).argmax(1)]
        biases[-1] += shift
        return args[0] + shift[:, None, None]

    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                hook = layer.register_forward_pre_hook(lambda norm, _: biases.append(norm.bias))
                hooks.enter_context(hook)
            elif isinstance(layer, (torch.nn.ReLU, torch.nn.ReLU6)):
                hooks.enter_context(layer.register_forward_pre_hook(clear))
        module(*inputs.values())


def train_beside(module, model, batch, folder, sizes=(5, 3, 4), lr=0.05, chaotic=False, **options):
    """Compare losses, then each weight's change, then the evaluation and the export.

    In a `chaotic` network, such as a deep one with BatchNorm, PyTorch's own float32 and float64
    part within three steps. There each step starts from PyTorch's weights, clear of ReLU's kinks,
    and is compared whole.
    """
    trainer = oo.Trainer(model, oo.SGD(lr=lr), **options)
    optimizer = torch.optim.SGD(module.parameters(), lr=lr)
    state = module.state_dict()
    start, shared = {n: t.clone() for n, t in state.items()}, trainer.params.keys() & state.keys()
    assert set(trainer.state) <= set(dict(module.named_parameters(remove_duplicate=False)))

    def errors_and_changes():
        return (
            {name: np.asarray(trainer.params[name]) - state[name].numpy() for name in shared},
            {name: (state[name] - start[name]).numpy() for name in shared},
        )

    def start_from_the_peer():
        for name in shared:
            trainer.params[name] = start[name].copy_(state[name])

    for size in sizes:
        inputs = batch(size)
        if chaotic:
            clear_the_kinks(module, inputs)
            start_from_the_peer()
        optimizer.zero_grad()
        prediction = module(*inputs.values())
        target = torch.randn_like(prediction)
        loss = torch.nn.functional.mse_loss(prediction, target)
        loss.backward()
        optimizer.step()
        assert trainer.step(inputs, target) == pytest.approx(loss.item(), rel=2e-4)
        if chaotic:
            for names in (trainer.state, shared - trainer.state.keys()):
                error, change = (
                    sum(np.sum(side[n] ** 2) for n in names) for side in errors_and_changes()
                )
                assert error <= 0.01**2 * change
            start_from_the_peer()

    moved = {n for n, t in state.items() if t.is_floating_point() and not start[n].equal(t)}
    assert {state[n].data_ptr() for n in moved} <= {state[n].data_ptr() for n in shared}
    errors, changes = (
        {n: np.abs(a).max() for n, a in side.items()} for side in errors_and_changes()
    )
    for name in shared:
        assert errors[name] <= 2e-3 * (changes[name] + max(changes.values()) / 100) + 1e-6, name

    inputs = batch(2)
    with torch.no_grad():
        expected = module.eval()(*inputs.values())
    assert_near(trainer.predict(inputs), expected, 1e-3)
    if folder is None:
        return trainer
    trainer.export(folder / "trained.onnx")
    session = onnxruntime.InferenceSession(
        folder / "trained.onnx", providers=["CPUExecutionProvider"]
    )
    feeds = {value.name: inputs[value.name].numpy() for value in session.get_inputs()}
    assert_near(session.run(None, feeds)[0], expected, 1e-3)
    return trainer
