"""Keep interrupts out of work that must not stop half way."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType


def uninterrupted(work: Callable[[], None]) -> None:
    """Do `work`, which must be safe to repeat. Python's signal handlers run when it is done.

    Blocking the signals would not do: another thread would take them, and Python would still call
    their handlers on this one.
    """
    with ExitStack() as afterwards:
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    _hold(number, handler, afterwards)
        try:
            work()
        except (KeyboardInterrupt, SystemExit):  # A debugger or another thread can raise these.
            work()
            raise


def _hold(
    number: int, handler: Callable[[int, FrameType | None], object], afterwards: ExitStack
) -> None:
    arrived: list[FrameType | None] = []

    def release() -> None:
        signal.signal(number, handler)
        if arrived:
            handler(number, arrived.pop())

    afterwards.callback(release)
    signal.signal(number, lambda _, frame: arrived.append(frame))
