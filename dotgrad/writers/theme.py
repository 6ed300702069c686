"""Colours. In one picture they have one meaning: op family, change, or a measure."""

from __future__ import annotations

from typing import NamedTuple

from dotgrad.view.measures import SHADES
from dotgrad.view.parts import Box, View

# What legends call the op families whose own names would not be clear.
FAMILY_NAMES = {"linear": "weights", "pool": "pool, reduce", "shape": "reshape"}
# Fill and line in the light theme, then in the dark one; by op family, role, change or severity.
_PAINTS = {
    "linear": (("#d6e6fb", "#3b74c4"), ("#1c3557", "#6aa2ee")),
    "attention": (("#e7dcf8", "#7b52c0"), ("#372a58", "#ad8cee")),
    "norm": (("#fdf0c8", "#b98d14"), ("#463a14", "#dcb63f")),
    "activation": (("#d5f0e0", "#2f9461"), ("#173f2c", "#56c28b")),
    "pool": (("#d0eff3", "#21899a"), ("#143d44", "#4cbccd")),
    "arithmetic": (("#fde1cd", "#cc6a22"), ("#4b2c16", "#ee9451")),
    "shape": (("#eff1f4", "#9aa2af"), ("#252a34", "#6d7685")),
    "loss": (("#fadbe7", "#bf4479"), ("#4b2034", "#e878a7")),
    "other": (("#fefefe", "#6b7380"), ("#1d212a", "#919aaa")),
    "block": (("#e6e9ef", "#2d3543"), ("#2b3240", "#d3d9e4")),
    "tensor": (("#fdfdfd", "#2e3644"), ("#13161c", "#d2d8e3")),
    "idle": (("#f1f2f4", "#a9afb9"), ("#1c1f26", "#596170")),
    "plain": (("#f6f7f9", "#a3aab5"), ("#20242d", "#5e6675")),
    "added": (("#cdeedd", "#13795b"), ("#143f30", "#4cc79a")),
    "removed": (("#fcd9d3", "#c8372d"), ("#4f201c", "#f37c70")),
    "changed": (("#fdeab3", "#a86e00"), ("#493a10", "#e6b63c")),
    "error": (("#ffb9b0", "#c5221f"), ("#7a1f1a", "#ff7b72")),
    "warning": (("#fde3b0", "#b45f06"), ("#503510", "#f0a43a")),
    "info": (("#dde7f5", "#4a6fa5"), ("#22324a", "#83a9de")),
}


class Theme(NamedTuple):
    """`faint` is for details, and `ramp` has fills for a measure, from least to greatest."""

    background: str
    panel: str
    rule: str
    edge: str
    text: str
    faint: str
    ramp: tuple[str, ...]
    paints: dict[str, tuple[str, str]]

    def shades(self) -> list[str]:
        """The fills `shade0`, `shade1` and so on, in even steps along the ramp."""
        fills = []
        for step in range(SHADES):
            position = step / (SHADES - 1) * (len(self.ramp) - 1)
            at = min(int(position), len(self.ramp) - 2)
            low, high = (bytes.fromhex(colour[1:]) for colour in self.ramp[at : at + 2])
            mixed = (round(a + (b - a) * (position - at)) for a, b in zip(low, high, strict=True))
            fills.append(f"#{bytes(mixed).hex()}")
        return fills


THEMES = {
    "light": Theme(
        background="#ffffff",
        panel="#f8f9fb",
        rule="#d5d9e0",
        edge="#697180",
        text="#1b2029",
        faint="#4b5361",
        ramp=("#9db7f0", "#9fdbd6", "#d5eda2", "#ffe27a"),
        paints={name: light for name, (light, _) in _PAINTS.items()},
    ),
    "dark": Theme(
        background="#12151b",
        panel="#191d25",
        rule="#343b48",
        edge="#919aab",
        text="#eceff4",
        faint="#bcc3cf",
        ramp=("#2a2f7a", "#175a66", "#35652a", "#7d6508"),
        paints={name: dark for name, (_, dark) in _PAINTS.items()},
    ),
}


def family_paint(box: Box) -> str:
    """The name of a box's paint where colour means op family."""
    if box.frozen:
        return "idle"
    return box.role if box.role in ("block", "idle") else box.category or "tensor"


class Palette:
    """The colours of one view in one theme. Reports get the same from css/picture.css."""

    def __init__(self, view: View, theme: Theme) -> None:
        self.theme, self.scale, self.changes = theme, view.scale, view.changes()
        self.fills = {name: fill for name, (fill, _) in theme.paints.items()}
        self.fills |= {f"shade{step}": fill for step, fill in enumerate(theme.shades())}

    def of_box(self, box: Box) -> tuple[list[str], str]:
        """The fill, or two for a range of values, and the colour of the border.

        A measure takes the fill, and leaves a change only the border.
        """
        paint = box.change or ("plain" if self.changes or self.scale else family_paint(box))
        fills = ["plain" if self.scale else paint]
        if self.scale and box.measure:
            fills = list(dict.fromkeys(map(self.scale.shade, box.measure)))
        return [self.fills[name] for name in fills], self.theme.paints[box.severity or paint][1]
