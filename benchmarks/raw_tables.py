"""Measures the table readers: `python -m benchmarks.raw_tables accuracy SHIFTS_DIRECTORY`, or `... speed`.

`accuracy` trains the default on each raw .csv.gz table, and on the imputed and one-hot .npz beside it.
"""

import argparse
import logging
import tempfile
import time
import warnings
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from pda_fast import PartialAdapter
from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.run_data import RunPaths, read_run_data

SITES = ("ap", "bohol", "dar", "mexico", "pemba", "up")
PAIRS = [
    ("nsl_kdd", ["train"], "test"),
    *(
        ("phmrc_child", [site for site in SITES if site != target], target)
        for target in ("dar", "bohol", "pemba", "mexico")
    ),
]
CLASS_FRACTIONS = (1, 0.5, 0.25)
MAX_TARGET_ROWS = 800
REPEATS = 3


def measure_accuracy(directory: Path, sources: list[str], target: str, suffix: str) -> list[float]:
    """Returns the accuracy in percent for each of `CLASS_FRACTIONS`. Both formats get the same rows."""
    paths = RunPaths([directory / f"{name}{suffix}" for name in sources], directory / f"{target}{suffix}")
    data = read_run_data(paths, ReadOptions())
    labels = np.array(data.get_target_labels())
    shared_classes = sorted(set(labels) & set(data.classes))
    rng = np.random.default_rng(zlib.crc32(target.encode()))
    accuracies = []
    for fraction in CLASS_FRACTIONS:
        classes = rng.choice(shared_classes, max(2, round(fraction * len(shared_classes))), replace=False)
        rows = rng.permutation(np.flatnonzero(np.isin(labels, classes)))[:MAX_TARGET_ROWS]
        features = data.target.inputs.features[rows]
        adapter = PartialAdapter().fit(data.source.inputs.features, data.source.labels, features)
        accuracies.append(100 * adapter.score(features, labels[rows]))
    return accuracies


def report_accuracy(shifts_directory: Path) -> None:
    for family, sources, target in PAIRS:
        for suffix in (".csv.gz", ".npz"):
            accuracies = measure_accuracy(shifts_directory / family, sources, target, suffix)
            print(
                family, target, suffix, np.round(accuracies, 1), f"mean {np.mean(accuracies):.1f}", flush=True
            )


def write_tables(directory: Path) -> list[Path]:
    """Writes one table of 100,000 × 50 in several formats, and a wide one of 1,000 × 5,000."""
    rng = np.random.default_rng(0)

    def make_frame(row_count: int, column_count: int) -> pd.DataFrame:
        frame = pd.DataFrame(rng.normal(size=(row_count, column_count)).round(5)).add_prefix("x")
        return frame.assign(label=rng.choice(list("abcde"), row_count))

    frame = make_frame(100_000, 50)
    frame.to_csv(directory / "plain.csv", index=False)
    frame.to_csv(directory / "decimal_commas.csv", index=False, sep=";", decimal=",")
    frame.to_json(directory / "rows.jsonl", orient="records", lines=True)
    frame.to_parquet(directory / "columns.parquet")
    make_frame(1_000, 5_000).to_csv(directory / "wide.csv", index=False)
    return sorted(directory.iterdir())


def report_speed() -> None:
    with tempfile.TemporaryDirectory() as directory:
        for path in write_tables(Path(directory)):
            seconds = []
            for _ in range(REPEATS):
                start_time = time.process_time()
                read_dataset(path)
                seconds.append(time.process_time() - start_time)
            print(f"{path.name}: {min(seconds):.2f} s of CPU", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("accuracy").add_argument("shifts_directory", type=Path)
    commands.add_parser("speed")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", UserWarning)
    if arguments.command == "accuracy":
        report_accuracy(arguments.shifts_directory)
    else:
        report_speed()


if __name__ == "__main__":
    main()
