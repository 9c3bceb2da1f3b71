"""Runs on a source with more than `MAX_EAGER_FILES` images, which is lowered here."""

import csv
import os
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest

from pda_fast.data import dataset, decode_pool
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.run_data import RunPaths, read_run_data
from pda_fast.exceptions import InputError
from pda_fast.storage.output_directory import CHECKPOINT_FILE, PREDICTIONS_FILE, SKIPPED_FILE
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pipeline import RunOptions, run_training
from pda_fast.training.task import build_task
from tests.training.interruption import RESUME, interrupt_at_step

FROZEN = TrainingConfig(
    "source_only", backbone="test_vit", pretrained=False, image_size=32, steps=6, batch_size=3, workers=0
)
FINETUNED = replace(FROZEN, finetune=True)
SKIP_BROKEN = RunOptions(resume=True, reading=ReadOptions(skip_broken=True))


def set_max_eager_files(monkeypatch, count):
    monkeypatch.setattr("pda_fast.data.dataset.MAX_EAGER_FILES", count)
    monkeypatch.setattr("pda_fast.data.run_data.MAX_EAGER_FILES", count)


@pytest.fixture(autouse=True)
def make_source_lazy(monkeypatch, skip_report):
    """The source of `image_directories` has 12 images, and the target 8."""
    set_max_eager_files(monkeypatch, 10)
    monkeypatch.setattr("pda_fast.training.model_init.MIN_WARMUP_STEPS", 10)


@pytest.mark.parametrize("config", [FROZEN, FINETUNED], ids=["frozen", "finetuned"])
def test_source_is_not_read_before_it_is_used(image_directories, monkeypatch, config):
    spies = [Mock(wraps=dataset.hash_file), Mock(wraps=decode_pool.try_decode_image)]
    monkeypatch.setattr(dataset, "hash_file", spies[0])
    monkeypatch.setattr(decode_pool, "try_decode_image", spies[1])
    data = read_run_data(RunPaths(image_directories[:1], image_directories[1]), SKIP_BROKEN.reading)
    data.source.compute_fingerprint()
    build_task(data.classes, data.source.inputs, data.source_labels, data.target.inputs, config)
    assert {call.args[0] for spy in spies for call in spy.call_args_list} == set(data.target.inputs.files)


def test_directory_and_shuffled_list_have_equal_row_order(image_directories):
    source, target = image_directories
    lines = [f"source/{file.relative_to(source)} {file.parent.name}" for file in source.glob("*/*")]
    (listing := source.parent / "list.txt").write_text("\n".join(sorted(lines, reverse=True)))
    first, second = (read_run_data(RunPaths([path], target), ReadOptions()) for path in (source, listing))
    assert list(first.source.inputs.files) == list(second.source.inputs.files)


@pytest.mark.parametrize("config", [FROZEN, FINETUNED], ids=["frozen", "finetuned"])
def test_broken_image_stops_at_checkpoint_and_skip_broken_resumes(image_directories, tmp_path, config):
    (image_directories[0] / "red/no 2.png").write_text("not an image")
    run_training(*image_directories, tmp_path / "uninterrupted", config, SKIP_BROKEN)
    with pytest.raises(InputError, match=r"(?s)`resume=True` and `skip_broken=True`.*red/no 2\.png"):
        run_training(*image_directories, tmp_path / "resumed", config)
    assert (tmp_path / "resumed" / CHECKPOINT_FILE).exists()
    run_training(*image_directories, tmp_path / "resumed", config, SKIP_BROKEN)
    for name in (PREDICTIONS_FILE, SKIPPED_FILE):
        assert (tmp_path / "resumed" / name).read_text() == (tmp_path / "uninterrupted" / name).read_text()
    with (tmp_path / "resumed" / SKIPPED_FILE).open() as stream:
        assert [row["item"] for row in csv.DictReader(stream)] == ["red/no 2.png"]


def test_resume_accepts_moved_source_and_rejects_modified_file(image_directories, tmp_path):
    source, target = image_directories
    interrupt_at_step(2, image_directories, tmp_path / "out", FROZEN)
    moved_source = shutil.copytree(source, tmp_path / "moved")
    status = (file := source / "red/no 1.png").stat()
    file.write_bytes(file.read_bytes()[::-1])  # The size is unchanged.
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))
    with pytest.raises(InputError, match=r"other data or options \(source\)"):
        run_training(source, target, tmp_path / "out", FROZEN, RESUME)
    assert run_training(moved_source, target, tmp_path / "out", FROZEN, RESUME)


def test_checkpoint_with_content_digests_resumes(image_directories, tmp_path, monkeypatch):
    """Formats 1 and 2 hashed every file of any source, and ordered its rows by those digests."""
    set_max_eager_files(monkeypatch, 100)
    run_training(*image_directories, tmp_path / "uninterrupted", FROZEN)
    interrupt_at_step(2, image_directories, tmp_path / "resumed", FROZEN)
    set_max_eager_files(monkeypatch, 10)
    run_training(*image_directories, tmp_path / "resumed", FROZEN, RESUME)
    first, second = (tmp_path / name / PREDICTIONS_FILE for name in ("uninterrupted", "resumed"))
    assert first.read_text() == second.read_text()
