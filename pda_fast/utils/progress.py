"""Progress bars on standard error."""

import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

import rich.console
import rich.progress

T = TypeVar("T")


def track_progress(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yields the `total` items, with a progress bar if standard error is a terminal and this is rank 0."""
    console = rich.console.Console(stderr=True)
    yield from rich.progress.track(
        items,
        description,
        total,
        console=console,
        transient=True,
        disable=not console.is_terminal or os.environ.get("RANK", "0") != "0",
    )
