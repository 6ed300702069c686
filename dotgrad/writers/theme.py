"""Colours. In one picture they have one meaning: op family, change, or a measure."""

from __future__ import annotations

from typing import NamedTuple

from dotgrad.view.measures import SHADES
from dotgrad.view.parts import Box, View

# What legends call the op families whose own names would not be clear.
FAMILY_NAMES = {"linear": "weights", "pool": "pool, reduce", "shape": "reshape"}


class Theme(NamedTuple):
    """
    Attributes:
        paints: Fill and line, by op family, box role, change or severity.
        ramp: Fills for a measure, from least to greatest.
    """

    background: str
    panel: str
    rule: str
    edge: str
    text: str
    faint: str
    paints: dict[str, tuple[str, str]]
    ramp: tuple[str, ...]

    def shades(self) -> list[str]:
        """The fills `shade0`, `shade1` and so on, in even steps along the ramp."""
        fills = []
        for step in range(SHADES):
            position = step / (SHADES - 1) * (len(self.ramp) - 1)
            index = min(int(position), len(self.ramp) - 2)
            low, high = (bytes.fromhex(colour[1:]) for colour in self.ramp[index : index + 2])
            mixed = (
                round(a + (b - a) * (position - index)) for a, b in zip(low, high, strict=True)
            )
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
        paints={
            "linear": ("#d6e6fb", "#3b74c4"),
            "attention": ("#e7dcf8", "#7b52c0"),
            "norm": ("#fdf0c8", "#b98d14"),
            "activation": ("#d5f0e0", "#2f9461"),
            "pool": ("#d0eff3", "#21899a"),
            "arithmetic": ("#fde1cd", "#cc6a22"),
            "shape": ("#eff1f4", "#9aa2af"),
            "loss": ("#fadbe7", "#bf4479"),
            "other": ("#fefefe", "#6b7380"),
            "block": ("#e6e9ef", "#2d3543"),
            "tensor": ("#fdfdfd", "#2e3644"),
            "idle": ("#f1f2f4", "#a9afb9"),
            "plain": ("#f6f7f9", "#a3aab5"),
            "added": ("#cdeedd", "#13795b"),
            "removed": ("#fcd9d3", "#c8372d"),
            "changed": ("#fdeab3", "#a86e00"),
            "error": ("#ffb9b0", "#c5221f"),
            "warning": ("#fde3b0", "#b45f06"),
            "info": ("#dde7f5", "#4a6fa5"),
        },
        ramp=("#9db7f0", "#9fdbd6", "#d5eda2", "#ffe27a"),
    ),
    "dark": Theme(
        background="#12151b",
        panel="#191d25",
        rule="#343b48",
        edge="#919aab",
        text="#eceff4",
        faint="#bcc3cf",
        paints={
            "linear": ("#1c3557", "#6aa2ee"),
            "attention": ("#372a58", "#ad8cee"),
            "norm": ("#463a14", "#dcb63f"),
            "activation": ("#173f2c", "#56c28b"),
            "pool": ("#143d44", "#4cbccd"),
            "arithmetic": ("#4b2c16", "#ee9451"),
            "shape": ("#252a34", "#6d7685"),
            "loss": ("#4b2034", "#e878a7"),
            "other": ("#1d212a", "#919aaa"),
            "block": ("#2b3240", "#d3d9e4"),
            "tensor": ("#13161c", "#d2d8e3"),
            "idle": ("#1c1f26", "#596170"),
            "plain": ("#20242d", "#5e6675"),
            "added": ("#143f30", "#4cc79a"),
            "removed": ("#4f201c", "#f37c70"),
            "changed": ("#493a10", "#e6b63c"),
            "error": ("#7a1f1a", "#ff7b72"),
            "warning": ("#503510", "#f0a43a"),
            "info": ("#22324a", "#83a9de"),
        },
        ramp=("#2a2f7a", "#175a66", "#35652a", "#7d6508"),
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
        """The fill, or two for a range of values, and the colour of the border."""
        paint = box.change or ("plain" if self.changes or self.scale else family_paint(box))
        fills = [paint]
        if self.scale and box.measure and not box.change:
            fills = list(dict.fromkeys(map(self.scale.shade, box.measure)))
        return [self.fills[name] for name in fills], self.theme.paints[box.severity or paint][1]
