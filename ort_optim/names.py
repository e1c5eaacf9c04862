"""Choose names by pattern, and list them in a message."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from itertools import islice


def matches(pattern: str, names: Collection[str], others: Collection[str] = ()) -> list[str]:
    """The `names` that `pattern` stands for, in their order.

    A pattern that is one of `names`, or of `others` that cannot be chosen, means only itself.
    Any other is a glob.
    """
    if pattern in names:
        return [pattern]
    return [] if pattern in others else [name for name in names if fnmatchcase(name, pattern)]


def select(
    argument: str,
    patterns: Sequence[str],
    names: Collection[str],
    among: str,
    others: Collection[str] = (),
) -> set[str]:
    """The names that any of `patterns` matches. Each must match one; `among` says what they are."""
    if isinstance(patterns, str) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{argument} must be a list of names or globs, got {patterns!r}")
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := matches(pattern, names, others)):
            raise ValueError(f"{argument} {pattern!r} matches none of {among} {listed(names, 20)}")
        chosen.update(found)
    return chosen


def listed(names: Collection[str], most: int = 8, show: Callable[[str], str] = repr) -> str:
    """The first few names, quoted, and the number of the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(show, islice(names, most))) + more
