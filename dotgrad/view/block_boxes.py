"""What the box of a closed block says: its name, its contents, and the shape that leaves it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from dotgrad.base.wording import counted, listed, rounded
from dotgrad.model.hierarchy import Block, Instance, blocks_in, ops_in
from dotgrad.model.names import CONTAINERS, lineage, ranges, relative, short_path, span_name
from dotgrad.view import variation
from dotgrad.view.bodies import Bodies, class_of
from dotgrad.view.parts import Box, dotted
from dotgrad.view.tidying import in_lines
from dotgrad.view.visible import Visible

_MOST_DIFFERENCES = 3
_MOST_SHAPES = 2
_MOST_TYPES = 4
# A box names a helper or a scattered class inside it that makes this share of its ops.
_MOST_WORK = 0.9


class BlockBoxes:
    def __init__(self, visible: Visible, bodies: Bodies) -> None:
        self.visible, self.bodies = visible, bodies
        self.figure, self.layers, self.graph = visible.figure, visible.layers, visible.graph
        self._groups = {group.module: group for group in self.figure.groups or ()}

    def box(self, block: Block, within: str | None) -> Box:
        """Names are relative to the module `within`."""
        ops, nodes, _ = self.visible.closed(block)
        modules = [module for instance in block.instances for module in instance.modules]
        name = relative(block.name, within)
        if within and block.name == span_name(modules):
            name = span_name(filter(None, (relative(module, within) for module in modules)))
        trained, frozen = self._trained_and_frozen(nodes)
        tooltip = [block.name]
        if block.template is None:
            is_grouping = self.figure.groups is not None
            names = name, block.title
            lines = [*(names if is_grouping or block.title in CONTAINERS else names[::-1])]
            lines += self.contents(block, nodes)
            lines += [] if is_grouping else [", ".join(self._words(block)), self._result(block)]
        else:
            phrases, sharing = self._differences(block)
            tooltip += [None if block.name else f"block {block.letter}", *phrases]
            if more := phrases[_MOST_DIFFERENCES:]:
                phrases[_MOST_DIFFERENCES - 1 :] = [f"and {len(more) + 1:,} more differences"]
            lines = [*self._repeated(block, name, _size_text(trained, frozen, sharing)), *phrases]
        title, *details = [*filter(None, lines)] or [""]
        box = Box("block", title, details, "\n".join(filter(None, tooltip)) or title, nodes)
        box.block, box.repeats = block, len(block.instances)
        box.frozen = bool(frozen and not trained)
        box.is_constant = bool(self.visible.constants) and self.visible.constants.issuperset(ops)
        return box

    def _repeated(self, block: Block, name: str | None, size: str | None) -> list[str | None]:
        """The title and details of a block that has a template."""
        kind, nodes = class_of(block), self.visible.closed(block).nodes
        title = kind or name or block.title or f"Block {block.letter}"
        types = None if kind else self._layer_types(block)
        has_pointer = self.visible.is_worth_opening(nodes) and not (block.is_closed or types)
        pointer = self.bodies.pointer(block, title) if has_pointer else None
        facts = dotted(pointer, "in parallel" if block.kind == "parallel" else None, size)
        if len(block.instances) > 1:
            title = f"{f'({title})' if ' × ' in title else title} ×{len(block.instances):,}"
        words = [block.note, *in_lines(self._words(block))]
        place = name and short_path(name) if kind else types
        return [title, place, *words, f"{facts} {self._result(block)}".strip()]

    def _differences(self, block: Block) -> tuple[list[str], str | None]:
        """How its instances differ, also from the one in its panel; and what they share."""
        layers, own, model = self.layers, self._compared(block), self.bodies.drawn(block)
        drawn = self._compared(replace(model, instances=model.instances[:1]))[0]
        phrases = variation.differences(layers, own)
        # A class's panel says which instance it shows, and claims nothing of the others.
        is_explained = self.visible.is_picture and layers.has_modules
        is_explained = is_explained and bool(class_of(block) or self._layer_types(block))
        if drawn not in own[:2] and not is_explained and not self.visible.is_diff:
            phrases += variation.departures(layers, own[0], drawn)
        return phrases, variation.sharing(layers, own)

    def _compared(self, block: Block) -> list[Instance]:
        """The instances without their experts, which differ with the data, and without the ops
        that move a learned tensor, which are only in the last of its users."""
        learned, carried = self.layers.learned, self.layers.weights.carried
        if block.title == "Experts" and block.kind == "routing":
            return [Instance(None, [])]
        if not (learned or self.layers.mixtures):
            return block.instances
        inner = (each for each in blocks_in([block]) if each is not block)
        routed = {op for each in inner if each.title == "Experts" for op in each.ops()}
        routed.update(op for op in block.ops() if carried.get(op) in learned)
        return [
            each._replace(items=[op for op in ops_in(each.items) if op not in routed])
            for each in block.instances
        ]

    def contents(self, block: Block, nodes: Sequence[int]) -> list[str]:
        """How much a module or a section holds: its parameters, then its layers or ops."""
        visible = self.visible
        inside = [node for node in nodes if visible.is_op(node) and visible.has_box(node)]
        text = counted(len(inside), self.figure.level)
        if guessed := sum(map(visible.has_inferred_module, inside)):
            text += f", {guessed:,} inferred"
        if len(inside) == 1:
            text = visible.label(inside[0]).partition("\n")[0]
            text = "" if text in (block.title or "") else text
        if group := self._groups.get(block.name or "") if block.kind == "module" else None:
            return [parameter_text(group.leaves, group.parameters), text]
        return [dotted(text, _size_text(*self._trained_and_frozen(nodes)))]

    def _trained_and_frozen(self, nodes: Sequence[int]) -> tuple[int, int]:
        held = self.layers.weights.carried.keys() & nodes
        frozen = [leaf for leaf in held if self.graph.nodes[leaf].status == "frozen"]
        count = self.graph.parameter_count
        return count(held.difference(frozen)), count(frozen)

    @cached_property
    def _words_by_op(self) -> dict[int, list[str]]:
        """Words such as `8 heads`, by op. They also show on every block that holds the op."""
        found = {
            op: ["LoRA " * (layer.type == "LoRA") + word for word in self.visible.words.of(layer)]
            for op, layer in self.layers.grouped.items()
            if op == layer.main and layer.type in ("Attention", "LoRA")
        }
        for each in self.layers.mixtures:
            op = next(op for op in each.experts if op in self.layers.weights.of)
            found[op] = [f"{each.chosen} of {each.total} experts"]
        return {op: words for op, words in found.items() if words}

    def _words(self, block: Block) -> list[str]:
        """Such as `8 heads`. A word that only holds for some instances of a run says for which."""
        layers, by_op, ops = self.layers, self._words_by_op, self.visible.closed(block).ops
        weighted = map(layers.layer, filter(layers.weights.of.__contains__, ops))
        matrices = [*islice((each for each in weighted if layers.category(each) == "linear"), 2)]
        if len(matrices) == 1 and matrices[0].type.startswith("Conv") and self.visible.by_layer:
            return self.visible.words.of(matrices[0])
        places: dict[str, list[str]] = {}
        names = variation.short_names(block.instances) if by_op else []
        for name, instance in zip(names, block.instances, strict=False):
            own = filter(None, map(by_op.get, ops_in(instance.items)))
            for word in dict.fromkeys(word for words in own for word in words):
                places.setdefault(word, []).append(name)
        if block.kind == "routing":
            return [word.removesuffix(" experts") for word in places]
        return self._main_part(block, len(ops)) + [
            word if len(some) == len(names) else f"{word} in {listed(ranges(some))}"
            for word, some in places.items()
        ]

    def _main_part(self, block: Block, size: int) -> list[str]:
        """Such as `24 × DenseLayer`, for a module that is mostly one class, or a helper's work."""
        inner = [each for each in block.instances[0].items if isinstance(each, Block)]
        if block.kind == "function":
            main = (each for each in inner if len(each.ops()) > _MOST_WORK * size)
            return [f"calls {each.title}" for each in main if each.kind == "function"]
        titles = (each.title for each in inner if block.kind == "module" and class_of(block))
        for title in dict.fromkeys(filter(None, titles)):
            alike = [each for each in inner if each.title == title]
            count = sum(len(each.instances) for each in alike)
            share = sum(len(each.ops()) for each in alike) * len(block.instances) / size
            if count > 1 and share >= (_MOST_WORK if alike[1:] else 0.5):
                return [f"{count:,} × {title}"]
        return []

    def _layer_types(self, block: Block) -> str | None:
        """What a Sequential or a loop is made of, such as `2 × (Conv, BatchNorm, ReLU)`."""
        if not self.visible.by_layer or not self.layers.has_modules:
            return None
        types = [
            item.title or "" if isinstance(item, Block) else self.layers.layer(item).type
            for item in filter(self.visible.has_box, block.instances[0].items)
            for _ in (item.instances if isinstance(item, Block) else [item])
        ]
        for period in range(1, min(len(types), _MOST_TYPES) + 1):
            text, repeats = ", ".join(types[:period]), len(types) // period
            if types == types[:period] * repeats:
                return text if repeats == 1 else f"{repeats} × ({text})"
        return None

    def _result(self, block: Block) -> str:
        """Such as `→ 2×9×64`: what its last instance ends in."""
        visible, nodes, instance = self.visible, self.graph.nodes, block.instances[-1]
        ops, origins, modules = ops_in(instance.items), self.layers.origins, set(instance.modules)
        if stated := self.graph.facts.results.get(instance.name or ""):
            return f"→ {stated}"
        if not ops or nodes[ops[-1]].shape is None:
            return ""
        used = {source for op in ops for source in visible.inputs[op]}
        ends = [op for op in ops if op not in used and visible.uses[op]]
        returned = [key[0] for key in visible.names(instance, True) if isinstance(key, tuple)]
        shapes: dict[str, None] = {}
        for end in [op for op in ends if op not in visible.constants] or ends:
            # The block itself may still reshape it.
            moves = (op for op in self.layers.moves_by_layer.get(end, ()) if origins[op] == end)
            own = [op for op in moves if not modules.isdisjoint(lineage(nodes[op].module or ""))]
            named = [op for op in returned if origins.get(op, op) == end]
            for op in named + sorted(own)[-1:] or [end]:
                if (shape := nodes[op].shape) is not None:
                    shapes[visible.shape_text(shape)] = None
        shown = list(shapes)[:_MOST_SHAPES] + ["…"] * (len(shapes) > _MOST_SHAPES)
        return f"→ {', '.join(shown)}" if shown else ""


def parameter_text(leaves: Sequence[int], elements: int) -> str:
    return counted(len(leaves), "tensor") + (f" · {counted(elements, 'param')}" if elements else "")


def _size_text(trained: int, frozen: int, sharing: str | None = None) -> str | None:
    count = " ".join(filter(None, [rounded(trained + frozen), sharing, "params"]))
    if frozen:
        return f"{count}, {rounded(trained)} trained" if trained else f"{count}, frozen"
    return count if trained else None
