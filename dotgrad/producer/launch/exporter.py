"""One export on one device: choose the model, then its arguments, then its inputs.

Every guess is a text that the user could have given, so a command can repeat the export.
"""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from logging import INFO, WARNING
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.base.wording import listed
from dotgrad.model.graph import Graph
from dotgrad.producer import live
from dotgrad.producer.internals.compilers import without_importing_dynamo
from dotgrad.producer.launch import arguments, hub, inputs
from dotgrad.producer.launch.building import ModelBuilder
from dotgrad.producer.launch.devices import META, weight_bytes
from dotgrad.producer.launch.effects import files_protected
from dotgrad.producer.launch.finding import AmbiguityError, Candidates
from dotgrad.producer.launch.guessing.arguments import ArgumentGuess, ArgumentGuesses
from dotgrad.producer.launch.guessing.inputs import InputGuesses
from dotgrad.producer.launch.guessing.repository import Repository
from dotgrad.producer.launch.guessing.search import Clock, FailedAttempt, search
from dotgrad.producer.launch.meta import needs_values
from dotgrad.producer.launch.request import Guessed, Request
from dotgrad.producer.launch.target import Target
from dotgrad.producer.launch.user_code import UserCodeError, reported, user_lines

# With Python and torch themselves, an export then stays under 4 GB.
_MOST_WEIGHT_BYTES = 2 * 2**30
_MOST_BYTES = 3 * 2**30
_ON_META = (
    "this model is large, so it is exported on meta, where tensors have shapes but no values; "
    "to run it anyway, add --device cpu"
)
_LOSS_ADVICE = "name a function in the model's file, or write an expression such as 'output.mean()'"
_Outcome = tuple[Guessed, Graph | UserCodeError]


class Export(NamedTuple):
    graph: Graph
    guessed: Guessed
    notes: dict[str, int]  # For the user, each with its level of logging.


