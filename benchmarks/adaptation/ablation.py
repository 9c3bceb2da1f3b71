"""Disable each component of the refinement in turn: `python -m benchmarks.adaptation.ablation DATA`."""

import json
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import typer

from benchmarks.adaptation.evaluation import compute_accuracy, draw_problem_samples
from benchmarks.adaptation.result_tables import RESULTS_DIRECTORY, format_tables
from benchmarks.adaptation.suite import PARTS
from pda_fast.refinement.config import RefinementConfig
from pda_fast.refinement.fit import fit_refinement

ABLATIONS: dict[str, dict[str, Any]] = {
    "Nothing": {},
    "Three of the transforms": {"transforms": ("network",)},
    "Trees": {"num_trees": 0},
    "The shift gate": {"full_shift_excess": 0.0},
    "Prototypes": {"prototype_weight": 0.0},
    "The class prior": {"prior_knee": 0.0},
    "Whitening": {"ridge": 1e6},
}


def main(data: Path) -> None:
    records = []
    for problem in chain(PARTS["shifts"](data), PARTS["untidy"](data), PARTS["unshifted"](data)):
        samples, labels = draw_problem_samples(problem)
        accuracy = {}
        for name, config_overrides in ABLATIONS.items():
            config = replace(RefinementConfig(), **config_overrides)
            result = fit_refinement(samples.source, samples.target, None, samples.logits.shape[1], config)
            accuracy[name] = compute_accuracy(result.probs.argmax(1).numpy(), labels)
        records.append({"family": problem.family, "name": problem.name, "accuracy": accuracy})
    lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    (RESULTS_DIRECTORY / "ablation.jsonl").write_text("".join(lines), "utf-8")
    print(format_tables(RESULTS_DIRECTORY)["ablation"])


if __name__ == "__main__":
    typer.run(main)
