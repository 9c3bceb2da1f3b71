"""Run the benchmark, and write its tables into docs/: `python -m benchmarks.adaptation DATA`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from benchmarks.adaptation.baselines import SKADA_METHODS
from benchmarks.adaptation.evaluation import CLASSIFIERS, evaluate_problem
from benchmarks.adaptation.result_tables import PAGE, RESULTS_DIRECTORY, format_tables, read_records
from benchmarks.adaptation.suite import PARTS
from benchmarks.doc_tables import write_sections

OPTIONAL_PARTS = ("tables", "tables_unshifted", "tuning")
PARTS_WITHOUT_BASELINES = ("unknown", "photographs", "stress")


def main(
    data: Annotated[Path, Argument(help="The directory that docs/default-results.md describes.")],
    output_directory: Annotated[
        Path, Option("--out", help="Problems that have a record here are skipped.")
    ] = RESULTS_DIRECTORY,
    parts: Annotated[
        list[str] | None, Option("--part", help=f"Repeatable. Default: all but {', '.join(OPTIONAL_PARTS)}.")
    ] = None,
    families: Annotated[list[str] | None, Option("--family", help="Repeatable. Default: all.")] = None,
) -> None:
    if unknown_parts := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"--part is {', '.join(unknown_parts)}; use one of {', '.join(PARTS)}.")
    output_directory.mkdir(parents=True, exist_ok=True)
    for part in parts or [part for part in PARTS if part not in OPTIONAL_PARTS]:
        path = output_directory / f"{part}.jsonl"
        completed_problems = {(record["family"], record["name"]) for record in read_records(path)}
        baselines = [] if part in PARTS_WITHOUT_BASELINES else list(CLASSIFIERS)
        if part == "shifts":
            baselines += SKADA_METHODS
        for problem in PARTS[part](data):
            if (families and problem.family not in families) or (
                problem.family,
                problem.name,
            ) in completed_problems:
                continue
            record = evaluate_problem(
                problem, baselines, with_annotations=part in ("shifts", "untidy", "tables")
            )
            with path.open("a", encoding="utf-8") as file:
                print(json.dumps(record, separators=(",", ":")), file=file)
            typer.echo(f"{part} {problem.family} {problem.name}: {record['accuracy']}", err=True)
    tables = format_tables(output_directory)
    if output_directory == RESULTS_DIRECTORY:
        write_sections(tables, PAGE)
    else:
        typer.echo("\n\n".join(tables.values()))


if __name__ == "__main__":
    typer.run(main)