class Exporter:
    """Raises `TooLarge` if the user chose no device and the model does not fit on `device`.

    Args:
        place: Where the target's file is, which for a revision is in a copy.
        other: The guesses for the model that this one is compared with. They are tried first.
    """

    def __init__(
        self,
        target: Target,
        place: str,
        request: Request,
        device: torch.device,
        other: Guessed | None,
    ) -> None:
        self._target, self._request, self._device = target, request, device
        self._other = other or Guessed("")
        self._args = arguments.by_key(request.args, "--arg")
        self._inputs = arguments.by_key(request.inputs, "--input")
        self._is_limited = request.device is None and device != META
        limit = _MOST_WEIGHT_BYTES if self._is_limited else math.inf
        needs_weights = request.grads or request.values
        self._builder = ModelBuilder(target._replace(place=place), device, limit, needs_weights)
        self._notes = {_ON_META: INFO} if request.device is None and device == META else {}
        self._unknown: set[str] = set()
        self._candidates: Candidates | None = None
        self._has_built = False

    def run(self) -> Export:
        with files_protected(), without_importing_dynamo(), self._builder as builder:
            builder.load()
            self._clock, self._repository = Clock(), Repository(*builder.file.location())
            guessed, result = self._try_names([builder.name] if builder.name else self._choose())
            self._notes |= dict.fromkeys(builder.file.left_out, WARNING)
            self._note_choice(guessed.name)
            if isinstance(result, Graph):
                self._annotate(result, guessed)
                return Export(result, guessed, self._notes)
            for note, level in self._notes.items():
                log.log(level, note)
            advice = "no guess worked; edit" if guessed.options() else "check"
            if self._device == META and needs_values(result.__cause__ or result):
                advice = f"this may fail only on meta, so try --device cpu. Otherwise, {advice}"
            message = f"{result}\n{advice} this command:\n  {self._command(guessed)}"
            raise UserCodeError(message) from result.__cause__

    def _choose(self) -> list[str]:
        self._candidates = Candidates(self._builder.file, self._args, self._size_of)
        if self._other.name in self._candidates.names:
            return [self._other.name]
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

    def _try_names(self, names: list[str]) -> _Outcome:
        """The first export that works, or else the first failure that got as far as the inputs."""
        failures = []
        for name in names:
            guessed, result = outcome = self._try_arguments(name)
            if isinstance(result, Graph):
                return outcome
            failures.append(outcome)
            # If a model fails though no argument was guessed, another model would hide its fault.
            is_own_fault = not guessed.args and self._candidates and self._candidates.is_ready(name)
            if is_own_fault or self._clock.left() < 0:
                break
        return max(failures, key=lambda failure: bool(failure[0].inputs))

    def _arguments_of(self, name: str) -> tuple[dict[str, str], ArgumentGuesses]:
        """The arguments that the user gave, by name, and guesses for the others."""
        factory = self._builder.find(name)
        if isinstance(factory, nn.Module):
            if self._args:
                raise DotgradError(f"{name} is already built, so --arg has no use; name its class")
            factory = factory.parameters  # Any function that needs no arguments would do.
        elif not callable(factory):
            kind = type(factory).__name__
            raise DotgradError(f"{name} is a {kind}, not a model, class or function")
        given = self._given_to(factory, self._args)
        if not arguments.accepts(factory, given):
            takes = listed([*arguments.parameters(factory)], most=30) or "no arguments"
            raise DotgradError(f"cannot call {name} with this --arg; it takes {takes}")
        scope = self._builder.file.scope
        return given, ArgumentGuesses(factory, given, self._repository, scope, self._other)

    def _given_to(self, function: Callable[..., Any], texts: dict[str, str]) -> dict[str, str]:
        """`texts` by name. Of two models that are compared, each gets only those that it takes."""
        texts = arguments.named(function, texts)
        if not self._request.is_pair:
            return texts
        taken = {key: text for key, text in texts.items() if arguments.accepts(function, [key])}
        self._unknown |= texts.keys() - taken.keys()
        return taken

    def _try_arguments(self, name: str) -> _Outcome:
        given, guesses = self._arguments_of(name)
        outcomes: dict[ArgumentGuess, _Outcome] = {}

        def attempt(guess: ArgumentGuess) -> FailedAttempt[ArgumentGuess] | None:
            guessed = Guessed(name, dict(guess), guesses.origins(guess), guesses.defaults())
            texts, model = given | guessed.args, None
            submodules: list[None] = []  # Their number tells how far the constructor got.
            try:
                with register_module_module_registration_hook(lambda *_: submodules.append(None)):
                    if guess:  # Most wrong guesses fail on `meta` too, and sooner.
                        self._builder.measure(name, texts)
                    # The first real build does not count as guessing: the export needs it anyway.
                    with nullcontext() if self._has_built else self._clock.paused():
                        model = self._builder.build(name, texts)
                self._has_built = True
                outcomes[guess] = guessed, self._run_model(model, guessed, texts)
            except UserCodeError as error:
                outcomes[guess], cause = (guessed, error), error.__cause__
                may_help = guess or model is None or isinstance(cause, arguments.MissingFieldError)
                if not (cause and may_help) or self._builder.file.reason_for(cause):
                    return FailedAttempt((math.inf, math.inf))  # No other arguments would help.
                built = len(submodules) if model is None else math.inf
                progress = built, len(guess), *user_lines(cause)
                traceback.clear_frames(cause.__traceback__)  # They would keep the model in memory.
                model = None
                return FailedAttempt(progress, guesses.changes(guess, cause))
            return None

        return outcomes[search([guesses.first()], attempt, lambda: self._clock.left() > 0)]

    def _run_model(self, model: nn.Module, guessed: Guessed, args: Mapping[str, str]) -> Graph:
        file = self._builder.file
        if self._request.evaluate:
            with reported("calling eval()"):
                model.eval()
        if self._request.is_pair:  # The two constructors may have drawn different amounts.
            torch.manual_seed(0)
        if not self._inputs and (example := file.scope.get("example_inputs")) is not None:
            with self._builder.running(), reported("making example_inputs"):
                example = example() if callable(example) else example
                guessed.example = inputs.from_example(example).to(self._device)
            return self._capture(model, guessed.example)
        if self._other.example:
            with suppress(UserCodeError):
                return self._capture(model, self._other.example.to(self._device))
        if not self._inputs and (reason := file.undefined.get("example_inputs")):
            raise DotgradError(f"there are no example_inputs, as {reason}; fix it, or pass --input")
        return self._try_inputs(model, guessed, args)

    def _try_inputs(self, model: nn.Module, guessed: Guessed, args: Mapping[str, str]) -> Graph:
        scope, device, running = self._builder.file.scope, self._device, self._builder.running
        given = self._given_to(inputs.forward_of(model), self._inputs)
        limit = _MOST_BYTES - weight_bytes(model) if self._is_limited else math.inf
        guesses = InputGuesses(model, given, device, scope, limit, args)
        # The fault may lie with a stand-in, so some time is kept for trying others.
        spare = self._clock.left() / 4 if guessed.stand_ins() else 0
        while True:
            if guesses.keys:
                shown = self._repository.tensors_near(guessed.name, type(model).__name__)
                with running():
                    starts = guesses.starts(
                        [self._other.all_inputs, hub.image_inputs(model, device)],
                        shown,
                        shown_first=bool(guessed.args),
                    )
                    guessed.inputs = guesses.find(starts, lambda: self._clock.left() > spare)
            guessed.all_inputs = given | guessed.inputs
            with running(), reported("making the inputs"):
                made = inputs.from_specs(guessed.all_inputs, model, device, scope)
            try:
                return self._capture(model, made)
            except UserCodeError:
                if not guesses.passed_on_meta or device == META or self._clock.left() < spare:
                    raise
                guesses.may_use_meta = False  # `meta` checks less than a real device does.

    def _capture(self, model: nn.Module, given: inputs.ForwardArguments) -> Graph:
        request, scope = self._request, self._builder.file.scope
        loss = None if request.loss is None else _loss(request.loss, scope, model)
        options = live.CaptureOptions(
            request.order, request.grads, loss, request.keep, request.time, request.values
        )
        self._builder.meta.unknown_reads.clear()
        with self._builder.running(), reported("running the model"):
            return live.capture(model, given.args, given.kwargs, options)

    def _note_choice(self, name: str) -> None:
        if self._candidates and self._candidates.count > 1:
            note = f"using {name} as the model"
            if name == self._candidates.smallest:
                note += ", since it is the smallest of its kind"
            if others := [other for other in self._candidates.names if other != name]:
                note += f". The file also has {listed(others, most=6)}"
            example = Target(self._target.place, others[0] if others else "NAME")
            self._notes[f"{note}. To choose another, write {example}"] = INFO

    def _annotate(self, graph: Graph, guessed: Guessed) -> None:
        """Record in the graph and in the notes what the user should know about this export."""
        caveats = [*self._builder.file.caveats, *self._builder.meta.caveats()]
        graph.caveats += caveats
        self._notes |= dict.fromkeys(caveats, WARNING)
        if missing := [*self._builder.file.missing]:
            note = f"skipped the import of {listed(missing)}: not installed, but not needed here"
            self._notes[note] = INFO
        statuses = [node.status for node in graph.nodes if node.role == "parameter"]
        if guessed.inputs and 10 * (unused := statuses.count("unused")) > len(statuses):
            note = f"these inputs leave {unused:,} of {len(statuses):,} parameter tensors unused"
            self._notes[note] = WARNING
        stand_ins = (f"{key}={''.join(text.split())}" for key, text in guessed.stand_ins().items())
        graph.facts.stand_ins = tuple(stand_ins) or None
        guessed.unknown = self._unknown

    def _command(self, guessed: Guessed) -> str:
        return self._request.command({self._target: guessed.name}, guessed.options())


def _loss(text: str, scope: Mapping[str, Any], model: nn.Module) -> Callable[[Any], Any]:
    """`--loss` is an expression in `output`, or one that gives a function of the output."""

    def loss(output: Any) -> Any:
        try:
            with reported("computing --loss", _LOSS_ADVICE):
                value = eval(code, arguments.with_torch(scope) | {"output": output, "model": model})
                return value(output) if callable(value) else value
        except UserCodeError as error:  # Another guess at the input would not help.
            raise DotgradError(str(error)) from error

    try:
        code = compile(text.strip(), "--loss", "eval")
    except (SyntaxError, ValueError):
        raise DotgradError(f"--loss {text}: not a Python expression; {_LOSS_ADVICE}") from None
    return loss
