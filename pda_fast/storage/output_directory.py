"""The files in a run's output directory, its lock, and the rules for replacing them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pda_fast.exceptions import InputError

CHECKPOINT_FILE = "checkpoint.safetensors"
LOCK_FILE = ".pda-fast.lock"
MODEL_FILE = "model.safetensors"
ONNX_FILE = "model.onnx"
PREDICTIONS_FILE = "predictions.csv"
REPORT_FILE = "report.html"
SKIPPED_FILE = "skipped_images.csv"
SUMMARY_FILE = "summary.json"  # Written last, so it exists only if all other results of its run do.
TO_LABEL_FILE = "to_label.csv"
TENSORBOARD_DIRECTORY = "tensorboard"
TENSORBOARD_SUFFIX = ".pda-fast"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Creates and locks `directory`, or raises `InputError` if another process holds its lock.

    On exit, the directories that were created here are removed if they are empty.
    """
    from filelock import FileLock, Timeout  # filelock is slow to import, and only a run needs it.

    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is using {directory}; wait for it, or choose another `output_directory`."
        ) from None
    except OSError:  # Some cluster file systems reject every lock, as NFS does without its lock daemon.
        pass
    try:
        yield
    finally:
        # `LOCK_FILE` is unlinked before the release: filelock retries if it locks an unlinked file.
        (directory / LOCK_FILE).unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            for path in created_directories:
                path.rmdir()


def check_no_existing_run(output_directory: Path, resume: bool) -> None:
    """Raises `InputError` if a run would replace files in `output_directory` that `resume` does not cover."""
    has_checkpoint = (output_directory / CHECKPOINT_FILE).exists()
    if resume and (has_checkpoint or (output_directory / SUMMARY_FILE).exists()):
        return  # The checkpoint and the summary both hold a run fingerprint, which is compared later.
    if has_checkpoint:
        raise InputError(
            f"{output_directory} holds an unfinished run; pass `resume=True` to continue it, or "
            "`overwrite=True` to restart."
        )
    result_files = (MODEL_FILE, ONNX_FILE, PREDICTIONS_FILE, REPORT_FILE, SKIPPED_FILE, SUMMARY_FILE)
    if file_names := [name for name in result_files if (output_directory / name).exists()]:
        raise InputError(
            f"{output_directory} already holds {', '.join(file_names)}; choose another `output_directory`, "
            "or pass `overwrite=True`."
        )


def list_derived_files(output_directory: Path) -> list[Path]:
    """Returns the paths in `output_directory` that an earlier run may have written and a new one may not."""
    return [
        *(output_directory / name for name in (SKIPPED_FILE, ONNX_FILE, f"{ONNX_FILE}.data")),
        *(output_directory / TENSORBOARD_DIRECTORY).glob(f"*{TENSORBOARD_SUFFIX}"),
    ]


def read_summary(output_directory: Path) -> dict[str, Any] | None:
    """Returns the summary of the finished run in `output_directory`, or None if there is none."""
    path = output_directory / SUMMARY_FILE
    if not path.exists():
        return None
    try:
        summary = json.loads(path.read_text(encoding="utf-8"))
        return summary | {"identity": dict(summary["identity"])}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a run's summary; choose another `output_directory`.") from error
