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
from functools import partial

import jinja2
from markupsafe import Markup

from dotgrad.base.errors import DotgradError

_STATEMENT = re.compile(
    r"""^import \{(?P<names>[\w$,\s]*)\} from (["'])\./(?P<module>[\w-]+\.js)\2;?"""
    r"|^export (?=(?:const|class|(?:async )?function\*?) (?P<exported>[\w$]+))"
    r"|^(?:import|export)\b(?![(.])",
    re.MULTILINE,
)
_COMMENT = re.compile(r"^ *(?://.*|/\*(?:[^*]|\*(?!/))*\*/)\n", re.MULTILINE)
_FORMS = 'write `import { a, b } from "./file.js"`, or `export` before const, class or function'

# Gives the text and the path of a file among the templates.
Load = Callable[[str], tuple[str, str]]


def linked_script(load: Load, entry: str = "main.js") -> Markup:
    """Statements that run `entry`, each module after those that it imports."""
    exports: dict[str, list[str]] = {}
    functions = ["const modules = {};"]

    def link(chain: list[str], text: str, path: str) -> None:
        """Add the last module of a `chain` of imports, after all that it needs."""
        names: list[str] = []

        def rewritten(found: re.Match[str]) -> str:
            refusal = partial(DotgradError, file=path, line=text.count("\n", 0, found.start()) + 1)
            if found["exported"]:
                names.append(found["exported"])
                return ""
            if not (module := found["module"]):
                raise refusal(f"this {found[0]} cannot be linked; {_FORMS}")
            if module in chain:
                circle = " → ".join([*chain[chain.index(module) :], module])
                raise refusal(f"the imports form a circle: {circle}")
            try:
                if module not in exports:
                    link([*chain, module], *load(f"js/{module}"))
            except jinja2.TemplateNotFound:
                raise refusal(f"there is no {module}") from None
            wanted = [words for each in found["names"].split(",") if (words := each.split())]
            if missing := [name for name, *_ in wanted if name not in exports[module]]:
                raise refusal(f"{module} does not export {missing[0]}")
            bindings = ", ".join(": ".join(words[::2]) for words in wanted)  # `a as b` is `a: b`.
            return f'const {{ {bindings} }} = modules["{module}"];'

        code = _COMMENT.sub("", _STATEMENT.sub(rewritten, text)).strip()
        exports[chain[-1]], result = names, f"return {{ {', '.join(names)} }};"
        functions.append(f'modules["{chain[-1]}"] = (() => {{\n{code}\n{result}\n}})();')

    link([entry], *load(f"js/{entry}"))
    return Markup("\n".join(functions))
