"""Finds the model in a file.

The candidates are the instances, the functions that return a model, and the classes that no other
class uses. A loss or a building block is taken only if there is nothing else. Candidates that
build the same class are one family, such as `ResNet`, `resnet18()` and `resnet50()`, of which an
instance is taken, or else the smallest that needs no arguments.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Mapping
from itertools import filterfalse
from typing import Any

from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.base.groups import grouped
from dotgrad.base.wording import listed
from dotgrad.producer.launch import arguments
from dotgrad.producer.launch.guessing.repository import Repository
from dotgrad.producer.launch.loading import ModelFile, is_module_class
from dotgrad.producer.launch.statements import MODEL_NAME, definitions_in, trains, used_by

_LOADS_MODEL = re.compile(r"(?i)model[\w.]*\(|Sequential\(|-> (torch\.)?nn\.")
_LOSS = re.compile(r"(?i)(?<!with)(?<!with_)(loss|criterion)(_?(fn|func|function))?$|smoothing$")
_BLOCK = re.compile(
    r"(?i)(block|layer|norm|attention|attn|embed|embedding|encoding|head|conv|cell|pool|pooling"
    r"|neck|unit|sample|sampler|feed_?forward|drop_?path|dropout|linear|elu|swish)(_?[1-3]d)?$"
)
_SIZE = re.compile(r"(?i)\d+|tiny|small|base|medium|large|huge|_")
_BUILDS = re.compile("(build|make|create)_")
_MOST_MEASURED = 32


class AmbiguityError(DotgradError):
    def __init__(self, names: list[str]) -> None:
        super().__init__(f"the model could be any of {listed(names, most=20)}")
        self.names = names


class Candidates:
    """The names in a file that may be its model.

    Args:
        given: The texts of `--arg`.
        size_of: The bytes of weights that a name builds, as `ModelBuilder.measure` gives them.

    Attributes:
        names: All that could be meant, without losses and building blocks.
        count: How many there are, including losses and building blocks.
        smallest: The name that was chosen for its size, if any.
    """

    def __init__(
        self,
        file: ModelFile,
        given: Mapping[str, str],
        size_of: Callable[[str, float], float | None],
    ) -> None:
        self._file, self._given, self._size_of = file, given, size_of
        self.smallest: str | None = None
        values = self._values = file.scope
        self._definitions = definitions_in(file.tree)
        self._classes = [name for name in self._definitions if self._is_class(name)]
        self._parts = used_by(self._classes, self._definitions)
        self._instances = [] if given else _instances(values)
        self._factories = [name for name in self._definitions if self._is_factory(name)]
        names = [*self._instances, *self._factories, *self._classes]
        self.count = len(names)
        names = _preferring(names, lambda name: not self._is_loss(name))
        self._add_parts(names)
        self.names = _preferring(names, lambda name: name not in self._parts)
        self.names = _preferring(self.names, lambda name: not self._is_block(name))

    def _add_parts(self, names: list[str]) -> None:
        """Add the instances and factories that other `names` use to the parts of models."""
        for name in self._instances:
            held = self._classes_in(name)
            if name in used_by({*names} - held, self._definitions):
                self._parts |= {name, *held}
            else:
                self._parts.discard(name)
        ready = filter(self.is_ready, self._factories)
        self._parts |= used_by(ready, self._definitions).difference(self._classes)
        for name in self._factories:  # What needs arguments and gets them here is a part.
            used = used_by([name], self._definitions).intersection(names)
            is_sequential = "Sequential(" in ast.unparse(self._definitions[name])
            inner = used if is_sequential else used.difference(self._classes)
            self._parts.update(filterfalse(self.is_ready, inner))

    def likeliest(self, repository: Repository) -> list[str]:
        """The members of one family, in the order in which to try them."""
        families = grouped(self.names, self._family)
        # A class that a factory or an instance puts together with others is a part of that.
        kept = [names for key, names in families.items() if not any(key < one for one in families)]
        stem = _SIZE.sub("", self._file.path.stem.lower())
        # Signs of the main model among different ones, the surest first.
        signs: tuple[Callable[[str], Any], ...] = (
            lambda name: MODEL_NAME.fullmatch(name) and name not in self._classes,
            lambda name: _SIZE.sub("", name.lower()) == stem,
            lambda name: name in self._classes and repository.calls(name),
            lambda name: all(name.lower() in others[-1].lower() for others in kept),
            lambda name: re.search(rf"(?i)\b{'[-_ ]?'.join(name)}\b", repository.title()),
        )
        for sign in signs:
            if len(kept) > 1:
                kept = [names for names in kept if any(map(sign, names))] or kept
        if len(kept) > 1:
            raise AmbiguityError([min(names, key=self._missing) for names in kept])
        if not kept:
            reason = next(iter(self._file.undefined.values()), None)
            raise DotgradError(
                "found no nn.Module instance, factory or class outside `if __name__ == "
                f"'__main__'`; {reason or f'name the model as {self._file.path}:NAME'}",
                file=str(self._file.path),
            )
        names = self._smallest_first(sorted(kept[0], key=self._missing))
        # Where its arguments cannot be guessed, a class may have a base or a method that does.
        value = self._values.get(names[0])
        bases = [
            one.__name__ for one in getattr(value, "__mro__", ())[1:] if "forward" in vars(one)
        ]
        methods = [
            f"{names[0]}.{one}" for one in ("from_name", "from_config") if hasattr(value, one)
        ]
        return names + methods + [name for name in bases if name in self._classes]

    def _missing(self, name: str) -> tuple[float, int]:
        """A sort key: how many arguments must be guessed; then instance, function or class."""
        kind = (name not in self._instances) + (name in self._classes)
        if name in self._instances or name not in self._values:
            return 0, kind
        factory = self._values[name]
        texts = arguments.named(factory, self._given)
        if not arguments.accepts(factory, texts):
            return math.inf, kind
        unknown = sum(one not in texts for one in arguments.required(factory))
        # A function's arguments may be anything, such as the path of a checkpoint.
        is_hard = unknown and kind == 1 and not _BUILDS.match(name)
        return unknown + 100 if is_hard else unknown, kind

    def is_ready(self, name: str) -> bool:
        """Whether `name` can be built without guessing an argument."""
        return not self._missing(name)[0]

    def _smallest_first(self, names: list[str]) -> list[str]:
        tied = [name for name in names if self._missing(name) == self._missing(names[0])]
        best, least = names[0], math.inf
        for name in tied[:_MOST_MEASURED] if len(tied) > 1 else ():
            if (size := self._size_of(name, least)) is not None and size < least:
                best, least = name, size
                self.smallest = name
        return [best, *(name for name in names if name not in tied)]

    def _is_class(self, name: str) -> bool:
        """Whether it is a module class, even one that could not be defined and may be the model."""
        definition = self._definitions[name]
        if not isinstance(definition, ast.ClassDef):
            return False
        has_forward = any(getattr(one, "name", "") == "forward" for one in definition.body)
        is_undefined = name not in self._values and name in self._file.undefined
        return is_module_class(self._values.get(name)) or (is_undefined and has_forward)

    def _is_factory(self, name: str) -> bool:
        """Whether a function returns a model. If its source only suggests that, it is tried."""
        function = self._definitions[name]
        if not (isinstance(function, ast.FunctionDef) and callable(self._values.get(name))):
            return False
        nodes = list(ast.walk(function))
        results = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
        is_private = name.startswith(("_", "main", "train", "test")) or name in self._parts
        if is_private or not results or trains(function, self._definitions):
            return False
        returned = set(map(ast.unparse, results))
        assignments = (node for node in nodes if isinstance(node, ast.Assign))
        results += [one.value for one in assignments if ast.unparse(one.targets[0]) in returned]
        if MODEL_NAME.fullmatch(name) or any(map(self._instantiates, results)):
            return True
        used = used_by([name], self._definitions)
        values = [self._values.get(one) for one in used]
        uses_model = any(is_module_class(one) or isinstance(one, nn.Module) for one in values)
        loads_model = bool(_LOADS_MODEL.search(ast.unparse(function)))
        is_likely = uses_model or (loads_model and not (self._classes or self._instances))
        if not (is_likely and self.is_ready(name)):
            return False
        # One that lacks a package cannot be tried, but the user must hear about it.
        is_incomplete = loads_model and any(one in self._file.undefined for one in used)
        return is_incomplete or self._size_of(name, math.inf) is not None

    def _instantiates(self, value: ast.expr) -> bool:
        """Whether this is `Class(...)`, perhaps followed by the like of `.to(device)`."""
        while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
            if value.func.attr == "Sequential":
                return True
            value = value.func.value
        callee = ast.unparse(value.func) if isinstance(value, ast.Call) else ""
        return is_module_class(self._values.get(callee))

    def _is_loss(self, name: str) -> bool:
        return any(map(_LOSS.search, (name, type(self._values.get(name)).__name__)))

    def _is_block(self, name: str) -> bool:
        """A building block is named like one, has no layers, or is a function with arguments."""
        if name in self._classes:
            constructor = getattr(self._values.get(name), "__init__", None)
            return bool(_BLOCK.search(name)) or constructor is nn.Module.__init__
        if name in self._instances:
            return False
        held = self._classes_in(name) - self._parts
        return all(map(self._is_block, held)) if held else not self.is_ready(name)

    def _family(self, name: str) -> frozenset[str]:
        """The outermost classes that a name builds, without the words that give their size."""
        held = {name} if name in self._classes else self._classes_in(name)
        outermost = _preferring(sorted(held), lambda one: one in self.names) or [name]
        return frozenset(_SIZE.sub("", self._with_forward(one).lower()) for one in outermost)

    def _with_forward(self, name: str) -> str:
        """The name of the file's class from which a class has its `forward`."""
        bases = getattr(self._values.get(name), "__mro__", ())
        owner = next((base.__name__ for base in bases if "forward" in vars(base)), name)
        return owner if owner in self._classes else name

    def _classes_in(self, name: str) -> set[str]:
        """The file's classes that an instance holds, or that a factory mentions."""
        if name not in self._instances:
            return used_by([name], self._definitions).intersection(self._classes)
        types = {base for part in self._values[name].modules() for base in type(part).__mro__}
        return {one for one in self._classes if self._values.get(one) in types}


def _preferring(names: list[str], is_better: Callable[[str], bool]) -> list[str]:
    """The names that are better, or all if none is."""
    return list(filter(is_better, names)) or names


def _instances(values: dict[str, Any]) -> list[str]:
    """The first name of each module that is part of no other. One with no state is no model."""
    modules = {name: value for name, value in values.items() if isinstance(value, nn.Module)}
    inner = {id(part) for one in modules.values() for part in one.modules() if part is not one}
    first = {id(one): name for name, one in reversed(modules.items())}
    wholes = {name: one for name, one in modules.items() if first[id(one)] == name}
    return [name for name, one in wholes.items() if id(one) not in inner and one.state_dict()]
