"""Finds the top-level statements that a file's model needs, as far as the source tells.

    width = 64                       needed: the model reads it
    data = load("train.csv")         not needed
    model = Net(width)               needed
    model.stem.requires_grad_(False) needed: it may change the model
    for x in data: ... .backward()   never run

A file that neither trains, saves nor loads data is run whole.
`effects.py` stops what the source does not show.
"""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TypeGuard

Definition = ast.ClassDef | ast.FunctionDef
_Declaration = Definition | ast.Import | ast.ImportFrom
Assignment = ast.Assign | ast.AnnAssign | ast.AugAssign

MODEL_NAME = re.compile(r"((get|build|make|create|load)_?)?(model|net|network)", re.IGNORECASE)

_TRAINS = re.compile("backward|step|fit|grad")
_HAS_EFFECTS = re.compile(
    rf"{_TRAINS.pattern}|(\w+_)?(save|dump|export|download|upload|push)\w*|DataLoader|imwrite|show|sleep"
)
_MAY_BE_MODEL = re.compile("model|net|example_inputs", re.IGNORECASE)
_SETTING = re.compile(r"torch\.|sys\.|os\.(environ|chdir)|[\w.]*seed", re.IGNORECASE)


def definitions_in(tree: ast.Module) -> dict[str, Definition]:
    return {one.name: one for one, _ in _leaves(tree.body) if isinstance(one, Definition)}


def unneeded(tree: ast.Module, model: str | None) -> set[ast.stmt]:
    """The statements to leave out.

    Args:
        model: The model's name, or "" if that is still to be found. None for a file that is
            imported, of which any variable may be needed.
    """
    definitions = definitions_in(tree)
    leaves = dict(_leaves(tree.body))
    # The names that each statement reads. One that declares anything is always run.
    reads = {
        one: _with_uses(tests | globals_in(one), definitions)
        for one, tests in leaves.items()
        if not any(isinstance(node, _Declaration) for node in ast.walk(one))
    }
    acting = {one for one in reads if _calls(one, _HAS_EFFECTS, definitions)}
    never = {one for one in acting if not isinstance(one, Assignment) or trains(one, definitions)}
    if model is None or not acting:
        return never

    # The file is a script. What may be a model is needed, and so is all that this depends on.
    factories = {
        name
        for name, one in definitions.items()
        if _MAY_BE_MODEL.search(name) or "nn." in ast.unparse(one)
    }
    models = _model_variables(reads, {*factories, "nn"}, ast.unparse(tree))
    models.add(model.partition(".")[0])
    never |= {one for one in reads if _loops_over_calls(one, models)}
    functions = {name for name in factories if isinstance(definitions[name], ast.FunctionDef)}
    factories -= {name for name in functions if trains(definitions[name], definitions)}
    always = (one for one in leaves if one not in reads and not isinstance(one, ast.FunctionDef))
    variables = {name for one in reads for name in bound_by(one)}
    needed = _with_uses(models.union(factories, *map(globals_in, always)), definitions) & variables
    kept: set[ast.stmt] = set()
    count = -1
    while count < len(kept):
        count = len(kept)
        for one in reversed(reads):  # What a statement needs is mostly set above it.
            if one not in never and _may_affect(one, needed, reads[one] & variables):
                kept.add(one)
                needed |= reads[one] & variables
    return reads.keys() - kept


def set_in_main(tree: ast.Module, defined: Collection[str]) -> list[ast.stmt]:
    """The assignments and imports under `__main__` that set the globals which a class needs."""
    definitions = definitions_in(tree)
    defined = {*defined, *(name for one, _ in _leaves(tree.body) for name in bound_by(one))}
    classes = [name for name, one in definitions.items() if isinstance(one, ast.ClassDef)]
    wanted = used_by(classes, definitions) - defined
    found: list[ast.stmt] = []
    for one in reversed([one for block in filter(_is_main, tree.body) for one in block.body]):
        is_plain = isinstance(one, ast.Assign | ast.Import | ast.ImportFrom)
        if is_plain and wanted & bound_by(one) and not trains(one, definitions):
            wanted |= globals_in(one) - defined
            found.insert(0, one)
    return found


