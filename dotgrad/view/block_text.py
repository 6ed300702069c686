"""What a closed block says of its contents: their words, and the shape that leaves it."""

from __future__ import annotations

from functools import cached_property
from itertools import islice

from dotgrad.base.wording import listed
from dotgrad.model.hierarchy import Block, ops_in
from dotgrad.model.names import CONTAINERS, lineage, ranges
from dotgrad.view.steps import Steps
from dotgrad.view.variation import short_names

_MOST_SHAPES = 2
_MOST_TYPES = 4
# A box names a helper or a scattered class inside it that makes this share of its ops.
_MOST_WORK = 0.9


class BlockText:
    def __init__(self, steps: Steps) -> None:
        self.steps, self.layers, self.graph = steps, steps.layers, steps.graph

    @cached_property
    def _words(self) -> dict[int, list[str]]:
        """By op, the words that tell one model from another, and so show on any box around it."""
        found = {}
        for op, layer in self.layers.grouped.items():
            if op == layer.main and layer.type in ("Attention", "LoRA"):
                prefix = "LoRA " * (layer.type == "LoRA")
                found[op] = [prefix + word for word in self.steps.words.of(layer)]
        for mixture in self.layers.mixtures:
            found[next(op for op in mixture.experts if op in self.layers.weights.of)] = [
                f"{mixture.chosen} of {mixture.total} experts"
            ]
        return {op: words for op, words in found.items() if words}

    def words(self, block: Block) -> list[str]:
        """A word that only holds for some instances of a run says for which."""
        places: dict[str, list[str]] = {}
        names = short_names(block.instances)
        for name, instance in zip(names, block.instances if self._words else (), strict=False):
            own = (word for op in ops_in(instance.items) for word in self._words.get(op, ()))
            for word in dict.fromkeys(own):
                places.setdefault(word, []).append(name)
        weighted = map(self.layers.layer, filter(self.layers.weights.of.__contains__, block.ops()))
        matrices = [*islice((x for x in weighted if self.layers.category(x) == "linear"), 2)]
        if len(matrices) == 1 and matrices[0].type.startswith("Conv") and self.steps.by_layer:
            return self.steps.words.of(matrices[0])
        if block.kind == "routing":
            return [word.removesuffix(" experts") for word in places]
        return self._stack(block) + [
            word if len(some) == len(names) else f"{word} in {listed(ranges(some))}"
            for word, some in places.items()
        ]

    def _stack(self, block: Block) -> list[str]:
        """Such as `24 × DenseLayer`, for a module that is mostly one class, or a helper's work."""
        inner = [each for each in block.instances[0].items if isinstance(each, Block)]
        if block.kind == "function":
            main = (each for each in inner if len(each.ops()) > _MOST_WORK * len(block.ops()))
            return [f"calls {each.title}" for each in main if each.kind == "function"]
        if block.kind != "module" or not block.title or block.title in CONTAINERS:
            return []
        for title in dict.fromkeys(each.title for each in inner if each.title):
            alike = [each for each in inner if each.title == title]
            count = sum(len(each.instances) for each in alike)
            share = sum(len(each.ops()) for each in alike) * len(block.instances) / len(block.ops())
            if count > 1 and share >= (_MOST_WORK if alike[1:] else 0.5):
                return [f"{count:,} × {title}"]
        return []

    def layer_types(self, block: Block) -> str | None:
        """What a Sequential or a loop is made of, such as `2 × (Conv, BatchNorm, ReLU)`."""
        steps = self.steps
        if not steps.by_layer or not self.layers.has_modules:
            return None
        types = [
            item.title or "" if isinstance(item, Block) else steps.layer(item).type
            for item in filter(steps.has_box, block.instances[0].items)
            for _ in (item.instances if isinstance(item, Block) else [item])
        ]
        period = (
            next(n for n in range(1, len(types) + 1) if types == types[:n] * (len(types) // n))
            if types
            else 0
        )
        if not 0 < period <= _MOST_TYPES:
            return None
        text = ", ".join(types[:period])
        return text if period == len(types) else f"{len(types) // period} × ({text})"

    def result(self, block: Block) -> str:
        """Such as `→ 2×9×64`: what its last instance ends in."""
        layers, nodes, instance = self.layers, self.graph.nodes, block.instances[-1]
        ops = ops_in(instance.items)
        if not ops or nodes[ops[-1]].shape is None:
            return ""
        modules, inputs = set(instance.modules), self.steps.inputs
        used = {source for op in ops for source in inputs[op]}
        ends = [op for op in ops if op not in used and self.steps.uses[op]]
        ends = [op for op in ends if op not in layers.wiring.constants] or ends
        names = self.steps.names(instance, of_results=True)
        returned = [key[0] for key in names if isinstance(key, tuple)]
        shapes: dict[str, None] = {}
        for end in ends:
            # The block itself may still reshape it.
            moves = (
                move for move in layers.moves_by_layer.get(end, ()) if layers.origins[move] == end
            )
            own = [op for op in moves if not modules.isdisjoint(lineage(nodes[op].module or ""))]
            named = [op for op in returned if layers.origins.get(op, op) == end]
            for op in named + sorted(own)[-1:] or [end]:
                if (shape := nodes[op].shape) is not None:
                    shapes[self.steps.shape_text(shape)] = None
        shown = list(shapes)[:_MOST_SHAPES] + ["…"] * (len(shapes) > _MOST_SHAPES)
        return f"→ {', '.join(shown)}" if shown else ""
