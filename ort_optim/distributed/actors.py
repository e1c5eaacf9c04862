"""Ray actors, and orders that travel with the next call to one, since each call costs time."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
import ray
from ray._private import ray_constants
from ray.exceptions import RayError, RayTaskError

Order: TypeAlias = tuple[Any, ...]  # A method's name, and its arguments.

_MOST_WAITING_BYTES = 1 << 23
_ORDERLY = {
    "max_concurrency": 1,
    "max_restarts": 0,
    "max_task_retries": 0,
    "max_pending_calls": -1,
    "allow_out_of_order_execution": False,
    "get_if_exists": False,
}


def join_or_start() -> Mapping[str, float]:
    """Returns the cluster's resources. A Ray of our own listens on loopback alone."""
    if not ray.is_initialized():
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if not (address := os.environ.get("RAY_ADDRESS")):
            # Ray's only switch for that, which this process has read already.
            os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
            ray_constants.ENABLE_RAY_CLUSTER = False
        ray.init(address or "local", include_dashboard=False)
    return ray.cluster_resources()


def checked_options(name: str, options: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Each actor must be a new one, which takes each call once and in order."""
    for key, value in (options or {}).items():
        if key in _ORDERLY and value not in (None, _ORDERLY[key]):
            raise ValueError(
                f"{name} cannot have {key}={value!r}, under which a step could be lost; RayTrainer "
                "replaces its actors itself"
            )
    return options or {}


class Actor:
    """The base of shards and workers.

    One that has failed to carry out an order is of no further use.
    """

    _done, _failure = 0, ""

    def receive(self, packed: Sequence[Any], *referred: Any) -> Any:
        """The arguments of `call` come in one piece, since Ray takes time over each."""
        return self.call(*packed, *referred)

    def call(self, first: int, orders: Sequence[Order], method: str, *arguments: Any) -> Any:
        """Orders are numbered from `first`, so one that is sent twice is carried out once.

        A gap in the numbers means that a call failed before it got here, and took orders with it.
        """
        if first > self._done and not self._failure:
            self._failure = f"{first - self._done} of its orders were lost on the way"
        for number, (name, *given) in enumerate(orders, first):
            if number >= self._done and not self._failure:
                self._done = number + 1
                try:
                    getattr(self, name)(*given)
                except Exception as error:
                    self._failure = f"{type(error).__name__}: {error}"
        if self._failure and method != "failure":
            raise RuntimeError(self._failure)
        return getattr(self, method)(*arguments)

    def only(self, method: str, *arguments: Any) -> Any:
        [result] = getattr(self, method)(*arguments)
        return result

    def failure(self) -> str:
        return self._failure


class Link:
    """The driver's end of an actor, which Ray runs calls on in the order of their sending."""

    def __init__(self, label: str, kind: type, options: Mapping[str, Any], *arguments: Any) -> None:
        self.label, self._arguments = label, arguments
        self._kind: Any = ray.remote(kind).options(**options)
        self._start()

    def _start(self) -> None:
        self._actor: Any = self._kind.remote(*self._arguments)
        self._calls = {1: self._actor.receive}
        self._outbox: tuple[int, list[Order]] = 0, []
        self._bytes, self._flushed = 0, None

    def replace(self) -> None:
        self.stop()
        self._start()

    def stop(self) -> None:
        if ray.is_initialized():
            with suppress(RayError):
                ray.kill(self._actor)

    def order(self, *order: Any) -> None:
        """Queue an order, to travel with the next call. Its arrays must not change until then."""
        self._outbox[1].append(order)
        self._bytes += sum(item.nbytes for item in order if isinstance(item, np.ndarray))
        if self._bytes > _MOST_WAITING_BYTES:
            if self._flushed is not None:  # Else a fast sender would fill the object store.
                ray.wait([self._flushed], fetch_local=False)
            self.flush()

    def flush(self) -> None:
        """Whether the orders were carried out shows at a later call."""
        if self._outbox[1]:
            self._flushed = self.call("failure")

    def call(self, method: str, *arguments: Any) -> Any:
        """Returns a reference to the result."""
        return self._send(1, method, arguments)

    def several(self, count: int, method: str, *arguments: Any) -> list[Any]:
        """For a method that returns a list of so many: a reference to each of its items."""
        if count == 1:
            return [self.call("only", method, *arguments)]
        return self._send(count, method, arguments)

    def _send(self, returns: int, method: str, arguments: Sequence[Any]) -> Any:
        if returns not in self._calls:
            self._calls[returns] = self._actor.receive.options(num_returns=returns)
        (first, orders), values = self._outbox, list(takewhile(_is_value, arguments))
        packed, referred = (first, orders, method, *values), arguments[len(values) :]
        references = self._calls[returns].remote(packed, *referred)
        if not referred:  # If a reference fails, its call never arrives, so the orders go again.
            self._outbox, self._bytes = (first + len(orders), []), 0
        return references


def _is_value(argument: object) -> bool:
    return not isinstance(argument, ray.ObjectRef)


def results(references: Sequence[Any]) -> list[Any]:
    """Wait for the results of calls. If one fails, it still waits until the others are done."""
    try:
        return ray.get(list(references))
    except RayError:
        for reference in references:
            with suppress(RayError):
                ray.get(reference)
        raise


def answers(references: Sequence[Any]) -> list[Any]:
    """As `results`, for calls that return what is wrong with a batch. It raises the first."""
    found = results(references)
    for error in (answer for answer in found if isinstance(answer, Exception)):
        raise error
    return found


def portable(error: Exception) -> Exception:
    """An error for an actor to return. ORT's own cannot be pickled."""
    is_known = type(error).__module__.partition(".")[0] in ("builtins", "ort_optim")
    return error if is_known else RuntimeError(f"{type(error).__name__}: {error}")


def failures(links: Sequence[Link]) -> dict[Link, str]:
    """The actors that have died or failed, and how."""
    found = {}
    for link, reference in [(link, link.call("failure")) for link in links]:
        try:
            if failure := ray.get(reference):
                found[link] = f"{link.label} failed ({failure})"
        except RayError as error:
            found[link] = f"{link.label} died ({type(error).__name__})"
    return found


def plain(error: BaseException) -> BaseException:
    """What an actor raised, without Ray's wrapping."""
    while isinstance(error, RayTaskError) and error.cause is not None:
        error = error.cause
    return error
