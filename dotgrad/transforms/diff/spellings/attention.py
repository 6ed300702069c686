"""Brings attention to one op with its settings: the scale, the rate of dropout and the mask.

    Softmax(scale * q @ Transpose(k) + mask) @ v        Attention(q, k, v, mask)  scale=0.35

`layers` finds the ops. Here they must also be those of the formula and no others.
"""

from __future__ import annotations

import math
from contextlib import suppress

from dotgrad.layers import Layer
from dotgrad.model import ops
from dotgrad.transforms.diff.side import Port, Side
from dotgrad.transforms.diff.spellings.chains import Chains
from dotgrad.transforms.diff.spellings.masks import ADDS, HIDES

_BATCHED = "(Reshape )?(Clone )?(Expand )?"  # As `matmul` shapes its operands.
_CASTS = "(Cast )*"
_SCALED = "((Mul|Div) )*"
_REPEATED = "Reshape (Clone )?Expand Unsqueeze "
# A score at or below this counts as masked.
_MASKED = -1e4


class _NoMatchError(Exception):
    pass


def fuse_attention(side: Side, layer: Layer) -> None:
    """Without recorded scalars, only the ops that torch itself runs for a kernel are known."""
    names = [side.nodes[op].op or "" for op in layer.ops]
    is_torchs_own = "SafeSoftmax" in map(ops.stem, names)
    with suppress(_NoMatchError):
        if "Attention" in map(ops.label, names):
            _Attention(side).fuse_kernel(layer.main)
        elif is_torchs_own or side.has_flow:
            _Attention(side).fuse_formula(side.layers_as_stored.result(layer), is_torchs_own)


class _Attention(Chains):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        self.settings: dict[str, str] = {}
        self.scales: list[int] = []

    def fuse_kernel(self, kernel: int) -> None:
        """Takes in the repeats of grouped keys and values, and the padding of heads."""
        side, host = self.side, kernel
        operands = side.ports(kernel)
        padded = [self.family(side.source(port)) == "ConstantPadNd" for port in operands[:3]]
        is_padded = all(padded) and self.setting(kernel, "scale")
        if is_padded and (unpadded := self.onward(kernel, "Slice")) is not None:
            operands[:3] = [self.back(port, "ConstantPadNd ")[0] for port in operands[:3]]
            host = unpadded
        operands[1:3] = map(self._ungrouped, operands[1:3])
        host = self._past_idle_view(host)
        if self.parts:
            side.nodes[host] = side.nodes[kernel]._replace(shape=side.nodes[host].shape)
            side.absorb(host, self.parts, operands)

    def fuse_formula(self, product: int, is_torchs_own: bool) -> None:
        side, host = self.side, self.onward(product, "Reshape")
        weights, value = self._factors(product)
        scores, mask = self._mask(self._softmax(weights))
        scores, self.scales = self.back(scores, f"{_CASTS}{_SCALED}Reshape ")
        query, key = self._factors(self._take(scores))
        query, key = self._scaled(query), self._scaled(self._transposed(self._scaled(key)))
        operands = [query, self._ungrouped(key), self._ungrouped(value)]
        if host is None:
            raise _NoMatchError
        # In half precision torch computes in float32, between casts.
        if is_torchs_own and (cast := self.onward(host, "Cast")) is not None:
            operands, host = [self.back(port, "Cast ")[0] for port in operands], cast
            operands[1:] = map(self._ungrouped, operands[1:])
        self._note_scale()
        host = self._past_idle_view(host)
        side.nodes[host] = side.nodes[host]._replace(
            op="ScaledDotProductAttentionBackward0", attrs=tuple(self.settings.items()), device=None
        )
        side.absorb(host, self.parts, [*operands, *mask])

    def _past_idle_view(self, result: int) -> int:
        """Code that serves several kernels reshapes the result to the shape that it may have."""
        nodes, user = self.side.nodes, self.side.only_user(result)
        if user is None or self.family(user) != "Reshape" or not nodes[user].shape:
            return result
        if nodes[user].shape != nodes[result].shape:
            return result
        self.parts.append(result)
        return user

    def _take(self, port: Port) -> int:
        if not self.side.is_private(self.side.source(port)):
            raise _NoMatchError
        self.parts.append(self.side.source(port))
        return self.parts[-1]

    def _factors(self, product: int) -> list[Port]:
        if self.family(product) != "Bmm" or len(self.side.inputs[product]) != 2:
            raise _NoMatchError
        return [self.back(port, _BATCHED)[0] for port in self.side.ports(product)]

    def _softmax(self, weights: Port) -> Port:
        scores, passed = self.back(weights, f"{_CASTS}(Mul )?{_CASTS}Softmax {_CASTS}")
        dropouts = [op for op in passed if self.family(op) == "Mul"]
        if not passed or any(self.setting(op, "other") for op in dropouts):
            raise _NoMatchError
        self.settings["dropout"] = str(bool(dropouts))
        if rate := self.setting(dropouts[0], "p") if dropouts else "0":
            self.settings["dropout_p"] = rate
        return scores

    def _mask(self, masked: Port) -> tuple[Port, list[Port]]:
        """The scores before the mask, and the mask as a kernel would take it."""
        side, op = self.side, self.side.source(masked)
        if self.family(op) not in ("Add", "MaskedFill"):
            self.settings["is_causal"] = "False"
            return masked, []
        scores, *mask = side.ports(self._take(masked)) or [masked]
        if self.setting(op, "other") or self.setting(op, "alpha") not in (None, "1"):
            raise _NoMatchError
        if side.has_flow:  # torch makes its causal mask out of sight.
            self.settings["is_causal"] = str(not mask)
        if self.family(op) == "MaskedFill":
            if len(mask) != 1 or not _number(self.setting(op, "value")) <= _MASKED:
                raise _NoMatchError
            self.settings["mask"] = HIDES
        elif mask and ops.stem(side.nodes[self.parts[-2]].op or "") != "SafeSoftmax":
            self.settings["mask"] = ADDS  # Only torch's own reads booleans as what to keep.
        return scores, mask

    def _scaled(self, operand: Port) -> Port:
        operand, passed = self.back(operand, _SCALED)
        self.scales += passed
        return operand

    def _transposed(self, key: Port) -> Port:
        key, passed = self.back(key, "Transpose ")
        if not passed:
            raise _NoMatchError
        node = self.side.nodes[passed[0]]
        rank = len(node.shape or ())
        if rank and {value for _, value in node.attrs} - {"-1", "-2", f"{rank - 1}", f"{rank - 2}"}:
            raise _NoMatchError
        return key

    def _ungrouped(self, heads: Port) -> Port:
        """Before the repeat of each head for its group of queries. Tiling the heads is not that."""
        source, passed = Chains(self.side).back(heads, _REPEATED)
        if not passed or self.setting(passed[-1], "dim") not in (None, "2", "-3"):
            return heads
        self.parts += passed
        return source

    def _note_scale(self) -> None:
        scale = 1.0
        for op in self.scales:
            if self.family(op) in ("Mul", "Div"):
                factor = _number(self.setting(op, "other"))
                scale *= factor if self.family(op) == "Mul" else 1 / (factor or math.nan)
        if not math.isnan(scale):
            self.settings["scale"] = f"{scale:.12g}"
        elif self.side.has_flow:
            raise _NoMatchError


def _number(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan
