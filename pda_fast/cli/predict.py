"""`pda-fast predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pda_fast.cli.options import (
    AllClasses,
    BackbonePrecision,
    CustomEncoder,
    Device,
    FeatureColumns,
    Header,
    IdColumn,
    IgnoredColumns,
    LabelColumn,
    Overwrite,
    Root,
    RunDirectory,
    SkipBroken,
    Workers,
    build_dataclass,
    build_read_options,
    check_output_file,
)
from pda_fast.storage.atomic_write import print_csv, stage_files, write_csv
from pda_fast.training.config import TrainingConfig


def predict(
    context: typer.Context,
    run: RunDirectory,
    data: Annotated[
        Path, Argument(metavar="INPUT", help="The items to label, in any form that train reads.")
    ],
    out: Annotated[Path | None, Option(help="The CSV file to write. Default: standard output.")] = None,
    all_classes: AllClasses = False,
    backbone: CustomEncoder = None,
    reject_below: Annotated[
        float, Option(min=0, max=1, help="Leave the label blank where the confidence is lower.")
    ] = 0.0,
    label_column: LabelColumn = None,
    id_column: IdColumn = None,
    feature_columns: FeatureColumns = None,
    ignored_columns: IgnoredColumns = None,
    header: Header = None,
    root: Root = None,
    skip_broken: SkipBroken = False,
    device: Device = None,
    precision: BackbonePrecision = TrainingConfig.precision,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Label new items with a trained model."""
    if out:
        check_output_file(out, overwrite)

    from pda_fast.inference import predict as inference

    rows = inference.predict(
        run,
        data,
        build_dataclass(inference.PredictOptions, context, reading=build_read_options(context, root)),
    )
    if out is None:
        print_csv(sys.stdout, rows)
        return
    with stage_files(out.parent) as staging:
        write_csv(staging / out.name, rows)
