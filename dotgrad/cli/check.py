"""The command `check`. It is apart from the others, since its options import all the rules."""

from __future__ import annotations

import sys
from typing import Any

import dotgrad
from dotgrad.api.files import GraphSource
from dotgrad.cli.options import JUDGING, STYLE, option
from dotgrad.cli.output import Output
from dotgrad.cli.reading import IN, reading_command
from dotgrad.transforms.check.checked_graph import EXPLODING, VANISHING


@reading_command(
    IN,
    *JUDGING,
    option(
        "--vanishing",
        "X",
        f"Warn if a gradient's RMS is below X times that at the output (default: {VANISHING:g}).",
        type=float,
        default=VANISHING,
    ),
    option(
        "--exploding",
        "X",
        f"Warn if a gradient's RMS is above X times that at the output (default: {EXPLODING:g}).",
        type=float,
        default=EXPLODING,
    ),
    *STYLE,
    default="text",
)
def check(source: GraphSource, input_format: str | None, output: Output, **options: Any) -> None:
    """Find gradients that are missing, vanish or explode.

    Every graph in the file is checked. If the file lacks the data that a rule needs, the rule is
    listed as not run. The exit status is 1 if there is a warning or an error.

    \b
    Examples:
      dotgrad check --run model.py --grads
      dotgrad check model.dot --color-by grad -o findings.svg
      dotgrad check hooks.log --ignore legacy-hook
    """
    fail_on = options.pop("fail_on")
    result = dotgrad.check(dotgrad.read_all(source, format=input_format), **options)
    output.write(result)
    sys.exit(int(result.fails(fail_on)))
