"""The command line. Each command is a module here that wires options to the public API."""

from __future__ import annotations

import gc
import sys
from importlib import import_module
from typing import Any

import click

from dotgrad import __version__
from dotgrad.base.collector import collector_paused
from dotgrad.cli.console import TROUBLE, errors_reported
from dotgrad.cli.streams import flush_or_discard, reserve_closed_streams

_COMMANDS = (
    "collapse",
    "group",
    "convert",
    "info",
    "diff",
    "check",
    "top",
    "report",
    "export",
    "record",
    "watch",
)
_RUN_USER_CODE = ("export", "record", "watch")


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        reserve_closed_streams()
        # On Windows click expands patterns, also in the arguments that are the script's.
        kwargs.setdefault("windows_expand_args", set(sys.argv[1:3]).isdisjoint(_RUN_USER_CODE))
        try:
            return super().main(*args, **kwargs)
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

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        ctx.meta["words"] = [*args]
        if args[0] not in _RUN_USER_CODE and "--run" not in args:
            ctx.with_resource(collector_paused())
        else:
            gc.enable()
        return super().resolve_command(ctx, args)


def _note_debug(ctx: click.Context, _option: click.Parameter, value: bool) -> None:
    ctx.meta["debug"] = value or ctx.meta.get("debug", False)


debug_option = click.option(
    "--debug",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_note_debug,
    help="Show the traceback of an error.",
)


@click.group("dotgrad", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dotgrad", message="%(prog)s %(version)s")
@debug_option
def main() -> None:
    """Fold, diff and debug PyTorch autograd graphs.

    \b
    Examples:
      dotgrad export model.py out.dot
      dotgrad collapse resnet.dot -o resnet.svg
      dotgrad diff before.dot after.dot

    Exit codes are those of diff(1): 0 fine, 1 differences or findings, 2 trouble.
    """
