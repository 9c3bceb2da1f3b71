"""The `pda-fast` command."""

from pda_fast.cli.app import main

__all__ = ["main"]
