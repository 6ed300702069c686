"""The options that several commands share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
from click import Choice, Option

from dotgrad.cli.console import DEBUG
from dotgrad.model.findings import WORST_FIRST
from dotgrad.model.measures import MEASURES
from dotgrad.writers import OUTPUT_FORMATS
from dotgrad.writers.style import CHOICES

PATH = click.Path(allow_dash=True, readable=False)
POSITIVE = click.IntRange(min=1)
PICTURE_FORMATS = tuple(name for name in OUTPUT_FORMATS if name not in ("csv", "latex"))


def option(names: str, metavar: str | None, help: str, **settings: Any) -> Option:
    """An option that takes a value. `names` may end in the name of its Python parameter."""
    return Option(names.split(), metavar=metavar, help=help, **settings)


def choice(names: str, choices: Sequence[str], help: str, **settings: Any) -> Option:
    return Option(names.split(), type=Choice(choices), help=help, **settings)


def flag(names: str, help: str, **settings: Any) -> Option:
    return Option(names.split(), is_flag=True, help=help, **settings)


def output_options(formats: Sequence[str] = PICTURE_FORMATS) -> list[Option]:
    return [
        option("-o --output", "OUT", "Write to this file. Its ending picks the format.", type=PATH),
        choice("-f --format", formats, "The format to write, whatever the file is called."),
        DEBUG,
    ]


STYLE = [
    choice("--theme", CHOICES["theme"], "Colours for a light or a dark page.", default="light"),
    option(
        "--rankdir",
        None,
        "The direction in which data flows (default: TB, top to bottom).",
        type=Choice(CHOICES["rankdir"], case_sensitive=False),
        default="TB",
    ),
    choice(
        "--color-by",
        CHOICES["color_by"],
        "What the colour of a box shows: the kind of op (default), "
        f"{', '.join(each.noun for each in MEASURES.values())}.",
        default="op",
    ),
]

MEASURING = [
    flag("--grads", "Also measure the gradient at every op, for `dotgrad check`."),
    flag(
        "--values",
        "Also store a small summary of every tensor, "
        "so that `dotgrad diff` can find where the numbers of two runs first differ.",
    ),
    flag("--time", "Also time every op, forward and backward, for `dotgrad top --by time`."),
]

# How to build and run a model. The names are the fields of `Request`.
MODEL = [
    option(
        "--arg args",
        "VALUE",
        "An argument for the model's class or function, such as depth=7, config.depth=7 or "
        "config=@FILE. Can be repeated.",
        multiple=True,
    ),
    option(
        "--input inputs",
        "SPEC",
        "An input for forward(), such as 1,3,224,224, ids=2,16:int64 or mask=none. "
        "Can be repeated.",
        multiple=True,
    ),
    option("--device", "D", "cpu, cuda[:N], mps, meta or auto (default: cpu, or meta if large)."),
    option(
        "--order",
        "1|2",
        "With 2, also record the ops of the backward pass, as a gradient penalty uses them.",
        type=click.IntRange(1, 2),
        default=1,
    ),
    flag("--eval evaluate", "Call model.eval() before running the model."),
    option(
        "--loss",
        "EXPR",
        "End the graph in this loss: the name of a function in the model's file, "
        "or an expression such as 'output.mean()'.",
    ),
    *MEASURING,
]

JUDGING = [
    choice(
        "--fail-on",
        WORST_FIRST[::-1],
        "Exit with status 1 if a finding is at least this severe (default: warning).",
        default="warning",
    ),
    option(
        "--ignore",
        "RULE[:GLOB]",
        "Ignore a rule, everywhere or in some modules ('unused:aux*'). Can be repeated.",
        multiple=True,
    ),
]
