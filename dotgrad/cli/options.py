"""Options that several commands share, so that they are spelled alike."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from dotgrad.api.files import render, split_number, write
from dotgrad.base.errors import DotgradError
from dotgrad.cli import debug_option
from dotgrad.cli.console import allows_color, stop_progress
from dotgrad.model.findings import WORST_FIRST
from dotgrad.model.measures import MEASURES
from dotgrad.readers import FORMATS
from dotgrad.writers import OUTPUT_FORMATS, Result, format_of
from dotgrad.writers.files import refuse_overwriting, write_standard_output
from dotgrad.writers.style import CHOICES

Command = TypeVar("Command", bound=Callable[..., Any])

_DRAWN_FORMATS = tuple(name for name in OUTPUT_FORMATS if name not in ("csv", "latex"))
INPUT = click.Path(allow_dash=True, readable=False)


def _combined(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


from_option = click.option(
    "--from",
    "input_format",
    type=click.Choice([candidate.name for candidate in FORMATS]),
    metavar="NAME",
    help="Input format, instead of detecting it: "
    + ", ".join(candidate.name for candidate in FORMATS)
    + ".",
)


level_option = click.option(
    "--level",
    type=click.Choice(["layer", "op"]),
    default="layer",
    help="Draw a box for each layer (default), or for each op.",
)


# Pass their values on with `controls_in`.
control_options = _combined(
    click.option("--focus", metavar="GLOB", help="Draw only this module, opened."),
    click.option(
        "--close",
        multiple=True,
        metavar="GLOB",
        help="Draw these modules as one box, with no panel.",
    ),
    click.option(
        "--hide", multiple=True, metavar="GLOB", help="Leave out these layer types or modules."
    ),
    click.option(
        "--rename", multiple=True, metavar="OLD=NEW", help="Rename a class, layer type or module."
    ),
    click.option(
        "--dim", multiple=True, metavar="NAME=SIZE", help="Name a size in shapes, as in B=2."
    ),
    click.option("--legend/--no-legend", default=True, help="Draw the legend (default), or not."),
)


def controls_in(options: dict[str, Any]) -> dict[str, Any]:
    """Take the values of `control_options` out of a command's."""
    return {
        name: options.pop(name) for name in ("focus", "close", "hide", "rename", "dim", "legend")
    }


judging_options = _combined(
    click.option(
        "--fail-on",
        type=click.Choice(WORST_FIRST[::-1]),
        default="warning",
        help="The least severity that exits with 1 (default: warning).",
    ),
    click.option(
        "--ignore",
        multiple=True,
        metavar="RULE[:GLOB]",
        help="Leave out a rule, or its findings in some modules ('unused:aux*'). May be repeated.",
    ),
)


def output_options(formats: Sequence[str] = _DRAWN_FORMATS) -> Callable[[Command], Command]:
    """`-o`, `-f` and `--debug`. Pass their values on to `deliver`."""
    return _combined(
        click.option(
            "-o",
            "--output",
            type=click.Path(allow_dash=True, readable=False),
            metavar="OUT",
            help="Write to this file; its extension picks the format.",
        ),
        click.option("-f", "--format", type=click.Choice(formats), help="Output format."),
        debug_option,
    )


def style_options() -> Callable[[Command], Command]:
    """How a picture looks. Pass their values on to `deliver`."""
    return _combined(
        click.option(
            "--theme",
            type=click.Choice(CHOICES["theme"]),
            default="light",
            help="Colours for a light or a dark page.",
        ),
        click.option(
            "--rankdir",
            type=click.Choice(CHOICES["rankdir"], case_sensitive=False),
            default="TB",
            help="Direction of data flow (default: top to bottom).",
        ),
        click.option(
            "--color-by",
            type=click.Choice(CHOICES["color_by"]),
            default="op",
            help=f"Colour by op family, {', '.join(each.noun for each in MEASURES.values())}.",
        ),
    )


def deliver(
    result: Result,
    *,
    default: str,
    inputs: Sequence[str] = (),
    output: str | None = None,
    format: str | None = None,
    **style: Any,
) -> None:
    """Write a command's result to `-o` or to standard output. `inputs` are never overwritten."""
    output = "-" if output is None else output
    refuse_overwriting(output, [split_number(source)[0] for source in inputs])
    format = format or (default if output == "-" else format_of(output, default))
    if format == "html":
        from dotgrad.api.reporting import titled

        result = titled(result, inputs)
    if output != "-":
        write(result, output, format=format, **style)
        return
    if format in ("png", "pdf") and sys.stdout is not None and sys.stdout.isatty():
        raise DotgradError(f"{format} is binary; write it to a file with -o OUT.{format}")
    data = render(result, format, color=allows_color(sys.stdout), **style)
    stop_progress()
    write_standard_output(data)
