"""Runs a model's file, and the files beside it that it imports, one statement at a time.

A statement that is not needed, would do harm or fails is left out. Its names stay undefined, so
the reason becomes an error only if the model uses one of them. An import inside `try`, or inside
a function, behaves as it does alone.
"""

from __future__ import annotations
import __future__

import argparse
import ast
import codecs
import copy
import importlib
import linecache
import math
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from dotgrad.base.errors import DotgradError
from dotgrad.base.progress import log
from dotgrad.producer.frames import is_installed
from dotgrad.producer.interpreter import patched
from dotgrad.producer.launch import statements
from dotgrad.producer.launch.effects import Refused, effects_refused
from dotgrad.producer.launch.user_code import UserCodeError, as_program, reported

_MODULE_CLASS = re.compile(r"^class \w+\(.*\):.*\n(?:[ \t].*\n|\n)*", re.MULTILINE)
_DISTRIBUTIONS = {
    "cv2": "opencv-python",
    "PIL": "pillow",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
_INSTALL = "which is not installed; run"
_Import = ast.Import | ast.ImportFrom


class ModelFile:
    """A model's file as a module that is not `__main__`, or a module by its dotted name.

    Attributes:
        root: The top folder of the file's repository.
        undefined: Why a name is not defined, in this file or in one that it imports.
        missing: The packages that are not installed.
        left_out: The place of each statement of this file that was stopped, and why.
        caveats: What those may have done to the model.
        mentions_cuda: Whether the word `cuda` is in one of the files that were run.
    """

    def __init__(self, place: str, model: str, device: torch.device) -> None:
        self.path, self._model = Path(place), model
        is_module = all(map(str.isidentifier, place.split("."))) and not place.endswith(".py")
        self._imported = place if is_module and model and not self.path.is_file() else None
        self.tree = ast.parse(f"import {place}") if self._imported else _parsed(self.path)
        self._file = self.path.resolve()
        self.root = _root(self._file)
        stem = "_dotgrad_importer" if self._imported else self._file.stem
        self.module = ModuleType(
            f"_dotgrad_{stem}" if stem in (*sys.modules, *self._file.parent.parts) else stem
        )
        self.module.__file__ = str(self._file)
        self.scope = vars(self.module)
        # Names that a pasted class uses without importing them. The file's own replace them.
        self.scope.update(torch=torch, nn=nn, F=nn.functional, math=math, device=device)
        self.undefined: dict[str, str] = {}
        self.missing: dict[str, None] = {}
        self.left_out: list[str] = []
        self.caveats: list[str] = []
        self.mentions_cuda = False
        self._is_plain_import = False

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Run the file. Afterwards, what it imported from its repository is forgotten."""
        known, first, above = set(sys.modules), self._import_folders(), self._file.parents[1:]
        sys.modules[self.module.__name__] = self.module
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            with as_program([str(self.path)], list(map(str, first))):
                sys.path += [str(one) for one in above if one.is_relative_to(self.root)]
                with (
                    reported(f"running {self.path}"),
                    effects_refused(except_by_models=True),
                    # An option that is required but not given is then None.
                    patched(argparse.ArgumentParser, "error", lambda *_: None),
                ):
                    self.run(self.tree, self.module)
                if self._imported:
                    with reported(f"importing {self._imported}"):
                        self.module = importlib.import_module(self._imported)
                    self.scope = vars(self.module)
                yield
        except UserCodeError as error:
            if reason := self.reason_for(error.__cause__):
                raise DotgradError(reason) from error.__cause__
            raise
        finally:
            sys.meta_path.remove(self)
            for name in [name for name in sys.modules.keys() - known if self._is_own(name)]:
                del sys.modules[name]

    def _import_folders(self) -> list[Path]:
        """The folders to import from. A file with relative imports is also given its package."""
        folder = self._file.parent
        levels = [one.level for one in ast.walk(self.tree) if isinstance(one, ast.ImportFrom)]
        top = [folder, *folder.parents][min(max([1, *levels]), len(folder.parts)) - 1]
        while (top.parent / "__init__.py").exists() and top != top.parent:
            top = top.parent
        folders = [folder, Path.cwd()]
        if any(levels) or (top / "__init__.py").exists():
            # A file that is named like its package must not hide that.
            folders.insert(0 if (folder / f"{top.name}.py").exists() else 2, top.parent)
        if any(levels):
            self.module.__package__ = ".".join(folder.relative_to(top.parent).parts)
        return folders

    def location(self) -> tuple[Path, Path | None]:
        """The model's file, and its repository unless it is part of an installed package."""
        file = Path(self.module.__file__ or self._file)
        return file, self.root if self._holds(file) else None

    def _is_own(self, module: str) -> bool:
        scope = getattr(sys.modules[module], "__dict__", {})
        places = [scope.get("__file__"), *getattr(scope.get("__path__"), "_path", ())]
        return any(map(self._holds, places))

    def _holds(self, file: Any) -> bool:
        return bool(file) and Path(file).is_relative_to(self.root) and not is_installed(str(file))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, _: Any = None
    ) -> ModuleSpec | None:
        """The import hook that has the repository's other files run in the same way."""
        spec = PathFinder.find_spec(name, path) if self._is_plain_import else None
        if spec and isinstance(spec.loader, SourceFileLoader) and self._holds(spec.origin):
            spec.loader = _Loader(name, spec.loader.path, self)
        return spec

    def run(self, tree: ast.Module, module: ModuleType) -> None:
        """Run the statements of a file that are needed and harmless, in `module`."""
        self.mentions_cuda |= "cuda" in ast.unparse(tree)
        unneeded = statements.unneeded(tree, self._model if module is self.module else None)
        late = statements.set_in_main(tree, vars(module)) if module is self.module else []
        flags, pending = 0, (tree.body + late)[::-1]
        while pending:
            statement = pending.pop()
            place = f"{Path(str(module.__file__)).name}:{statement.lineno}"
            if statement in unneeded:
                reason = f"{place} was skipped, since the model did not seem to need it"
                self.undefined |= dict.fromkeys(statements.bound_by(statement), reason)
            elif isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
                flags |= sum(getattr(__future__, one.name).compiler_flag for one in statement.names)
            elif isinstance(statement, _Import) and len(statement.names) > 1:
                pending += [_with_alias(statement, alias) for alias in statement.names[::-1]]
            else:
                # An annotation may name what is undefined.
                lazy = __future__.annotations.compiler_flag if self.missing else 0
                try:
                    pending += self._execute(statement, module, flags | lazy)[::-1]
                except (Exception, SystemExit, Refused) as error:
                    self._leave_out(statement, module, place, error)

    def _execute(self, statement: ast.stmt, module: ModuleType, flags: int) -> list[ast.stmt]:
        """Run a statement. Of an `if`, only run the test, and return the branch to take."""
        file = str(module.__file__)
        with patched(self, "_is_plain_import", isinstance(statement, _Import)):
            if isinstance(statement, ast.If):
                test = compile(ast.Expression(statement.test), file, "eval", dont_inherit=True)
                return statement.body if eval(test, vars(module)) else statement.orelse
            exec(compile(ast.Module([statement], []), file, "exec", flags, True), vars(module))
        return []

    def _leave_out(
        self, statement: ast.stmt, module: ModuleType, place: str, error: BaseException
    ) -> None:
        scope, bound = vars(module), statements.bound_by(statement)
        reason = self.reason_for(error, place)
        if module is self.module:
            self._raise_if_fatal(statement, error, reason)
        if isinstance(error, ModuleNotFoundError) and reason:
            self.missing[str(error.name)] = None
        elif reason is None:
            is_stopped = isinstance(error, Refused)
            cause = f"failed ({type(error).__name__}: {error})"
            reason = f"{place} would {error}, and was stopped" if is_stopped else f"{place} {cause}"
            if module is self.module:
                self.left_out.append(reason)
        self.undefined |= dict.fromkeys(bound, reason)
        # A name that was to be changed must not pass for the finished one.
        if isinstance(statement, statements.Assignment) and not isinstance(error, Refused):
            for name in bound:
                if not isinstance(scope.get(name), ModuleType):
                    scope.pop(name, None)

    def _raise_if_fatal(
        self, statement: ast.stmt, error: BaseException, reason: str | None
    ) -> None:
        """Raise a fault in the model itself. Note a failure that may have left it unfinished."""
        used = [self.scope.get(name) for name in statements.globals_in(statement)]
        takes_model = any(isinstance(value, nn.Module) for value in used)
        is_about_model = takes_model or any(map(is_module_class, used))
        is_bug = not (reason or isinstance(error, OSError | SystemExit | Refused))
        if is_bug and (is_about_model or isinstance(statement, ast.ClassDef)):
            raise error
        sets_model = any(map(statements.MODEL_NAME.fullmatch, statements.bound_by(statement)))
        lacks_package = reason and _INSTALL in reason and not isinstance(statement, _Import)
        if lacks_package and sets_model and not self._model:
            raise DotgradError(str(reason))
        if takes_model and not isinstance(error, Refused):
            self.caveats.append(f"Line {statement.lineno} uses the model, but could not be run.")

    def reason_for(self, error: BaseException | None, place: str = "the model") -> str | None:
        """If an error is due to a missing package or an undefined name, its original cause."""
        if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
            package = _DISTRIBUTIONS.get(error.name, error.name.replace("_", "-"))
            return f"{place} needs {error.name}, {_INSTALL} `pip install {package}`"
        is_of_module = isinstance(getattr(error, "obj", None), ModuleType)
        if isinstance(error, NameError | ImportError) or is_of_module:
            names = re.findall(r"(?:name|attribute) '(\w+)'", str(error))
            found = self.undefined.get(names[0]) if names else None
            return found or (self.undefined.get("*") if isinstance(error, NameError) else None)
        return None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, file: ModelFile) -> None:
        super().__init__(name, path)
        self._file = file

    def exec_module(self, module: ModuleType) -> None:
        self._file.run(ast.parse(self.get_data(self.path), self.path), module)


