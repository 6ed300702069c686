"""What a person sees of a report and does to it, and graphs for them to look at."""

import base64
import struct
import zlib
from dataclasses import replace

from dotgrad.model.node import Gradient, Time


class Reader:
    """`within` narrows a document down to one of its reports."""

    def __init__(self, page, within=None):
        self.page = page
        self.view = (within or page).locator(".page:not([hidden])").first
        self.canvas = self.view.locator(".canvas")

    def nth(self, index):
        report = self.page.locator(".report.live").nth(index)
        report.wait_for()
        return Reader(self.page, report)

    def texts(self, selector):
        return [text.strip() for text in self.view.locator(selector).all_text_contents()]

    def titles(self, state=""):
        return self.texts(f".box{state} > text:first-of-type")

    def box(self, text):
        return self.view.locator(".box", has_text=text)

    def press(self, name):
        self.view.get_by_role("button", name=name, exact=True).first.click()

    def keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def search(self, query):
        self.view.get_by_role("combobox", name="Search").fill(query)
        return self.texts(".hits li")

    @property
    def trail(self):
        return self.texts(".trail button")

    @property
    def selection(self):
        return self.texts(".inspector h3")[0] if self.titles(".selected") else None

    @property
    def details(self):
        return dict(zip(self.texts(".inspector dt"), self.texts(".inspector dd"), strict=True))

    @property
    def frame(self):
        """Where the whole picture is on the screen."""
        return self.view.locator(".picture").bounding_box()

    @property
    def middle(self):
        area = self.canvas.bounding_box()
        return area["x"] + area["width"] / 2, area["y"] + area["height"] / 2

    def sees(self, selector):
        inner, outer = self.view.locator(selector).first.bounding_box(), self.canvas.bounding_box()
        return all(
            outer[start] - 1 <= inner[start]
            and inner[start] + inner[size] <= outer[start] + outer[size] + 1
            for start, size in (("x", "width"), ("y", "height"))
        )


def measured(graph):
    """`graph` with modules, saved memory, times, and gradients that grow from 1e-9 to 1e-1."""
    ops = [index for index, node in enumerate(graph.nodes) if node.kind == "op"]
    nodes = list(graph.nodes)
    for position, op in enumerate(ops):
        rms = 10 ** (-9 + 8 * position / (len(ops) - 1))
        owners = [nodes[each].owner for each in graph.inputs[op] if nodes[each].kind == "leaf"]
        nodes[op] = nodes[op]._replace(
            grad=Gradient(4 * rms, (4, 4), True, rms, 2 * rms, 0.25),
            shape=(4, 4),
            module=owners[0] if owners else None,
            saved_bytes=1000 * (position + 1) if owners else None,
            time=Time(1e-5 * (position + 1), 2e-5),
        )
    return replace(graph, nodes=nodes)


def grey_png(width, height):
    """In base64, as a graph stores a saliency map."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + b"\x80" * width) * height))
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")).decode()
