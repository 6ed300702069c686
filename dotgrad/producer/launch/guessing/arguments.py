"""Values for the arguments that the user did not give: the repository's own, or else stand-ins."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from dotgrad.base.errors import DotgradError
from dotgrad.producer.launch import arguments
from dotgrad.producer.launch.arguments import CONFIG_SUFFIXES, Factory, MissingFieldError
from dotgrad.producer.launch.guessing.repository import Repository, TextFile, arg_text, path_text
from dotgrad.producer.launch.guessing.search import with_value
from dotgrad.producer.launch.loading import is_module_class
from dotgrad.producer.launch.request import Guessed
from dotgrad.producer.launch.user_code import failing_lines

ArgumentGuess = tuple[tuple[str, str], ...]  # Each key with the text of its value.

# The first that matches a name. The sizes divide one another, as widths, heads and patches must.
_STAND_INS = {
    r"^(is|use|with|has|add|no)_|bias|bidir|pretrained|_first$|affine|verbose": "False",
    r"device": "cpu",
    r"drop|prob|^p$|alpha|momentum|(^|_)lr$": "0.1",
    r"(^|_)eps": "1e-05",
    r"(idx|index|_id)$|^pad": "0",
    r"stride|dilation|groups": "1",
    r"kernel|^ksize|^(in|input|img|image|n)_?(c|ch|chans?|channels?|nc)$|^nc$": "3",
    r"patch": "8",
    r"dim|size|width|resol": "64",
    r"^n$|head|layer|depth|blocks|stack|expert|top_?k|batch": "2",
    r"ratio|factor|scale|mult|expan": "2",
    r"class|label": "10",
}
_COMPARED_WITH = r"""(?:["']\])? *(?:==|(?:not )?in) *[\[({]?["']([A-Za-z][\w-]*)["']"""
_NOT_THE_MODEL = re.compile("pretrained|checkpoint|ckpt|path")


class ArgumentGuesses:
    """Guesses for one class or function. Those for the `other` model of a pair go first."""

    def __init__(
        self,
        factory: Factory,
        given: Mapping[str, str],
        repository: Repository,
        scope: Mapping[str, Any],
        other: Guessed,
    ) -> None:
        self._factory, self._given, self._repository = factory, given, repository
        self._scope, self._other = scope, other
        self._origins = dict.fromkeys(other.defaults.items(), "the other model")
        self._origins |= {(key, other.args[key]): place for key, place in other.origins.items()}
        self._sources: dict[str, TextFile] = {}

    def origins(self, guess: ArgumentGuess) -> dict[str, str]:
        """Where the repository states each value. The others are stand-ins."""
        return {one[0]: self._origins[one] for one in guess if one in self._origins}

    def first(self) -> ArgumentGuess:
        """A value for each required argument: from a call, a config or an option, or a stand-in."""
        missing = arguments.missing(self._factory, self._given)
        found: dict[str, str] = {}
        for name in arguments.required(self._factory):
            is_open = name not in self._given and name not in missing
            if is_open and not arguments.class_for(name, self._factory):
                found |= self._config(name)
        objects = {key[: key.rfind(".") + 1]: owner for key, owner in missing.items()}
        for prefix, owner in objects.items():
            wanted = [key for key in missing if key[: key.rfind(".") + 1] == prefix]
            found |= self._from_call(owner, prefix, wanted)
            rest = [key for key in wanted if key not in found]
            self._choose_source(prefix, [key.removeprefix(prefix) for key in rest])
            found |= {key: next(self._values(key, owner)) for key in rest}
        free = {*found, *arguments.parameters(self._factory)} - self._given.keys()
        found |= {key: text for key, text in self._other.defaults.items() if key in found}
        found |= {key: text for key, text in self._other.args.items() if key in free}
        return tuple(found.items())

    def defaults(self) -> dict[str, str]:
        """The literal defaults of the arguments that the user did not give."""
        declared = arguments.parameters(self._factory).values()
        plain = (one for one in declared if isinstance(one.default, int | float | str | tuple))
        return {one.name: arg_text(one.default) for one in plain if one.name not in self._given}

    def changes(self, guess: ArgumentGuess, error: BaseException) -> Iterator[ArgumentGuess]:
        """Other guesses, first for the arguments that the failing lines name."""
        if isinstance(error, MissingFieldError) and (key := error.args[0]) not in dict(guess):
            name = key.rpartition(".")[2]
            if name.isidentifier() and f".{name}(" not in failing_lines(error):  # Not a method.
                yield (*guess, (key, next(self._values(key, self._factory))))
            return
        if isinstance(error, OSError) and self.defaults().get("pretrained") == "True":
            yield with_value(guess, "pretrained", "False")
        words = re.findall(r"\w+", f"{error} {failing_lines(error)}")
        keys = [key for key, text in guess if not text.startswith("@")]
        named = [key for key in (*keys, *self._unset()) if key.rpartition(".")[2] in words]
        stand_ins = [key for key in keys if key not in self.origins(guess)]
        for group in (named, stand_ins, keys):
            values = [self._alternatives(key, dict(guess).get(key, "")) for key in group]
            for turn in zip_longest(*values):
                for key, text in zip(group, turn, strict=True):
                    yield with_value(guess, key, text) if text else guess

    def _alternatives(self, key: str, text: str) -> list[str]:
        values = [*self._values(key, self._factory)]
        if text.isdigit():
            values += [f"({text}, {text})", _as_list(text)]
        elif re.fullmatch(r"'[\d, ]+'", text):  # An option's default that stands for a list.
            values.append(f"[{text[1:-1]}]")
        nested = ["{}"] if "." in key else []
        return [*values, "None", "2", "64", *nested, "3", "256", "0.1"]

    def _unset(self) -> Iterator[str]:
        """The keys whose default only says that there is no value yet."""
        factories = {"": self._factory}
        for name in arguments.parameters(self._factory).keys() - self._given.keys():
            if kind := arguments.class_for(name, self._factory):
                factories[f"{name}."] = kind
        for prefix, factory in sorted(factories.items()):
            declared = arguments.parameters(factory).values()
            names = [one.name for one in declared if repr(one.default) in ("None", "-1")]
            if prefix:
                names += re.findall(r"self\.(\w+) = (?:0|-1|None)\s", arguments.source_of(factory))
            yield from (prefix + name for name in names if prefix + name not in self._given)

    def _from_call(self, factory: Factory, prefix: str, wanted: list[str]) -> dict[str, str]:
        """The arguments of the call of `factory` that states most of those `wanted`."""
        declared, best, most = arguments.parameters(factory), {}, 0
        given = {key.removeprefix(prefix).partition(".")[0] for key in self._given}
        for text, call, at in self._repository.calls(getattr(factory, "__name__", "?")):
            nodes = dict(zip(declared, call.args, strict=False))
            nodes |= {one.arg: one.value for one in call.keywords if one.arg}
            if len(call.args) > len(declared) or not nodes.keys() <= declared.keys():
                continue
            nodes.pop("device", None)
            # Of an optional argument, only a literal is surely meant for this model.
            values = {
                key: text.value(node, at if prefix + key in wanted else None, self._scope)
                for key, node in nodes.items()
                if prefix + key in wanted or not (key in given or _NOT_THE_MODEL.search(key))
            }
            stated = {
                (prefix + key, value): text.place(at)
                for key, value in values.items()
                if value and value != arg_text(declared[key].default)
            }
            if (count := sum(key in wanted for key, _ in stated)) > most:
                best, most = stated, count
        self._origins |= best
        return dict(best.keys())

    def _config(self, name: str) -> dict[str, str]:
        """A config file for the argument `name`, if one has most of the fields that are read."""
        read = arguments.fields_read(name, _source(self._factory))
        source = self._choose_source(f"{name}.", sorted(read))
        with suppress(DotgradError, TypeError):  # It is code, or no table.
            if source and 2 * len(read & {*arguments.read_config(source.path)}) > len(read):
                text = f"@{os.path.relpath(source.path)}"
                self._origins[name, text] = path_text(source.path)
                return {name: text}
        return {}

    def _choose_source(self, prefix: str, names: list[str]) -> TextFile | None:
        """Find the file that sets most of `names`. The keys with `prefix` get values from it."""
        title, scores = getattr(self._factory, "__name__", ""), {}
        for text in self._repository.texts if names else ():
            path, has_options = text.path, "add_argument" in text.text
            is_config = path.suffix in CONFIG_SUFFIXES or arguments.CONFIG_NAME.search(path.stem)
            is_about = bool(is_config and re.search(rf"\b{title}\b", text.text))
            there = [name for name in names if has_options or (is_config and name in text.text)]
            count = sum(map(text.has_setting, there))
            if count >= (1 if is_about else max(2, len(names) / 2)):
                scores[text] = count, is_about
        if scores:
            self._sources[prefix] = max(scores, key=scores.__getitem__)
        return self._sources.get(prefix)

    def _values(self, key: str, factory: Factory) -> Iterator[str]:
        """Values to try: the repository's, then by how the code uses the key, then by its name."""
        name = key.rpartition(".")[2]
        if key in self._other.args:
            yield self._other.args[key]
        text = self._sources.get(key[: key.find(".") + 1])
        if text and (value := text.setting(name)) and value != "None" and "device" not in name:
            self._origins[key, value] = path_text(text.path)
            yield value
        source = _source(factory)
        if "." in key and arguments.fields_read(name, source.replace("']", "").replace('"]', "")):
            yield "{}"
        annotation = str(getattr(arguments.parameters(factory).get(name), "annotation", ""))
        compared = re.findall(rf"\b{name}{_COMPARED_WITH}", source)
        yield from (compared + re.findall(r"\['(\w+)'", annotation))[:4]
        if re.search(rf"\b{name}\(", source) and "act" in name:
            yield "py:nn.ReLU"
        elif re.search(rf"(?<!\.)\b{name}\(", source):
            classes = [key for key, one in self._scope.items() if is_module_class(one)]
            yield from (f"py:{one}" for one in classes if name.lower() in one.lower())
        by_name = (one for words, one in _STAND_INS.items() if re.search(words, name.lower()))
        value = next(by_name, "2" if re.search(rf"range\([\w.]*\b{name}\b", source) else "64")
        is_iterated = re.search(rf"\b{name}\[|(?:\bin|len\(|enumerate\() *[\w.]*\b{name}\b", source)
        if is_iterated or re.search("(?i)list|sequence", annotation):
            yield _as_list(value)
        is_tested = value == "64" and re.search(rf"\b(if|not) [\w.]*\b{name}(:| else)", source)
        yield "False" if "bool" in annotation or is_tested else value


def _source(factory: Factory) -> str:
    """Return a class's source, or a function's whole file, since it passes its arguments on."""
    whole = inspect.getmodule(factory) if inspect.isfunction(factory) else factory
    return arguments.source_of(whole)


def _as_list(value: str) -> str:
    """Return a list of four such values. Widths grow from stage to stage."""
    return "[16, 32, 64, 128]" if value == "64" else f"[{', '.join([value] * 4)}]"
