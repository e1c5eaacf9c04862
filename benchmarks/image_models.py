"""ResNet-18 and MobileNetV2 with every layer training, at batch 16 of 128 x 128."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from harness import Step

import ort_optim as oo

NAMES, CLASSES, LR = ("ResNet-18", "MobileNetV2"), 10, 1e-4

random = np.random.default_rng(0)
IMAGES = random.standard_normal((16, 3, 128, 128), np.float32)
LABELS = random.integers(0, CLASSES, 16)

# (expansion, channels, blocks, stride), from the MobileNetV2 paper.
STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
STAGES += [(6, 160, 3, 2), (6, 320, 1, 1)]


def network(name: str) -> Any:
    import torch  # Imported here, so that our peak memory is measured without PyTorch.
    from torch import nn

    def unit(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list:
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return [layer, nn.BatchNorm2d(outputs)]

    class Residual(nn.Module):
        def __init__(self, layers: list, shortcut: list) -> None:
            super().__init__()
            self.layers, self.shortcut = nn.Sequential(*layers), nn.Sequential(*shortcut)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.layers(x) + self.shortcut(x)

    torch.manual_seed(0)
    if name == "ResNet-18":
        relu, width = nn.ReLU(inplace=True), 64
        layers = [*unit(3, 64, 7, 2), relu, nn.MaxPool2d(3, 2, 1)]
        for out in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = out // width
            inner = [*unit(width, out, 3, stride), relu, *unit(out, out, 3)]
            layers += [Residual(inner, unit(width, out, 1, 2) if stride > 1 else []), relu]
            width = out
    else:
        relu, width = nn.ReLU6(inplace=True), 32
        layers = [*unit(3, 32, 3, 2), relu]
        for expansion, out, blocks, first in STAGES:
            for stride in [first] + [1] * (blocks - 1):
                wide = expansion * width
                inner = [*unit(width, wide, 1), relu] if expansion > 1 else []
                inner += [*unit(wide, wide, 3, stride, wide), relu, *unit(wide, out, 1)]
                layers += [Residual(inner, [])] if (stride, width) == (1, out) else inner
                width = out
        layers, width = [*layers, *unit(width, 1280, 1), relu], 1280
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def write_model(name: str, path: str) -> None:
    import torch

    warnings.simplefilter("ignore")
    torch.onnx.export(
        network(name), (torch.from_numpy(IMAGES),), path, dynamo=False, input_names=["images"],
        dynamic_axes={"images": {0: "batch"}}, do_constant_folding=False,
        training=torch.onnx.TrainingMode.TRAINING, opset_version=17,
    )  # fmt: skip


def exported(name: str, folder: str) -> Path:
    path = Path(folder) / "model.onnx"
    subprocess.run([sys.executable, __file__, name, path], check=True)
    return path


def ours(threads: int, name: str, **options: Any) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        trainer = oo.Trainer(
            exported(name, folder),
            oo.AdamW(lr=LR),
            loss="cross_entropy",
            kernels="fused",
            threads=threads,
            **options,
        )
    return lambda _: trainer.step({"images": IMAGES}, LABELS)


def pytorch(threads: int, name: str, channels_last: bool = False, device: str = "cpu") -> Step:
    """On a GPU it is compiled, and each batch comes from the host, as ours does."""
    import torch

    torch.set_num_threads(threads)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    module = network(name).to(device, memory_format=layout)
    module = module if device == "cpu" else torch.compile(module)
    images, labels = torch.from_numpy(IMAGES).to(memory_format=layout), torch.from_numpy(LABELS)
    optimizer = torch.optim.AdamW(module.parameters(), lr=LR, fused=True)

    def step(_: int) -> None:
        torch.nn.functional.cross_entropy(module(images.to(device)), labels.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pytorch_channels_last(threads: int, name: str) -> Step:
    return pytorch(threads, name, channels_last=True)


def training_session(threads: int, name: str) -> Step:
    import sessions

    with tempfile.TemporaryDirectory() as folder:
        step = sessions.stock(exported(name, folder), "cross_entropy", threads)
    return lambda _: step(IMAGES, LABELS)


if __name__ == "__main__":
    write_model(*sys.argv[1:])
