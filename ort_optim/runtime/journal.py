"""Changes that go with a step, and that stand only if it does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

Work: TypeAlias = Callable[[], object]


class Journal:
    """Takes back what Python changed for a step, unless the step stands.

    Every piece of work must be safe to repeat, since an interrupt may come at any line.

    `entries` pairs each change with what takes it back. `sequel` is done if the step is accepted.
    """

    def __init__(self, accepted: Callable[[], bool]) -> None:
        self.entries: list[tuple[Work, Work]] = []
        self.sequel: list[Work] = []
        self._accepted, self._settling = accepted, False

    def do(self, change: Work, undo: Work) -> None:
        self.entries.append((change, undo))
        change()

    def note(self, work: Work) -> None:
        """A change that need not be taken back."""
        self.do(work, lambda: None)

    def set(self, owner: object, name: str, value: Any) -> None:
        old = getattr(owner, name)
        self.do(lambda: setattr(owner, name, value), lambda: setattr(owner, name, old))

    def undo(self) -> None:
        for _, undo in self.entries[::-1]:
            undo()

    def redo(self) -> None:
        for change, _ in self.entries:
            change()

    def start_again(self) -> None:
        """Take back the changes so far for good, so that the step can be tried once more."""
        while self.entries:
            self.entries[-1][1]()
            self.entries.pop()

    def settle(self) -> None:
        self._settling = True
        for work in self.sequel if self._accepted() else [self.undo]:
            work()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Show a settled state to a signal handler that has come in the middle of the step."""
        settling = self._settling
        self.settle()
        try:
            yield
        finally:
            self._settling = settling
            if not (settling or self._accepted()):
                self.redo()
