"""From the name of a model to its graph."""

from __future__ import annotations

import ast
import importlib
import random
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log, working_on
from dotgrad.model.graph import Graph
from dotgrad.producer import live
from dotgrad.producer.launch import inputs
from dotgrad.producer.launch.devices import find_device
from dotgrad.producer.launch.finding import Arguments, built_model, model_name
from dotgrad.producer.launch.loading import loaded
from dotgrad.producer.launch.user_code import UserCodeError, as_program, prints_to_stderr, reported
from dotgrad.producer.measure.backward import GradientReceiver

_PASS_INPUTS = "pass --input with the shape of each input, such as 1,3,224,224 or 2,16:int64"
_WRITE_FACTORY = (
    "to pass an object, write a factory function that returns the model, such as "
    "`def build(): return Net(Config())`, and export model.py:build"
)
_OBJECT = re.compile(r"\w\(|\b(torch|nn|F)\.\w|\blambda\b.*:")
_PASS_LOSS = (
    "name a function of the output in the model's file, or write the like of "
    "'output.square().mean()'"
)


def export(
    target: str,
    *,
    specs: Sequence[str] = (),
    values: Sequence[str] = (),
    device_name: str = "cpu",
    order: int = 1,
    evaluate: bool = False,
    grads: bool = False,
    loss: str | None = None,
    keep: GradientReceiver | None = None,
    time: bool = False,
    sketch: bool = False,
) -> Graph:
    """Build the model that `target` names and run it once.

    Args:
        specs: The texts of `--input`.
        values: The texts of `--arg`.
        loss: The text of `--loss`.
        keep: Is handed the gradients of the inputs.
        sketch: Whether `--values` was given.
    """
    arguments = _arguments(values)
    device = find_device(device_name)
    if grads and device.type == "meta":
        raise DotgradError("--grads needs values, and tensors on meta have none; use --device cpu")
    working_on("")  # The user's code may print to the same terminal.
    _seed()
    try:
        with prints_to_stderr(), _opened(target, arguments, device) as (module, name):
            model = built_model(module, name, arguments)
            with reported(f"moving {name} to {device}"):
                model.to(device)
                if evaluate:
                    model.eval()
            options = live.CaptureOptions(
                order, grads, _loss(loss, module, model), keep, time, sketch
            )
            return _run(model, specs, vars(module).get("example_inputs"), device, options)
    except SystemExit as stop:
        raise DotgradError(
            f"exited with status {stop.code} before its model ran; put the script's own work "
            'under `if __name__ == "__main__":`, or use `dotgrad record`',
            file=target,
        ) from stop


def split_target(target: str) -> tuple[str, str | None]:
    """The file or module, and the name in it. The colon of a Windows drive divides nothing."""
    place, colon, name = target.rpartition(":")
    if colon and all(part.isidentifier() for part in name.split(".")):
        return place, name
    return target, None


def _arguments(values: Sequence[str]) -> Arguments:
    arguments = Arguments([], {})
    for text in values:
        key, equals, literal = text.partition("=")
        if not (equals and key.isidentifier()):
            key, literal = "", text
        try:
            value = ast.literal_eval(literal.strip())
        except (SyntaxError, ValueError, TypeError):
            advice = (
                _WRITE_FACTORY
                if _OBJECT.search(literal)
                else f'a string needs its own quotes, as in --arg "{key and key + "="}{literal!r}"'
            )
            raise DotgradError(f"--arg {text}: the value is no Python literal; {advice}") from None
        if key:
            arguments.kwargs[key] = value
        else:
            arguments.args.append(value)
    return arguments


def _loss(text: str | None, module: ModuleType, model: nn.Module) -> Callable[[Any], Any] | None:
    """`--loss` is an expression in `output`, or one that gives a function of the output."""
    if text is None:
        return None
    try:
        code = compile(text.strip(), "--loss", "eval")
    except (SyntaxError, ValueError):
        raise DotgradError(f"--loss {text}: this is no Python expression; {_PASS_LOSS}") from None

    def loss(output: Any) -> Any:
        usual = {"torch": torch, "nn": nn, "F": nn.functional}
        try:
            with reported("computing --loss", _PASS_LOSS):
                value = eval(code, usual | vars(module) | {"output": output, "model": model})
                return value(output) if callable(value) else value
        except UserCodeError as error:  # Another guess at the input would not help.
            raise DotgradError(str(error)) from error

    return loss


def _seed() -> None:
    """Models that skip layers at random should still give the same graph each time."""
    random.seed(0)
    torch.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)


@contextmanager
def _opened(
    target: str, arguments: Arguments, device: torch.device
) -> Iterator[tuple[ModuleType, str]]:
    """The module of `target` and the model's name in it. On `meta`, nothing takes memory."""
    place, name = split_target(target)
    unallocated: AbstractContextManager[Any] = device if device.type == "meta" else nullcontext()
    is_module = all(part.isidentifier() for part in place.split(".")) and place[-3:] != ".py"
    if Path(place).is_file() or not is_module or name is None:
        with unallocated, loaded(Path(place), device) as (module, tree):
            yield module, name or model_name(module, tree, arguments, place)
    else:
        with as_program([place], [str(Path.cwd())]):
            with reported(f"importing {place}"):
                module = importlib.import_module(place)
            with unallocated:
                yield module, name


def _run(
    model: nn.Module,
    specs: Sequence[str],
    example: Any,
    device: torch.device,
    options: live.CaptureOptions,
) -> Graph:
    def capture(given: Arguments, advice: str = "") -> Graph:
        if device.type == "meta":
            advice += (
                "\n(tensors on meta have no values, so code that reads one needs --device cpu)"
            )
        with reported("running the model", advice.strip()):
            return live.capture(model, given.args, given.kwargs, options)

    if specs:
        advice = "check the shapes and dtypes of --input; an integer one is written 2,16:int64"
        return capture(inputs.from_specs(specs, model, device), advice)
    if example is not None:
        with reported("making example_inputs"):
            given = inputs.from_example(example() if callable(example) else example, device)
        return capture(given)
    failures = []
    for guess in inputs.guesses(model):
        log.info(f"guessing --input {guess} from the first layer")
        try:
            advice = f"the input {guess} was a guess; {_PASS_INPUTS}"
            return capture(inputs.from_specs([guess], model, device), advice)
        except UserCodeError as failure:
            failures.append(failure)
    raise failures[0] if failures else DotgradError(f"cannot guess the input; {_PASS_INPUTS}")
