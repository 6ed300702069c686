"""What all commands that read graphs have in common: inputs, `--from`, `--run` and the output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

import click
from click.core import ParameterSource

from dotgrad.api.files import read_all
from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.cli.options import MODEL, PATH, PICTURE_FORMATS, choice, flag, output_options
from dotgrad.cli.output import Output
from dotgrad.model.graph import Graph
from dotgrad.producer.launch.target import Target
from dotgrad.readers import FORMATS

IN = click.Argument(["source"], metavar="IN", type=PATH)

_READERS = [each.name for each in FORMATS]
_FROM = choice(
    "--from input_format",
    _READERS,
    f"The format of the input, if it is not detected correctly: {', '.join(_READERS)}.",
    metavar="NAME",
)
_RUN = flag(
    "--run",
    "Accept a model as input, such as model.py, model.py@main or hf:NAME. This runs its code. "
    "The options of `dotgrad export`, such as --arg and --input, then work here too.",
)
# An option and value that show a measurement, and the options of `export` that record it.
_IMPLIED = {
    ("only", "values"): ("values", "evaluate"),
    ("by", "time"): ("time",),
    ("color_by", "time"): ("time",),
    ("color_by", "grad"): ("grads",),
}


def reading_command(
    *own: click.Parameter, default: str, formats: Sequence[str] = PICTURE_FORMATS
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command of a function, which is given `input_format`, `output` and its `own` options.

    Each of its arguments is a path, or else the graph that `--run` has exported.

    Args:
        default: The output format, unless `-f` or the file's name gives one.
    """
    arguments = [str(one.name) for one in own if isinstance(one, click.Argument)]
    only_for_run = [copy(one) for one in MODEL if one.name not in {each.name for each in own}]
    for option in only_for_run:
        option.hidden = True
    params = [*own, _FROM, _RUN, *output_options(formats), *only_for_run]

    def decorate(function: Callable[..., None]) -> click.Command:
        def callback(run: bool, **options: Any) -> None:
            ctx = click.get_current_context()
            for option in only_for_run:
                del options[name := str(option.name)]
                if not run and ctx.get_parameter_source(name) != ParameterSource.DEFAULT:
                    raise click.UsageError(f"{option.opts[0]} needs --run")
            paths = {name: options[name] for name in arguments if options[name] is not None}
            models = {name: path for name, path in paths.items() if Target.parse(path).is_code}
            targets = [Target.parse(path) for path in models.values()]
            words = [*(one.place for one in targets), *ctx.params["args"]]
            output = Output(options, default, paths.values(), words)
            if models and run:
                options |= zip(models, _exported(targets, ctx), strict=True)
            elif not options["input_format"]:
                for path in models.values():
                    _require_fx_code(path, ctx)
            function(output=output, **options)

        name, help = function.__name__, function.__doc__
        return click.Command(name, callback=callback, params=params, help=help)

    return decorate


def _exported(targets: list[Target], ctx: click.Context) -> list[Graph]:
    from dotgrad.cli.running import exported

    options = {str(one.name): ctx.params[str(one.name)] for one in MODEL}
    for (name, value), implied in _IMPLIED.items():
        if ctx.params.get(name) == value:
            options |= dict.fromkeys(implied, True)
    return exported(targets, **options)


def _require_fx_code(path: str, ctx: click.Context) -> None:
    """Without `--run`, a Python file can be read only if it is a graph that torch.fx wrote."""
    log.disabled = True
    try:
        with suppress(DotgradError):
            if read_all(path)[0].reader == "fx":
                return
    finally:
        log.disabled = False
    from dotgrad.cli.running import command_text

    name, *words = ctx.meta["words"]
    command = command_text([name, "--run", *words])
    raise DotgradError(f"to run this model, add --run: {command}", file=path)
