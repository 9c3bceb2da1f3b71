"""Option types that several commands share."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from pda_fast.data.file_names import decode_file_name
from pda_fast.data.readers.options import ReadOptions
from pda_fast.exceptions import InputError
from pda_fast.storage.atomic_write import check_writable
from pda_fast.utils.precision import Precision

T = TypeVar("T")

Refine = Annotated[
    bool | None, Option(help="Refine the labels after training. Default: only for the default method.")
]
Pretrained = Annotated[bool, Option(help="Download the backbone's weights, or start it from random ones.")]
Finetune = Annotated[bool, Option("--finetune", help="Train the backbone too. By default it is frozen.")]
ImageSize = Annotated[
    int | None, Option(help="Side of the crop in pixels. Default: the backbone's own; 224 for DINOv2.")
]
Steps = Annotated[int | None, Option(help="Default: 1000, or more for large data or many classes.")]
BatchSize = Annotated[int, Option(help="Rows of each domain in a step.")]
LearningRate = Annotated[float, Option(help="Of the new layers. Pretrained ones get a tenth of it.")]
PairsPerSample = Annotated[
    int | None,
    Option(help="Discriminators sampled per row; 0 is exact. Default: exact up to 100 classes, then 16."),
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
BackbonePrecision = Annotated[
    Precision, Option(help="Of the backbone. auto: 16 bits on a GPU, float32 on a CPU.")
]
Workers = Annotated[
    int | None, Option(help="Processes that decode images. Default: none on a CPU, and up to 12 for a GPU.")
]
Compile = Annotated[
    bool | None, Option(help="Compile an encoder that is trained, with torch.compile. Default: no.")
]
LabelColumn = Annotated[
    str | None,
    Option(
        parser=decode_file_name,
        metavar="COLUMN",
        help="A name, or a position from 0; -1 is last. Default: the one named label, class or category.",
    ),
]
IdColumn = Annotated[
    str | None,
    Option(parser=decode_file_name, metavar="COLUMN", help="Default: the one named id, or else row numbers."),
]
FeatureColumns = Annotated[
    list[str] | None,
    Option(
        "--feature-column",
        parser=decode_file_name,
        metavar="COLUMN",
        help="A column or array that is data, whatever it looks like. May be repeated.",
    ),
]
IgnoredColumns = Annotated[
    list[str] | None,
    Option(
        "--ignore-column",
        parser=decode_file_name,
        metavar="COLUMN",
        help="A column to leave out. May be repeated.",
    ),
]
Header = Annotated[
    bool | None, Option(help="Whether a table's first row of numbers is a header, where it could be either.")
]
Root = Annotated[
    Path | None,
    Option(metavar="DIR", help="Where listed files are. Default: the list's directory, or else its parent."),
]
SkipBroken = Annotated[
    bool, Option("--skip-broken", help="List the images that cannot be read, and continue.")
]
CustomEncoder = Annotated[
    str | None, Option(metavar="MODULE:CLASS", help="Your own encoder, if the model was trained with one.")
]
FinetuneBlocks = Annotated[
    int | None,
    Option(
        metavar="N", help="Fine-tune only the backbone's last N blocks, on the others' cached activations."
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results.")]
RunDirectory = Annotated[Path, Argument(metavar="DIR", help="The --out directory of a finished run.")]
AllClasses = Annotated[
    bool, Option("--all-classes", help="Give the classes found in the target no advantage over the others.")
]


def build_dataclass(dataclass_type: type[T], context: typer.Context, **overrides: Any) -> T:
    """Builds `dataclass_type` from `overrides`, and from the command's parameters that name its fields."""
    field_names = {field.name for field in fields(dataclass_type)}  # type: ignore[arg-type]
    values = {name: value for name, value in context.params.items() if name in field_names}
    return dataclass_type(**values | overrides)


def build_read_options(context: typer.Context, root: Path | None) -> ReadOptions:
    column_options = {name: context.params[name] or () for name in ("feature_columns", "ignored_columns")}
    return build_dataclass(ReadOptions, context, root=root, **column_options)


def check_output_file(path: Path, overwrite: bool) -> None:
    """Raises `InputError` if `path` cannot be written, or exists and `overwrite` is False."""
    check_writable(path.parent)
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a file; give --out the name of the file to write.")
    if not overwrite:
        raise InputError(f"{path} already exists; choose another --out, or pass --overwrite.")
