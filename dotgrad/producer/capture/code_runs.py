"""Follows the author's code: which module or helper function runs, and what it calls its tensors.

    def forward(self, x, c):              arguments `x` and `c`
        y = modulate(self.norm(x), c)     a helper, with the ops that it makes
        return y                          the result `y`

A frame is held only while it may be running, so that a helper's tensors are freed before the next
torch call, as they would be.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch import nn

from dotgrad.model.invocations import Invocation, Named
from dotgrad.producer.capture.records import CodeRun, Value
from dotgrad.producer.capture.values import Values
from dotgrad.producer.frames import is_user_file
from dotgrad.producer.internals import without_torch_function
from dotgrad.producer.tensors import named_tensors

_MODULE_CALL = inspect.getfile(nn.Module)
_PASSES_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class CodeRuns:
    """`current` is the innermost run. Outside any module there is none."""

    def __init__(self, values: Values) -> None:
        self.current: CodeRun | None = None
        self._values = values
        # For each module that is running, the frames of its helpers that are, outermost first.
        self._helpers: list[list[FrameType]] = []

    def follow(self, frame: FrameType | None) -> None:
        """The code in `frame` is about to call torch, or a module."""
        if not self._helpers:
            return
        running: list[FrameType] = []
        while frame is not None and frame.f_code.co_filename != _MODULE_CALL:
            if _is_helper(frame.f_code):
                running.insert(0, frame)
            frame = frame.f_back
        known = self._helpers[-1]
        while known != running[: len(known)] and self.current:
            known.pop()
            self.current = self.current.parent
        for helper in running[len(known) :]:
            known.append(helper)
            self.current = CodeRun(self.current, None, helper.f_code.co_name)

    def enter(self, module: nn.Module, args: Sequence[Any], frame: FrameType) -> None:
        """`frame` is torch's, which calls the hooks and knows the keyword arguments."""
        caller: FrameType | None = frame
        while caller is not None and caller.f_code.co_filename == _MODULE_CALL:
            caller = caller.f_back
        self.follow(caller)
        self.current = CodeRun(self.current, module)
        self._helpers.append([])
        if code := _forward_of(type(module).__mro__):
            given = dict(zip(code.co_varnames[1 : code.co_argcount], args, strict=False))
            self.current.arguments = self._named(given | frame.f_locals.get("kwargs", {}))

    def leave(self, output: Any) -> None:
        for _ in self._helpers.pop():
            self.current = self.current and self.current.parent
        assert self.current is not None
        run, self.current = self.current, self.current.parent
        if isinstance(output, dict):
            run.results = self._named(dict(dict.items(output)))
        elif code := _forward_of(type(run.module).__mro__):
            is_several = isinstance(output, tuple | list)
            names = getattr(output, "_fields", None) if is_several else None
            names = names or _returned_names(
                code, len(output) if is_several else None, is_several and run.parent is None
            )
            run.results = self._named(
                dict(zip(names, output if is_several else [output], strict=False))
            )

    def _named(self, given: Mapping[Any, Any]) -> list[tuple[str, Value]]:
        with without_torch_function():
            return [
                (name, self._values.of(tensor))
                for name, value in given.items()
                if name and isinstance(name, str)
                for _, tensor in named_tensors(value, passively=True)
            ]


@lru_cache(maxsize=4096)
def _is_helper(code: CodeType) -> bool:
    """Not so for `forward`, a comprehension, or the wrapper that a decorator puts around one."""
    is_wrapper = code.co_flags & _PASSES_ON and (code.co_freevars or code.co_argcount < 2)
    is_special = code.co_name == "forward" or code.co_name.startswith(("<", "__"))
    return is_user_file(code.co_filename) and not (is_wrapper or is_special)


@lru_cache(maxsize=1024)
def _forward_of(classes: tuple[type, ...]) -> CodeType | None:
    """None for torch's simple layers, which are one box and so need no names."""
    forward = next(vars(each)["forward"] for each in classes if "forward" in vars(each))
    code = getattr(inspect.unwrap(forward), "__code__", None)
    is_simple = code and not is_user_file(code.co_filename) and code.co_argcount <= 2
    return None if is_simple else code


@lru_cache(maxsize=1024)
def _returned_names(code: CodeType, count: int | None, by_method: bool) -> list[str]:
    """For `count` results, or for one alone. Where `return` statements disagree, there is none."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except (OSError, SyntaxError, ValueError):
        return []
    rows, nodes = [], list(ast.iter_child_nodes(function))
    for node in nodes:
        if isinstance(node, ast.Return) and node.value:
            several = node.value.elts if isinstance(node.value, ast.Tuple | ast.List) else None
            if (None if several is None else len(several)) == count:
                rows.append([_name_of(each, code, by_method) for each in several or [node.value]])
        elif not isinstance(node, ast.FunctionDef | ast.expr):
            nodes += ast.iter_child_nodes(node)
    columns = ({*column} - {""} for column in zip(*rows, strict=True))
    return [names.pop() if len(names) == 1 else "" for names in columns]


def _name_of(value: ast.expr, code: CodeType, by_method: bool) -> str:
    """`x` for `x` or `x.view(...)`. `by_method`, it is `decode` for `self.decode(z)`."""
    method = ""
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        method, value = value.func.attr, value.func.value
    if not isinstance(value, ast.Name) or value.id not in (*code.co_varnames, *code.co_cellvars):
        return ""
    return value.id if value.id not in code.co_varnames[:1] else method if by_method else ""


def invocations_of(
    made: Iterable[tuple[int, CodeRun | None]],
    paths: Mapping[int, str],
    node_of: Callable[[Value], tuple[int, int] | None],
) -> list[Invocation]:
    """`made` has each op with the run that made it, and `paths` each module's, by its id."""
    found, ops = [Invocation(-1, "")], [list[int]()]
    numbers: dict[CodeRun | None, int] = {None: 0}

    def named(values: list[tuple[str, Value]]) -> tuple[Named, ...]:
        places = ((name, node_of(value)) for name, value in values)
        return tuple(dict.fromkeys(Named(name, *place) for name, place in places if place))

    for op, innermost in made:
        new, outer = [], innermost
        while outer is not None and outer not in numbers:
            new.append(outer)
            outer = outer.parent
        for run in reversed(new):
            number = numbers[run] = numbers[run.parent]
            name = run.name if run.module is None else paths.get(id(run.module))
            if name is None:  # An unregistered module is part of its caller.
                continue
            # A wrapper such as DDP has the path of the module inside it.
            if run.module is None or (name, True) != found[number][1:3]:
                found.append(Invocation(number, name, run.module is not None))
                ops.append([])
                number = numbers[run] = len(found) - 1
            arguments, results = named(run.arguments), named(run.results)
            found[number] = found[number]._replace(arguments=arguments, results=results)
        ops[numbers[innermost]].append(op)
    return [each._replace(ops=tuple(own)) for each, own in zip(found, ops, strict=True)]
