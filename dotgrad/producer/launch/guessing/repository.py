"""What a repository says about a model, in code, READMEs and config files. Nothing here is run.

The files are read as text, so one way serves Python, Markdown, comments, JSON, YAML and TOML.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dotgrad.producer.interpreter import warning_filter
from dotgrad.producer.launch.arguments import CONFIG_SUFFIXES

ExampleTensor = tuple[tuple[int, ...], str]  # Its shape, and `int64` or else nothing.

_MOST_FILES = 1500
_MOST_BYTES = 300_000
_LONGEST_EXPRESSION = 3000
_END_OF_VALUE = r"(?=[,)}#\n]|$)"
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv)
_WORDS = {"true": "True", "false": "False", "null": "None"}
_RANDOM_TENSOR = re.compile(
    r"torch\.(?:(randint\([^()\[]*)|(?:randn?|zeros|ones)\()[(\[]?((?:\s*\d+\s*,)+\s*\d+)\s*[)\],]"
)


class TextFile(NamedTuple):
    path: Path
    text: str

    def place(self, offset: int) -> str:
        return f"{path_text(self.path)}:{self.text.count(chr(10), 0, offset) + 1}"

    def calls(self, name: str) -> Iterator[tuple[ast.Call, int]]:
        """Each call of `name`, with its offset."""
        for match in re.finditer(rf"(?<!class )(?<!def )\b{name}\(", self.text):
            if isinstance(call := self._expression(match.start(), r"(?<=\))"), ast.Call):
                yield call, match.start()

    def setting(self, name: str) -> str | None:
        """The default of an option, or else the first value that a key or variable is given."""
        flag = name.replace("_", "[-_]")
        option = rf"""["']-+{flag}["'](?:(?!add_argument)[\s\S])*?default\s*="""
        if re.search(rf"--{name}\W[^\n]*store_true", self.text):
            return "False"
        sign = r"(?::[\w\[\]., |]+)?=(?!=)|(?<=[\"']):" if self._is_code() else "[=:]"
        for pattern in (option, rf"""\b{name}["']?[ \t]*(?:{sign})"""):
            for match in re.finditer(rf"{pattern}[ \t]*", self.text):
                if value := self.value(self._expression(match.end(), _END_OF_VALUE)):
                    return value
        return None

    def has_setting(self, name: str) -> bool:
        """Whether `name` is set. In a config file, its value may be a table of further ones."""
        is_key = not self._is_code() and re.search(rf'\b{name}"?[:\]]', self.text)
        return bool(is_key or self.setting(name))

    def _variable(self, name: str, at: int) -> str | None:
        """The value that a variable was last given above an offset."""
        pattern = re.compile(rf"(?<![\w.]){name} *(?::[\w\[\]. ]+)?=(?!=) *")
        if not (matches := [*pattern.finditer(self.text, 0, at)]):
            return None
        return self.value(self._expression(matches[-1].end(), _END_OF_VALUE), matches[-1].start())

    def value(
        self, node: ast.expr | None, at: int | None = None, scope: Mapping[str, Any] = {}
    ) -> str | None:
        """An expression as a text for `--arg`. Variables are looked up from an offset `at`."""
        if node is None:
            return None
        text = ast.unparse(node)
        with suppress(ValueError, TypeError):
            return arg_text(ast.literal_eval(node))
        if isinstance(node, ast.BinOp) and isinstance(node.op, _ARITHMETIC):
            sides = [self.value(side, at) or "" for side in (node.left, node.right)]
            if all(map(str.isdigit, sides)) and sides[1] != "0":
                node = ast.BinOp(ast.Constant(int(sides[0])), node.op, ast.Constant(int(sides[1])))
                return str(eval(ast.unparse(node)))
        if not (match := re.fullmatch(r"(?:(\w+)[\w.]*(?:\.|\['))?(\w+)(?:'\])?", text)):
            return None
        if not self._is_code():
            return _WORDS.get(text, text)
        if match[1] in ("nn", "F") or isinstance(scope.get(text), type):
            return f"py:{text}"
        if at is None:
            return None
        value = self.setting(match[2]) if match[1] else self._variable(text, at)
        return None if value == "None" else value

    def tensors(self, near: int) -> list[ExampleTensor]:
        """The random tensors that are made near an offset."""
        matches = _RANDOM_TENSOR.finditer(self.text, max(near - 300, 0), near + 800)
        nearest = sorted(matches, key=lambda match: match.start() < near)
        return [(tuple(map(int, one[2].split(","))), "int64" if one[1] else "") for one in nearest]

    def _is_code(self) -> bool:
        return self.path.suffix not in CONFIG_SUFFIXES

    def _expression(self, start: int, ends: str) -> ast.expr | None:
        """The shortest expression from `start` to one of the `ends`."""
        text = self.text[start : start + _LONGEST_EXPRESSION]
        for end in islice(re.finditer(ends, text), 100):
            with suppress(SyntaxError, ValueError), warning_filter("ignore"):
                return ast.parse(text[: end.start()], mode="eval").body
        return None


class Repository:
    """The text files around a model's file, those that are likeliest to be about it first."""

    def __init__(self, file: Path, root: Path | None) -> None:
        self._file, self._root = file, root

    @cached_property
    def texts(self) -> list[TextFile]:
        texts = []
        for path in sorted(set(islice(self._paths(), _MOST_FILES)), key=self._rank):
            with suppress(OSError):
                if path.is_file() and path.stat().st_size < _MOST_BYTES:
                    texts.append(TextFile(path, path.read_text("utf-8", "replace")))
        return texts

    def calls(self, name: str) -> list[tuple[TextFile, ast.Call, int]]:
        """Each call of the model's `name`. Those below an import from its file come first."""
        texts = [one for one in self.texts if name in one.text]
        # A folder with its own definition of that name is about another model.
        defines = {one.path for one in texts if re.search(rf"(?m)^(class|def) {name}\b", one.text)}
        foreign = {path.parent for path in defines} - {*self._file.parents} | defines - {self._file}
        texts = [one for one in texts if foreign.isdisjoint([one.path, one.path.parent])]
        importing = re.compile(rf"\b{re.escape(self._file.stem)} import\b")

        def is_unrelated(found: tuple[TextFile, ast.Call, int]) -> bool:
            file, _, at = found
            start = 0 if file.path.suffix == ".py" else at - 400  # A README has many examples.
            return file.path != self._file and not importing.search(file.text, start, at)

        return sorted(((one, *call) for one in texts for call in one.calls(name)), key=is_unrelated)

    def title(self) -> str:
        """The name of the repository, and the first line of its README."""
        readme = (one.text for one in self.texts if one.path.stem.lower() == "readme")
        return f"{(self._root or self._file).name} {next(readme, '').strip().partition(chr(10))[0]}"

    def tensors_near(self, *names: str) -> list[ExampleTensor]:
        """The random tensors near the first call of one of `names` that has any."""
        found = (text.tensors(at) for name in names for text, _, at in self.calls(name))
        return next(filter(None, found), [])

    def _paths(self) -> Iterator[Path]:
        """Breadth first from the model's folder, so that a limit cuts off the furthest."""
        folders = [self._file.parent] if self._root else []
        yield self._file
        for folder in islice(folders, _MOST_FILES):
            leads_up = folder != self._root and folder in self._file.parents
            found = [folder.parent] if leads_up else []
            _, inside, files = next(os.walk(folder), ("", [], []))
            if "pyvenv.cfg" not in files:
                found += [folder / name for name in sorted(inside) if name[0] not in "._"]
                paths = (folder / name for name in sorted(files))
                yield from (one for one in paths if one.suffix in (".py", ".md", *CONFIG_SUFFIXES))
            folders += [one for one in found if one not in folders and not one.is_symlink()]

    def _rank(self, path: Path) -> tuple[Any, ...]:
        shared = len(Path(os.path.commonpath([path, self._file])).parts)
        is_named = self._file.stem.lower() in path.stem.lower()
        is_example = (
            path.stem.lower() in ("hubconf", "readme") and path.parent in self._file.parents
        )
        return path != self._file, not is_example, -shared, not is_named, len(path.parts), path


def arg_text(value: Any) -> str:
    """A literal as `--arg` takes it. A word needs no quotes."""
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w-]*", value)
    return value if is_word and value.lower() not in ("none", "true", "false") else repr(value)


def path_text(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
