"""The hierarchy of a graph that records its modules: it follows the author's code.

Each call of a module or of a helper function becomes a block, from the innermost outward. The
wiring only decides which of them are the same, and so which siblings are one stack.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from dotgrad.base.wording import listed
from dotgrad.layers import TYPES, Layers
from dotgrad.model.hierarchy import Block, BlockKind, Instance, Item, name_of, ops_in
from dotgrad.model.invocations import Invocation, implied_invocations
from dotgrad.model.names import CONTAINERS, common_module, lineage, span_name, without_digits
from dotgrad.structure.order import by_step
from dotgrad.transforms.collapse.naming import LONGEST_TITLE, difference
from dotgrad.transforms.collapse.parts import Flow, Part
from dotgrad.transforms.collapse.siblings import Stack, stacks_in


def module_hierarchy(layers: Layers, marks: Mapping[int, Hashable]) -> list[Item]:
    """Layers whose last ops have different `marks` count as different layers."""
    return _Builder(layers, marks).top_level()


class _Builder:
    def __init__(self, layers: Layers, marks: Mapping[int, Hashable]) -> None:
        self.layers, self.graph, self.flow = layers, layers.graph, Flow(layers)
        self.marks = marks
        self.routed = {op for mixture in layers.mixtures for op in mixture.experts}
        self.templates: dict[int, int] = {}
        # What each block was made of, to take it apart again or to compare it with a sibling.
        self.children: dict[Part, list[Part]] = {}

    def top_level(self) -> list[Item]:
        graph, flow, layers = self.graph, self.flow, self.layers
        invocations = graph.invocations or implied_invocations(graph.nodes, graph.classes)
        made_in = {op: number for number, each in enumerate(invocations) for op in each.ops}
        contents: list[list[Part]] = [[] for _ in invocations]
        single = {last: flow.part(last, self.marks.get(last)) for last in flow.every}
        for mixture in layers.mixtures:
            made = {made_in.get(op, 0) for op in (*mixture.router, *mixture.experts)}
            while len(made) > 1:  # A caller comes before all that it calls.
                made = made - {max(made)} | {invocations[max(made)].parent}
            for title, ops, name in (
                ("Router", mixture.router, mixture.router_module),
                ("Experts", mixture.experts, mixture.experts_module),
            ):
                if parts := [single.pop(op) for op in ops if op in single]:
                    contents[max(made)].append(self.routing(title, name, parts))
        for last, part in single.items():
            contents[made_in.get(last, 0)].append(part)
        for number in range(len(invocations) - 1, 0, -1):
            if contents[number]:
                invocation = invocations[number]
                contents[invocation.parent] += self.called(invocation, number, contents[number])
        parts = self.ordered(contents[0])
        while len(parts) == 1 and parts[0] in self.children:
            parts = self.children[parts[0]]
        return self.stacked(parts, "")

    def called(self, invocation: Invocation, number: int, parts: list[Part]) -> list[Part]:
        """What a call adds to its caller: itself, after any tables that it builds for others."""
        if not invocation.is_module and not self.is_box(parts):
            return parts
        shared, parts = self.without_shared(self.ordered(parts))
        name = invocation.name if invocation.is_module else ""
        title = self.graph.classes.get(name) if invocation.is_module else invocation.name
        steps = [part for part in parts if not self.flow.is_constant(part)] or parts
        if (
            len(steps) == 1
            and steps[0] not in self.children
            and (len(parts) == 1 or self.is_known(steps))
        ):
            steps[0].module = name
            return [*shared, *parts]
        if len(parts) == 1:  # A wrapper is one box with what it wraps.
            inner = _lone_block(parts[0])
            if inner and title in (None, *CONTAINERS):
                title = inner.title
            parts = self.children[parts[0]]
        part = self.flow.joined(parts, title)
        part.module, self.children[part] = name, parts
        part.items = self.stacked(parts, name)
        # A module that only holds a stack of others is that stack.
        inner = _lone_block(part)
        is_loop = inner and len(inner.instances[0].modules) != 1
        if inner is None or (is_loop and title not in (None, *CONTAINERS)):
            instance = Instance(name or None, part.items, (name,) * bool(name), number)
            kind: BlockKind = "module" if invocation.is_module else "function"
            part.items = [Block(kind, name or None, [instance], title, self.template(part))]
        return [*shared, part]

    def is_box(self, parts: list[Part]) -> bool:
        """A helper is a box unless what it calls has better names: modules, or known layers."""
        flow, weights = self.flow, self.layers.weights.of
        modules = [flow.every[layer] for part in parts if part.module for layer in part.layers]
        has_weights = any(op in weights for layer in modules for op in layer.ops)
        return len(parts) > 1 and not has_weights and not self.is_known(parts)

    def is_known(self, parts: list[Part]) -> bool:
        layers = [self.flow.every[layer] for part in parts for layer in part.layers]
        types = {each.type for each in layers if each.main not in self.layers.wiring.constants}
        return "Attention" in types or (bool(types) and types.issubset((*TYPES, "Cat")))

    def ordered(self, parts: list[Part]) -> list[Part]:
        """A block that data would leave and enter again is taken apart."""
        parts, cyclic = self.flow.ordered(parts)
        while broken := cyclic & self.children.keys():
            parts = [
                each
                for part in parts
                for each in (self.children[part] if part in broken else [part])
            ]
            parts, cyclic = self.flow.ordered(parts)
        # The steps of stacked recurrent cells go in the order of time.
        repeats = Counter(part.module for part in parts)
        cells = {
            at: self.flow.number(part.module)
            for at, part in enumerate(parts)
            if part.module and repeats[part.module] > 1
        }
        if len(set(cells.values())) < 2 or cyclic:
            return parts
        home = {layer: at for at, part in enumerate(parts) for layer in part.results}
        inputs = [[home[each] for each in part.sources if each in home] for part in parts]
        return [parts[at] for at in by_step(list(range(len(parts))), inputs, cells)]

    def without_shared(self, parts: list[Part]) -> tuple[list[Part], list[Part]]:
        """A mask or table that the first block builds, and all of them take, is part of none."""
        flow = self.flow
        computed: set[int] = set()
        for part in parts:
            if not flow.is_constant(part) or not computed.isdisjoint(part.sources):
                computed.update(part.layers)
        own = {layer for part in parts for layer in part.layers}
        shared = []
        for part in reversed(parts if computed else ()):
            users = (user for layer in part.results for user in flow.users[layer])
            if part.layers[0] not in computed and not own.issuperset(users):
                own.difference_update(part.layers)
                shared.append(part)
        return shared, [part for part in parts if part.layers[0] in own]

    def routing(self, title: str, name: str, parts: list[Part]) -> Part:
        """A router, or its experts. How many of those a loop runs depends on the data."""
        flow = self.flow
        parts = flow.ordered(parts)[0]
        part = flow.joined(parts, title)
        if title == "Experts":
            steps = frozenset(each.token for each in parts if not flow.is_constant(each))
            part.token, part.results = flow.number(steps), dict.fromkeys(part.results, 0)
        instance = Instance(name or None, part.items)
        part.items = [Block("routing", name or None, [instance], title, self.template(part))]
        return part

    def template(self, part: Part) -> int:
        return self.templates.setdefault(part.token, len(self.templates))

    def stacked(self, parts: list[Part], module: str) -> list[Item]:
        items: list[Item] = []
        self.note_differences(parts)
        at = 0
        for stack in stacks_in(self.flow, parts):
            items += [item for part in parts[at : stack.start] for item in part.items]
            items.append(self.run(stack, parts, module))
            at = stack.stop
        return items + [item for part in parts[at:] for item in part.items]

    def run(self, stack: Stack, parts: list[Part], module: str) -> Block:
        kind: BlockKind = "parallel" if stack.is_parallel else "run"
        starts = range(stack.start, stack.stop, stack.period)
        rows = [parts[start : start + stack.period] for start in starts]
        first = _lone_block(rows[0][0])
        if stack.period == 1 and first is not None and first.kind in ("module", "function"):
            blocks = [block for (part,) in rows if (block := _lone_block(part))]
            instances = [instance for block in blocks for instance in block.instances]
            return Block(
                kind, name_of(instances), instances, first.title, first.template, first.note
            )
        instances = [self.step(row, module) for row in rows]
        titles = [self.title(part) for part in rows[0]]
        title = " → ".join(titles) if len(titles) <= LONGEST_TITLE else None
        if title is None and not instances[0].name:
            title = f"{', '.join(list(dict.fromkeys(titles))[:2])}, …"
        return Block(kind, name_of(instances), instances, title, self.template(stack.instances[0]))

    def step(self, row: list[Part], module: str) -> Instance:
        """One step of a loop. It is called by the item of a list that holds all its modules."""
        modules = tuple(dict.fromkeys(part.module for part in row if part.module))
        holder = common_module(modules)
        if holder not in ("", *lineage(module)) and holder.rpartition(".")[2].isdigit():
            modules = (holder,)
        return Instance(span_name(modules) or None, self.stacked(row, module), modules)

    def title(self, part: Part) -> str:
        block = _lone_block(part)
        return (block.title or block.name or "") if block else self.flow.every[part.layers[0]].type

    def note_differences(self, parts: Sequence[Part]) -> None:
        """Say how a block differs from the usual one among its siblings of the same class."""
        families: dict[tuple[str | None, str], list[tuple[Part, Block]]] = {}
        for part in parts:
            if (block := _lone_block(part)) and block.kind == "module":
                families.setdefault((block.title, without_digits(part.module)), []).append(
                    (part, block)
                )
        for (title, _), family in families.items():
            counts = Counter(part.token for part, _ in family)
            usual = max(reversed(family), key=lambda each: counts[each[0].token])[0]
            routed = [self.has_experts(part) for part, _ in family]
            for part, block in family if title not in CONTAINERS else ():
                if any(routed) and not self.has_experts(part):
                    block.note = "dense"
                elif part.token != usual.token and len(set(routed)) == 1:
                    block.note = self.difference(part, usual)

    def has_experts(self, part: Part) -> bool:
        return not self.routed.isdisjoint(part.layers)

    def difference(self, odd: Part, usual: Part) -> str | None:
        def name(inner: Part, outer: Part) -> str:
            own = inner.module.removeprefix(f"{outer.module}.")
            return self.title(inner) if own.isdigit() else own

        ours, theirs = ([name(each, part) for each in self.children[part]] for part in (odd, usual))
        extra, missing = (
            [
                *{
                    each: None
                    for each in one
                    if each and without_digits(each) not in map(without_digits, other)
                }
            ]
            for one, other in ((ours, theirs), (theirs, ours))
        )
        if bool(extra) != bool(missing):
            return f"{'with' if extra else 'without'} {listed(extra or missing, most=2)}"
        if self.flow.shape(odd) != self.flow.shape(usual):
            return None
        return difference(self.layers, ops_in(odd.items), ops_in(usual.items))


def _lone_block(part: Part) -> Block | None:
    return part.items[0] if len(part.items) == 1 and isinstance(part.items[0], Block) else None
