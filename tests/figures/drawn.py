"""What a reader sees in a picture, taken from its SVG alone."""

import itertools
import re
import runpy
from functools import cache
from typing import NamedTuple
from xml.etree import ElementTree

import dotgrad
from tests.support import CORPUS, need_module, need_program

_SVG = "{http://www.w3.org/2000/svg}"


class Box(NamedTuple):
    lines: list[str]
    x: float
    y: float

    @property
    def title(self):
        return self.lines[0]

    @property
    def text(self):
        return " · ".join(self.lines)


class Drawn:
    def __init__(self, result, **style):
        need_program("dot")
        self.root = ElementTree.fromstring(dotgrad.render(result, "svg", **style))
        self.boxes = [box for group in self._groups("node") if (box := _box(group))]
        self.texts = [text.text for text in self.root.iter(f"{_SVG}text")]
        self.longer_side = max(float(self.root.get(side)[:-2]) for side in ("width", "height"))

    def _groups(self, kind):
        return [group for group in self.root.iter(f"{_SVG}g") if group.get("class") == kind]

    @property
    def titles(self):
        return [box.title for box in self.boxes]

    def titled(self, title):
        return [box for box in self.boxes if box.title == title]

    def named(self, name):
        """The box of a module."""
        [box] = [box for box in self.boxes if name in box.text.split(" · ")[1:]]
        return box

    @property
    def edges(self):
        """Each as points along it."""
        return [
            [point for path in group.iter(f"{_SVG}path") for point in _curve(path.get("d"))]
            for group in self._groups("edge")
        ]

    @property
    def crossings(self):
        lines = [list(itertools.pairwise(points)) for points in self.edges]
        return sum(
            any(_cross(*one, *other) for one in first for other in second)
            for first, second in itertools.combinations(lines, 2)
        )


def _box(group):
    texts = list(group.iter(f"{_SVG}text"))
    if not texts:
        return None
    x, y = (sum(float(text.get(axis)) for text in texts) / len(texts) for axis in "xy")
    return Box([text.text for text in texts], x, y)


def _curve(path):
    numbers = [float(number) for number in re.findall(r"-?[\d.]+", path)]
    points = [complex(x, y) for x, y in zip(numbers[::2], numbers[1::2], strict=True)]
    for start in range(0, len(points) - 3, 3):
        a, b, c, d = points[start : start + 4]
        for t in (step / 8 for step in range(9)):
            yield (1 - t) ** 3 * a + 3 * t * (1 - t) * ((1 - t) * b + t * c) + t**3 * d


def _cross(a, b, c, d):
    def side(start, end, point):
        return ((end - start).conjugate() * (point - start)).imag

    return side(a, b, c) * side(a, b, d) < 0 and side(c, d, a) * side(c, d, b) < 0


@cache
def exported(file, model, **arguments):
    """The graph of a model in the corpus."""
    need_module("torch").manual_seed(0)
    namespace = runpy.run_path(str(CORPUS / f"{file}.py"))
    return dotgrad.capture(namespace[model](**arguments), *namespace["example_inputs"])


def figure(model, *inputs, **options):
    return Drawn(dotgrad.collapse(dotgrad.capture(model, *inputs), **options))
