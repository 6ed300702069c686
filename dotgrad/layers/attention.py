"""Reads the operands and settings of attention, whether it is one kernel or spelled out.

    softmax(q @ k.mT * 0.35 + mask) @ v        query, key, value    scale=0.35  mask=causal

`patterns` finds the layer, and allows for soft caps, biases and any reshape. `diff` may only take
a layer for the kernel if it is exactly this formula, and that is what is checked here.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from dotgrad.layers.sameness import POSITIVE, UNSET, opposite
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops
from dotgrad.model.node import ADDED, ADDS, HIDES, KEEPS, MASKED, Constant

# An edge, by its target and its position among the inputs there.
Port = tuple[int, int]

# For each op that applies a mask: the argument with the mask, and that with the value to fill in.
_MASK_ARGUMENTS = {"Add": ("other", ""), "MaskedFill": ("mask", "value")}
_MASK_ARGUMENTS["Where"] = ("condition", "other")

# Regular expressions for ops in a row, last first. Each op is its family and a space.
_BATCHED = "(Reshape )?(Clone )?(Expand )?"  # As autograd has the operands of `matmul`.
_CASTS, _SCALED = "(Cast )*", "((Mul|Div) )*"
_REPEATED = "Reshape (Clone )?Expand (Unsqueeze|Reshape) |RepeatInterleave "
_PADDED = "(ConstantPadNd|Pad) "
_LONGEST_CHAIN = 12


@dataclass
class Attention:
    """What one attention layer computes, in the terms of the fused kernel.

    Attributes:
        result: The op that gives its result. `parts` are the others, which serve nothing else.
        operands: The edges of the query, the key, the value, and a mask that is a node.
        settings: Those that are known of `scale`, `dropout_p`, and how such a mask is `applied`.
        mask: A constant mask, as the positions that it keeps; or a constant that is added.
        mask_ops: Ops that only bring a mask to another form. Other layers may share them.
    """

    result: int
    parts: list[int] = field(default_factory=list)
    operands: list[Port] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    mask: Constant | None = None
    mask_ops: list[int] = field(default_factory=list)


def read_attention(wiring: Wiring, last: int) -> Attention | None:
    """`last` is a kernel, or the last product of a layer that was found to be attention."""
    try:
        return _AttentionReader(wiring, last).read()
    except _OtherFormulaError:
        return None


class _OtherFormulaError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _OtherFormulaError


class _AttentionReader:
    """Walks back from the last op, and fills in `found`."""

    def __init__(self, wiring: Wiring, last: int) -> None:
        self.wiring, self.nodes, self.inputs = wiring, wiring.nodes, wiring.graph.inputs
        self.last, self.is_call, self.found = last, wiring.is_call(last), Attention(last)

    def read(self) -> Attention:
        found = self.found
        if self.wiring.labels[self.last] == "Attention":
            self.read_kernel()
        else:
            self.read_formula()
        # Code that serves several kernels reshapes the result to the shape that it may have.
        user, shape = self.wiring.only_user(found.result), self.nodes[found.result].shape
        if shape and user and (self.family(user), self.nodes[user].shape) == ("Reshape", shape):
            found.parts.append(found.result)
            found.result = user
        return found

    def read_kernel(self) -> None:
        found, node, ports = self.found, self.nodes[self.last], self.ports(self.last)
        _require(len(ports) > 2 and dict(node.constants).keys() <= {"attn_mask"})
        given, operands = node.arguments, ports[:3]
        found.settings = {name: given[name] for name in ("scale", "dropout_p") if name in given}
        width = (self.nodes[self.source(ports[0])].shape or (None,))[-1]
        if width and node.device:
            found.settings.setdefault("scale", f"{width**-0.5:.12g}")
        # A kernel may need wider heads than the model has.
        is_padded = "scale" in given and all(self.chain(port, _PADDED) for port in operands)
        if is_padded and self.extend_result("Slice"):
            operands = [self.take(port, _PADDED) for port in operands]
        mask = self.read_mask(self.last, "attn_mask", ports[3:], KEEPS)
        found.operands = [operands[0], *map(self.ungrouped, operands[1:]), *mask]
        self.note_causal(given.get("is_causal"))

    def read_formula(self) -> None:
        found, parts = self.found, self.found.parts
        weights, value = self.factors(self.last)
        masked = self.take(weights, f"{_CASTS}(Mul )?{_CASTS}Softmax {_CASTS}")
        _require(masked != weights)
        is_torchs_own = "SafeSoftmax" in [ops.stem(self.nodes[op].op or "") for op in parts]
        self.note_dropout([op for op in parts if self.family(op) == "Mul"])
        first_scale = len(parts)
        scores, mask = self.unmasked(masked, is_torchs_own)
        scores = self.take(scores, _CASTS + _SCALED + "Reshape " * (not self.is_call))
        query, key = (self.take(port, _SCALED) for port in self.factors(self.take_one(scores)))
        key = self.take(self.untransposed(key), _SCALED)
        self.note_scale([op for op in parts[first_scale:] if self.family(op) in ("Mul", "Div")])
        operands = [query, self.ungrouped(key), self.ungrouped(value)]
        _require(self.is_call or self.extend_result("Reshape"))
        # In half precision torch computes in float32, between casts.
        if is_torchs_own and self.extend_result("Cast"):
            query, key, value = (self.take(port, "Cast ") for port in operands)
            operands = [query, self.ungrouped(key), self.ungrouped(value)]
        found.operands = operands + mask
        modes = {self.wiring.graph.detail(op, 0).label for op in (*parts, self.last)}
        dtypes = {self.nodes[op].dtype for op in parts} - {self.nodes[found.result].dtype}
        _require((len(modes) == 1 and dtypes <= {"float32"}) or not self.is_call)

    def factors(self, product: int) -> list[Port]:
        _require(self.family(product) in ("Bmm", "Matmul") and len(self.inputs[product]) == 2)
        return [self.take(port, "" if self.is_call else _BATCHED) for port in self.ports(product)]

    def note_dropout(self, products: list[int]) -> None:
        """A CPU runs dropout as a product. Without its rate, one only knows that there is one."""
        given = self.nodes[products[0]].arguments if products else {"p": "0"}
        is_plain = not self.is_call or all(self.nodes[x].op == "aten::dropout" for x in products)
        _require(is_plain and "other" not in given)
        self.found.settings["dropout_p"] = given.get("p", POSITIVE)

    def note_scale(self, steps: list[int]) -> None:
        scale = 1.0
        for op in steps:
            _require(not self.is_call or len(self.nodes[op].attrs) == 1)
            factor = self.nodes[op].number("other")
            scale *= factor if self.family(op) == "Mul" else 1 / (factor or math.nan)
        if math.isnan(scale):  # Only a file of autograd's ops alone may lack the number.
            _require(not (self.is_call or self.wiring.forward))
        else:
            self.found.settings["scale"] = f"{scale:.12g}"

    def note_causal(self, is_causal: str | None) -> None:
        """Records that the layer is causal: as a mask for a call, and as a setting for an op."""
        if self.is_call and is_causal == "True":
            _require(self.found.mask is None)
            self.found.mask = Constant(mask="causal")
        elif is_causal and not self.is_call:
            self.found.settings["is_causal"] = is_causal

    def unmasked(self, masked: Port, is_torchs_own: bool) -> tuple[Port, list[Port]]:
        """The scores before the mask, and the mask if it is a node."""
        op = self.source(masked)
        if (family := self.family(op)) not in _MASK_ARGUMENTS:
            self.note_causal("False")
            return masked, []
        ports = self.ports(self.take_one(masked)) or [masked]
        if family != "MaskedFill":
            ports.sort(key=self.is_of_scores, reverse=True)
        if self.wiring.graph.facts.idle_ops is not None or self.wiring.forward:
            # torch builds its own causal mask where no capture sees it.
            self.note_causal(str(is_torchs_own and len(ports) == 1))
        argument, fill = _MASK_ARGUMENTS[family]
        if fill:
            _require(self.nodes[op].number(fill) <= MASKED)
            meaning = KEEPS if family == "Where" else HIDES
        else:
            _require(self.nodes[op].arguments.get("alpha", "1") == "1")
            meaning = KEEPS if is_torchs_own else ADDS
        return ports[0], self.read_mask(op, argument, ports[1:], meaning)

    def is_of_scores(self, port: Port) -> bool:
        chain = self.chain(port, _CASTS + _SCALED)
        return self.family(self.source((chain[-1], 0) if chain else port)) == "Matmul"

    def read_mask(self, op: int, argument: str, ports: list[Port], meaning: str) -> list[Port]:
        """Notes the mask that an op takes, and returns its edge. `meaning` is that of booleans."""
        found, node = self.found, self.nodes[op]
        if (given := node.arguments.get(argument)) is not None:
            _require(given in ("0", {KEEPS: "True", HIDES: "False"}.get(meaning)))
            # It hides nothing, but may be a mask whose values another file could not read.
            found.settings["mask"] = UNSET
        if (constant := dict(node.constants).get(argument)) is not None:
            found.mask = _as_kept(constant, meaning)
        if not (ports and self.is_call):
            _require(meaning == KEEPS or self.is_call)
            return ports
        (port,) = ports
        meaning = meaning if self.nodes[self.source(port)].dtype == "bool" else ADDS
        while earlier := self.meaning_before(step := self.source(port), meaning):
            port, meaning = (step, 0), earlier
            found.mask_ops.append(step)
        found.settings["applied"] = meaning
        return [port]

    def meaning_before(self, op: int, meaning: str) -> str | None:
        """The meaning of a mask before an op that inverts or casts it; None for any other op."""
        label, other = self.wiring.labels[op], self.nodes[op].number("other")
        if len(self.inputs[op]) != 1:
            return None
        if meaning == ADDS:
            is_mask = label == "Where" and self.nodes[op].number("self") == 0 and other <= MASKED
            return KEEPS if is_mask else None
        if label in ("BitwiseNot", "LogicalNot") or (label, other) == ("Eq", 0):
            return HIDES if meaning == KEEPS else KEEPS
        return meaning if label == "Cast" else None

    def untransposed(self, key: Port) -> Port:
        node = self.nodes[self.source(key)]
        rank, axes = len(node.shape or ()), {value for _, value in node.attrs}
        _require(not rank or axes <= {"-1", "-2", f"{rank - 1}", f"{rank - 2}"})
        _require(self.chain(key, "Transpose "))
        return self.take(key, "Transpose ")

    def ungrouped(self, heads: Port) -> Port:
        """The edge before each head is repeated for its group of queries. Tiling is not that."""
        if not (chain := self.chain(heads, _REPEATED)):
            return heads
        first, before = self.nodes[chain[-1]], self.nodes[self.inputs[chain[-1]][0]].shape or ()
        if len(chain) == 1:
            is_grouped = first.arguments.get("dim") == str(len(before) - 3) and not first.constants
        elif self.is_call:
            is_grouped = first.shape == (*before[:-2], 1, *before[-2:])
        else:
            is_grouped = first.arguments.get("dim") in (None, "2", "-3")
        return self.take(heads, _REPEATED) if is_grouped else heads

    def chain(self, port: Port, pattern: str) -> list[int]:
        """The ops before an edge that fit the pattern, and serve nothing else."""
        chain, node = list[int](), self.source(port)
        while len(chain) < _LONGEST_CHAIN and self.is_private(node) and len(self.inputs[node]) == 1:
            chain.append(node)
            node = self.inputs[node][0]
        found = re.match(pattern, "".join(f"{self.family(op)} " for op in chain))
        return chain[: found[0].count(" ")] if found else []

    def take(self, port: Port, pattern: str) -> Port:
        """Adds that `chain` to the parts, and returns the edge before it."""
        self.found.parts += (chain := self.chain(port, pattern))
        return (chain[-1], 0) if chain else port

    def take_one(self, port: Port) -> int:
        _require(self.is_private(self.source(port)))
        self.found.parts.append(self.source(port))
        return self.source(port)

    def extend_result(self, family: str) -> bool:
        """Makes the result's only user the result, if it has that family and the same module."""
        result = self.found.result
        user = self.wiring.only_user(result)
        module = self.nodes[result].module
        if not user or (self.family(user), self.nodes[user].module) != (family, module):
            return False
        self.found.parts.append(result)
        self.found.result = user
        return True

    def is_private(self, node: int) -> bool:
        return self.nodes[node].op is not None and self.wiring.uses[node] == 1

    def family(self, node: int) -> str:
        return ops.family(self.nodes[node].op or "")

    def ports(self, node: int) -> list[Port]:
        return [(node, at) for at in range(len(self.inputs[node]))]

    def source(self, port: Port) -> int:
        return self.inputs[port[0]][port[1]]


def _as_kept(constant: Constant, meaning: str) -> Constant:
    """Rewrites a mask to describe the positions that it keeps. Other constants stay the same."""
    if not (words := constant.mask) or constant.sketch:
        return constant
    if constant.dtype == "bool" and meaning == HIDES:
        words = opposite(constant).mask or words
    elif words.endswith(ADDED):
        words = words.removesuffix(ADDED)
    elif constant.dtype != "bool" or meaning == ADDS:
        return constant._replace(mask=f"1 where {words}")
    return constant._replace(shape=constant.shape if "pattern" in words else (), mask=words)
