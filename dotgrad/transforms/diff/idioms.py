"""Rewrites what takes several ops in one torch version, or on one device, and one op elsewhere.

A convolution with a bias is one op today, and was three with cuDNN:

    Convolution(x, weight, bias)        Add(CudnnConvolution(x, weight), View(bias))

Each rule finds one such idiom and lets one op absorb the rest. It does so only if nothing else
uses the absorbed values, so it cannot hide a change of wiring.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import chain

from dotgrad import ops
from dotgrad.model.node import Node
from dotgrad.transforms.diff.side import Side


class Idioms:
    def __init__(self, side: Side) -> None:
        self.side = side

    @cached_property
    def _uses(self) -> Counter[int]:
        return Counter(chain(self.side.graph.outputs, *self.side.graph.inputs))

    def spelled(self, accepts: Callable[[str], bool]) -> list[int]:
        """The ops whose name passes the test."""
        names = set(filter(accepts, self.side.vocabulary))
        found = enumerate(self.side.nodes) if names else ()
        return [index for index, node in found if node.op in names and self.side.present[index]]

    def _has(self, *families: str) -> bool:
        return any(ops.family(op) in families for op in self.side.vocabulary)

    def _of_family(self, family: str) -> list[int]:
        return self.spelled(lambda op: ops.family(op) == family)

    def is_private(self, node: int, family: str) -> bool:
        """Whether `node` is such an op, and has one consumer."""
        op = self.side.nodes[node].op
        return op is not None and ops.family(op) == family and self._uses[node] == 1

    def _skip_first_input(self, hosts: list[int], family: str) -> None:
        inputs = self.side.inputs
        for host in hosts:
            for part in inputs[host][:1]:
                if self.is_private(part, family) and part != host:
                    inputs[host] = inputs[part] + inputs[host][1:]
                    self.side.absorb(host, [part])

    def drop_copies(self, *, everywhere: bool) -> None:
        """Whether `reshape` and `contiguous` copy depends on the layout that a kernel chose."""
        if self._has("Clone"):
            hosts = self.spelled(lambda op: everywhere or ops.family(op) == "Reshape")
            self._skip_first_input(hosts, "Clone")

    def drop_expanded_biases(self) -> None:
        if self._has("Expand"):
            self._skip_first_input(self._of_family("Addmm"), "Expand")

    def rename_old_transposes(self) -> None:
        """Before `T` had a node of its own, a linear layer's weight went through `Transpose`."""
        side = self.side
        if "TransposeBackward" in side.vocabulary and not self._has("T"):
            for node in self._of_family("Transpose"):
                if [len(side.nodes[x].shape or ()) for x in side.inputs[node]] == [2]:
                    side.nodes[node] = side.nodes[node]._replace(op="TBackward")

    def fuse_biases(self) -> None:
        """`Add(Conv, View(bias))` and `Add(Mm, bias)` become the one op that takes a bias."""
        side = self.side
        for add in self._of_family("Add") if self._has("Conv", "Mm") else ():
            if len(side.inputs[add]) != 2 or not side.is_unordered(add):
                continue
            for product, bias in (side.inputs[add], side.inputs[add][::-1]):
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
        if len(bias) != 1 or not self._is_vector(bias[0]) or any(map(self._is_vector, operands)):
            return
        (size,) = side.nodes[bias[0]].shape or ()
        if any(size in (side.nodes[operand].shape or ())[:2] for operand in operands[-1:]):
            side.inputs[add] = operands + bias
            side.nodes[add] = side.nodes[conv]
            side.absorb(add, [conv, view])

    def _fuse_linear(self, add: int, product: int, bias: int) -> None:
        side = self.side
        # For a batch, `matmul` puts a view of its own between the product and the bias.
        is_batched = ops.stem(side.nodes[product].op or "") == "UnsafeView"
        for mm in side.inputs[product][:1] if is_batched else [product]:
            if self._uses[product] != 1 or not self.is_private(mm, "Mm"):
                return
            side.inputs[mm] = (bias, *side.inputs[mm])
            side.nodes[mm] = side.nodes[mm]._replace(op="AddmmBackward0", attrs=(), device=None)
            side.inputs[add], side.nodes[add] = side.inputs[product], side.nodes[product]
            side.absorb(add, [product])

    def fuse_attention(self) -> None:
        """Without a fused kernel, torch spells attention out, around a softmax of its own."""
        if any(ops.stem(op) == "SafeSoftmax" for op in self.side.vocabulary):
            for result in self._of_family("Reshape"):
                _SpelledOutAttention(self, result).fuse()

    def fuse_calls(self, modules: set[str]) -> None:
        """Make one op of each call of these modules. It takes what the call's ops took."""
        side = self.side
        calls: dict[tuple[str, int | None], list[int]] = {}
        for index, node in enumerate(side.nodes):
            if node.kind == "op" and node.module is not None and node.module in modules:
                calls.setdefault((node.module, node.call), []).append(index)
        hosts = {member: members[-1] for members in calls.values() for member in members}
        side.inputs = [tuple([hosts.get(x, x) for x in sources]) for sources in side.inputs]
        for (module, call), (*parts, host) in calls.items():
            sources = {source for member in (*parts, host) for source in side.inputs[member]}
            side.inputs[host] = tuple(sorted(sources - {host}))
            side.nodes[host] = Node("op", side.graph.classes[module], module=module, call=call)
            side.fused_calls.add(host)
            side.absorb(host, parts)


