"""The optimizer for people who bring their own gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ort_optim.devices.base import Device
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Rules
from ort_optim.runtime.controls import Controls
from ort_optim.runtime.selection import choose_library, open_device
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.store import Store
from ort_optim.runtime.updates import apply_gradients


class Optimizer(Controls):
    """Steps arrays in place through ONNX Runtime.

    `params` maps names to float32, float16 or bfloat16 arrays. `rules` is one rule, or a mapping
    from name patterns to rules where the first match wins.

    device: `"cpu"`, `"cuda"` or `"cuda:N"`. On a GPU, NumPy parameters are uploaded once.
    kernels: `"fused"`, `"portable"`, or `"auto"`, which warns if it must take the latter.
    threads: how many work on a step; by default, one a core.
    nonfinite: what a NaN or infinite gradient or rate does: `"raise"`, `"skip"` or `"allow"`.
    clip_norm, clip_value: limits on the global norm, and on each element, of the gradients.
    loss_scale: what gradients are divided by.
    seed: for stochastic rounding.
    cuda_graph: capture the step once for each set of shapes, and replay it.
    state: arrays to use in place of fresh state, as `{"items": {"sum": array}}`.
    """

    def __init__(
        self,
        params: Mapping[str, Any],
        rules: Rules,
        *,
        device: str | Device = "cpu",
        kernels: str = "auto",
        threads: int | None = None,
        nonfinite: str = "raise",
        clip_norm: float | None = None,
        clip_value: float | None = None,
        loss_scale: float | None = None,
        seed: int = 0,
        cuda_graph: bool = False,
        state: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        options, opened = StepOptions(nonfinite, clip_norm, clip_value), open_device(device)
        store = Store(params, rules, opened, options, seed=seed, loss_scale=loss_scale, state=state)
        library = choose_library(kernels, opened, store.groups)
        self._store, self._sessions = store, Sessions(opened, library, threads, cuda_graph)

    def step(self, grads: Mapping[str, Any]) -> bool:
        """Update every parameter that has a gradient: an array or a `SparseGrad`.

        A step is all or nothing: after an error no weight, state or count has changed. Returns
        False if `nonfinite="skip"` left the step out.
        """
        return apply_gradients(self._store, self._sessions, grads)
