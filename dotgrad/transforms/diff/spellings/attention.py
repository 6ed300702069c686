"""Brings attention to one op with its settings, as `layers.attention` reads them."""

from __future__ import annotations

from collections.abc import Iterable

from dotgrad.layers.attention import read_attention
from dotgrad.transforms.diff.side import Side


def fuse_attention(side: Side, lasts: Iterable[int]) -> None:
    """`lasts` are kernels, or the last ops of attention that is spelled out."""
    wiring, shared = side.layers_as_stored.wiring, dict[int, int]()
    for found in filter(None, [read_attention(wiring, last) for last in lasts]):
        side.nodes[found.result] = side.nodes[found.result]._replace(
            op="aten::scaled_dot_product_attention",
            attrs=tuple(sorted(found.settings.items())),
            constants=(("mask", found.mask),) if found.mask else (),
            # An op may have settings that its file does not record.
            defaults=() if side.has_calls else None,
            device=None,
        )
        side.absorb(found.result, found.parts, found.operands)
        shared |= dict.fromkeys(found.mask_ops, found.result)
    for op in sorted(shared, reverse=True):
        if not any(op in side.inputs[user] for user in side.users_of([op]) | {shared[op]}):
            side.absorb(shared[op], [op], side.ports(shared[op]))
