"""`pda-fast train`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from pda_fast.cli.flags import format_flags
from pda_fast.cli.options import (
    BackbonePrecision,
    BatchSize,
    Compile,
    Device,
    FeatureColumns,
    Finetune,
    FinetuneBlocks,
    Header,
    IdColumn,
    IgnoredColumns,
    ImageSize,
    LabelColumn,
    LearningRate,
    Overwrite,
    PairsPerSample,
    Pretrained,
    Refine,
    Root,
    SkipBroken,
    Steps,
    Workers,
    build_dataclass,
    build_read_options,
)
from pda_fast.exceptions import InputError
from pda_fast.methods import METHODS
from pda_fast.storage.output_directory import (
    MODEL_FILE,
    PREDICTIONS_FILE,
    REPORT_FILE,
    SUMMARY_FILE,
    TO_LABEL_FILE,
)
from pda_fast.training.config import DEFAULT_BACKBONE, PAPERS_BACKBONE, MethodChoice, TrainingConfig

MAX_PRINTED_CLASSES = 40


def train(
    context: typer.Context,
    *,
    source: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH",
            help="Labelled data: class directories, a list, a table or features. May be repeated. "
            "Optional with --pretrained-head.",
        ),
    ] = None,
    target: Annotated[
        list[Path],
        Option(metavar="PATH", help="The data to label, in any of those forms or as one flat directory."),
    ],
    out: Annotated[Path, Option(help="The directory for the predictions, the summary and the model.")],
    method: Annotated[
        str, Option(help=f"{', '.join(METHODS)}, or your own as module:Class.")
    ] = TrainingConfig.method,
    option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An option of the method. May be repeated.")
    ] = None,
    refine: Refine = None,
    backbone: Annotated[
        str | None,
        Option(
            help="A timm model (also as hf-hub:NAME or local-dir:DIR), alexnet, or your own as module:Class. "
            f"Default: {DEFAULT_BACKBONE}; {PAPERS_BACKBONE} with --finetune or --pretrained-head; "
            "a small CNN for signals and images in arrays."
        ),
    ] = None,
    pretrained: Pretrained = TrainingConfig.pretrained,
    pretrained_head: Annotated[
        bool, Option("--pretrained-head", help="Keep the backbone's own classifier and its classes.")
    ] = TrainingConfig.pretrained_head,
    finetune: Finetune = TrainingConfig.finetune,
    finetune_blocks: FinetuneBlocks = None,
    image_size: ImageSize = None,
    steps: Steps = None,
    batch_size: BatchSize = TrainingConfig.batch_size,
    learning_rate: LearningRate = TrainingConfig.learning_rate,
    pairs_per_sample: PairsPerSample = None,
    seed: int = TrainingConfig.seed,
    device: Device = None,
    precision: BackbonePrecision = TrainingConfig.precision,
    workers: Workers = None,
    compile: Compile = None,
    labelled_target: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH",
            help=f"A filled-in {TO_LABEL_FILE}, or other labelled target items. May be repeated.",
        ),
    ] = None,
    label_column: LabelColumn = None,
    id_column: IdColumn = None,
    feature_columns: FeatureColumns = None,
    ignored_columns: IgnoredColumns = None,
    header: Header = None,
    root: Root = None,
    skip_broken: SkipBroken = False,
    target_root: Annotated[
        Path | None, Option(metavar="DIR", help="Where the target's listed files are. Default: --root.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, Option(min=1, metavar="STEPS", help="Default: about once a minute.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue from the checkpoint in --out, if there is one.")
    ] = False,
    overwrite: Overwrite = False,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Log the curves to tensorboard/ in --out.")
    ] = False,
) -> None:
    """Adapt from a labelled source to a target, and label the target."""
    if len(target) > 1:
        raise InputError("--target was given more than once; a run adapts to one target.")
    config = MethodChoice.parse(method, option or ()).apply_to(build_dataclass(TrainingConfig, context))

    from pda_fast.training.pipeline import RunOptions, run_training
    from pda_fast.utils.distributed import init_distributed

    with init_distributed(config.device) as group:
        options = build_dataclass(
            RunOptions,
            context,
            reading=build_read_options(context, root),
            target_annotations=labelled_target or (),
            target_root=target_root,
            group=group,
            format_message=format_flags,
        )
        summary = run_training(source or (), target[0], out, config, options)
    if summary is not None:
        _print_summary(summary, out)


def _print_summary(summary: dict[str, Any], output_directory: Path) -> None:
    descriptions = summary["class_names"]
    shared_classes = [
        f"{label} ({descriptions[label]})" if descriptions else label for label in summary["shared_classes"]
    ]
    class_list_text = ", ".join(shared_classes[:MAX_PRINTED_CLASSES]) + (
        ", ..." if len(shared_classes) > MAX_PRINTED_CLASSES else ""
    )
    typer.echo(f"Classes found ({len(shared_classes)} of {len(summary['class_weights'])}): {class_list_text}")
    if summary["accuracy"] is not None:
        typer.echo(f"Accuracy: {summary['accuracy']:.1%} on {summary['scored_rows']} labelled target rows")
    if row_count := summary["unknown_class_rows"]:
        typer.echo(f"Not scored: {row_count} target rows whose label is no source class's name")
    if item_count := summary["unknown_items"]:
        typer.echo(f"Unknown: {item_count} items seem to be of no source class")
    if trust := summary["trust"]:
        typer.echo(f"Trust: {trust['verdict']}; {REPORT_FILE} says why")
    for message in summary["warnings"].values():
        typer.echo(f"Warning: {message}", err=True)
    typer.echo(
        f"The results are in {output_directory}: {PREDICTIONS_FILE}, {REPORT_FILE}, "
        f"{SUMMARY_FILE} and {MODEL_FILE}"
    )
    if (path := output_directory / TO_LABEL_FILE).exists():
        typer.echo(f"To improve them, fill in the first labels of {path} and pass it as --labelled-target.")
