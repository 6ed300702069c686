"""What a researcher says of a layer: `8 heads`, `causal`, `rank 4`, `3×3, stride 2`.

Every word comes from the recorded shapes and arguments. Where those do not tell, there is none.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from dotgrad.base.wording import counted
from dotgrad.layers import Layer, Layers

_NUMBER = re.compile("[0-9]{1,9}")
_SPLITS = ("Split", "Chunk", "Unbind")


def words_of(layers: Layers, layer: Layer) -> list[str]:
    if layer.type == "Attention":
        return _attention(layers, layer)
    if layer.type == "LoRA":
        shapes = [layers.graph.nodes[leaf].shape or () for leaf in layers.parameters(layer)]
        ranks = [min(filter(None, shape[:2]), default=0) for shape in shapes if len(shape) > 1]
        return [f"rank {min(ranks)}"] if ranks else []
    if layers.wiring.labels[layer.main].startswith(("Conv", "MaxPool", "AvgPool")):
        return _window(layers, layer)
    return []


def split_of(layers: Layers, moves: Iterable[int]) -> str | None:
    """Such as `split in 3`, if one of some moves cuts a result into a few parts."""
    for move in moves:
        if layers.wiring.labels[move] in _SPLITS:
            users = layers.consumers[move]
            details, inputs = layers.graph.details, layers.graph.inputs
            edges = [(op, at) for op in users for at, each in enumerate(inputs[op]) if each == move]
            parts = 1 + max((details[edge].result for edge in edges if edge in details), default=0)
            return f"split in {parts}" if parts > 1 else None
    return None


def _arguments(layers: Layers, layer: Layer) -> dict[str, str]:
    return layers.graph.nodes[layer.main].arguments


def _window(layers: Layers, layer: Layer) -> list[str]:
    arguments = _arguments(layers, layer)

    def sizes(name: str) -> list[str]:
        return _NUMBER.findall(arguments.get(name, ""))

    shapes = [layers.graph.nodes[leaf].shape or () for leaf in layers.parameters(layer)]
    rank = len(layers.graph.nodes[layer.main].shape or ()) - 2
    kernel = sizes("kernel_size") or [*map(str, max(shapes, key=_elements, default=())[2:])]
    if not kernel or rank < 1:
        return []
    kernel *= rank if len(kernel) == 1 else 1
    words = ["×".join(kernel) if len(kernel) > 1 else f"kernel {kernel[0]}"]
    for name in ("stride", "dilation", "groups"):
        values = sizes(name) or (kernel if name == "stride" and not shapes else [])
        if set(values) - {"1"}:
            text = values[0] if len(set(values)) == 1 else "×".join(values)
            words.append(f"{text} groups" if name == "groups" else f"{name} {text}")
    return words


def _elements(shape: tuple[int | None, ...]) -> int:
    return sum(filter(None, shape[2:]))


def _attention(layers: Layers, layer: Layer) -> list[str]:
    nodes, labels = layers.graph.nodes, layers.wiring.labels
    core = next((op for op in layer.ops if labels[op] in ("Attention", "Softmax")), None)
    shape = (nodes[core].shape or ()) if core is not None else ()
    words = []
    if len(shape) == 4 and shape[1]:
        words.append(counted(shape[1], "head"))
    if _arguments(layers, layer).get("is_causal") == "True":
        words.append("causal")
    return words
