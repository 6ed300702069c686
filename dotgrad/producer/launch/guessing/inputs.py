"""Inputs for the arguments of `forward` that the user did not give, learned by running it.

It starts from shapes that suit the first layer or that the repository shows. Each failure tells
which inputs reached the failing call and which sizes did not fit, and those are changed next.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import nn

from dotgrad.base.progress import log
from dotgrad.producer import internals
from dotgrad.producer.capture.snapshot import Snapshot
from dotgrad.producer.internals import own_buffers
from dotgrad.producer.launch.arguments import MissingFieldError
from dotgrad.producer.launch.devices import META, TooLarge, weight_bytes
from dotgrad.producer.launch.guessing import shapes
from dotgrad.producer.launch.guessing.probing import OutOfTime, Probe
from dotgrad.producer.launch.guessing.repository import Shown
from dotgrad.producer.launch.guessing.search import Failure, search, with_value
from dotgrad.producer.launch.guessing.shapes import BATCH, NONE, SIDES, STEPS, Guess, Spec
from dotgrad.producer.launch.inputs import forward_parameters, from_specs
from dotgrad.producer.launch.meta import needs_values
from dotgrad.producer.launch.user_code import silenced, user_lines
from dotgrad.producer.tensors import named_tensors

_NUMBERS = {"int": "py:2", "float": "py:0.5", "bool": "false"}
# Up to here a trial on the CPU is quicker than preparing `meta`, and it also checks values.
_FEW_ELEMENTS = 2**13
_FEW_BYTES = 2**27
_IMAGE_SIZE = re.compile("(im|img|image)_?(size|resol)|^resol")


class InputGuesses:
    """
    Args:
        given: The texts of `--input`, by name.
        limit: The bytes that a forward pass may take.
        settings: The arguments that the model was built with.
        like: The inputs of another model, which are tried first.

    Attributes:
        keys: The inputs that must be guessed.
        is_real: Trials compute on the model's device, however large they are.
        passed_on_meta: The inputs that were found have only been tried there.
    """

    def __init__(
        self,
        model: nn.Module,
        given: Mapping[str, str],
        device: torch.device,
        scope: Mapping[str, Any],
        limit: float,
        settings: Mapping[str, str],
        like: Mapping[str, str],
    ) -> None:
        self._model, self._given, self._device, self._scope = model, given, device, scope
        self._limit, self._like = limit, like
        self._declared = forward_parameters(model)
        required = [name for name, one in self._declared.items() if one.default is one.empty]
        first = getattr(model, "main_input_name", None) or next(iter(self._declared), "0")
        known = {key.partition(".")[0] for key in given}
        self.keys = [name for name in required or [first] if name not in known]
        self._may_suffice = bool(given) and not required  # As `inputs_embeds` does without ids.
        self.is_real = self.passed_on_meta = False
        self._too_large: set[Guess] = set()
        self._is_small = weight_bytes(model) < _FEW_BYTES
        self._shapes: dict[Any, Any] = {}
        self._closest: dict[Any, float] = {}
        self._sizes = _sizes_in(model, settings)

    def find(
        self, shown: Sequence[Shown], shown_first: bool, has_time: Callable[[], bool]
    ) -> dict[str, str]:
        """The inputs that work, or else those that got furthest.

        Args:
            shown: The tensors that the repository makes beside the model.
            shown_first: Try those before the ones that suit the first layer.
        """
        self._has_time, self._closest, self.passed_on_meta = has_time, {}, False
        starts = self._starts(shown, shown_first)
        snapshot = Snapshot()
        with silenced(), snapshot.restoring(self._model):
            self._before_write = snapshot.before_write
            # Restoring all of a model is too slow to do after each trial.
            tables = [vars(one) for one in self._model.modules()]
            tables += [own_buffers(one) for one in self._model.modules()]
            self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
            guess = search(starts, self._attempt, has_time)
            guess = self._plainest(guess)
        if guess in self._too_large:
            raise TooLarge
        if self._too_large.intersection(starts):
            log.info("the usual input may take more than 4 GB, so a smaller one is taken")
        return {key: str(spec) for key, spec in guess}

    def _starts(self, shown: Sequence[Shown], shown_first: bool) -> list[Guess]:
        usual = [[spec] for spec in _for_first_layer(self._model)]
        usual = usual[:1] if self.keys[1:] else usual
        channels = usual[0][0].shape[1] if usual and len(usual[0][0].shape) == 4 else 3
        sides = [size for name, size in self._sizes.items() if _IMAGE_SIZE.search(name)]
        stated = [[Spec((BATCH, channels, side, side))] for side in sides[:1]]
        specs = [Spec((BATCH, *shape[1:]), "int64" * is_integer) for shape, is_integer in shown]
        specs = [spec for spec in specs if shapes.is_sensible(spec.shape)][:4]
        own = [specs[at:] for at in range(len(specs))]
        firsts = own + stated + usual if shown_first else usual[:1] + stated + usual[1:] + own
        firsts = firsts or [[Spec((BATCH, STEPS))]]
        # Further inputs are often like the first, or else one number for each sample.
        rests = (firsts[0][0], Spec((BATCH,)), Spec((BATCH,), "int64"))
        starts: list[Guess] = [()] * self._may_suffice
        like = {key: Spec(text=text) for key, text in self._like.items() if key not in self._given}
        if not all(key.partition(".")[0] in self._declared for key in like):  # Then by position.
            free = [key for key in self._declared if key not in self._given] or like
            like = dict(zip(free, like.values(), strict=False))
        starts += [tuple(like.items())] * bool(like)
        starts += [self._start(firsts[0], rest) for rest in rests]
        return starts + [self._start(specs, specs[0]) for specs in firsts[1:]]

    def _start(self, specs: Sequence[Spec], rest: Spec) -> Guess:
        found = dict(zip(self.keys, specs, strict=False))
        for key in self.keys:
            annotation = getattr(self._declared.get(key), "annotation", None)
            if text := _NUMBERS.get(getattr(annotation, "__name__", str(annotation))):
                found[key] = Spec(text=text)
        return tuple((key, found.get(key, rest)) for key in self.keys)

    def _plainest(self, guess: Guess) -> Guess:
        """Of several inputs, one that is not used is None, and one that can be is a float."""
        probe, error = self._latest
        for key, spec in guess if error is None and len(guess) > 1 and probe.used else ():
            plain = spec._replace(dtype="") if key in probe.used or spec.text else NONE
            if plain != spec:
                plainer = with_value(guess, key, plain)
                other, error = self._run(plainer)
                guess = plainer if not error and other.reached == probe.reached else guess
        return guess

    def _run(self, guess: Guess) -> tuple[Probe, BaseException | None]:
        """On `meta` if that is quicker and will do. With gradients only if the model needs them."""
        is_small = self._is_small and sum(math.prod(one.shape) for _, one in guess) <= _FEW_ELEMENTS
        if not (self.is_real or is_small):
            probe, error = self._run_on(META, guess)
            self.passed_on_meta = error is None
            if not (error and (needs_values(error) or "grad" in str(error))):
                return probe, error
        probe, error = self._run_on(self._device, guess)
        return self._run_on(self._device, guess, True) if "grad" in str(error) else (probe, error)

    def _run_on(
        self, device: torch.device, guess: Guess, with_gradients: bool = False
    ) -> tuple[Probe, BaseException | None]:
        specs = {**self._given, **{key: str(spec) for key, spec in guess}}
        given = from_specs(specs, self._model, device, self._scope)
        names = [*self._declared, *map(str, range(len(self._declared), len(given.args)))]
        tensors = dict(named_tensors(dict(zip(names, given.args, strict=False)) | given.kwargs))
        probe = Probe(tensors, self._shapes, self._limit, self._before_write, self._has_time)
        try:
            with torch.set_grad_enabled(with_gradients), probe:
                self._model(*given.args, **given.kwargs)
        except (Exception, OutOfTime, TooLarge) as error:
            return probe, error
        finally:
            for table, content in self._tables:
                table.clear()
                table.update(content)
        return probe, None

    def _attempt(self, guess: Guess) -> Failure[Guess] | None:
        probe, error = self._latest = self._run(guess)
        if isinstance(error, TooLarge):
            self._too_large.add(guess)
            return Failure((len(probe.reached),), shapes.smaller(guess))
        if isinstance(error, OutOfTime):  # It may well have worked.
            return Failure((len(probe.reached),))
        if isinstance(error, MissingFieldError) and error.args[0].split(".")[0] not in self.keys:
            return None  # It is the model's config that lacks something.
        if isinstance(error, NameError | ImportError) and type(error) is not UnboundLocalError:
            return None  # No input would help.
        if error is None and probe.scrambled is None:
            return None
        pairs = [probe.scrambled] if probe.scrambled else probe.mismatches(error)
        is_of_size = pairs and not re.search("(?i)number of dim|unbatched|D input", str(error))
        gap = abs(math.log(pairs[0][0] / pairs[0][1])) if is_of_size else math.inf
        progress = (len(probe.reached), *user_lines(error)[:3], -gap)
        # Of the guesses that fail in one way, only one that comes closer is worth going on from.
        kinds = [(key, len(spec.shape), spec.dtype, spec.text) for key, spec in guess]
        way = progress[:-1], re.sub(r"\d+", "", str(error)), *kinds
        if way in self._closest and gap >= self._closest[way]:
            return Failure(progress)
        self._closest[way] = gap
        optional = [name for name, one in self._declared.items() if one.default is None]
        more = shapes.with_more_inputs(
            guess, probe, error, [one for one in optional if one not in self._given]
        )
        others = shapes.changes(guess, self._model, probe, str(error), pairs, self._sizes.values())
        return Failure(progress, iter([*more, *others]))  # A generator would keep the tensors.


def _sizes_in(model: nn.Module, settings: Mapping[str, str]) -> dict[str, int]:
    """The sizes that the model was given, or that its first layers or its config keep, by name."""
    found: dict[str, int] = {}
    config = vars(model).get("config")
    holders = (*islice(model.modules(), 4), config, *getattr(config, "__dict__", {}).values())
    given = {key: int(text) for key, text in settings.items() if text.isdigit()}
    for values in (given, *(getattr(holder, "__dict__", {}) for holder in holders)):
        for name, value in values.items():
            size = value[0] if isinstance(value, tuple | list) and value else value
            if type(size) is int and size > 2 and re.search("size|len|resol|shape|dim", name):
                found.setdefault(name, size)
    return found


def _for_first_layer(model: nn.Module) -> list[Spec]:
    """The likeliest first. Stored baselines were made with these, so they must stay."""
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
            width = (
                layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
            ) or STEPS
            return [Spec((BATCH, width)), Spec((BATCH, STEPS, width))]
    return []
