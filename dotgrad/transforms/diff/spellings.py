"""Removes what differs between torch versions and devices, where it takes several ops to say.

A convolution with a bias is one op today, and was three with cuDNN:

    Convolution(x, weight, bias)        Add(CudnnConvolution(x, weight), View(bias))

Each rule below finds one such idiom and lets one op absorb the rest. A rule fires only if
nothing else uses the absorbed values, so it cannot hide a change of wiring.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain

from dotgrad import ops
from dotgrad.model.graph import Graph
from dotgrad.transforms.diff.side import Side

_CUDA_KERNELS = ("Cudnn", "Miopen", "NativeDropout", "FusedDropout", "ThnnFused")


def plain_sides(before: Graph, after: Graph) -> tuple[Side, Side]:
    """Both graphs in one spelling, and without the kinds of node that only one can have."""
    sides = Side(before), Side(after)
    both_have_outputs = all(
        any(side.nodes[tensor].kind == "output" for tensor in side.tensors) for side in sides
    )
    rules = [_Rules(side) for side in sides]
    fused = [len(rule.spelled(lambda op: ops.label(op) == "Attention")) for rule in rules]
    for side, rule, own, others in zip(sides, rules, fused, fused[::-1], strict=True):
        side.is_computation = any(each.is_computation for each in sides)
        _leave_out_extras(side, both_have_outputs)
        if own < others:
            rule.fuse_attention()
        rule.drop_copies_before_reshapes()
        rule.drop_expanded_biases()
        rule.rename_old_transposes()
        rule.fuse_biases()
    return sides


def _leave_out_extras(side: Side, keep_outputs: bool) -> None:
    graph = side.graph
    linked = {link.source for link in graph.links}
    if linked:
        linked.difference_update(chain.from_iterable(graph.inputs))
    for tensor in side.tensors:
        node = side.nodes[tensor]
        if (
            node.status
            or (tensor in linked and node.kind in ("saved", "value"))
            or (node.kind == "output" and not keep_outputs)
        ):
            side.leave_out(tensor)
    if not graph.directed:
        neighbours = graph.consumers()
        side.inputs = [(*sources, *neighbours[node]) for node, sources in enumerate(side.inputs)]


class _Rules:
    def __init__(self, side: Side) -> None:
        self.side = side

    @cached_property
    def uses(self) -> Counter[int]:
        return Counter(chain(self.side.graph.outputs, *self.side.graph.inputs))

    def spelled(self, accepts: Callable[[str], bool]) -> list[int]:
        names = set(filter(accepts, self.side.vocabulary))
        found = enumerate(self.side.nodes) if names else ()
        return [index for index, node in found if node.op in names and self.side.present[index]]

    def has(self, *families: str) -> bool:
        return any(ops.family(op) in families for op in self.side.vocabulary)

    def of_family(self, *families: str) -> list[int]:
        return self.spelled(lambda op: ops.family(op) in families)

    def is_private(self, node: int, *families: str) -> bool:
        """Whether `node` is such an op, and has one consumer."""
        op = self.side.nodes[node].op
        return op is not None and ops.family(op) in families and self.uses[node] == 1

    def bypass(self, host: int, position: int) -> None:
        inputs = self.side.inputs
        part = inputs[host][position]
        inputs[host] = (*inputs[host][:position], *inputs[part], *inputs[host][position + 1 :])
        self.side.absorb(host, [part])

    def rename(self, node: int, op: str) -> None:
        self.side.nodes[node] = self.side.nodes[node]._replace(op=op)

    def drop_copies_before_reshapes(self) -> None:
        """Whether a reshape must copy depends on the memory layout that a kernel chose."""
        if self.has("Clone"):
            for reshape in self.of_family("Reshape"):
                if any(self.is_private(x, "Clone") for x in self.side.inputs[reshape][:1]):
                    self.bypass(reshape, 0)

    def drop_expanded_biases(self) -> None:
        if self.has("Expand"):
            for addmm in self.of_family("Addmm"):
                if any(self.is_private(x, "Expand") for x in self.side.inputs[addmm][:1]):
                    self.bypass(addmm, 0)

    def rename_old_transposes(self) -> None:
        """Before `T` had a node of its own, a linear layer's weight went through `Transpose`."""
        side = self.side
        if "TransposeBackward" in side.vocabulary and not self.has("T"):
            for node in self.of_family("Transpose"):
                if [len(side.nodes[x].shape or ()) for x in side.inputs[node]] == [2]:
                    self.rename(node, "TBackward")

    def fuse_biases(self) -> None:
        """`Add(Conv, View(bias))` and `Add(Mm, bias)` become the one op that takes a bias."""
        if not self.has("Conv", "Mm"):
            return
        side = self.side
        for add in self.of_family("Add"):
            if len(side.inputs[add]) != 2 or not side.is_unordered(add):
                continue
            product, bias = side.inputs[add]
            if self.is_private(product, "Conv") and self.is_private(bias, "Reshape"):
                self._fuse_convolution(add, product, bias)
            elif self._is_vector(bias):
                self._fuse_linear(add, product, bias)

    def _is_vector(self, node: int) -> bool:
        record = self.side.nodes[node]
        return record.kind == "leaf" and len(record.shape or ()) == 1

    def _fuse_convolution(self, add: int, conv: int, view: int) -> None:
        side = self.side
        operands, bias = side.inputs[conv], side.inputs[view]
        fits = len(bias) == 1 and self._is_vector(bias[0]) and len(operands) < 3
        if fits and not any(map(self._is_vector, operands)):
            side.inputs[add] = operands + bias
            side.nodes[add] = side.nodes[conv]
            side.absorb(add, [conv, view])

    def _fuse_linear(self, add: int, product: int, bias: int) -> None:
        side = self.side
        if self.is_private(product, "Mm"):
            side.inputs[add] = (bias, *side.inputs[product])
            side.nodes[add] = side.nodes[product]._replace(op="AddmmBackward0", attrs=())
            side.absorb(add, [product])
        elif self.is_private(product, "Reshape") and len(side.inputs[product]) == 1:
            (mm,) = side.inputs[product]
            if self.is_private(mm, "Mm") and ops.stem(side.nodes[product].op or "") == "UnsafeView":
                side.inputs[mm] = (bias, *side.inputs[mm])
                side.nodes[mm] = side.nodes[mm]._replace(op="AddmmBackward0", attrs=())
                side.inputs[add], side.nodes[add] = (mm,), side.nodes[product]
                side.absorb(add, [product])

    def fuse_attention(self) -> None:
        """Without a fused kernel, torch spells attention out, around a softmax of its own."""
        softmaxes = self.spelled(lambda op: ops.stem(op) == "SafeSoftmax")
        consumers = self.side.graph.consumers() if softmaxes else []
        for softmax in softmaxes:
            _SpelledOutAttention(self, consumers).fuse(softmax)


