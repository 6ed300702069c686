"""The options of `export`, and `--run`, with which any command takes a model in place of a file."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, cast

import click
from click.core import ParameterSource

from dotgrad.api.files import read_all
from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.signals import exit_on_ctrl_c
from dotgrad.cli.measuring import check_outputs, grads_option, time_option, values_option
from dotgrad.model.graph import Graph
from dotgrad.producer.api import require_torch
from dotgrad.producer.launch.target import Target

Function = Callable[..., Any]

_RUN_HELP = (
    "Export each input that is a model, such as model.py, model.py@main or hf:NAME. "
    "This runs your code, and takes the options of `dotgrad export`."
)
_MODEL_OPTIONS = (
    click.option(
        "--input",
        "specs",
        multiple=True,
        metavar="SPEC",
        help="An input, as [name=]1,3,224,224[:dtype] or name=none. Repeat for several.",
    ),
    click.option(
        "--arg",
        "values",
        multiple=True,
        metavar="VALUE",
        help="An argument of the class or factory, as depth=7, config.depth=7 or config=@FILE.",
    ),
    click.option(
        "--device", metavar="D", help="cpu (default, if it fits), cuda[:N], mps, meta or auto."
    ),
    click.option(
        "--order",
        type=click.IntRange(1, 2),
        default=1,
        help="With 2, add the ops of the backward pass, as a double backward sees them.",
    ),
    click.option("--eval", "evaluate", is_flag=True, help="Run the model in evaluation mode."),
    grads_option,
    values_option,
    time_option,
    click.option(
        "--loss",
        metavar="EXPR",
        help="End the graph in this loss: a function of the file, or an expression in `output`.",
    ),
)
# What a command shows, and the option of `export` that records it.
_IMPLIED = {
    ("only", "values"): ("sketch", "evaluate"),
    ("by", "time"): ("time",),
    ("color_by", "time"): ("time",),
    ("color_by", "grad"): ("grads",),
}


def model_options(function: Function) -> Function:
    """Those of `export` that say how to run a model. Pass their values on to `exported`."""
    for option in reversed(_MODEL_OPTIONS):
        function = option(function)
    return function


MODEL_PARAMETERS = {
    str(one.name): one for one in click.command()(model_options(lambda: None)).params
}


def with_run(command: click.Command) -> click.Command:
    """Give a command `--run` and the options of `export`. It gets its inputs from `sources`."""
    function, own = cast("Function", command.callback), {one.name for one in command.params}
    added = {name: copy(one) for name, one in MODEL_PARAMETERS.items() if name not in own}
    for option in added.values():
        cast("click.Option", option).hidden = True
    command.params += [click.Option(["--run"], is_flag=True, help=_RUN_HELP), *added.values()]

    def callback(run: bool, **params: Any) -> Any:
        ctx = click.get_current_context()
        for name, option in added.items():
            del params[name]
            if not run and ctx.get_parameter_source(name) != ParameterSource.DEFAULT:
                raise click.UsageError(f"{option.opts[0]} needs --run")
        if run:
            chosen = {name: ctx.params[name] for name in MODEL_PARAMETERS}
            for (name, value), implied in _IMPLIED.items():
                chosen |= dict.fromkeys(implied if params.get(name) == value else (), True)
            ctx.meta["model"] = chosen
        return function(**params)

    command.callback = callback
    return command


def sources(*typed: str) -> list[str | Graph]:
    """A command's inputs, of which `--run` has turned the models into graphs."""
    ctx = click.get_current_context()
    models = [text for text in typed if Target.parse(text).is_code]
    if "model" not in ctx.meta:
        for text in models:
            if not (ctx.params["input_format"] or _is_fx_code(text)):
                name, *words = ctx.meta["words"]
                cause = f"to run this model, add --run: {_spelled([name, '--run', *words])}"
                raise DotgradError(cause, file=text)
        return [*typed]
    outputs = [ctx.params.get("output")]
    graphs = iter(exported(models, outputs, **ctx.meta["model"]) if models else ())
    return [next(graphs) if text in models else text for text in typed]


def _is_fx_code(file: str) -> bool:
    """torch.fx writes its graphs as Python files, which can be read."""
    log.disabled = True
    try:
        return read_all(file)[0].reader == "fx"
    except DotgradError:
        return False
    finally:
        log.disabled = False


def exported(
    typed: Sequence[str], outputs: Sequence[str | Path | None], **options: Any
) -> Sequence[Graph]:
    """The graph of one model, or those of two that are to be compared."""
    with exit_on_ctrl_c():
        require_torch()
    from dotgrad.producer.launch.export import export, export_pair
    from dotgrad.producer.launch.request import Request

    start, targets = Path.cwd(), [Target.parse(text) for text in typed]
    check_outputs(outputs, files_named(typed, options["values"]), start)
    request = Request(_repeated, **options)
    try:
        return (
            export_pair(targets[0], targets[1], request)
            if typed[1:]
            else [export(targets[0], request)]
        )
    finally:
        os.chdir(start)  # The user's code may have left it.


def files_named(targets: Sequence[str], values: Sequence[str]) -> list[str]:
    places = [Target.parse(text).place for text in targets]
    return places + [text.replace("=@", "=") for text in values]


def _repeated(names: Mapping[Target, str], options: Sequence[str]) -> str:
    """The user's own command, with the name of each target's model, and with `options`."""
    words = [*click.get_current_context().meta["words"]]
    for at, target in enumerate(map(Target.parse, words)):
        if at and target in names and not target.hub_name:
            words[at] = str(target._replace(name=names[target]))
    end = words.index("--") if "--" in words else len(words)
    return _spelled([*words[:end], *options, *words[end:]])


def _spelled(words: Sequence[str]) -> str:
    from subprocess import list2cmdline

    return f"dotgrad {list2cmdline(words) if os.name == 'nt' else shlex.join(words)}"
