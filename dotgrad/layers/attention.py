"""Reads the operands and settings of attention, whether it is one kernel or spelled out.

    softmax(q @ k.mT * 0.35 + mask) @ v        query, key, value    scale=0.35  mask=causal

`patterns` finds the layer, and allows for soft caps, biases and more. Only a layer that is exactly
this formula has a reading.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from dotgrad.layers.sameness import ADDED, POSITIVE, UNSET
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops
from dotgrad.model.graph import PLAIN_EDGE
from dotgrad.model.node import Constant

# An edge, by its target and its position among the inputs there.
Port = tuple[int, int]

KEEPS, HIDES, ADDS = "keeps where true", "hides where true", "is added"
_OPPOSITE = {KEEPS: HIDES, HIDES: KEEPS}

# Ops in a row, last first, by their families. A space follows each.
_BATCHED = "(Reshape )?(Clone )?(Expand )?"  # As autograd has the operands of `matmul`.
_CASTS = "(Cast )*"
_SCALED = "((Mul|Div) )*"
_REPEATED = "Reshape (Clone )?Expand (Unsqueeze|Reshape) |RepeatInterleave "
_PADDED = "(ConstantPadNd|Pad) "
_LONGEST_CHAIN = 12
# A score at or below this counts as masked.
_MASKED = -1e4


class Attention(NamedTuple):
    """
    Attributes:
        result: The op that gives its result. `parts` are the others, which serve nothing else.
        operands: The edges of the query, the key, the value, and a mask that is a node.
        settings: Those that are known of `scale`, `dropout_p`, and how such a mask is `applied`.
        mask: A constant mask, as the positions that it keeps; or a constant that is added.
        mask_ops: Ops that only bring a mask to another form. Other layers may share them.
    """

    result: int
    parts: list[int]
    operands: list[Port]
    settings: dict[str, str]
    mask: Constant | None
    mask_ops: list[int]


def read_attention(wiring: Wiring, last: int) -> Attention | None:
    """`last` is a kernel, or the last product of a layer that was found to be attention."""
    reader = _Reader(wiring, last)
    try:
        result, operands = (
            reader.kernel() if wiring.labels[last] == "Attention" else reader.formula()
        )
    except _OtherFormulaError:
        return None
    return Attention(result, reader.parts, operands, reader.settings, reader.mask, reader.mask_ops)


class _OtherFormulaError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _OtherFormulaError


class _Reader:
    def __init__(self, wiring: Wiring, last: int) -> None:
        self.wiring, self.last, self.is_call = wiring, last, wiring.is_call(last)
        self.nodes, self.inputs = wiring.nodes, wiring.graph.inputs
        self.parts: list[int] = []
        self.settings: dict[str, str] = {}
        self.mask: Constant | None = None
        self.mask_ops: list[int] = []

    def kernel(self) -> tuple[int, list[Port]]:
        result, given = self.last, self.nodes[self.last].arguments
        operands = self._ports(result)
        _require(len(operands) > 2 and {*dict(self.nodes[result].constants)} <= {"attn_mask"})
        self.settings = {name: given[name] for name in ("scale", "dropout_p") if name in given}
        width = (self.nodes[self._source(operands[0])].shape or (None,))[-1]
        if width and self.nodes[result].device:
            self.settings.setdefault("scale", f"{width**-0.5:.12g}")
        # A kernel may need wider heads than the model has.
        is_padded = all(self._chain(port, _PADDED) for port in operands[:3])
        if is_padded and "scale" in given and (unpadded := self._onward(result, "Slice")):
            operands[:3], result = [self._back(port, _PADDED) for port in operands[:3]], unpadded
        operands[1:3] = map(self._ungrouped, operands[1:3])
        operands[3:] = self._mask(self.last, "attn_mask", operands[3:], KEEPS)
        self._note_causal(given.get("is_causal"))
        return self._past_idle_view(result), operands

    def formula(self) -> tuple[int, list[Port]]:
        weights, value = self._factors(self.last)
        passed = self._chain(weights, f"{_CASTS}(Mul )?{_CASTS}Softmax {_CASTS}")
        _require(passed)
        is_torchs_own = "SafeSoftmax" in [ops.stem(self.wiring.names[op] or "") for op in passed]
        self._note_dropout([op for op in passed if self._family(op) == "Mul"])
        scores, mask = self._masked(self._past(weights, passed), is_torchs_own)
        scales = self._chain(scores, _CASTS + _SCALED + "Reshape " * (not self.is_call))
        query, key = self._factors(self._take(self._past(scores, scales)))
        query, key = self._scaled(query, scales), self._scaled(key, scales)
        key = self._scaled(self._transposed(key), scales)
        self._note_scale([op for op in scales if self._family(op) in ("Mul", "Div")])
        operands = [query, self._ungrouped(key), self._ungrouped(value)]
        result = self.last if self.is_call else self._onward(self.last, "Reshape")
        _require(result)
        # In half precision torch computes in float32, between casts.
        if is_torchs_own and (cast := self._onward(result, "Cast")):
            operands, result = [self._back(port, "Cast ") for port in operands], cast
            operands[1:] = map(self._ungrouped, operands[1:])
        details = self.wiring.graph.details
        modes = {details.get((op, 0), PLAIN_EDGE).label for op in (*self.parts, self.last)}
        dtypes = {self.nodes[op].dtype for op in self.parts} - {self.nodes[result].dtype, "float32"}
        _require((len(modes) == 1 and not dtypes) or not self.is_call)
        return self._past_idle_view(result), operands + mask

    def _factors(self, product: int) -> list[Port]:
        _require(self._family(product) in ("Bmm", "Matmul") and len(self.inputs[product]) == 2)
        return [self._back(port, "" if self.is_call else _BATCHED) for port in self._ports(product)]

    def _note_dropout(self, products: list[int]) -> None:
        """A CPU runs dropout as a product. Without its rate, one only knows that there is one."""
        given = self.nodes[products[0]].arguments if products else {"p": "0"}
        is_plain = not self.is_call or all(self.nodes[x].op == "aten::dropout" for x in products)
        _require(is_plain and "other" not in given)
        self.settings["dropout_p"] = given.get("p", POSITIVE)

    def _note_scale(self, steps: list[int]) -> None:
        scale = 1.0
        for op in steps:
            factor = self._number(op, "other")
            _require(not self.is_call or len(self.nodes[op].attrs) == 1)
            scale *= factor if self._family(op) == "Mul" else 1 / (factor or math.nan)
        if not math.isnan(scale):
            self.settings["scale"] = f"{scale:.12g}"
        _require("scale" in self.settings or not (self.is_call or self.wiring.forward))

    def _note_causal(self, is_causal: str | None) -> None:
        """Only calls tell a causal mask from another."""
        if self.is_call and is_causal == "True":
            _require(self.mask is None)
            self.mask = Constant(mask="causal")
        elif is_causal and not self.is_call:
            self.settings["is_causal"] = is_causal

    def _masked(self, masked: Port, is_torchs_own: bool) -> tuple[Port, list[Port]]:
        """The scores before the mask, and the mask if it is a node."""
        op = self._source(masked)
        if self._family(op) not in ("Add", "MaskedFill", "Where"):
            self._note_causal("False")
            return masked, []
        ports = self._ports(self._take(masked)) or [masked]
        if self._family(op) != "MaskedFill":
            ports.sort(key=self._is_of_scores, reverse=True)
        scores, *mask = ports
        if self.wiring.graph.facts.idle_ops is not None or self.wiring.forward:
            self._note_causal(str(is_torchs_own and not mask))  # torch makes it out of sight.
        if self._family(op) == "MaskedFill":
            _require(self._number(op, "value") <= _MASKED)
            return scores, self._mask(op, "mask", mask, HIDES)
        if self._family(op) == "Where":
            _require(self._number(op, "other") <= _MASKED)
            return scores, self._mask(op, "condition", mask, KEEPS)
        _require(self.nodes[op].arguments.get("alpha", "1") == "1")
        return scores, self._mask(op, "other", mask, KEEPS if is_torchs_own else ADDS)

    def _is_of_scores(self, port: Port) -> bool:
        first = [port, *[(op, 0) for op in self._chain(port, _CASTS + _SCALED)]][-1]
        return self._family(self._source(first)) == "Matmul"

    def _mask(self, op: int, argument: str, ports: list[Port], meaning: str) -> list[Port]:
        """Notes the mask that an op takes. `meaning` is that of booleans."""
        constant, number = (
            dict(self.nodes[op].constants).get(argument),
            self.nodes[op].arguments.get(argument),
        )
        _require(number in (None, {KEEPS: "True", HIDES: "False"}.get(meaning), "0"))
        if number is not None:  # It hides nothing, but may be what another file could not read.
            self.settings["mask"] = UNSET
        if constant is not None:
            self.mask = _as_kept(constant, meaning)
        if not (ports and self.is_call):
            _require(meaning == KEEPS or self.is_call)
            return ports
        (port,) = ports
        meaning = meaning if self.nodes[self._source(port)].dtype == "bool" else ADDS
        while len(self.inputs[step := self._source(port)]) == 1:
            if (earlier := self._meaning_before(step, meaning)) is None:
                break
            port, meaning = (step, 0), earlier
            self.mask_ops.append(step)
        self.settings["applied"] = meaning
        return [port]

    def _meaning_before(self, op: int, meaning: str) -> str | None:
        """That of a mask before an op that only changes its form; None for any other op."""
        label, other = self.wiring.labels[op], self._number(op, "other")
        if meaning == ADDS:
            kept = self._number(op, "self")
            return KEEPS if label == "Where" and kept == 0 and other <= _MASKED else None
        if label in ("BitwiseNot", "LogicalNot") or (label, other) == ("Eq", 0):
            return _OPPOSITE[meaning]
        return meaning if label == "Cast" else None

    def _scaled(self, operand: Port, scales: list[int]) -> Port:
        passed = self._chain(operand, _SCALED)
        scales += passed
        return self._past(operand, passed)

    def _transposed(self, key: Port) -> Port:
        node = self.nodes[self._source(key)]
        rank, axes = len(node.shape or ()), {value for _, value in node.attrs}
        _require(not rank or axes <= {"-1", "-2", f"{rank - 1}", f"{rank - 2}"})
        _require(passed := self._chain(key, "Transpose "))
        return self._past(key, passed)

    def _ungrouped(self, heads: Port) -> Port:
        """Before the repeat of each head for its group of queries. Tiling the heads is not that."""
        passed = self._chain(heads, _REPEATED)
        if not passed:
            return heads
        first = self.nodes[passed[-1]]
        axis, own = (
            first.arguments.get("dim"),
            self.nodes[self._source((passed[-1], 0))].shape or (),
        )
        if len(passed) == 1:
            is_grouped = axis == str(len(own) - 3) and not first.constants
        elif self.is_call:
            is_grouped = first.shape == (*own[:-2], 1, *own[-2:])
        else:
            is_grouped = axis in (None, "2", "-3")
        return self._past(heads, passed) if is_grouped else heads

    def _past_idle_view(self, result: int) -> int:
        """Code that serves several kernels reshapes the result to the shape that it may have."""
        user, shape = self.wiring.only_user(result), self.nodes[result].shape
        if (
            user is None
            or self._family(user) != "Reshape"
            or not shape
            or self.nodes[user].shape != shape
        ):
            return result
        self.parts.append(result)
        return user

    def _chain(self, start: Port, pattern: str) -> list[int]:
        """The ops before an edge that fit the pattern, and serve nothing else."""
        chain, node = list[int](), self._source(start)
        while (
            len(chain) < _LONGEST_CHAIN and self._is_private(node) and len(self.inputs[node]) == 1
        ):
            chain.append(node)
            node = self.inputs[node][0]
        found = re.match(pattern, "".join(f"{self._family(op)} " for op in chain))
        return chain[: found[0].count(" ")] if found else []

    def _past(self, start: Port, chain: list[int]) -> Port:
        self.parts += chain
        return (chain[-1], 0) if chain else start

    def _back(self, start: Port, pattern: str) -> Port:
        return self._past(start, self._chain(start, pattern))

    def _onward(self, op: int, family: str) -> int:
        """The one consumer of an op, if it is of that family and from the same module; or 0."""
        user = self.wiring.only_user(op)
        if (
            user is None
            or self._family(user) != family
            or self.nodes[user].module != self.nodes[op].module
        ):
            return 0
        self.parts.append(op)
        return user

    def _take(self, port: Port) -> int:
        _require(self._is_private(self._source(port)))
        self.parts.append(self._source(port))
        return self.parts[-1]

    def _is_private(self, node: int) -> bool:
        return self.wiring.names[node] is not None and self.wiring.uses[node] == 1

    def _number(self, op: int, argument: str) -> float:
        try:
            return float(self.nodes[op].arguments.get(argument, "nan"))
        except ValueError:
            return math.nan

    def _family(self, node: int) -> str:
        return ops.family(self.wiring.names[node] or "")

    def _ports(self, node: int) -> list[Port]:
        return [(node, at) for at in range(len(self.inputs[node]))]

    def _source(self, port: Port) -> int:
        return self.inputs[port[0]][port[1]]


def _as_kept(constant: Constant, meaning: str) -> Constant:
    """A mask in the words for the positions that it keeps. Anything else stays as it is."""
    words = constant.mask or ""
    if words and not constant.sketch and constant.dtype == "bool" and meaning != ADDS:
        if meaning == HIDES:
            words = words.removeprefix("not ") if words.startswith("not ") else f"not {words}"
    elif words.endswith(ADDED) and not constant.sketch:
        words = words.removesuffix(ADDED)
    else:
        is_of_ones = words and not constant.sketch
        return constant._replace(mask=f"1 where {words}") if is_of_ones else constant
    return constant._replace(shape=constant.shape if "pattern" in words else (), mask=words)
