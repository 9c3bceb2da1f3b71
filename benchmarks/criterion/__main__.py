"""Runs variants of the criterion on the tasks whose names match. With no variant, rewrites the docs' tables.

python -m benchmarks.criterion DATA 'tuning/*' cross_entropy default --seeds 0 1 2
"""

import argparse
import json
import warnings
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.criterion.loops import LOOPS, train_and_predict
from benchmarks.criterion.tables import write_tables
from benchmarks.criterion.tasks import Task, get_task_builders

VARIANTS: dict[str, dict[str, Any] | None] = {
    "cross_entropy": None,
    "no_adversary": {"adversary_weight": 0.0, "class_wise_fraction": 0.0},
    "one_discriminator": {"class_wise_fraction": 0.0},
    "class_wise_only": {"class_wise_fraction": 1.0},
    "default": {},
}


def measure_run(task: Task, loop: str, options: dict[str, Any] | None, seed: int) -> dict[str, Any]:
    """Returns the accuracy in percent, and for the criterion its shared classes' F1 and whether it warned."""
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        predicted, criterion = train_and_predict(task, loop, options, seed)
    scores: dict[str, Any] = {
        "accuracy": round(100 * (predicted == task.target_labels).double().mean().item(), 2)
    }
    if criterion is not None:
        actual = set(criterion.shared_classes)
        expected = set(task.target_labels.tolist())
        scores["shared_f1"] = round(200 * len(actual & expected) / (len(actual) + len(expected)), 1)
        scores["warned"] = any("collapsed" in str(warning.message) for warning in caught_warnings)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds shifts/ and features/")
    parser.add_argument("pattern", nargs="?", default="*")
    parser.add_argument("variants", nargs="*", help=", ".join(VARIANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    args = parser.parse_args()
    if not args.variants:
        write_tables([json.loads(line) for line in args.results.read_text().splitlines()])
        return
    builders = get_task_builders(args.data)
    for name, seed in product([name for name in builders if fnmatch(name, args.pattern)], args.seeds):
        task = builders[name](seed)
        for variant, loop in product(args.variants, args.loops):
            record = {"task": name, "variant": variant, "loop": loop, "seed": seed}
            line = json.dumps(record | measure_run(task, loop, VARIANTS[variant], seed))
            print(line, flush=True)
            with args.results.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()
