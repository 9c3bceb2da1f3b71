"""Run variants of the trainer on the cases whose names match, or with no variant print the results so far.

python -m benchmarks.encoders DATA 'half/*' default source_only --seeds 0 1 2
"""

import argparse
import json
import time
from collections import defaultdict
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.encoders.cases import Case, iter_cases
from benchmarks.encoders.variants import VARIANTS
from pda_fast.training.config import MethodChoice, TrainingConfig
from pda_fast.training.trainer import train_model


def measure_case(case: Case, variant: str, overrides: dict[str, Any], seed: int) -> dict[str, Any]:
    start_time = time.process_time()
    settings = TrainingConfig(**case.settings | VARIANTS[variant] | overrides, seed=seed)
    task, target_labels = case.build(settings)
    training_result = train_model(task, settings)
    return {
        "case": case.name,
        "variant": " ".join([variant, *(f"{name}={value}" for name, value in overrides.items())]),
        "seed": seed,
        "accuracy": round(100 * np.mean(training_result.predictions.predicted == target_labels), 2),
        "unrefined": round(100 * np.mean(training_result.unrefined_labels == target_labels), 2),
        "curve": [
            round(100 * np.mean(snapshot.predicted == target_labels))
            for snapshot in training_result.snapshots
        ],
        "processor_seconds": round(time.process_time() - start_time),
    }


def print_means(records: list[dict[str, Any]]) -> None:
    """Prints the mean accuracy over seeds, with the unrefined accuracy in parentheses."""
    runs: dict[str, dict[str, dict[int, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    for record in records:
        runs[record["variant"]][record["case"]][record["seed"]] = [record["accuracy"], record["unrefined"]]
    for variant, by_case in sorted(runs.items()):
        means = {name: np.mean(list(by_seed.values()), 0) for name, by_seed in sorted(by_case.items())}
        final_accuracy, unrefined_accuracy = np.mean(list(means.values()), 0)
        print(f"{variant}: {final_accuracy:.1f} ({unrefined_accuracy:.1f})")
        for name, (final_accuracy, unrefined_accuracy) in means.items():
            print(
                f"    {name:44} {final_accuracy:5.1f} ({unrefined_accuracy:5.1f})   "
                f"seeds {sorted(by_case[name])}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds shifts/ and office31/")
    parser.add_argument("pattern")
    parser.add_argument("variants", nargs="*", help=", ".join(VARIANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="fields of TrainingConfig")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    args = parser.parse_args()
    if not args.variants:
        records = map(json.loads, args.results.read_text().splitlines())
        print_means([record for record in records if fnmatch(record["case"], args.pattern)])
    selected_cases = [case for case in iter_cases(args.data) if fnmatch(case.name, args.pattern)]
    overrides = MethodChoice.parse("", args.set).options
    for seed, variant, case in product(args.seeds, args.variants, selected_cases):
        line = json.dumps(measure_case(case, variant, overrides, seed))
        print(line, flush=True)
        with args.results.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
