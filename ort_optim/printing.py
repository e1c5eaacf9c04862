"""Shapes, sizes, tables and progress as text."""

from __future__ import annotations

import math
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence


def shape_text(shape: Sequence[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def table(title: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield f"\n{title}"
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(["", *map(str.ljust, row, widths)]).rstrip()


def size_text(count: int) -> str:
    for unit, size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


class ProgressBar:
    """One line on standard error that is drawn again and again, if that is a terminal."""

    def __init__(self, title: str, total: int | None) -> None:
        self._title, self._total, self._drawn, self._width = title, total, -math.inf, 0
        self._shown = sys.stderr is not None and sys.stderr.isatty()

    def update(self, done: int, values: Mapping[str, float], last: bool = False) -> None:
        if not self._shown or not (last or time.monotonic() > self._drawn + 0.1):
            return
        self._drawn, count = time.monotonic(), str(done)
        if self._total:
            count = f"[{'#' * min(20 * done // self._total, 20):<20}] {done}/{self._total}"
        line = "  ".join([self._title, count, *(f"{k} {v:.4g}" for k, v in values.items())])
        line = f"{line}\n" if last else line[: shutil.get_terminal_size().columns - 1]
        # Spaces erase the one before, since Windows' console would print an escape sequence.
        print(f"\r{' ' * self._width}\r{line}", end="", file=sys.stderr, flush=True)
        self._width = 0 if last else len(line)
