"""Time and peak memory of the command as the target grows: `python -m benchmarks.adaptation.scaling`."""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

CLASS_COUNT = 300
TARGET_CLASS_COUNT = 100
COLUMNS = 64
SOURCE_ROWS = 6000
TARGET_ROWS = (1000, 10_000, 100_000)


def write_rows(path: Path, labels: np.ndarray, shift: float) -> None:
    means = np.random.default_rng(0).standard_normal((CLASS_COUNT, COLUMNS), np.float32)
    noise = np.random.default_rng(len(labels)).standard_normal((len(labels), COLUMNS), np.float32)
    np.savez(path, features=means[labels] + noise + shift, labels=labels)


def main() -> None:
    with TemporaryDirectory() as directory:
        source = Path(directory, "source.npz")
        target = Path(directory, "target.npz")
        write_rows(source, np.arange(SOURCE_ROWS) % CLASS_COUNT, 0)
        for row_count in TARGET_ROWS:
            write_rows(target, np.arange(row_count) % TARGET_CLASS_COUNT, 0.5)
            train_arguments = [
                "train",
                f"--source={source}",
                f"--target={target}",
                f"--out={directory}/{row_count}",
            ]
            start_time = time.perf_counter()
            process_id = os.posix_spawn(
                sys.executable, [sys.executable, "-m", "pda_fast", *train_arguments], os.environ
            )
            _, wait_status, usage = os.wait4(process_id, 0)
            if wait_status:
                sys.exit(f"pda-fast train failed on {row_count} rows, with the wait status {wait_status}.")
            seconds = time.perf_counter() - start_time
            peak_gib = usage.ru_maxrss / 2**20
            print(
                f"{row_count:,} rows: {seconds:.1f} s, {usage.ru_utime:.1f} s of CPU time, "
                f"{peak_gib:.2f} GiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
