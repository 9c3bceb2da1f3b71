"""One run of `pda-fast train`: from the inputs' paths to an output directory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pda_fast.data.broken_images import SkippedImage
from pda_fast.data.head_classes import NO_HEAD
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.run_data import RunData, RunPaths, read_run_data
from pda_fast.exceptions import InputError, require_extra
from pda_fast.methods.registry import resolve_options
from pda_fast.models.serialization import MODEL_FORMAT
from pda_fast.storage.atomic_write import check_writable, remove_partial_files, stage_files, write_csv
from pda_fast.storage.migrations.checkpoint import get_summary_overrides, migrate_summary
from pda_fast.storage.output_directory import (
    CHECKPOINT_FILE,
    MODEL_FILE,
    PREDICTIONS_FILE,
    REPORT_FILE,
    SKIPPED_FILE,
    SUMMARY_FILE,
    TENSORBOARD_DIRECTORY,
    TENSORBOARD_SUFFIX,
    TO_LABEL_FILE,
    check_no_existing_run,
    list_derived_files,
    lock_directory,
    read_summary,
)
from pda_fast.training.annotation_output import write_annotation_csv
from pda_fast.training.checkpoints import Checkpointer, read_checkpoint_description
from pda_fast.training.config import TrainingConfig
from pda_fast.training.loop import Callbacks, Snapshot
from pda_fast.training.pretrained_head import check_source_free_config, read_head_classes
from pda_fast.training.results import write_results
from pda_fast.training.run_fingerprint import ITEMS_KEY, RunFingerprint, needs_content_digests
from pda_fast.training.task import Task, build_task
from pda_fast.training.trainer import check_method, train_model, train_network
from pda_fast.utils.devices import choose_device
from pda_fast.utils.distributed import Group, get_rank

Paths = Path | Sequence[Path]


@dataclass(frozen=True)
class RunOptions:
    """Input and output options. The training options are in `TrainingConfig`."""

    overwrite: bool = False
    resume: bool = False
    checkpoint_every: int | None = None  # The checkpoint interval in steps.
    tensorboard: bool = False
    target_annotations: Paths = ()
    target_root: Path | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    group: Group = None
    format_message: Callable[[str], str] = str  # Rewrites the parameter names in the stored warnings.


def run_training(
    source: Paths,
    target: Path,
    output_directory: Path,
    config: TrainingConfig,
    options: RunOptions | None = None,
) -> dict[str, Any] | None:
    """Trains, and writes the results into `output_directory`. Returns the summary on rank 0, else None.

    `source` may be empty if `config.pretrained_head`.
    """
    options = options or RunOptions()
    paths = RunPaths(_to_list(source), target, _to_list(options.target_annotations), options.target_root)
    resolve_options(config.method, config.method_options)
    if not paths.sources:
        check_source_free_config(config)
    choose_device(config.device)
    _check_outside_sources(output_directory, paths.sources)
    check_writable(output_directory)
    if options.tensorboard:
        require_extra("tensorboard", "tensorboard")
    is_main_rank = get_rank(options.group) == 0
    with lock_directory(output_directory) if is_main_rank else nullcontext():
        if not options.overwrite:
            check_no_existing_run(output_directory, options.resume)
        head_classes = read_head_classes(config) if config.pretrained_head else NO_HEAD
        data = read_run_data(paths, options.reading, head_classes)
        summary = _train_and_write(data, output_directory, config, options)
    return summary if is_main_rank else None


def _train_and_write(
    data: RunData, output_directory: Path, config: TrainingConfig, options: RunOptions
) -> dict[str, Any] | None:
    if data.source.inputs.features is None:
        check_method(config)
    checkpoint_path = output_directory / CHECKPOINT_FILE
    checkpoint = None
    summary = None
    config_overrides = {}
    if options.resume and checkpoint_path.exists():
        checkpoint = read_checkpoint_description(checkpoint_path)
        config_overrides = checkpoint["config_overrides"]
    elif options.resume and not options.overwrite and (saved_summary := read_summary(output_directory)):
        summary = migrate_summary(saved_summary)
        config_overrides = get_summary_overrides(saved_summary)
    saved_fingerprint = checkpoint["fingerprint"] if checkpoint else summary and summary["identity"]
    if saved_fingerprint and needs_content_digests(saved_fingerprint, data):
        data = read_run_data(data.paths, replace(options.reading, force_eager=True), data.head_classes)
    fingerprint = RunFingerprint(config, data)

    def check_same_run() -> None:
        if checkpoint:  # No output holds the items' names yet.
            fingerprint.check_match(checkpoint["fingerprint"], checkpoint_path, ignored=[ITEMS_KEY])
        elif summary:
            fingerprint.check_match(summary["identity"], output_directory)

    # The fingerprint is checked before the images are embedded, and again with the backbone's weights.
    check_same_run()
    config = replace(config, **config_overrides)
    task = _build_run_task(data, config, options)
    fingerprint.add_backbone_weights(task)
    check_same_run()
    if summary and _has_all_outputs(output_directory, summary, data):
        return summary

    checkpointer = Checkpointer(
        checkpoint_path,
        fingerprint.parts,
        config_overrides,
        options.checkpoint_every,
        options.resume,
        task.group,
    )
    if get_rank(task.group):
        train_network(task, config, Callbacks(checkpointer))
        return None
    outdated_files = list_derived_files(output_directory)
    with _open_snapshot_logger(output_directory, options.tensorboard) as log_snapshot:
        result = train_model(task, config, Callbacks(checkpointer, log_snapshot))
    with stage_files(output_directory, outdated_files, last=SUMMARY_FILE) as staging:
        summary = write_results(staging, data, task, result, fingerprint.parts, options.format_message)
        if skipped_images := [
            *data.skipped,
            *(task.broken_images.list_skipped() if task.broken_images else ()),
        ]:
            write_csv(staging / SKIPPED_FILE, [SkippedImage._fields, *skipped_images])
        write_annotation_csv(staging, output_directory, data, result, fingerprint.parts)
    checkpoint_path.unlink(missing_ok=True)
    remove_partial_files(output_directory)
    return summary


def _to_list(paths: Paths) -> list[Path]:
    return [paths] if isinstance(paths, Path) else list(paths)


def _check_outside_sources(output_directory: Path, sources: Sequence[Path]) -> None:
    for source in sources:
        if source.is_dir() and output_directory.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"{output_directory} is the source {source} or lies inside it, where the outputs would be "
                "taken for a class or for data; choose another `output_directory`."
            )


def _build_run_task(data: RunData, config: TrainingConfig, options: RunOptions) -> Task:
    task = build_task(
        data.classes,
        data.source.inputs if data.paths.sources else None,
        data.source_labels,
        data.target.inputs,
        config,
        data.annotations,
        options.group,
        options.reading.skip_broken,
    )
    return replace(
        task,
        columns=data.columns,
        columns_reordered=data.columns_reordered,
        table_encoding=data.table_encoding,
        class_descriptions=data.head_classes.descriptions,
    )


def _has_all_outputs(output_directory: Path, summary: dict[str, Any], data: RunData) -> bool:
    try:
        MODEL_FORMAT.load(output_directory / MODEL_FILE)  # Verifies the checksums.
    except (InputError, FileNotFoundError):
        return False
    is_expected = {
        PREDICTIONS_FILE: True,
        REPORT_FILE: True,
        TO_LABEL_FILE: bool(summary["to_label"]),
        SKIPPED_FILE: bool(data.skipped),
    }
    paths = [output_directory / name for name, expected in is_expected.items() if expected]
    return all(path.is_file() and path.stat().st_size for path in paths)


@contextmanager
def _open_snapshot_logger(output_directory: Path, tensorboard: bool) -> Iterator[Callable[[Snapshot], None]]:
    if not tensorboard:
        yield lambda snapshot: None
        return
    from torch.utils.tensorboard import SummaryWriter

    log_directory = output_directory / TENSORBOARD_DIRECTORY
    with SummaryWriter(log_directory, purge_step=0, filename_suffix=TENSORBOARD_SUFFIX) as writer:

        def log_snapshot(snapshot: Snapshot) -> None:
            writer.add_scalar("loss", snapshot.loss, snapshot.step)
            writer.add_scalar("target/confidence", snapshot.confidence, snapshot.step)
            writer.add_scalar(
                "target/classes_predicted", len(set(snapshot.predicted.tolist())), snapshot.step
            )

        yield log_snapshot