def _is_main(statement: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def trains(node: ast.AST, definitions: Mapping[str, Definition]) -> bool:
    return _calls(node, _TRAINS, definitions)


def _model_variables(
    reads: Mapping[ast.stmt, set[str]], factories: set[str], text: str
) -> set[str]:
    """The variables that may hold a model, or a part of one."""
    models = set(re.findall(r"(\w+)\.(?:parameters|state_dict)\(", text))
    for one, used in reads.items():
        if isinstance(one, Assignment):
            is_part = bool(used & models) and used <= models | vars(builtins).keys()
            is_made = is_part or bool(used & factories)
            models |= {name for name in bound_by(one) if is_made or _MAY_BE_MODEL.search(name)}
    return models


def _may_affect(statement: ast.stmt, needed: set[str], variables: set[str]) -> bool:
    """Whether a statement, which reads `variables`, may set or change what is `needed`."""
    if not needed.isdisjoint(bound_by(statement)) or _SETTING.match(ast.unparse(statement)):
        return True
    if isinstance(statement, Assignment):  # As in `handle = model.register_forward_hook(...)`.
        is_method = isinstance(call := statement.value, ast.Call) and "." in ast.unparse(call.func)
        return is_method and _root(statement.value) in needed
    return not ast.unparse(statement).startswith("print(") and not needed.isdisjoint(variables)


def _loops_over_calls(statement: ast.stmt, models: set[str]) -> bool:
    """Whether a statement calls one of `models` in a loop, as an evaluation does."""
    loops = (node for node in ast.walk(statement) if isinstance(node, ast.For | ast.While))
    calls = (node for loop in loops for node in ast.walk(loop) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func) in models for call in calls)


def _calls(node: ast.AST, names: re.Pattern[str], definitions: Mapping[str, Definition]) -> bool:
    """Whether `node`, or a function of the file that it uses, calls one of these."""
    functions = {key: one for key, one in definitions.items() if isinstance(one, ast.FunctionDef)}
    used = _with_uses(globals_in(node), functions) & functions.keys()
    return any(
        isinstance(each, ast.Call) and names.fullmatch(ast.unparse(each.func).rpartition(".")[2])
        for one in (node, *(functions[name] for name in used))
        for each in ast.walk(one)
    )


def _leaves(body: Sequence[ast.stmt]) -> Iterator[tuple[ast.stmt, set[str]]]:
    """The statements outside `__main__` blocks, with the names that the `if`s around them read."""
    for statement in body:
        if not isinstance(statement, ast.If):
            yield statement, set()
            continue
        taken = [] if _is_main(statement) else statement.body
        for leaf, tests in _leaves(taken + statement.orelse):
            yield leaf, tests | globals_in(statement.test)


def bound_by(statement: ast.stmt) -> set[str]:
    """The global names that a statement sets, or sets an attribute or item of."""
    if isinstance(statement, Definition):
        return {statement.name}
    bound, stack = set(), list[ast.AST]([statement])
    while stack:
        node = stack.pop()
        if isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, Definition):
            bound.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store) and (name := _root(node)):
            bound.add(name)
        elif not isinstance(node, ast.comprehension):
            stack += ast.iter_child_nodes(node)
    return bound


def _root(node: ast.AST | None) -> str | None:
    """The `a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _with_uses(names: set[str], definitions: Mapping[str, Definition]) -> set[str]:
    return names | used_by(names, definitions)


def used_by(users: Iterable[str], definitions: Mapping[str, Definition]) -> set[str]:
    """The global names that one of `users` mentions, directly or through other definitions."""
    used: set[str] = set()
    pending = list(users)
    while pending:
        if (user := pending.pop()) in definitions:
            fresh = globals_in(definitions[user]) - used - {user}
            used |= fresh
            pending += fresh
    return used


@lru_cache(maxsize=1024)
def globals_in(code: ast.AST) -> set[str]:
    """The global names that a statement or a definition reads."""
    nodes = list(ast.walk(code))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    if not isinstance(code, Definition):
        return {node.id for node in names if isinstance(node.ctx, ast.Load)}
    local = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    defaults = {  # As in `def __init__(self, backbone=backbone)`.
        name
        for node in nodes
        if isinstance(node, ast.arguments)
        for default in filter(None, (*node.defaults, *node.kw_defaults))
        for name in globals_in(default)
    }
    return ({node.id for node in names} - local) | defaults
