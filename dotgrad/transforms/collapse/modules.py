"""The hierarchy of a graph that records its modules: it follows the author's code.

Each call of a module or of a helper function becomes a block, from the innermost outward. The
wiring only decides which of them are the same, and so which siblings are one stack.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from dotgrad.base.wording import listed
from dotgrad.layers import TYPES, Layers
from dotgrad.model.hierarchy import Block, BlockKind, Instance, Item, name_of, ops_in
from dotgrad.model.invocations import Invocation, implied_invocations
from dotgrad.model.names import (
    CONTAINERS,
    common_module,
    is_list_item,
    lineage,
    span_name,
    without_digits,
)
from dotgrad.transforms.collapse.naming import LONGEST_TITLE, difference
from dotgrad.transforms.collapse.parts import LayerFlow, Part
from dotgrad.transforms.collapse.siblings import Stack, stacks_in


def module_hierarchy(layers: Layers, marks: Mapping[int, Hashable]) -> list[Item]:
    """Layers with different `marks` count as different layers."""
    return _HierarchyBuilder(layers).top_level(marks)


class _HierarchyBuilder:
    def __init__(self, layers: Layers) -> None:
        self.layers, self.graph, self.flow = layers, layers.graph, LayerFlow(layers)
        self.routed = {op for mixture in layers.mixtures for op in mixture.experts}
        self.templates: dict[int, int] = {}

    def top_level(self, marks: Mapping[int, Hashable]) -> list[Item]:
        graph, layers = self.graph, self.layers
        invocations = graph.invocations or implied_invocations(graph.nodes, graph.classes)
        made_in = {op: number for number, each in enumerate(invocations) for op in each.ops}
        contents: list[list[Part]] = [[] for _ in invocations]
        single = {last: self.flow.part(last, marks.get(last)) for last in layers.by_id}
        for router, experts, router_module, experts_module, _, _ in layers.mixtures:
            # Both go into the innermost call that has them all. A caller has the lower number.
            made = {made_in.get(op, 0) for op in (*router, *experts)}
            while len(made) > 1:
                made = made - {max(made)} | {invocations[max(made)].parent}
            pair = ("Router", router, router_module), ("Experts", experts, experts_module)
            for title, ops, name in pair:
                if parts := [single.pop(op) for op in ops if op in single]:
                    contents[max(made)].append(self.routing(title, name, parts))
        for last, part in single.items():
            contents[made_in.get(last, 0)].append(part)
        for number in reversed(range(1, len(invocations))):
            invocation, parts = invocations[number], contents[number]
            # A call that holds the whole model gets no box.
            if 0 < sum(len(part.layers) for part in parts) < len(layers.by_id):
                parts = self.called(invocation, number, parts)
            contents[invocation.parent] += parts
        return self.stacked(self.flow.ordered(contents[0]), "")

    def called(self, invocation: Invocation, number: int, parts: list[Part]) -> list[Part]:
        """The parts for one call: any tables that it builds for other calls, then the call."""
        if not invocation.is_module and not self.is_box(parts):
            return parts
        shared, parts = self.without_shared(self.flow.ordered(parts))
        name = invocation.name if invocation.is_module else ""
        title = self.graph.classes.get(name) if invocation.is_module else invocation.name
        steps = [part for part in parts if not self.flow.is_constant(part)] or parts
        is_one_layer = len(steps) == 1 and not steps[0].children
        if is_one_layer and (len(parts) == 1 or self.is_known(steps)):
            steps[0].module = name
            return [*shared, *parts]
        if len(parts) == 1:  # A wrapper is one box with what it wraps.
            if parts[0].block and title in (None, *CONTAINERS):
                title = parts[0].block.title
            parts = parts[0].children
        part = self.flow.joined(parts, title)
        part.module, part.children, part.items = name, parts, self.stacked(parts, name)
        # A module that only holds a stack of others is that stack.
        is_loop = part.block and len(part.block.instances[0].modules) != 1
        if part.block is None or (is_loop and title not in (None, *CONTAINERS)):
            instance = Instance(name or None, part.items, (name,) * bool(name), number)
            kind: BlockKind = "module" if invocation.is_module else "function"
            part.items = [Block(kind, name or None, [instance], title, self.template(part))]
        return [*shared, part]

    def is_box(self, parts: list[Part]) -> bool:
        """A helper function gets a box, unless it calls modules with weights or known layers."""
        in_modules = [self.layers.by_id[x] for part in parts if part.module for x in part.layers]
        has_weights = any(map(self.layers.parameters, in_modules))
        return len(parts) > 1 and not has_weights and not self.is_known(parts)

    def is_known(self, parts: list[Part]) -> bool:
        """Whether the layers have types such as `Attention`, so that they need no other name."""
        layers = [self.layers.by_id[layer] for part in parts for layer in part.layers]
        types = {each.type for each in layers if each.main not in self.layers.wiring.constants}
        return "Attention" in types or (bool(types) and types.issubset((*TYPES, "Cat")))

    def without_shared(self, parts: list[Part]) -> tuple[list[Part], list[Part]]:
        """Splits off a mask or table that this call builds and others take too."""
        flow = self.flow
        computed: set[int] = set()
        for part in parts:
            if not flow.is_constant(part) or not computed.isdisjoint(part.sources):
                computed.update(part.layers)
        own = {layer for part in parts for layer in part.layers}
        shared = []
        for part in reversed(parts if computed else ()):
            users = (user for layer in part.results for user in self.layers.users[layer])
            if part.layers[0] not in computed and not own.issuperset(users):
                own.difference_update(part.layers)
                shared.append(part)
        return shared, [part for part in parts if part.layers[0] in own]

    def routing(self, title: str, name: str, parts: list[Part]) -> Part:
        """A router, or its experts. How many of those a loop runs depends on the data."""
        flow = self.flow
        parts = flow.ordered(parts, take_apart=False)
        part = flow.joined(parts, title)
        if title == "Experts":
            steps = frozenset(each.token for each in parts if not flow.is_constant(each))
            part.token, part.results = flow.number(steps), dict.fromkeys(part.results, 0)
        instance = Instance(name or None, part.items)
        part.items = [Block("routing", name or None, [instance], title, self.template(part))]
        return part

    def template(self, part: Part) -> int:
        return self.templates.setdefault(part.token, len(self.templates))

    def stacked(
        self, parts: list[Part], module: str, known: list[Stack] | None = None
    ) -> list[Item]:
        """The items of some parts, with each stack as one block. The stacks may be `known`."""
        items: list[Item] = []
        self.note_differences(parts)
        at = 0
        for stack in stacks_in(self.flow, parts) if known is None else known:
            items += [item for part in parts[at : stack.start] for item in part.items]
            items.append(self.run(stack, parts, module))
            at = stack.stop
        return items + [item for part in parts[at:] for item in part.items]

    def run(self, stack: Stack, parts: list[Part], module: str) -> Block:
        kind: BlockKind = "parallel" if stack.is_parallel else "run"
        starts = range(stack.start, stack.stop, stack.period)
        rows = [parts[start : start + stack.period] for start in starts]
        first = rows[0][0].block
        if stack.period == 1 and first is not None and first.kind in ("module", "function"):
            instances = [each for (part,) in rows if part.block for each in part.block.instances]
            return replace(first, kind=kind, name=name_of(instances), instances=instances)
        inner = stacks_in(self.flow, rows[-1])
        instances = [self.step(row, module, inner) for row in rows]
        titles = [self.title(part) for part in rows[0]]
        title = " → ".join(titles) if len(titles) <= LONGEST_TITLE else None
        if title is None and not instances[0].name:
            title = f"{', '.join(list(dict.fromkeys(titles))[:2])}, …"
        return Block(kind, name_of(instances), instances, title, self.template(stack.instances[0]))

    def step(self, row: list[Part], module: str, inner: list[Stack]) -> Instance:
        """One step of a loop. It is named after the item of a list that holds all its modules."""
        modules = tuple(dict.fromkeys(part.module for part in row if part.module))
        holder = common_module(modules)
        if holder not in ("", *lineage(module)) and is_list_item(holder):
            modules = (holder,)
        return Instance(span_name(modules) or None, self.stacked(row, module, inner), modules)

    def title(self, part: Part) -> str:
        if part.block:
            return part.block.title or part.block.name or ""
        return self.layers.by_id[part.layers[0]].type

    def note_differences(self, parts: Sequence[Part]) -> None:
        """Notes how each block differs from the usual one among its siblings of that class."""
        families: dict[tuple[str | None, str], dict[Part, Block]] = {}
        for part in parts:
            if (block := part.block) and block.kind == "module" and block.title not in CONTAINERS:
                families.setdefault((block.title, without_digits(part.module)), {})[part] = block
        for family in families.values():
            counts = Counter(part.token for part in family)
            usual = max(reversed(family), key=lambda part: counts[part.token])
            dense = {part for part in family if self.routed.isdisjoint(part.layers)}
            for part, block in family.items():
                if 0 < len(dense) < len(family):
                    block.note = "dense" if part in dense else block.note
                elif part.token != usual.token:
                    block.note = self.difference(part, usual)

    def difference(self, odd: Part, usual: Part) -> str | None:
        ours, theirs = self.child_names(odd), self.child_names(usual)
        extra = [name for name in ours if without_digits(name) not in map(without_digits, theirs)]
        missing = [name for name in theirs if without_digits(name) not in map(without_digits, ours)]
        if bool(extra) != bool(missing):
            return f"{'with' if extra else 'without'} {listed(extra or missing, most=2)}"
        if self.flow.shape(odd) != self.flow.shape(usual):
            return None
        return difference(self.layers, ops_in(odd.items), ops_in(usual.items))

    def child_names(self, part: Part) -> list[str]:
        """The names of the modules in a part. An item of a list goes by its title."""
        names = {each: each.module.removeprefix(f"{part.module}.") for each in part.children}
        titled = (self.title(each) if name.isdigit() else name for each, name in names.items())
        return list(dict.fromkeys(filter(None, titled)))
