"""Finds the inputs of `forward` that the user did not give, by running it.

It starts from shapes that suit the first layer or that the repository shows. Each failure tells
which inputs reached the failing call and which sizes did not fit, and those are changed next.
"""

from __future__ import annotations

import ast
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import nn

from dotgrad.base.progress import log
from dotgrad.producer import internals
from dotgrad.producer.capture.saved_state import saved_content
from dotgrad.producer.capture.snapshot import Snapshot
from dotgrad.producer.launch import arguments
from dotgrad.producer.launch.arguments import MissingFieldError
from dotgrad.producer.launch.devices import META, TooLarge, weight_bytes
from dotgrad.producer.launch.guessing import shapes
from dotgrad.producer.launch.guessing.repository import ExampleTensor
from dotgrad.producer.launch.guessing.search import FailedAttempt, search, with_value
from dotgrad.producer.launch.guessing.shapes import BATCH, NONE, SIDES, STEPS, Guess, Spec
from dotgrad.producer.launch.guessing.trial import OutOfTime, Trial
from dotgrad.producer.launch.inputs import forward_of, from_specs
from dotgrad.producer.launch.meta import needs_values
from dotgrad.producer.launch.statements import globals_in
from dotgrad.producer.launch.user_code import silenced, user_lines
from dotgrad.producer.tensors import named_tensors

_NUMBERS = {"int": "py:2", "float": "py:0.5", "bool": "false"}
# Up to here a trial on the CPU is quicker than preparing `meta`, and it also checks values.
_FEW_ELEMENTS = 2**13
_FEW_BYTES = 2**27
_IMAGE_SIZE = re.compile("(im|img|image|sample)_?(size|resol)|^resol")


