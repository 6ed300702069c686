"""Follows the author's code: which module or helper function runs, and what it calls its tensors.

    def forward(self, x, c):              arguments `x` and `c`
        y = modulate(self.norm(x), c)     a helper, with the ops that it makes
        return y                          the result `y`

A helper's frame is dropped at the first torch call after it returns, so its tensors are freed in
time.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch import nn

from dotgrad.producer.capture.records import Caller, HelperCall, ModuleCall, TensorValue
from dotgrad.producer.capture.values import LiveValues
from dotgrad.producer.frames import MODULE_FILE, is_user_file
from dotgrad.producer.tensors import named_tensors

_TAKES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class CallStack:
    """
    Attributes:
        call: The innermost module call. `caller` is that too, or the helper that runs inside it.
    """

    def __init__(self, values: LiveValues) -> None:
        self.call: ModuleCall | None = None
        self.caller: Caller = None
        self._values = values
        # For each running module: torch's frame that calls it, and those of its running helpers.
        self._frames: list[tuple[FrameType, list[FrameType]]] = []

    def follow(self, frame: FrameType | None) -> None:
        """Update `caller`. The code in `frame` is about to call torch or a module."""
        if self.caller is None:
            return
        (start, known), running = self._frames[-1], []
        while frame is not start and frame is not None:
            code = frame.f_code
            if code.co_filename != MODULE_FILE and code.co_name != "forward" and _is_helper(code):
                running.append(frame)
            frame = frame.f_back
        if not (running or known):
            return
        running.reverse()
        while known != running[: len(known)] and isinstance(self.caller, HelperCall):
            known.pop()
            self.caller = self.caller.caller
        for helper in running[len(known) :]:
            known.append(helper)
            self.caller = HelperCall(helper.f_code.co_name, self.caller)

    def enter(self, module: nn.Module, args: Sequence[Any], frame: FrameType) -> ModuleCall:
        """`frame` is torch's, which calls the hooks and knows the keyword arguments."""
        self.follow(frame.f_back)
        call = self.call = self.caller = ModuleCall(module, self.call, self.caller)
        self._frames.append((frame, []))
        kind: type = type(module)
        if code := _forward_of(kind):
            given = zip(code.co_varnames[1 : code.co_argcount], args, strict=False)
            call.arguments = self._named(dict(given, **frame.f_locals.get("kwargs", {})))
        return call

    def leave(self, call: ModuleCall, output: Any) -> None:
        self._frames.pop()
        self.call, self.caller = call.parent, call.caller
        kind: type = type(call.module)
        if isinstance(output, dict):
            call.results = self._named(dict(dict.items(output)))
        elif isinstance(output, (tuple, list)) and _forward_of(kind):
            names = getattr(output, "_fields", None)
            names = names or _returned_names(kind, len(output), call.parent is None)
            call.results = self._named(dict(zip(names, output, strict=False)))
        elif (names := _returned_names(kind, None, False)) and names[0]:
            call.results = self._named({names[0]: output})

    def _named(self, given: Mapping[Any, Any]) -> list[tuple[str, TensorValue]]:
        return [
            (name, self._values.of(tensor))
            for name, value in given.items()
            if name and isinstance(name, str) and value is not None
            for _, tensor in named_tensors(value, passively=True)
        ]


def _is_helper(code: CodeType) -> bool:
    """False for torch's code, a comprehension, and the wrapper that a decorator adds."""
    if not is_user_file(code.co_filename) or code.co_name.startswith(("<", "__")):
        return False
    return not (code.co_flags & _TAKES_ANYTHING and (code.co_freevars or code.co_argcount < 2))


@lru_cache(maxsize=1024)
def _forward_of(kind: Any) -> CodeType | None:
    """Return None for torch's simple layers, which are drawn as one box and need no names."""
    forward = next(vars(each)["forward"] for each in kind.__mro__ if "forward" in vars(each))
    code = getattr(inspect.unwrap(forward), "__code__", None)
    is_simple = code and not is_user_file(code.co_filename) and code.co_argcount <= 2
    return None if is_simple else code


@lru_cache(maxsize=1024)
def _returned_names(kind: Any, count: int | None, by_method: bool) -> list[str]:
    """Read the names of `count` results, or of a single one, from the `return`s of `forward`.

    A name is empty where those statements disagree.
    """
    if (code := _forward_of(kind)) is None:
        return []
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
    """Return `x` for `x` or `x.view(...)`, and with `by_method`, `decode` for `self.decode(z)`."""
    method = ""
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        method, value = value.func.attr, value.func.value
    if not isinstance(value, ast.Name) or value.id not in (*code.co_varnames, *code.co_cellvars):
        return ""
    return value.id if value.id not in code.co_varnames[:1] else method if by_method else ""
