"""Process many files on a thread pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from pda_fast.utils.progress import track_progress

FILES_PER_JOB = 16  # One job per file would cost more than reading a small file.
T = TypeVar("T")


def map_files(function: Callable[[str], T], files: Sequence[str], description: str | None) -> list[T]:
    """Returns `function` of each of `files`, in order. A `description` shows a progress bar."""

    def run_job(start: int) -> list[T]:
        return [function(file) for file in files[start : start + FILES_PER_JOB]]

    with ThreadPoolExecutor() as pool:
        results = chain.from_iterable(pool.map(run_job, range(0, len(files), FILES_PER_JOB)))
        return list(track_progress(results, description, len(files)) if description else results)
