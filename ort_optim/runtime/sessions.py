"""Open ORT's sessions and keep them, with bounded threads and memory."""

from __future__ import annotations

import random
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import onnx
from onnx import helper

from ort_optim import arguments, forks
from ort_optim.autodiff.native import PRODUCT
from ort_optim.devices import ort
from ort_optim.devices.base import Device
from ort_optim.devices.cpu import core_count
from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import edges
from ort_optim.kernels import Library
from ort_optim.names import listed
from ort_optim.notices import FirstOnly
from ort_optim.program import gpus

T = TypeVar("T")

# ORT cannot share a thread pool between sessions, so few have one.
POOLS = 3
# So many others keep their working memory between runs, and are kept whatever their size.
ROOMY = 16
# On the CPU more are kept, up to this total of their inputs and a fixed share for each.
BUDGET, _SHARE = 1 << 14, 16


def _on_the_cpu(fitted: gpus.Fitted, session: Any) -> str:
    """The operators for which a GPU's session takes tensors to the host."""
    on_cpu = ort.nodes_on_the_cpu(session) if fitted.on_data else {}
    return listed(sorted({kind for name, kind in on_cpu.items() if name in fitted.on_data}))


class Sessions:
    """Opens ORT's sessions as they are needed, and keeps them.

    `trace` is a file prefix for ORT's record of each session's runs.
    """

    def __init__(
        self,
        device: Device,
        library: Library | None,
        threads: int | None = None,
        capture: bool = False,
        trace: str | None = None,
        pools: int = POOLS,
    ) -> None:
        self.device, self.library, self._trace, self._pools = device, library, trace, pools
        self.fused = frozenset() if library is None else library.operators
        if library is not None and not library.variant.startswith("avx"):
            self.fused -= {PRODUCT}  # Only there is it known to be faster than ORT's.
        self.stack = library is None and device.kind == "cpu"  # See graph/stacking.py.
        self.threads = (
            None if threads is None else arguments.integer("threads", threads, at_least=1)
        )
        self.capture = arguments.flag("cuda_graph", capture)
        if self.capture and device.kind != "cuda":
            raise ValueError(f"cuda_graph=True needs device='cuda', got {str(device)!r}")
        self._pooled: OrderedDict[Hashable, Any] = OrderedDict()
        self._others: dict[Hashable, tuple[Any, int]] = {}
        self._chance = random.Random(0)
        self._warn = FirstOnly()
        forks.watch(self)

    def get(self, key: Hashable) -> Any:
        """What `open` made for `key`, or None."""
        if (kept := self._others.get(key)) is not None:
            return kept[0]
        if key in self._pooled:
            self._pooled.move_to_end(key)
        return self._pooled.get(key)

    def open(
        self,
        key: Hashable,
        model: onnx.ModelProto,
        make: Callable[[Any], T],
        *,
        pool: bool,
        capture: Mapping[str, Sequence[int]] | None = None,
        tf32: bool = False,
    ) -> T:
        """Keep `make(session)` under `key`.

        Without a `pool`, standard operators run on the calling thread, and the fused ones on
        threads that all sessions share; `model` is changed to tell them so, and how many.
        A session that is to `capture` its runs gets the shapes of its inputs, by name.
        """
        self.forget(key)
        pool = pool and self.threads != 1
        fitted = gpus.Fitted(model)
        if self.device.kind == "cuda":
            fitted = gpus.for_cuda(model, capture)
        elif self.device.kind == "webgpu":
            fitted = gpus.for_webgpu(model, in_place=True)
        elif self.library:
            count = self.threads or core_count()
            keys = ["workers"] if pool else ["workers", "threads"]
            told = [helper.make_attribute(key, count) for key in keys]
            for node in edges.walk(model.graph.node):
                if node.domain == DOMAIN and node.op_type in self.library.operators:
                    node.attribute.extend(told)
        cost = _SHARE + len(model.graph.input)
        self._make_room(pool, cost)
        session = self._session(fitted, pool, capture is not None, tf32)
        if stray := _on_the_cpu(fitted, session):
            self._warn(
                f"{self.device} cannot run this model's {stray}, so each step copies "
                "tensors to the host and back"
            )
        made = make(session)
        if pool:
            self._pooled[key] = made
        else:
            self._others[key] = made, cost
        return made

    def kept(self) -> list[Any]:
        return [*self._pooled.values(), *(made for made, _ in self._others.values())]

    def forget(self, key: Hashable) -> None:
        self._pooled.pop(key, None)
        self._others.pop(key, None)

    def after_fork(self) -> None:
        """A child opens its own, as it needs them."""
        self._pooled.clear()
        self._others.clear()

    def _make_room(self, pool: bool, cost: int) -> None:
        if pool:
            while len(self._pooled) >= self._pools:
                self._pooled.popitem(last=False)
            return
        others, budget = self._others, BUDGET if self.device.kind == "cpu" else 0
        while len(others) >= ROOMY and cost + sum(kept for _, kept in others.values()) > budget:
            # Dropping the oldest would drop every session of a cycle just before its turn.
            del others[self._chance.choice(list(others))]

    def _session(self, fitted: gpus.Fitted, pool: bool, capture: bool, tf32: bool) -> Any:
        path = None if self.library is None else self.library.path
        provider, options = self.device.provider(capture, tf32)
        if fitted.on_host:
            options["forceCpuNodeNames"] = "\n".join(fitted.on_host)
        try:
            with self.device.active():
                return ort.open_session(
                    fitted.model,
                    (provider, options),
                    path,
                    self.threads if pool else 1,
                    self._trace,
                    pool or len(self._others) < ROOMY,
                )
        except Exception as error:  # ORT's errors share no other base.
            if not (capture and "capture" in str(error)):
                raise
            stray = _on_the_cpu(fitted, self._session(fitted, pool, False, tf32))
            reason = f"the CPU runs its {stray}" if stray else error
            raise ValueError(f"cuda_graph=True cannot capture this step: {reason}") from error