def is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _with_alias(statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> ast.stmt:
    single = copy.copy(statement)
    single.names = [alias]
    return single


def _root(file: Path) -> Path:
    """The nearest repository around a file, or else the nearest folder with a README."""
    folders = [folder for folder in file.parents[:-1] if folder != Path.home()]
    repositories = (folder for folder in folders if (folder / ".git").exists())
    documented = (folder for folder in folders[:4] if any(folder.glob("README*")))
    return next(repositories, None) or next(documented, file.parent)


def _parsed(path: Path) -> ast.Module:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DotgradError(f"cannot be read: {error.strerror}", file=str(path)) from None
    try:
        return ast.parse(data, str(path))
    except (SyntaxError, ValueError):
        text = _cleaned(data)
    if path.suffix != ".py" and _MODULE_CLASS.search(text):
        log.info(f"{path} is not valid Python, so only the classes in it are run")
        text = _only_classes(text)
    # TorchScript and tracebacks look the source up again.
    file = str(path.resolve())
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    try:
        return ast.parse(text, str(path))
    except (SyntaxError, ValueError) as error:
        cause = getattr(error, "msg", error)
        line = getattr(error, "lineno", None)
        raise DotgradError(f"not valid Python: {cause}", file=str(path), line=line) from None


def _cleaned(data: bytes) -> str:
    """The text without what editors and web pages add. Line numbers stay as they were."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", "replace")
    text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").replace("\u200b", "")
    return textwrap.dedent(re.sub(r"(?m)^[ \t]*```.*$", "", text)) + "\n"


def _only_classes(text: str) -> str:
    kept = ""
    for match in _MODULE_CLASS.finditer(text):
        kept += "\n" * (text.count("\n", 0, match.start()) - kept.count("\n")) + match[0]
    return kept
