"""Builds a model from its file: on `meta` for a trial, or on the device for the export."""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.producer.launch import arguments, hub
from dotgrad.producer.launch.devices import META, MemoryLimit, TooLarge, WithoutCuda, weight_bytes
from dotgrad.producer.launch.effects import Refused, effects_refused
from dotgrad.producer.launch.loading import ModelFile
from dotgrad.producer.launch.meta import MetaLiterals, MetaValues, needs_values
from dotgrad.producer.launch.target import Target
from dotgrad.producer.launch.user_code import UserCodeError, reported, silenced

# Filling more weights than this takes seconds, which are lost if the model is then too large.
_QUICK_BYTES = 768 * 2**20
_MOST_TRIAL_WRITES = 500  # A table that is filled number by number is very slow on `meta`.


class ModelBuilder(ExitStack):
    """Loads a target's file and builds its models. The file stays loaded until this is closed.

    Args:
        limit: The bytes of weights at which `TooLarge` is raised.
        with_weights: A model from the Hub gets its trained weights.

    Attributes:
        name: The name of the model, if the target gives one.
    """

    def __init__(
        self, target: Target, device: torch.device, limit: float, with_weights: bool
    ) -> None:
        super().__init__()
        self.name, self._hub_factory = target.name, None
        if target.hub_name:
            self.name, self._hub_factory = hub.factory(target, with_weights)
            target = Target("transformers", self.name)
            # Filling its weights at random would only take time.
            limit = limit if with_weights or limit == math.inf else _QUICK_BYTES
        self._target, self._device, self._limit = target, device, limit
        self.meta = MetaValues()
        self._is_unused = False

    def load(self) -> None:
        """Run the file. It runs again after a trial, which may change its globals and defaults."""
        self.close()
        _seed()
        self.file = ModelFile(self._target.place, self._target.name or "", self._device)
        with self._on(self._device), MemoryLimit(self._limit):
            self.enter_context(self.file.loaded())
        self._is_unused = True

    def find(self, name: str) -> Any:
        if self._hub_factory:
            return self._hub_factory
        found: Any = self.file.module
        for part in name.split("."):
            if not hasattr(found, part):
                reason = self.file.undefined.get(part)
                raise DotgradError(reason or arguments.no_such(part, found, self._target.place))
            found = getattr(found, part)
        return found

    def measure(self, name: str, texts: Mapping[str, str], most: float = math.inf) -> float | None:
        """Build `name` on `meta`, and return the bytes of its weights, or None if it is no model.

        The result is infinite if they are far more than `most`, or if only a real run could tell.
        """
        try:
            # Temporaries count against the limit too, so it leaves room for those.
            limit = MemoryLimit(2 * most, _MOST_TRIAL_WRITES)
            with silenced(), effects_refused(except_by_models=False), self._on(META), limit:
                model = self._call(name, texts)
        except (Refused, TooLarge):
            return math.inf
        except UserCodeError as error:
            if needs_values(error.__cause__ or error):
                return math.inf
            raise
        return weight_bytes(model) if isinstance(model, nn.Module) else None

    def build(self, name: str, texts: Mapping[str, str]) -> nn.Module:
        """Build `name` on the device. A large model is first measured on `meta`."""
        is_from_file = not (self._hub_factory or isinstance(self.find(name), nn.Module))
        if is_from_file and self._limit < math.inf:
            with suppress(TooLarge):
                return self._build(name, texts, _QUICK_BYTES)
            if self._limit < (self.measure(name, texts) or 0) < math.inf:
                raise TooLarge
        return self._build(name, texts, self._limit)

    def _build(self, name: str, texts: Mapping[str, str], limit: float) -> nn.Module:
        if not self._is_unused:
            with silenced():
                self.load()
        with self._on(self._device), MemoryLimit(limit):
            model = self._call(name, texts)
        if not isinstance(model, nn.Module):
            raise UserCodeError(f"{name} returns a {type(model).__name__}, not an nn.Module")
        with self.running(), reported(f"moving {name} to {self._device}"):
            model.to(self._device)
        return model

    def _call(self, name: str, texts: Mapping[str, str]) -> Any:
        if isinstance(found := self.find(name), nn.Module):
            return found
        self._is_unused = False
        with reported(f"building {name}"):
            return arguments.call(found, texts, self.file.scope)

    def running(self) -> AbstractContextManager[None]:
        """The context for a forward pass. Calls are only checked for CUDA if a file names it."""
        return self._on(self._device, redirects=self.file.mentions_cuda)

    @contextmanager
    def _on(self, device: torch.device, *, redirects: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            if device == META:
                stack.enter_context(device)
                stack.enter_context(self.meta)
                stack.enter_context(MetaLiterals())
            if redirects and device.type != "cuda":
                stack.enter_context(WithoutCuda(device))
            yield


def _seed() -> None:
    """Seed all generators, so that a model that skips layers at random gives one graph."""
    random.seed(0)
    torch.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
