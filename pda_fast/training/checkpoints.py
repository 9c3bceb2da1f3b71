"""Decide when to save a checkpoint, write it atomically, and load it."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from pda_fast.exceptions import Interrupted
from pda_fast.storage.atomic_write import stage_files
from pda_fast.storage.migrations.checkpoint import migrate_checkpoint_description, migrate_checkpoint_tensors
from pda_fast.storage.tensor_file import TensorFormat
from pda_fast.utils.distributed import Group, get_rank, reduce_any

CHECKPOINT_FORMAT = TensorFormat(
    "checkpoint", version=3, remedy="pass `overwrite=True` without `resume=True` to start again"
)
MIN_INTERVAL_SECONDS = 60
MAX_SAVE_TIME_FRACTION = 0.05


def read_checkpoint_description(path: Path) -> dict[str, Any]:
    """Returns `fingerprint`, `config_overrides` and `progress`, without reading the tensors."""
    return migrate_checkpoint_description(CHECKPOINT_FORMAT.read_description(path))


@dataclass
class Checkpointer:
    """Saves to `path` every `interval_steps`, by default about once a minute, and on SIGINT or SIGTERM."""

    path: Path
    fingerprint: dict[str, Any]  # A run resumes only if its fingerprint matches.
    config_overrides: dict[str, Any]  # Options that the run started with, and that are no longer defaults.
    interval_steps: int | None = None
    resume: bool = False
    group: Group = None
    _has_signal: bool = False
    _any_rank_has_signal: bool = False
    _deadline: float = field(default_factory=lambda: time.monotonic() + MIN_INTERVAL_SECONDS)

    def load(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """Returns the `tensors` and `progress` that were saved, or None if there is nothing to resume."""
        if not (self.resume and self.path.exists()):
            return None
        tensors, description = CHECKPOINT_FORMAT.load(self.path)
        return migrate_checkpoint_tensors(tensors, description), description["progress"]

    def is_due(self, step: int, force: bool = False) -> bool:
        """Returns whether to save at `step`. Collective: any rank's clock, signal or `force` triggers it."""
        is_save_due = (
            step % self.interval_steps == 0 if self.interval_steps else time.monotonic() >= self._deadline
        )
        is_save_due, self._any_rank_has_signal = reduce_any(
            [is_save_due or force, self._has_signal], self.group
        )
        return is_save_due or self._any_rank_has_signal

    def save(self, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
        """Writes the checkpoint on rank 0. Then raises `Interrupted` if `is_due` detected a signal."""
        start_time = time.monotonic()
        if get_rank(self.group) == 0:
            description = {
                "fingerprint": self.fingerprint,
                "config_overrides": self.config_overrides,
                "progress": progress,
            }
            with stage_files(self.path.parent) as staging:
                CHECKPOINT_FORMAT.save(staging / self.path.name, tensors, description)
        duration = time.monotonic() - start_time
        self._deadline = time.monotonic() + max(MIN_INTERVAL_SECONDS, duration / MAX_SAVE_TIME_FRACTION)
        if self._any_rank_has_signal:
            raise Interrupted(f"Saved step {progress['step']} to {self.path}. Add `resume=True` to continue.")

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defers SIGINT and SIGTERM to the end of the step, since a partial step cannot be resumed."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def handle_signal(number: int, _: object) -> None:
            self._has_signal = True
            # Only a second SIGINT aborts immediately. Launchers such as torchrun forward a duplicate of a
            # signal that the whole job has received.
            if number == signal.SIGINT and self.group is None:
                signal.signal(number, previous_handlers[number])

        previous_handlers = {
            int(number): signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
