"""`pda-fast reproduce`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pda_fast.cli.options import (
    BackbonePrecision,
    BatchSize,
    Compile,
    Device,
    Finetune,
    FinetuneBlocks,
    ImageSize,
    LearningRate,
    PairsPerSample,
    Pretrained,
    Refine,
    Steps,
    Workers,
    build_dataclass,
)
from pda_fast.training.config import PAPERS_BACKBONE, MethodChoice, TrainingConfig


def reproduce(
    context: typer.Context,
    benchmark: Annotated[str, Argument(help="office31, office-home, caltech-office or imagenet-caltech.")],
    data: Annotated[Path, Argument(help="The directory that holds the benchmark's domains.")],
    out: Annotated[
        Path, Option(help="The directory for tables and figures. Runs found there are not repeated.")
    ],
    methods: Annotated[
        list[str] | None,
        Option(
            "--method",
            help="A method, with any options: 'san entropy_weight=0.2'. May be repeated. Default: all.",
        ),
    ] = None,
    tasks: Annotated[
        list[str] | None, Option("--task", help="Such as A-W. May be repeated. Default: all.")
    ] = None,
    seeds: Annotated[int, Option(min=1, max=1000, help="How many seeds to run, counting from 0.")] = 3,
    figures: Annotated[
        bool, Option(help="Draw the figures, for the first task. They take extra runs.")
    ] = True,
    refine: Refine = None,
    backbone: Annotated[str, Option(help="A timm model name, or alexnet.")] = PAPERS_BACKBONE,
    pretrained: Pretrained = TrainingConfig.pretrained,
    finetune: Finetune = TrainingConfig.finetune,
    finetune_blocks: FinetuneBlocks = None,
    image_size: ImageSize = None,
    steps: Steps = None,
    batch_size: BatchSize = TrainingConfig.batch_size,
    learning_rate: LearningRate = TrainingConfig.learning_rate,
    pairs_per_sample: PairsPerSample = None,
    device: Device = None,
    precision: BackbonePrecision = TrainingConfig.precision,
    workers: Workers = None,
    compile: Compile = None,
) -> None:
    """Run methods × tasks × seeds on one of the papers' benchmarks, and write tables and figures."""
    choices = [
        MethodChoice.parse(name, options)
        for name, *options in (text.split() or [""] for text in methods or ())
    ]
    settings = build_dataclass(TrainingConfig, context)

    from pda_fast.reproduce.study import TABLE_FILE, Study

    Study(benchmark, data, out, settings, choices, tasks or (), seeds, figures, typer.echo).run()
    typer.echo(f"\n{(out / TABLE_FILE).read_text(encoding='utf-8')}\nWrote the results to {out}")
