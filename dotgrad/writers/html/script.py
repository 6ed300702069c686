"""Links the ES modules of `js/` into one inline script.

That cannot be done ahead of time, since a user's templates may replace any module, nor by the
browser, since a site that allows inline scripts may allow no others. Each module gets a function
of its own, so nothing is shared but what is exported:

    import { joined } from "./wording.js";      modules["graph.js"] = (() => {
    export class Graph {}                       const { joined } = modules["wording.js"];
                                                class Graph {}
                                                return { Graph }; })();

Any other form of `import` or `export`, a name that is not exported, and a circle are errors.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from dotgrad.base.errors import DotgradError

_KEYWORD = re.compile(r"^(?:import|export)\b(?![(.])", re.MULTILINE)
_IMPORT = re.compile(r"""import \{([\w$,\s]*)\} from (["'])\./([\w-]+\.js)\2;?""")
_EXPORT = re.compile(r"export (?=(?:const|class|(?:async )?function\*?) ([\w$]+))")
_COMMENT = re.compile(r"^ *(?://.*|/\*(?:[^*]|\*(?!/))*\*/)\n", re.MULTILINE)
_FORMS = 'write `import { a, b } from "./file.js"`, or `export` before const, class or function'

# Gives the text and the path of a file among the templates.
Load = Callable[[str], tuple[str, str]]


class _Import(NamedTuple):
    module: str
    names: list[str]
    line: int


class _Module(NamedTuple):
    path: str
    code: str
    imports: list[_Import]
    exports: list[str]


def linked_script(load: Load, entry: str = "main.js") -> Markup:
    """Statements that run `entry`, each module after those that it imports."""
    modules = {entry: _parsed(*load(f"js/{entry}"))}
    pending = [modules[entry]]
    for module in pending:
        for name, wanted, line in module.imports:
            if name not in modules:
                try:
                    modules[name] = _parsed(*load(f"js/{name}"))
                except jinja2.TemplateNotFound:
                    raise DotgradError(f"there is no {name}", file=module.path, line=line) from None
                pending.append(modules[name])
            if missing := [each for each in wanted if each not in modules[name].exports]:
                cause = f"{name} does not export {missing[0]}"
                raise DotgradError(cause, file=module.path, line=line)
    needs = {name: [each.module for each in module.imports] for name, module in modules.items()}
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        circle = error.args[1][::-1]
        cause = f"the imports form a circle: {' → '.join(circle)}"
        raise DotgradError(cause, file=modules[circle[0]].path) from None
    functions = [
        f'modules["{name}"] = (() => {{\n{modules[name].code}\n'
        f"return {{ {', '.join(modules[name].exports)} }};\n}})();"
        for name in order
    ]
    return Markup("\n".join(["const modules = {};", *functions]))


def _parsed(text: str, path: str) -> _Module:
    pieces, imports, exports, done = [], [], [], 0
    for keyword in _KEYWORD.finditer(text):
        start = keyword.start()
        line = text.count("\n", 0, start) + 1
        pieces.append(text[done:start])
        if found := _IMPORT.match(text, start):
            names = [words for each in found[1].split(",") if (words := each.split())]
            imports.append(_Import(found[3], [words[0] for words in names], line))
            bindings = ", ".join(": ".join(words[::2]) for words in names)  # `a as b` is `a: b`.
            pieces.append(f'const {{ {bindings} }} = modules["{found[3]}"];')
        elif found := _EXPORT.match(text, start):
            exports.append(found[1])
        else:
            raise DotgradError(
                f"this {keyword[0]} cannot be linked; {_FORMS}", file=path, line=line
            )
        done = found.end()
    return _Module(path, _COMMENT.sub("", "".join(pieces) + text[done:]).strip(), imports, exports)
