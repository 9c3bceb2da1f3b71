"""`pda-fast export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from pda_fast.cli.options import AllClasses, CustomEncoder, Overwrite, RunDirectory, check_output_file
from pda_fast.storage.output_directory import ONNX_FILE


def export(
    run: RunDirectory,
    out: Annotated[Path | None, Option(help="The file to write. Default: model.onnx in DIR.")] = None,
    all_classes: AllClasses = False,
    backbone: CustomEncoder = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a trained model as ONNX."""
    out = out or run / ONNX_FILE
    check_output_file(out, overwrite)

    from pda_fast.inference.export import export_onnx

    export_onnx(run, out, all_classes, backbone)
    typer.echo(f"Wrote {out}")
