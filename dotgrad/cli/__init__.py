"""The command line. Each command is a function that passes its options on to the public API."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import click

from dotgrad import __version__
from dotgrad.base.errors import TROUBLE
from dotgrad.cli.console import DEBUG, errors_reported
from dotgrad.cli.streams import flush_or_discard, reserve_closed_streams

_MODULE_OF_COMMAND = {
    **dict.fromkeys(("collapse", "group", "convert", "info", "diff", "top", "report"), "graphs"),
    "check": "check",
    **dict.fromkeys(("export", "record", "watch"), "running"),
}


class _Commands(click.Group):
    """Imports only the module of the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _MODULE_OF_COMMAND.get(cmd_name)
        return getattr(import_module(f"{__name__}.{module}"), cmd_name) if module else None

    def main(self, *args: Any, **kwargs: Any) -> Any:
        reserve_closed_streams()
        # On Windows click expands patterns, also in the arguments that are meant for user code.
        runs_code = "running" in map(_MODULE_OF_COMMAND.get, sys.argv[1:3])
        try:
            return super().main(*args, windows_expand_args=not runs_code, **kwargs)
        except OSError:  # Click could not print a usage error.
            sys.exit(TROUBLE)
        finally:
            flush_or_discard(sys.stderr)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with errors_reported(ctx):  # --help and --version do their work here.
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with errors_reported(ctx):
            return super().invoke(ctx)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        ctx.meta["words"] = [*args]  # Some messages repeat the command, with a change.
        return super().resolve_command(ctx, args)


@click.group(
    "dotgrad",
    cls=_Commands,
    params=[DEBUG],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="dotgrad", message="%(prog)s %(version)s")
def main() -> None:
    """Draw, compare and debug PyTorch models and their autograd graphs.

    \b
    Examples:
      dotgrad collapse --run model.py -o model.svg
      dotgrad diff before.dot after.dot
      dotgrad watch train.py

    The exit status is 0 if all is well, 1 for differences or findings, and 2 for an error.
    """