class InputGuesses:
    """Searches for the inputs of one model.

    Args:
        given: The texts of `--input`, by name.
        limit: The bytes that a forward pass may take.
        args: The texts of the arguments that the model was built with.

    Attributes:
        keys: The inputs that must be guessed.
        may_use_meta: Large trials are run on `meta`, and not on the model's device.
        passed_on_meta: The inputs that were found have only been tried there.
    """

    def __init__(
        self,
        model: nn.Module,
        given: Mapping[str, str],
        device: torch.device,
        scope: Mapping[str, Any],
        limit: float,
        args: Mapping[str, str],
    ) -> None:
        self._model, self._given, self._device, self._scope = model, given, device, scope
        self._limit, self._sizes = limit, _sizes_in(model, args)
        self._declared = arguments.parameters(forward_of(model))
        required = arguments.required(forward_of(model))
        first = getattr(model, "main_input_name", None) or next(iter(self._declared), "0")
        known = {key.partition(".")[0] for key in given}
        self._names = [name for name in required or [first] if name not in known]
        self.keys = [key for name in self._names for key in _parts_of(name, model)]
        # Stored baselines have one tensor wherever that runs, even if `forward` unpacks it.
        is_one_tuple = len(self._names) == 1 and self.keys != self._names and not given
        specs = _for_first_layer(model) if is_one_tuple else []
        self._as_one_tensor: list[Guess] = [((self._names[0], spec),) for spec in specs]
        self._may_suffice = bool(given) and not required  # As `inputs_embeds` does without ids.
        self.may_use_meta, self.passed_on_meta = True, False
        self._is_small = weight_bytes(model) < _FEW_BYTES
        self._too_large: set[Guess] = set()
        self._meta_results: dict[Any, Any] = {}

    def starts(
        self, preferred: list[dict[str, str]], shown: list[ExampleTensor], *, shown_first: bool
    ) -> list[Guess]:
        """The guesses to try first, in order.

        Args:
            preferred: Whole sets of inputs, such as those of another model.
            shown: The tensors that the repository makes near a call of the model.
            shown_first: Try those before the ones that suit the first layer.
        """
        usual = [[spec] for spec in _for_first_layer(self._model)]
        usual = usual[:1] if self.keys[1:] else usual
        takes_image = bool(usual) and len(usual[0][0].shape) == 4
        channels = usual[0][0].shape[1] if takes_image else 3
        sides = [size for name, size in self._sizes.items() if _IMAGE_SIZE.search(name)]
        stated = [[Spec((BATCH, channels, side, side))] for side in sides[:1]]
        specs = [Spec((BATCH, *shape[1:]), dtype) for shape, dtype in shown]
        specs = [spec for spec in specs if shapes.is_sensible(spec.shape)][:4]
        own = [specs[at:] for at in range(len(specs))]
        # Stored baselines of a model with one input have the usual size, even if it states another.
        first = stated + usual[:1] if takes_image and self._names[1:] else usual[:1] + stated
        # Each of these has specs for the first inputs.
        leading = own + stated + usual if shown_first else first + usual[1:] + own
        best, *others = leading or [[Spec((BATCH, STEPS))]]
        # Further inputs are often like the first, or else one number for each sample.
        further = (best[0], Spec((BATCH,)), Spec((BATCH,), "int64"))
        starts: list[Guess] = [()] if self._may_suffice else []
        starts += filter(None, map(self._adopted, preferred))
        starts += self._as_one_tensor
        starts += [self._filled(best, spec) for spec in further]
        return starts + [self._filled(specs, specs[0]) for specs in others]

    def _adopted(self, texts: dict[str, str]) -> Guess:
        """`texts` as a guess: by name, or by position if this model has other names."""
        specs = {key: Spec(text=text) for key, text in texts.items() if key not in self._given}
        if all(key.partition(".")[0] in self._declared for key in specs):
            return tuple(specs.items())
        free = [key for key in self._declared if key not in self._given]
        return tuple(zip(free or specs, specs.values(), strict=False))

    def _filled(self, leading: Sequence[Spec], further: Spec) -> Guess:
        found = dict.fromkeys(self.keys, further) | dict(zip(self.keys, leading, strict=False))
        for key in self.keys:
            annotation = getattr(self._declared.get(key), "annotation", None)
            if text := _NUMBERS.get(getattr(annotation, "__name__", str(annotation))):
                found[key] = Spec(text=text)
        return tuple(found.items())

    def find(self, starts: list[Guess], has_time: Callable[[], bool]) -> dict[str, str]:
        """The texts of the inputs that work, or else of those that got furthest."""
        self._has_time, self.passed_on_meta = has_time, False
        self._least_gaps: dict[Any, float] = {}
        self._snapshot = Snapshot()
        with silenced(), self._snapshot.restoring(self._model):
            # Restoring all of a model is too slow to do after each trial.
            tables = [vars(one) for one in self._model.modules()]
            tables += [internals.own_buffers(one) for one in self._model.modules()]
            self._undo = [saved[1] for saved in map(saved_content, tables) if saved]
            guess = self._simplified(search(starts, self._attempt, has_time))
        if guess in self._too_large:
            raise TooLarge
        if self._too_large.intersection(starts):
            log.info("the usual input may take more than 4 GB, so a smaller one is used")
        return {key: str(spec) for key, spec in guess}

    def _simplified(self, guess: Guess) -> Guess:
        """Of several inputs that work, make an unused one None and any other a float if it can."""
        trial, error = self._latest
        if error is not None or len(guess) < 2 or not trial.used:
            return guess
        for key, spec in guess:
            simple = spec._replace(dtype="") if key in trial.used or spec.text else NONE
            if simple != spec:
                other, error = self._run(simpler := with_value(guess, key, simple))
                guess = simpler if not error and other.reached == trial.reached else guess
        return guess

    def _run(self, guess: Guess) -> tuple[Trial, BaseException | None]:
        """Run on `meta` if that is quicker and possible, and with gradients only if needed."""
        is_small = self._is_small and sum(math.prod(one.shape) for _, one in guess) <= _FEW_ELEMENTS
        if self.may_use_meta and not is_small:
            trial, error = self._run_on(META, guess)
            self.passed_on_meta = error is None
            if not (error and (needs_values(error) or "grad" in str(error))):
                return trial, error
        trial, error = self._run_on(self._device, guess)
        return self._run_on(self._device, guess, True) if "grad" in str(error) else (trial, error)

    def _run_on(
        self, device: torch.device, guess: Guess, with_gradients: bool = False
    ) -> tuple[Trial, BaseException | None]:
        specs = {**self._given, **{key: str(spec) for key, spec in guess}}
        given = from_specs(specs, self._model, device, self._scope)
        names = [*self._declared, *map(str, range(len(self._declared), len(given.args)))]
        tensors = dict(named_tensors(dict(zip(names, given.args, strict=False)) | given.kwargs))
        trial = Trial(tensors, self._meta_results, self._limit, self._snapshot, self._has_time)
        try:
            with torch.set_grad_enabled(with_gradients), trial:
                self._model(*given.args, **given.kwargs)
        except (Exception, OutOfTime, TooLarge) as error:
            return trial, error
        finally:
            for undo in self._undo:
                undo()
        return trial, None

    def _attempt(self, guess: Guess) -> FailedAttempt[Guess] | None:
        trial, error = self._latest = self._run(guess)
        if error and guess in self._as_one_tensor:
            return FailedAttempt((-1,))
        if isinstance(error, TooLarge):
            self._too_large.add(guess)
            return FailedAttempt((len(trial.reached),), shapes.smaller(guess))
        if isinstance(error, OutOfTime):  # It may well have worked.
            return FailedAttempt((len(trial.reached),))
        if isinstance(error, MissingFieldError) and error.args[0].split(".")[0] not in self._names:
            return None  # It is the model's config that lacks something.
        if isinstance(error, NameError | ImportError) and type(error) is not UnboundLocalError:
            return None  # No input would help.
        if error is None and trial.mixed_samples is None:
            return None
        pairs = [trial.mixed_samples] if trial.mixed_samples else trial.mismatches(error)
        is_of_size = pairs and not re.search("(?i)number of dim|unbatched|D input", str(error))
        gap = abs(math.log(pairs[0][0] / pairs[0][1])) if is_of_size else math.inf
        progress = (len(trial.reached), *user_lines(error)[:3], -gap)
        # Of the guesses that fail in one way, only one that comes closer is worth going on from.
        kinds = [(key, len(spec.shape), spec.dtype, spec.text) for key, spec in guess]
        way = progress[:-1], re.sub(r"\d+", "", str(error)), *kinds
        if way in self._least_gaps and gap >= self._least_gaps[way]:
            return FailedAttempt(progress)
        self._least_gaps[way] = gap
        optional = [name for name, one in self._declared.items() if one.default is None]
        optional = [name for name in optional if name not in self._given]
        changes = [  # A generator would keep the trial's tensors in memory.
            *shapes.with_more_inputs(guess, trial, error, optional),
            *shapes.changes(guess, self._model, trial, str(error), pairs, self._sizes.values()),
        ]
        return FailedAttempt(progress, iter(changes))


