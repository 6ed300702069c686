"""One export on one device: for each likely name, arguments; for those that build, inputs.

Every guess is a text that the user could have given, so a command can repeat the export.
"""

from __future__ import annotations

import logging
import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.wording import listed
from dotgrad.model.graph import Graph
from dotgrad.producer import live
from dotgrad.producer.launch import arguments, inputs
from dotgrad.producer.launch.building import Builder
from dotgrad.producer.launch.devices import META, weight_bytes
from dotgrad.producer.launch.finding import AmbiguityError, Candidates
from dotgrad.producer.launch.guessing.arguments import ArgumentGuesses, Guess
from dotgrad.producer.launch.guessing.inputs import InputGuesses
from dotgrad.producer.launch.guessing.repository import Repository
from dotgrad.producer.launch.guessing.search import Clock, Failure, search
from dotgrad.producer.launch.request import Guessed, Request
from dotgrad.producer.launch.target import Target
from dotgrad.producer.launch.user_code import UserCodeError, reported, user_lines

# With Python and torch themselves, an export then stays under 4 GB.
_MOST_WEIGHT_BYTES = 2 * 2**30
_MOST_BYTES = 3 * 2**30
_PASS_LOSS = (
    "name a function of the output in the model's file, or write the like of "
    "'output.square().mean()'"
)
_Outcome = tuple[Guessed, Graph | UserCodeError]


