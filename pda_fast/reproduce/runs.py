"""Runs one cell of a results table, or reads its stored record."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import numpy as np

from pda_fast.data.dataset import Dataset
from pda_fast.exceptions import InputError
from pda_fast.methods.registry import resolve_options
from pda_fast.report.plots import FeatureSample
from pda_fast.report.scores import compute_score
from pda_fast.storage.atomic_write import stage_files, write_json
from pda_fast.training.config import MethodChoice, TrainingConfig
from pda_fast.training.results import get_versions, sample_features
from pda_fast.training.run_fingerprint import compute_custom_code_digest
from pda_fast.training.task import Task, build_task_from_datasets
from pda_fast.training.trainer import train_model

PACKAGE_DIRECTORY = Path(__file__).parents[1]


@dataclass(frozen=True)
class RunRecord:
    """The stored result of one method and seed."""

    fingerprint: str  # SHA-256 of the data, the options and the code
    steps: list[int]
    accuracies: list[float]  # Accuracy in percent at each of `steps`. The last value is the result.
    pairs_per_sample: int | None
    versions: dict[str, str]


@dataclass
class Experiment:
    """One source and one target, for many methods and seeds. Records are stored in `directory`."""

    source: Dataset
    target: Dataset
    settings: TrainingConfig
    directory: Path

    def run(self, method: MethodChoice, seed: int) -> RunRecord:
        """Trains `method` with `seed`, unless a record of that run exists."""
        settings = replace(method.apply_to(self.settings), seed=seed)
        fingerprint = self._compute_fingerprint(settings)
        path = self._get_path(method, f"seed{seed}.json")
        if path.exists():
            return _read_record(path, fingerprint)

        with stage_files(self.directory) as staging:
            training_result = train_model(self.task, settings)
            scores = (
                compute_score(snapshot.predicted, self.target.labels, self.task.classes)
                for snapshot in training_result.snapshots
            )
            record = RunRecord(
                fingerprint,
                [snapshot.step for snapshot in training_result.snapshots],
                [100 * (result.accuracy or 0) for result in scores],
                training_result.config.pairs_per_sample,
                get_versions(),
            )
            write_json(staging / path.name, asdict(record))
            if seed == 0:
                labels = self.target.labels
                network = training_result.model.network
                sample = sample_features(network, self.task, labels, set(filter(None, labels)))
                np.savez(staging / self._get_path(method, "features.npz").name, **asdict(sample))
        return record

    def load_feature_sample(self, method: MethodChoice) -> FeatureSample:
        """Reads the features that seed 0 of `method` stored. That seed must have been run."""
        with np.load(self._get_path(method, "features.npz")) as arrays:
            return FeatureSample(**arrays)

    def _get_path(self, method: MethodChoice, suffix: str) -> Path:
        return self.directory / f"{quote(str(method), safe='=')}.{suffix}"

    @cached_property
    def task(self) -> Task:
        return build_task_from_datasets(self.source, self.target.inputs, self.settings)

    @cached_property
    def data_digest(self) -> str:
        return self.source.compute_fingerprint() + self.target.compute_fingerprint()

    def _compute_fingerprint(self, settings: TrainingConfig) -> str:
        options = resolve_options(settings.method, settings.method_options)
        portable_options = replace(settings, method_options=options).get_portable_options()
        # Include the code, so that a record is not reused after a method has been edited.
        code_digests = [_compute_package_digest(), compute_custom_code_digest(settings)]
        return hashlib.sha256(
            json.dumps([self.data_digest, portable_options, code_digests]).encode()
        ).hexdigest()


def _compute_package_digest() -> str:
    """Returns the SHA-256 of every Python file in the package that can affect a result."""
    files = sorted(
        file
        for file in PACKAGE_DIRECTORY.rglob("*.py")
        if file.relative_to(PACKAGE_DIRECTORY).parts[0] != "cli"
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _read_record(path: Path, fingerprint: str) -> RunRecord:
    try:
        record = RunRecord(**json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}); delete it to run it again.") from error
    if record.fingerprint != fingerprint:
        raise InputError(
            f"{path} was run with other data, options or code; "
            "delete it, or choose another `output_directory`."
        )
    return record