def _parts_of(name: str, model: nn.Module) -> list[str]:
    """The keys of an input, which are those of its parts if `forward` treats it as a tuple.

    A trial cannot tell this, since a tensor with a batch of two can be unpacked and indexed too.
    """
    source = textwrap.dedent(arguments.source_of(forward_of(model)))
    if hasattr(model, f"init_{name}"):  # Such a method makes the whole of a recurrent state.
        return [name]
    with suppress(SyntaxError, IndexError, AttributeError):
        function: Any = ast.parse(source).body[0]
        first = next((one for one in function.body if name in globals_in(one)), None)
        if isinstance(first, ast.Assign) and ast.unparse(first.value) == name:
            return _unpacked(first.targets[0], name)
        code = ast.unparse(function.body)
        indices = sorted(set(re.findall(rf"(?<![\w.]){name}\b(?:\[(\d)\])?", code)))
        if len(indices) > 1 and all(indices):  # It is only ever used as `x[0]`, `x[1]` and so on.
            return [f"{name}.{index}" for index in indices]
    return [name]


def _unpacked(target: ast.expr, key: str) -> list[str]:
    """`x.0`, `x.1.0` and `x.1.1` for the target of `a, (b, c) = x`."""
    if not isinstance(target, ast.Tuple | ast.List):
        return [key]
    return [one for at, part in enumerate(target.elts) for one in _unpacked(part, f"{key}.{at}")]


def _sizes_in(model: nn.Module, args: Mapping[str, str]) -> dict[str, int]:
    """The sizes that the model was given, or that its first layers or its config keep, by name."""
    found: dict[str, int] = {}
    config = vars(model).get("config")
    holders = (*islice(model.modules(), 4), config, *getattr(config, "__dict__", {}).values())
    given = {key: int(text) for key, text in args.items() if text.isdigit()}
    for values in (given, *(getattr(holder, "__dict__", {}) for holder in holders)):
        for name, value in values.items():
            size = value[0] if isinstance(value, tuple | list) and value else value
            if type(size) is int and size > 2 and re.search("size|len|resol|shape|dim", name):
                found.setdefault(name, size)
    return found


def _for_first_layer(model: nn.Module) -> list[Spec]:
    """Return inputs that suit the first layer, best first. Stored baselines depend on these."""
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            return [Spec((BATCH, STEPS), "int64")]
        if isinstance(layer, internals.Conv):
            rank, channels = len(layer.kernel_size), layer.in_channels or 3
            return [Spec((BATCH, channels, *[side] * rank)) for side in SIDES[rank]]
        if isinstance(layer, nn.RNNBase):
            return [Spec((BATCH, STEPS, layer.input_size))]
        if isinstance(layer, nn.MultiheadAttention):
            return [Spec((BATCH, STEPS, layer.embed_dim))]
        if isinstance(layer, nn.Linear | nn.RNNCellBase):
            width = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
            width = width or STEPS  # A lazy layer has none yet.
            return [Spec((BATCH, width)), Spec((BATCH, STEPS, width))]
    return []