class _NoMatchError(Exception):
    pass


class _SpelledOutAttention:
    """`Softmax(Mul(q) @ Mul(Transpose(k)) + mask) @ v`, with dropout before the last product."""

    def __init__(self, idioms: Idioms, result: int) -> None:
        self.idioms, self.side, self.result = idioms, idioms.side, result
        self.parts: list[int] = []

    def fuse(self) -> None:
        side = self.side
        try:
            weights, value = self._product(*side.inputs[self.result])
            has_dropout = self.idioms.is_private(weights, "Mul")
            softmax = self._back(weights, "Mul") if has_dropout else weights
            if ops.stem(side.nodes[softmax].op or "") != "SafeSoftmax":
                return
            scores, mask = self._back(softmax, "Softmax"), []
            attrs = {"dropout": str(has_dropout)}
            if self.idioms.is_private(scores, "Add") and side.inputs[scores]:
                self.parts.append(scores)
                scores, *mask = side.inputs[scores]
            else:
                attrs["is_causal"] = "False"
            query, key = self._product(self._back(scores, "Reshape"))
            query, key = self._back(query, "Mul"), self._back(self._back(key, "Mul"), "Transpose")
        except _NoMatchError:
            return
        side.inputs[self.result] = (query, key, value, *mask)
        side.nodes[self.result] = side.nodes[self.result]._replace(
            op="ScaledDotProductAttentionBackward0", attrs=tuple(attrs.items())
        )
        side.absorb(self.result, self.parts)

    def _product(self, *nodes: int) -> list[int]:
        """The operands of a `Bmm`, as they were before `matmul` shaped them."""
        if len(nodes) != 1:
            raise _NoMatchError
        operands = []
        for operand in self._inputs(nodes[0], "Bmm", 2):
            shaped = self._back(operand, "Reshape")
            if self.idioms.is_private(shaped, "Clone"):
                shaped = self._back(shaped, "Clone")
            operands.append(self._back(shaped, "Expand"))
        return operands

    def _back(self, node: int, family: str) -> int:
        return self._inputs(node, family, 1)[0]

    def _inputs(self, node: int, family: str, count: int) -> tuple[int, ...]:
        if not self.idioms.is_private(node, family) or len(self.side.inputs[node]) != count:
            raise _NoMatchError
        self.parts.append(node)
        return self.side.inputs[node]
