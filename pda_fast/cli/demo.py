"""`pda-fast demo`."""

import warnings

import typer

# The last two runs differ only in whether the discriminators' gradient reaches the encoder.
DEMO_RUNS = {
    "Trained on the source alone": ("source_only", {}),
    "Adapted, adversary off": ("san_no_entropy", {"adversary_weight": 0.0}),
    "Adapted, 100 discriminators": ("san_no_entropy", {}),
}


def demo() -> None:
    """Show the adversary at work on handwritten numbers. Needs no data and no network."""
    from pda_fast.cli.demo_data import TARGET_NUMBERS, build_demo_domains
    from pda_fast.estimator import PartialAdapter

    source, target = build_demo_domains()
    typer.echo("Source: handwritten numbers 00 to 99, labelled.")
    typer.echo(f"Target: {', '.join(map(str, TARGET_NUMBERS))} on ruled paper. Training is not told which.")
    for title, (method, options) in DEMO_RUNS.items():
        with warnings.catch_warnings(
            action="ignore", category=UserWarning
        ):  # The printed accuracies make the warnings redundant.
            adapter = PartialAdapter(method, method_options=options).fit(*source, target.images)
        typer.echo(f"{title}: {adapter.score(*target):.1%} correct")
    typer.echo(f"Classes found: {', '.join(map(str, adapter.shared_classes_))}")
