"""Short descriptions of a layer for its box: `8 heads`, `causal`, `rank 4`, `3×3, stride 2`.

They come from the recorded calls and shapes. What those do not show is left unsaid.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from functools import cached_property

from dotgrad.base.wording import counted
from dotgrad.layers import Layer, Layers, layers_of
from dotgrad.layers.recorded import MULTI_HEAD_ATTENTION
from dotgrad.model.names import lineage
from dotgrad.model.node import Node, Shape
from dotgrad.model.paths import reached

WINDOWED = ("Conv", "MaxPool", "AvgPool")
_NUMBER = re.compile("[0-9]{1,9}")
_SPLITS, _SLICES = {"Split", "Chunk", "Unbind"}, {"Select", "Slice"}
_EQUATION = re.compile(r"(\w+),(\w+)->(\w+)")
_MOST_PARTS = 12
_REPEATS = ("Expand", "Repeat", "RepeatInterleave")
_SIGNS = {"Add": "+", "Sub": "−", "Mul": "×", "Div": "/", "Pow": "^"}


class Words:
    """Reads an export's calls, or the ops of a file that has none."""

    def __init__(self, layers: Layers) -> None:
        self._layers, self._calls = layers, layers.calls
        self._recorded = layers if self._calls is None else layers_of(self._calls.graph)
        self._graph, self._labels = self._recorded.graph, self._recorded.wiring.labels
        held = enumerate(self._calls.held if self._calls else ())
        self._call_of = {op: call for call, made in held for op in made}
        attention = (each.ops for each in self._recorded.matched if each.type == "Attention")
        self._steps = {op: steps for steps in attention for op in steps}

    def of(self, layer: Layer) -> list[str]:
        if layer.type == "LoRA":
            ranks = [min(filter(None, shape[:2]), default=0) for shape in self._matrices(layer)]
            return [f"rank {min(ranks)}"] if ranks else []
        main = self._call_of.get(layer.main) if self._calls else layer.main
        if main is None or ((node := self._graph.nodes[main]).shape is None and not node.attrs):
            return []
        if layer.type == "Attention":
            return self._attention(main)
        if self._labels[main].startswith(WINDOWED):
            return _window(node, max((shape[2:] for shape in self._matrices(layer)), default=()))
        # With a further argument, such as `alpha` or `rounding_mode`, a sign would be wrong.
        name, number = node.attrs[0] if len(node.attrs) == 1 and self._calls else ("", "")
        is_number = name in ("other", "exponent") and re.fullmatch("-?[0-9][-+.e0-9]*", number)
        if layer.type in _SIGNS and is_number:
            return [f"{_SIGNS[layer.type]} {float(number):.4g}"]
        return []

    def _matrices(self, layer: Layer) -> list[Shape]:
        """The shapes of a layer's weights, without its biases."""
        shapes = (self._layers.graph.nodes[at].shape for at in self._layers.parameters(layer))
        return [shape for shape in shapes if shape and len(shape) > 1]

    def split(self, last: int, moves: Iterable[int]) -> str | None:
        """Such as `split in 3`, if the moves after an op cut its result into a few parts."""
        for call in (self._call_of.get(move) if self._calls else move for move in moves):
            if call is not None and self._labels[call] in _SPLITS and self._takes_all(call):
                if not self._calls:
                    return "split"
                parts = len(self._calls.shapes.get(call, ()))
                sizes = _NUMBER.findall(dict(self._graph.nodes[call].attrs).get("sizes", ""))
                uneven = f": {', '.join(sizes)}" * (len(set(sizes)) > 1)
                return f"split in {parts}{uneven}" if 1 < parts <= _MOST_PARTS else None
        return self._sliced(self._call_of[last]) if last in self._call_of else None

    def _takes_all(self, move: int) -> bool:
        """Whether a move, and each move before it, is the only use of its input."""
        moves, users = self._recorded.wiring.moves, self._recorded.consumers
        while move in moves and len(users[moves[move]]) == 1:
            move = moves[move]
        return move not in moves

    def _sliced(self, call: int) -> str | None:
        """For a result that is used as `qkv[0], qkv[1], qkv[2]`. Two slices are not worth words."""
        nodes, users = self._graph.nodes, self._recorded.consumers[call]
        while len(users) == 1 and users[0] in self._recorded.wiring.moves:
            users = self._recorded.consumers[users[0]]
        is_cut = 2 < len(users) <= _MOST_PARTS and {self._labels[x] for x in users} <= _SLICES
        is_split = is_cut and sum(nodes[user].elements for user in users) == nodes[call].elements
        return f"split in {len(users)}" if is_split else None

    def _attention(self, main: int) -> list[str]:
        nodes, inputs, labels = self._graph.nodes, self._graph.inputs, self._labels
        steps = self._steps.get(main, [main])
        products = [op for op in steps if labels[op] in ("MatMul", "Einsum", "Baddbmm")]
        core = next((op for op in steps if labels[op] in ("Attention", "Softmax")), main)
        if labels[core] == "Softmax" and products:
            query, key = inputs[products[0]][-2:][0], inputs[products[0]][-1]
            value = next((it for it in inputs[products[-1]] if not self._follows(it, core)), core)
        else:
            query, key, value = (inputs[core][:count][-1] for count in (1, 2, 3))
        heads = self._heads(core, query, value, products)
        words = [counted(heads, "head")] if heads else []
        if heads and (shared := self._value_heads(value, heads)) < heads:
            words.append(counted(shared, "KV head"))
        is_causal = any(nodes[op].arguments.get("is_causal") == "True" for op in steps)
        words += dict.fromkeys(["causal"] * is_causal + self._masks(core))
        return words + ["cross"] * self._is_cross(core, query, key, value)

    def _follows(self, op: int, earlier: int) -> bool:
        """Whether a chain of first inputs leads back from `op` to `earlier`."""
        while op > earlier and self._graph.inputs[op]:
            op = self._graph.inputs[op][0]
        return op == earlier

    def _heads(self, core: int, query: int, value: int, products: list[int]) -> int | None:
        nodes, moves = self._graph.nodes, self._recorded.wiring.moves
        if count := nodes[core].arguments.get("num_heads", ""):
            return int(count) if count.isdecimal() else None
        shape = nodes[core].shape or (0,)
        batch, *axes = shape[:-2] or (0,)
        equation = nodes[products[0]].arguments.get("equation", "") if products else ""
        if found := _EQUATION.fullmatch(equation):  # An einsum may put the heads anywhere.
            query_axes, key_axes, score_axes = found.groups()
            sizes = zip(score_axes, shape, strict=False)
            shared = [size for axis, size in sizes if axis in query_axes and axis in key_axes]
            axes = shared[1:] if len(shape) == 4 and len(shared) == 2 else axes
        # Two axes are heads only if one is a group that shares its values. Else one is of windows.
        if len(axes) > 1 and (nodes[value].shape or ())[:-2] == shape[:-2]:
            return None
        if axes:
            return math.prod(size or 0 for size in axes)
        # `bmm` has the heads in its batch, and a view before it has them apart.
        while query in moves or self._labels[query] in ("Mul", "Div"):
            shape = nodes[query := self._graph.inputs[query][0]].shape or ()
            if len(shape) == 4 and (shape[0] or 0) * (shape[1] or 0) == batch:
                return shape[1]
        return None

    def _value_heads(self, value: int, heads: int) -> int:
        """The heads of the values: fewer than `heads` if a kernel or a repeat shares them."""
        nodes, inputs = self._graph.nodes, self._graph.inputs
        shape = nodes[value].shape or ()
        if len(shape) == 4 and self._labels[self._recorded.consumers[value][-1]] == "Attention":
            heads = shape[1] or heads
        while value in self._recorded.wiring.moves or self._labels[value] in _REPEATS:
            made, taken = nodes[value], nodes[inputs[value][0]]
            is_repeated = self._labels[value] in _REPEATS and taken.elements
            if is_repeated and (made.shape or ())[:1] == (taken.shape or ())[:1]:
                times = made.elements // taken.elements or 1
                heads = heads if heads % times else heads // times
            value = inputs[value][0]
        return heads

    def _masks(self, core: int) -> list[str]:
        """Such as `causal` and `window 5`. Only calls have their masks."""
        if not self._calls:
            return []
        from dotgrad.layers.masks import masks_of

        parts = (
            part for mask in masks_of(self._recorded.wiring, core) for part in mask.split(", ")
        )
        return [part for part in parts if part.startswith(("causal", "window"))]

    def _is_cross(self, core: int, query: int, key: int, value: int) -> bool:
        """Whether the keys and values come from other arguments than the queries do."""
        nodes, inputs, weights = self._graph.nodes, self._graph.inputs, self._recorded.weights
        holders = lineage(nodes[core].module or "")[::-1]

        def sources(start: int, module: str) -> tuple[set[int], bool]:
            """The module's inputs that a value is made of, and whether weights come between."""

            def is_inside(op: int) -> bool:
                return bool(nodes[op].op) and f"{nodes[op].module}.".startswith(f"{module}.")

            behind = list(reached([start], lambda op: inputs[op] if is_inside(op) else ()))
            entering = (op for op in behind if not is_inside(op) and op not in weights.carried)
            found = set(map(self._recorded.wiring.before_moves, entering))
            return found, any(op in weights.of and op not in found for op in behind)

        # Find the module with the projections. torch's own call gets them as arguments.
        is_torchs = nodes[core].op == MULTI_HEAD_ATTENTION
        for module in holders[is_torchs:]:
            theirs, is_projected = sources(value, module)
            if is_projected or is_torchs:
                of_query = sources(query, module)[0]
                has_other_values = bool(theirs) and theirs.isdisjoint(of_query)
                return has_other_values and sources(key, module)[0] != of_query
        ours, (taken, is_projected) = self._model_sources[query][0], self._model_sources[value]
        return bool((holders if is_torchs else is_projected) and taken and not taken & ours)

    @cached_property
    def _model_sources(self) -> list[tuple[int, bool]]:
        """For each node, a bit for each of the model's tensors behind it, and if weights are too.

        One pass finds them all. A walk from each attention would take quadratic time.
        """
        weights, bits = self._recorded.weights, itertools.count()
        found = [(0, False)] * len(self._graph.nodes)
        for at, node in enumerate(self._graph.nodes):
            mask, has_weights = 0 if node.op or at in weights.carried else 1 << next(bits), False
            for each in self._graph.inputs[at] if node.op else ():
                mask, has_weights = mask | found[each][0], has_weights or found[each][1]
            found[at] = mask, has_weights or at in weights.of
        return found


def _window(node: Node, weight: Shape) -> list[str]:
    """The kernel of a convolution or a pool, and the settings that are not 1."""

    def sizes(name: str) -> list[str]:
        return _NUMBER.findall(node.arguments.get(name, ""))

    rank = len(node.shape or ()) - 2
    kernel = [str(size) for size in weight] or sizes("kernel_size")
    if not kernel or rank < 1:
        return []
    kernel *= rank if len(kernel) == 1 else 1
    words = ["×".join(kernel) if len(kernel) > 1 else f"kernel {kernel[0]}"]
    for name in ("stride", "dilation", "groups"):
        values = sizes(name) or (kernel if name == "stride" and not weight else [])
        if set(values) - {"1"}:
            text = values[0] if len(set(values)) == 1 else "×".join(values)
            words.append(f"{text} groups" if name == "groups" else f"{name} {text}")
    return words
