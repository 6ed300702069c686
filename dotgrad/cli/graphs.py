"""The commands that draw, convert, compare and summarise graphs.

The names of their options are those of the functions of the API.
"""

from __future__ import annotations

import sys
from typing import Any, get_args

import click

import dotgrad
from dotgrad.api.files import GraphSource, read_pair
from dotgrad.cli.options import PATH, POSITIVE, STYLE, choice, flag, option
from dotgrad.cli.output import Output
from dotgrad.cli.reading import IN, reading_command
from dotgrad.model.ranking import RankBy, RankPer

_LEVEL = choice(
    "--level", ["layer", "op"], "Draw a box for each layer (default) or each op.", default="layer"
)
_TIDYING = [
    option("--focus", "GLOB", "Draw only this module, and what is inside it."),
    option("--close", "GLOB", "Draw these modules as boxes, not their insides.", multiple=True),
    option("--hide", "GLOB", "Leave out these modules or types of layer.", multiple=True),
    option("--rename", "OLD=NEW", "Rename a class, module or type of layer.", multiple=True),
    option("--dim", "NAME=SIZE", "Show a size in shapes as a name, as in B=2.", multiple=True),
    flag("--legend/--no-legend", "Draw the legend (default), or leave it out.", default=True),
]


@reading_command(
    IN,
    option(
        "--depth",
        "N",
        "Show the insides of blocks N levels deep. With 0, every block is one box.",
        type=click.IntRange(min=0),
    ),
    option(
        "--open",
        "GLOB",
        "Draw these blocks in full, where they are used. Give a module ('layer3.*'), "
        "or a block's letter and index (B.2).",
        multiple=True,
    ),
    choice(
        "--params",
        ["inline", "module", "nodes"],
        "Draw parameters inside their op (default), in one box for each module, or one by one.",
        default="inline",
    ),
    *_TIDYING,
    _LEVEL,
    *STYLE,
    default="dot",
)
def collapse(source: GraphSource, input_format: str | None, output: Output, **options: Any) -> None:
    """Draw a model, with each repeated block shown once.

    \b
    Examples:
      dotgrad collapse --run model.py -o model.svg
      dotgrad collapse resnet.dot --open 'layer3.*' -o layer3.png
      dotgrad collapse llama.json --focus self_attn --dim B=2 -o attention.pdf
      dotgrad collapse resnet.dot -f text
    """
    output.write(dotgrad.collapse(dotgrad.read(source, format=input_format), **options))


@reading_command(
    IN,
    option(
        "--depth",
        "N",
        "Show N levels of modules (default: as many as fit on a page; in JSON, all).",
        type=POSITIVE,
    ),
    flag("--collapse", "Also show each repeated block only once."),
    _LEVEL,
    *STYLE,
    default="dot",
)
def group(source: GraphSource, input_format: str | None, output: Output, **options: Any) -> None:
    """Group parameters by module, and count them.

    \b
    Examples:
      dotgrad group resnet.dot --depth 1 -f text
      dotgrad group resnet.dot --collapse -o resnet.svg
    """
    output.write(dotgrad.group(dotgrad.read(source, format=input_format), **options))


@reading_command(IN, *STYLE, default="dot")
def convert(source: GraphSource, input_format: str | None, output: Output) -> None:
    """Write the whole graph in another format or style.

    DOT and JSON from this command lose nothing: reading them gives the same graph.

    \b
    Examples:
      dotgrad convert resnet.dot -o resnet.json
      dotgrad convert listing.txt -o recovered.dot
    """
    output.write(dotgrad.read(source, format=input_format))


@reading_command(IN, default="text", formats=["text", "json"])
def info(source: GraphSource, input_format: str | None, output: Output) -> None:
    """Summarise the graphs in a file.

    If there are several, they are listed in a table. Add #2 to the name to see the second.

    \b
    Examples:
      dotgrad info resnet.dot
      dotgrad info jit.log#2 -f json
    """
    output.write(dotgrad.info(dotgrad.read_all(source, format=input_format)))


@reading_command(
    click.Argument(["before"], type=PATH),
    click.Argument(["after"], type=PATH),
    choice(
        "--ignore",
        ["shapes", "names", "values", "constants"],
        "Do not count changes of this kind. Can be repeated.",
        multiple=True,
    ),
    choice("--only", ["values"], "Compare only the numbers. With --run, implies --values --eval."),
    flag("--strict", "Also report the same computation written in another way."),
    flag("--grads", "Also report gradients that became 10 times larger or smaller."),
    option(
        "--tolerance",
        "X",
        "The relative difference up to which values agree (default: depends on the dtype).",
        type=float,
    ),
    *STYLE,
    default="text",
)
def diff(
    before: GraphSource, after: GraphSource, input_format: str | None, output: Output, **kinds: Any
) -> None:
    """Show what changed between two models or graphs.

    The exit status is 1 if anything changed. Node ids, devices and torch versions do not count.
    If both files were made with --values, it also shows where their numbers first differ.

    \b
    Examples:
      dotgrad diff before.dot after.dot
      dotgrad diff before.dot after.dot -o changes.svg
      dotgrad diff --run model.py@main model.py
      dotgrad diff --run --only values reference.py port.py
    """
    result = dotgrad.diff(*read_pair(before, after, input_format), **kinds)
    output.write(result)
    sys.exit(0 if result.equal else 1)


@reading_command(
    IN,
    choice(
        "--by",
        get_args(RankBy),
        "Rank by the memory saved for the backward pass (default), time, parameters or FLOPs.",
        default="saved",
    ),
    choice(
        "--per",
        get_args(RankPer),
        "What one row stands for (default: a layer, together with its repeats).",
        default="layer",
    ),
    option("-n", "N", "Show N rows (default: 20; in JSON and CSV, all).", type=POSITIVE),
    option(
        "--depth",
        "N",
        "Show one row for each module that is N levels deep, with all that is inside it.",
        type=POSITIVE,
    ),
    default="text",
    formats=["text", "json", "markdown", "csv", "latex"],
)
def top(source: GraphSource, input_format: str | None, output: Output, **options: Any) -> None:
    """Rank layers by memory, time, parameters or FLOPs.

    \b
    Examples:
      dotgrad top --run model.py
      dotgrad top model.json --by time --per line -n 10
      dotgrad top model.json --by flops --depth 1 -o table.tex
    """
    output.write(dotgrad.top(dotgrad.read(source, format=input_format), **options))


@reading_command(
    IN,
    click.Argument(["after"], type=PATH, required=False),
    option("--title", "TEXT", "The heading of the page (default: the name of the file)."),
    flag("--fragment", "Write HTML to paste into another page, not a whole page."),
    option(
        "--templates",
        "DIR",
        "Use the templates in this folder in place of the built-in ones of the same name.",
        type=click.Path(exists=True, file_okay=False),
    ),
    *_TIDYING,
    _LEVEL,
    *STYLE,
    default="html",
    formats=["html", "svg", "png", "pdf"],
)
def report(source: GraphSource, input_format: str | None, output: Output, **options: Any) -> None:
    """Write an interactive HTML page that needs no other files.

    With two inputs, the page shows what changed between them.

    \b
    Examples:
      dotgrad report model.dot -o report.html
      dotgrad report before.dot after.dot -o changes.html
      dotgrad report model.dot --fragment -o piece.html
    """
    from dotgrad.writers.html.templates import overriding_files

    output.inputs += overriding_files(output.style["templates"])
    output.write(dotgrad.report(source, format=input_format, **options))