class _SpelledOutAttention:
    """`Softmax(Mul(q) @ Mul(Transpose(k)) + mask) @ v`, with dropout before the last product."""

    def __init__(self, rules: _Rules, consumers: list[list[int]]) -> None:
        self.rules, self.side, self.consumers = rules, rules.side, consumers
        self.parts: list[int] = []

    def fuse(self, softmax: int) -> None:
        side = self.side
        path = list(self._onward(softmax))
        families = [ops.family(side.nodes[node].op or "") for node in path]
        dropout = families[:1] == ["Mul"]
        if families[dropout:][:4] != ["Expand", "Reshape", "Bmm", "Reshape"]:
            return
        *self.parts, host = softmax, *path[: dropout + 4]
        product = self.parts[-1]
        scores, *mask = (*side.inputs[softmax], -1)[:1]
        masked = scores >= 0 and self.rules.is_private(scores, "Add")
        if masked:
            self.parts.append(scores)
            scores, *mask = (*side.inputs[scores], -1)[: max(len(side.inputs[scores]), 1)]
        scores = self._back(scores, "Reshape")
        if scores < 0 or not self.rules.is_private(scores, "Bmm"):
            return
        if len(side.inputs[scores]) != 2 or len(side.inputs[product]) != 2:
            return
        self.parts.append(scores)
        query, key = (self._back(self._unbatched(x), "Mul") for x in side.inputs[scores])
        key, value = self._back(key, "Transpose"), self._unbatched(side.inputs[product][1])
        if min(query, key, value) < 0:
            return
        attrs = {"dropout": str(dropout)} | ({} if masked else {"is_causal": "False"})
        side.inputs[host] = (query, key, value, *mask)
        side.nodes[host] = side.nodes[host]._replace(
            op="ScaledDotProductAttentionBackward0", attrs=tuple(attrs.items())
        )
        side.absorb(host, self.parts)

    def _onward(self, node: int) -> Iterator[int]:
        for _ in range(5):
            if len(self.consumers[node]) != 1:
                return
            (node,) = self.consumers[node]
            yield node

    def _back(self, node: int, family: str) -> int:
        """The input of `node` if that is such an op, else -1."""
        if node < 0 or not self.rules.is_private(node, family) or len(self.side.inputs[node]) != 1:
            return -1
        self.parts.append(node)
        return self.side.inputs[node][0]

    def _unbatched(self, node: int) -> int:
        """An operand as it was before `matmul` shaped it for `Bmm`."""
        node = self._back(node, "Reshape")
        if node >= 0 and self.rules.is_private(node, "Clone"):
            node = self._back(node, "Clone")
        return self._back(node, "Expand")


def same_computation(first: Side, a: int, second: Side, b: int) -> bool:
    """Whether two ops of one family do the same, as far as the two sources can tell."""
    return not (_contradicts(first, a, second, b) or _contradicts(second, b, first, a))


def _contradicts(side: Side, node: int, other_side: Side, other: int) -> bool:
    op, other_op = side.nodes[node].op or "", other_side.nodes[other].op or ""
    labels = ops.label(op), ops.label(other_op)
    if labels == ("Mul", "Dropout"):
        return not _may_be_dropout(side, node)
    if labels == ("Conv", "ConvTranspose"):
        return ops.stem(op) not in ("Convolution", "ConvNd", "ConvolutionOverrideable")
    if (ops.stem(op), ops.stem(other_op)) == ("Threshold", "Relu"):
        threshold = dict(side.nodes[node].attrs).get("threshold", "0")
        return threshold not in ("0", "0.0") or "Relu" in map(ops.stem, side.vocabulary)
    return False


def _may_be_dropout(side: Side, mul: int) -> bool:
    """A CPU multiplies by a mask, which needs no gradient and has the size of the result."""
    node = side.nodes[mul]
    if len(side.inputs[mul]) != 1:
        return False
    if side.graph.classes.get(node.module or "", "").startswith("Dropout"):
        return True
    if node.saved_bytes is not None and node.saved_bytes < node.elements:
        return False
    if node.device is not None:
        return not node.device.startswith("cuda")
    return not any(op.startswith(_CUDA_KERNELS) for op in side.vocabulary)
