"""An output directory holds one run's files, which are replaced only with `overwrite`."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pda_fast.exceptions import InputError
from pda_fast.storage.output_directory import (
    MODEL_FILE,
    ONNX_FILE,
    PREDICTIONS_FILE,
    SUMMARY_FILE,
    TENSORBOARD_DIRECTORY,
    TO_LABEL_FILE,
    lock_directory,
)
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pipeline import RunOptions, run_training
from tests.training.interruption import interrupt_at_step

pytestmark = pytest.mark.usefixtures("skip_report")


def list_file_names(run_directory):
    return {file.name for file in run_directory.rglob("*") if file.is_file()}


def test_previous_outputs_are_removed_only_after_success(feature_paths, tmp_path):
    run_directory = tmp_path / "out"
    run_training(*feature_paths, run_directory, TrainingConfig(steps=2), RunOptions(tensorboard=True))
    user_files = {"notes.txt", "events.run_directory.tfevents.1.mine"}
    for name in (ONNX_FILE, "notes.txt", f"{TENSORBOARD_DIRECTORY}/events.run_directory.tfevents.1.mine"):
        (run_directory / name).touch()
    earlier = list_file_names(run_directory)
    with pytest.raises(InputError, match="diverged"):
        run_training(
            *feature_paths,
            run_directory,
            TrainingConfig(steps=20, learning_rate=1e12),
            RunOptions(overwrite=True),
        )
    assert list_file_names(run_directory) == earlier
    run_training(*feature_paths, run_directory, TrainingConfig(steps=2), RunOptions(overwrite=True))
    assert list_file_names(run_directory) == {
        MODEL_FILE,
        PREDICTIONS_FILE,
        SUMMARY_FILE,
        TO_LABEL_FILE,
        *user_files,
    }


def test_resumed_run_logs_each_snapshot_once(feature_paths, tmp_path):
    run_directory, options = tmp_path / "out", RunOptions(resume=True, tensorboard=True)
    interrupt_at_step(3, feature_paths, run_directory, TrainingConfig(steps=6), options=options)
    run_training(*feature_paths, run_directory, TrainingConfig(steps=6), options)
    (file,) = (run_directory / TENSORBOARD_DIRECTORY).iterdir()
    assert [event.step for event in EventAccumulator(str(file)).Reload().Scalars("loss")] == [*range(1, 7)]


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", [ONNX_FILE, PREDICTIONS_FILE])
def test_existing_file_without_run_is_not_replaced(feature_paths, tmp_path, name, resume):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"already holds {name}"):
        run_training(*feature_paths, tmp_path, TrainingConfig(steps=2), RunOptions(resume=resume))
    assert (tmp_path / name).read_text() == "mine"


def test_locked_directory_is_rejected(feature_paths, tmp_path):
    run_directory = tmp_path / "new/out"
    with lock_directory(run_directory), pytest.raises(InputError, match="Another run is using"):
        run_training(*feature_paths, run_directory, TrainingConfig(steps=2), RunOptions(overwrite=True))
    assert not run_directory.parent.exists()
    assert run_training(*feature_paths, run_directory, TrainingConfig(steps=2))
