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
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch import nn

from dotgrad.model.invocations import Invocation, Named
from dotgrad.producer.capture.records import HelperCall, ModuleCall, Value
from dotgrad.producer.capture.values import Values
from dotgrad.producer.frames import MODULE_FILE, is_user_file
from dotgrad.producer.internals import without_torch_function
from dotgrad.producer.tensors import named_tensors

Caller = HelperCall | ModuleCall | None

_TAKES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class CallStack:
    """
    Attributes:
        call: The innermost module call. `caller` is that too, or the helper that runs inside it.
    """

    def __init__(self, values: Values) -> None:
        self.call: ModuleCall | None = None
        self.caller: Caller = None
        self._values = values
        # For each running module, the frames of its running helpers, outermost first.
        self._helpers: list[list[FrameType]] = []

    def follow(self, frame: FrameType | None) -> None:
        """Update `caller`. The code in `frame` is about to call torch or a module."""
        if self.caller is None:
            return
        running, known = list[FrameType](), self._helpers[-1]
        while frame is not None and (code := frame.f_code).co_filename != MODULE_FILE:
            if code.co_name != "forward" and _is_helper(code):
                running.insert(0, frame)
            frame = frame.f_back
        while known != running[: len(known)] and isinstance(self.caller, HelperCall):
            known.pop()
            self.caller = self.caller.caller
        for helper in running[len(known) :]:
            known.append(helper)
            self.caller = HelperCall(helper.f_code.co_name, self.caller)

    def enter(self, module: nn.Module, args: Sequence[Any], frame: FrameType) -> ModuleCall:
        """`frame` is torch's, which calls the hooks and knows the keyword arguments."""
        outside: FrameType | None = frame
        while outside is not None and outside.f_code.co_filename == MODULE_FILE:
            outside = outside.f_back
        self.follow(outside)
        call = self.call = self.caller = ModuleCall(module, self.call, self.caller)
        self._helpers.append([])
        if code := _forward_of(type(module).__mro__):
            given = zip(code.co_varnames[1 : code.co_argcount], args, strict=False)
            call.arguments = self._named([*given, *frame.f_locals.get("kwargs", {}).items()])
        return call

    def leave(self, call: ModuleCall, output: Any) -> None:
        self._helpers.pop()
        self.call, self.caller = call.parent, call.caller
        classes = type(call.module).__mro__
        if isinstance(output, dict):
            call.results = self._named(dict.items(output))
        elif isinstance(output, tuple | list) and _forward_of(classes):
            names = getattr(output, "_fields", None)
            names = names or _returned_names(classes, len(output), call.parent is None)
            call.results = self._named(zip(names, output, strict=False))
        elif names := _returned_names(classes, None, False):
            call.results = self._named([(names[0], output)])

    def _named(self, given: Iterable[tuple[Any, Any]]) -> list[tuple[str, Value]]:
        with without_torch_function():
            return [
                (name, self._values.of(tensor))
                for name, value in dict(given).items()
                if name and isinstance(name, str) and value is not None
                for _, tensor in named_tensors(value, passively=True)
            ]


def _is_helper(code: CodeType) -> bool:
    """False for torch's code, a comprehension, and the wrapper that a decorator adds."""
    if not is_user_file(code.co_filename) or code.co_name.startswith(("<", "__")):
        return False
    return not (code.co_flags & _TAKES_ANYTHING and (code.co_freevars or code.co_argcount < 2))


@lru_cache(maxsize=1024)
def _forward_of(classes: tuple[type, ...]) -> CodeType | None:
    """Return None for torch's simple layers, which are drawn as one box and need no names."""
    forward = next(vars(each)["forward"] for each in classes if "forward" in vars(each))
    code = getattr(inspect.unwrap(forward), "__code__", None)
    is_simple = code and not is_user_file(code.co_filename) and code.co_argcount <= 2
    return None if is_simple else code


@lru_cache(maxsize=1024)
def _returned_names(classes: tuple[type, ...], count: int | None, by_method: bool) -> list[str]:
    """Read the names of `count` results, or of a single one, from the `return`s of `forward`.

    A name is empty where those statements disagree.
    """
    if (code := _forward_of(classes)) is None:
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


def invocations_of(
    made: Iterable[tuple[int, Caller]],
    paths: Mapping[int, str],
    node_of: Callable[[Value], tuple[int, int] | None],
) -> list[Invocation]:
    """`made` has each op with the code that made it, and `paths` each module's path by its id."""
    # For each invocation: its parent, its name, and whether it is a module's.
    heads, ops, modules = [(-1, "", True)], [list[int]()], dict[int, ModuleCall]()
    numbers: dict[Caller, int] = {None: 0}
    for op, innermost in made:
        new, outer = [], innermost
        while outer is not None and outer not in numbers:
            new.append(outer)
            outer = outer.caller
        for each in reversed(new):
            parent = numbers[each] = numbers[each.caller]
            name = each.name if isinstance(each, HelperCall) else paths.get(id(each.module))
            if name is None:  # An unregistered module is part of its caller.
                continue
            # A wrapper such as DDP has the path of the module inside it.
            if isinstance(each, HelperCall) or (name, True) != heads[parent][1:]:
                numbers[each] = len(heads)
                heads.append((parent, name, isinstance(each, ModuleCall)))
                ops.append([])
            if isinstance(each, ModuleCall):
                modules[numbers[each]] = each
        ops[numbers[innermost]].append(op)

    def named(values: Sequence[tuple[str, Value]]) -> tuple[Named, ...]:
        return tuple({Named(name, *at): None for name, value in values if (at := node_of(value))})

    return [
        Invocation(*head, tuple(ops[at]), named(call.arguments), named(call.results))
        if (call := modules.get(at)) and (call.arguments or call.results)
        else Invocation(*head, tuple(ops[at]))
        for at, head in enumerate(heads)
    ]