class Exporter:
    """
    Args:
        place: Where the target's file is to be found.
        like: The guesses for another model, which are tried first.

    Attributes:
        notes: For the user, each with its level of logging.
    """

    def __init__(
        self,
        target: Target,
        place: str,
        request: Request,
        device: torch.device,
        like: Guessed | None,
    ) -> None:
        self._target, self._request, self._device = target, request, device
        self._like = like or Guessed("")
        self.notes: list[tuple[int, str]] = []
        self._unknown: set[str] = set()
        self._args = arguments.by_key(request.args, "--arg")
        self._specs = arguments.by_key(request.inputs, "--input")
        self._is_limited = request.device is None and device != META
        limit = _MOST_WEIGHT_BYTES if self._is_limited else math.inf
        self._builder = Builder(
            target._replace(place=place), device, limit, request.grads or request.values
        )
        self._candidates: Candidates | None = None
        self._has_built = False

    def run(self) -> tuple[Graph, Guessed]:
        with self._builder:
            try:
                self._builder.load()
            except UserCodeError as error:
                reason = self._builder.program.reason_for(error.__cause__)
                raise (DotgradError(reason) if reason else error) from error.__cause__
            self._clock, self._repository = Clock(), Repository(*self._builder.program.location())
            outcomes: list[_Outcome] = []
            for name in [self._builder.name] if self._builder.name else self._choose():
                outcomes.append(self._with_arguments(name))
                guessed, result = outcomes[-1]
                # If a model fails with nothing but its author's own arguments, that is the news.
                is_own = not guessed.args and self._candidates and self._candidates.is_ready(name)
                if isinstance(result, Graph) or is_own or self._clock.left() < 0:
                    break
            # Of several failures, one whose model was built says most.
            guessed, result = max(
                outcomes, key=lambda one: (isinstance(one[1], Graph), bool(one[0].inputs))
            )
            self._note_choice(guessed.name)
            if isinstance(result, Graph):
                return self._finished(result, guessed), guessed
            for level, note in self.notes:
                log.log(level, note)
            if reason := self._builder.program.reason_for(result.__cause__):
                raise DotgradError(reason) from result.__cause__
            advice = "no guess worked; edit" if guessed.options() else "check"
            raise DotgradError(
                f"{result}\n{advice} this command:\n  {self._command(guessed)}"
            ) from result

    def _choose(self) -> list[str]:
        self._candidates = Candidates(self._builder.program, self._args, self._size_of)
        if self._like.name in self._candidates.names:
            return [self._like.name]
        try:
            return self._candidates.likeliest(self._repository)
        except AmbiguityError as error:
            cause = f"{error}; choose one:\n  {self._command(Guessed(error.names[0]))}"
            raise DotgradError(cause, file=self._target.place) from None

    def _size_of(self, name: str, most: float) -> float | None:
        with suppress(DotgradError, SystemExit):
            given, guesses = self._arguments_of(name)
            return self._builder.measure(name, given | dict(guesses.first()), most) or None
        return None

    def _arguments_of(self, name: str) -> tuple[dict[str, str], ArgumentGuesses]:
        """Those that the user gave, by name, and guesses for the others."""
        maker = self._builder.find(name)
        if isinstance(maker, nn.Module):
            if self._args:
                raise DotgradError(f"{name} is already built, so --arg has no use; name its class")
            maker = maker.parameters  # Any function that needs no arguments.
        elif not callable(maker):
            raise DotgradError(f"{name} is a {type(maker).__name__}, not a model, class or factory")
        given = arguments.named(maker, self._args)
        given = self._known(given, lambda key: arguments.accepts(maker, [key]))
        if not arguments.accepts(maker, given):
            takes = listed([*arguments.parameters(maker)], most=30) or "no arguments"
            raise DotgradError(f"cannot call {name} with this --arg; it takes {takes}")
        scope = self._builder.program.scope
        return given, ArgumentGuesses(maker, given, self._repository, scope, self._like)

    def _known(self, texts: dict[str, str], is_taken: Callable[[str], bool]) -> dict[str, str]:
        """Of two models that are compared, each gets the options that it has a use for."""
        unknown = {key for key in texts if self._request.is_pair and not is_taken(key)}
        self._unknown |= unknown
        return {key: text for key, text in texts.items() if key not in unknown}

    def _with_arguments(self, name: str) -> _Outcome:
        given, guesses = self._arguments_of(name)
        outcomes: dict[Guess, _Outcome] = {}

        def attempt(guess: Guess) -> Failure[Guess] | None:
            guessed = Guessed(name, dict(guess), {}, guesses.origins(guess), guesses.defaults())
            texts = given | guessed.args
            parts: list[None] = []
            model = None
            try:
                with register_module_module_registration_hook(lambda *_: parts.append(None)):
                    if guess:
                        self._builder.measure(name, texts)
                    # One real build is no guessing: the export needs it anyway.
                    with nullcontext() if self._has_built else self._clock.paused():
                        model = self._builder.build(name, texts)
                self._has_built = True
                outcomes[guess] = guessed, self._with_inputs(model, guessed, texts)
            except UserCodeError as error:
                outcomes[guess], cause = (guessed, error), error.__cause__
                is_open = guess or model is None or isinstance(cause, arguments.MissingFieldError)
                if not (cause and is_open) or self._builder.program.reason_for(cause):
                    return Failure((math.inf, math.inf))
                built = len(parts) if model is None else math.inf
                progress = built, len(guess), *user_lines(cause)
                traceback.clear_frames(cause.__traceback__)  # They hold the model.
                model = None
                return Failure(progress, guesses.changes(guess, cause))
            return None

        return outcomes[search([guesses.first()], attempt, lambda: self._clock.left() > 0)]

    def _with_inputs(self, model: nn.Module, guessed: Guessed, texts: Mapping[str, str]) -> Graph:
        scope, device = self._builder.program.scope, self._device
        if self._request.evaluate:
            with reported("calling eval()"):
                model.eval()
        if self._request.is_pair:  # Building two models draws different amounts of numbers.
            torch.manual_seed(0)
        if not self._specs and (example := scope.get("example_inputs")) is not None:
            with self._builder.running(), reported("making example_inputs"):
                example = example() if callable(example) else example
                guessed.example = inputs.from_example(example, device)
            return self._capture(model, guessed.example)
        if self._like.example:
            with suppress(UserCodeError):
                return self._capture(model, inputs.moved(self._like.example, device))
        if not self._specs and (reason := self._builder.program.undefined.get("example_inputs")):
            raise DotgradError(
                f"there are no example_inputs, as {reason}; mend that, or pass --input"
            )
        specs = self._known(inputs.named(model, self._specs), partial(inputs.is_taken, model))
        limit = _MOST_BYTES - weight_bytes(model) if self._is_limited else math.inf
        guesses = InputGuesses(model, specs, device, scope, limit, texts, self._like.specs)
        # Another stand-in may be what is needed, so some time is kept for that.
        spare = self._clock.left() / 4 * bool(guessed.stand_ins())
        while True:
            if guesses.keys:
                shown = self._repository.shapes_beside(guessed.name, type(model).__name__)
                with self._builder.running():
                    guessed.inputs = guesses.find(
                        shown, bool(guessed.args), lambda: self._clock.left() > spare
                    )
            guessed.specs = specs | guessed.inputs
            with self._builder.running(), reported("making the inputs"):
                given = inputs.from_specs(guessed.specs, model, device, scope)
            try:
                return self._capture(model, given)
            except UserCodeError:
                if not guesses.passed_on_meta or device == META or self._clock.left() < spare:
                    raise
                guesses.is_real = True  # `meta` checks less than a real device does.

    def _capture(self, model: nn.Module, given: arguments.Arguments) -> Graph:
        request = self._request
        loss = _loss(request.loss, self._builder.program.scope, model)
        options = live.CaptureOptions(
            request.order, request.grads, loss, request.keep, request.time, request.values
        )
        self._builder.meta.blind_reads.clear()
        with self._builder.running(), reported("running the model"):
            return live.capture(model, given.args, given.kwargs, options)

    def _note_choice(self, name: str) -> None:
        self.notes += [(logging.WARNING, reason) for reason in self._builder.program.left_out]
        if self._candidates and self._candidates.count > 1:
            note = f"using {name} as the model"
            if name == self._candidates.smallest:
                note += ", since it is the smallest of its kind"
            if others := [other for other in self._candidates.names if other != name]:
                note += f". The file also has {listed(others, most=6)}"
            note += f". To choose another, write {Target(self._target.place, [*others, 'NAME'][0])}"
            self.notes.append((logging.INFO, note))

    def _finished(self, graph: Graph, guessed: Guessed) -> Graph:
        program = self._builder.program
        caveats = [*program.caveats, *self._builder.meta.caveats()]
        graph.caveats += caveats
        self.notes += [(logging.WARNING, caveat) for caveat in caveats]
        if missing := [*program.missing]:
            note = f"skipped the import of {listed(missing)}: not installed, but not needed here"
            self.notes.append((logging.INFO, note))
        weights = [node.status for node in graph.nodes if node.role == "parameter"]
        if guessed.inputs and 10 * (unused := weights.count("unused")) > len(weights):
            note = f"with these inputs, {unused:,} of {len(weights):,} parameter tensors are unused"
            self.notes.append((logging.WARNING, note))
        stand_ins = (f"{key}={''.join(text.split())}" for key, text in guessed.stand_ins().items())
        graph.facts.stand_ins = tuple(stand_ins) or None
        guessed.unknown = self._unknown
        return graph

    def _command(self, guessed: Guessed) -> str:
        return self._request.command({self._target: guessed.name}, [*chain(*guessed.options())])


def _loss(
    text: str | None, scope: Mapping[str, Any], model: nn.Module
) -> Callable[[Any], Any] | None:
    """`--loss` is an expression in `output`, or one that gives a function of the output."""
    if text is None:
        return None
    try:
        code = compile(text.strip(), "--loss", "eval")
    except (SyntaxError, ValueError):
        raise DotgradError(f"--loss {text}: this is no Python expression; {_PASS_LOSS}") from None

    def loss(output: Any) -> Any:
        try:
            with reported("computing --loss", _PASS_LOSS):
                value = eval(code, arguments.with_torch(scope) | {"output": output, "model": model})
                return value(output) if callable(value) else value
        except UserCodeError as error:  # Another guess at the input would not help.
            raise DotgradError(str(error)) from error

    return loss
