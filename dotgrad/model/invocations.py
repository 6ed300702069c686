"""The author's code as it ran: which module or helper function called which, and made which ops.

model                      input_ids → logits
  model.layers.0           hidden_states → hidden_states
    rotate_half()          x
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dotgrad.base.groups import grouped
from dotgrad.model.names import lineage
from dotgrad.model.node import Node

_NEVER_CALLED = ("ModuleList", "ModuleDict")


class Named(NamedTuple):
    """The name that the code gives to one `result` of a `node`."""

    name: str
    node: int
    result: int = 0


class Invocation(NamedTuple):
    """One run of a module's `forward`, or of a helper function.

    Attributes:
        parent: The index of its caller, which comes before it. The first has none, and -1.
        name: The module's path, or the function's name.
        ops: Those that it made itself.
        arguments: Its tensors, by the names of its parameters.
        results: What it returned, by the names in its `return` statement.
    """

    parent: int
    name: str
    is_module: bool = True
    ops: tuple[int, ...] = ()
    arguments: tuple[Named, ...] = ()
    results: tuple[Named, ...] = ()

    def renumbered(self, new: Callable[[int], int]) -> Invocation:
        arguments, results = (
            tuple(Named(name, new(node), result) for name, node, result in names)
            for names in (self.arguments, self.results)
        )
        return Invocation(*self[:3], tuple(sorted(map(new, self.ops))), arguments, results)


def implied_invocations(nodes: Sequence[Node], classes: Mapping[str, str]) -> list[Invocation]:
    """For a file that only has each op's module: every module is called by the one around it."""
    every = (op for op, node in enumerate(nodes) if node.kind == "op")
    places = grouped(every, lambda op: (nodes[op].module or "", nodes[op].call))
    # A module ran once if anything in it did.
    once = {each for module, call in places if call is None for each in lineage(module)}
    found = [Invocation(-1, "")]
    numbers: dict[tuple[str, int | None], int] = {}
    for (module, call), ops in places.items():
        number = 0
        for path in lineage(module):
            if classes.get(path) not in _NEVER_CALLED and (path in classes or not classes):
                key = path, None if path in once else call
                if key not in numbers:
                    numbers[key] = len(found)
                    found.append(Invocation(number, path))
                number = numbers[key]
        found[number] = found[number]._replace(ops=(*found[number].ops, *ops))
    return found
