"""The `pda-fast` command. Subcommands import lazily, so that `--help` does not import torch."""

import atexit
import gc
import logging
import sys

import typer

from pda_fast.cli.demo import demo
from pda_fast.cli.export import export
from pda_fast.cli.flags import FlagFormatter, format_flags
from pda_fast.cli.predict import predict
from pda_fast.cli.reproduce import reproduce
from pda_fast.cli.train import train
from pda_fast.exceptions import OUT_OF_MEMORY, InputError, Interrupted, is_out_of_memory

app = typer.Typer(
    help="Label a target set that looks unlike the source and holds only some of its classes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train, predict, export, reproduce, demo):
    app.command()(command)


def main() -> None:
    """Runs the command, and prints an expected error as one message, with flags for parameter names."""
    # Imports create many long-lived objects. Garbage collection passes over them would take almost a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):  # The locale's encoding may be unable to encode a class name.
        stream.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    handler = logging.StreamHandler()
    handler.setFormatter(FlagFormatter())
    logger = logging.getLogger("pda_fast")
    logger.addHandler(handler)
    try:
        app(prog_name="pda-fast")
    except Interrupted as interruption:
        typer.echo(format_flags(interruption), err=True)
        sys.exit(130)
    except Exception as error:
        if is_out_of_memory(error):
            typer.echo(f"Error: {format_flags(OUT_OF_MEMORY)}", err=True)
        elif isinstance(error, InputError | OSError):
            typer.echo(f"Error: {format_flags(error)}", err=True)
        else:
            raise
        sys.exit(1)
    finally:
        logger.removeHandler(handler)
