"""What a person sees of a report and does to it, and graphs for them to look at."""

import base64
import re
import struct
import zlib
from dataclasses import replace

from dotgrad.model.node import Gradient, Time

# Where a test serves a built site from, inside the browser and with no socket.
SITE = "http://localhost/"
LAPTOP, PHONE = {"width": 1440, "height": 900}, {"width": 390, "height": 800}
CUT_NUMBERS = """(scrollers) => scrollers.flatMap((scroller) => {
    const left = scroller.getBoundingClientRect().left;
    return [...scroller.querySelectorAll("td:not(:first-child, .t)")].filter((cell) => {
        const range = new Range();
        range.selectNodeContents(cell);
        const [text, ...more] = range.getClientRects();
        const room = Math.min(cell.getBoundingClientRect().right, left + scroller.clientWidth);
        return text && (more.length || text.left < left || text.right > room);
    }).map((cell) => cell.textContent);
})"""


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

    def row(self, name):
        return self.view.locator("td button").filter(has_text=re.compile(f"^{re.escape(name)}$"))

    def listed(self, heading):
        """The titles in one list of the selection's details."""
        buttons = self.view.locator(f'.inspector ul[aria-label="{heading}"] button')
        return buttons.evaluate_all("(all) => all.map((each) => each.firstChild.textContent)")

    def travel(self, steps):
        """The browser's Back, or Forward."""
        self.page.evaluate(
            """(steps) => new Promise((done) => {
                addEventListener("popstate", () => done(), { once: true });
                history.go(steps);
            })""",
            steps,
        )

    def copied_address(self):
        self.press("Copy link")
        self.view.get_by_text("Link copied").wait_for()
        return "#" + self.page.evaluate("navigator.clipboard.readText()").partition("#")[2]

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
    def heading(self):
        """That of the details, which may be of a module that has no box."""
        return next(iter(self.texts(".inspector:not([hidden]) h3")), None)

    @property
    def smallest_type(self):
        """In pixels on the screen."""
        return self.view.locator(".detail").first.evaluate(
            "(text) => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a"
        )

    @property
    def position(self):
        """Pan and zoom, the scroll of the page and the tables, their order, and the focus."""
        return {
            "picture": self.frame,
            "scroll": self.page.locator("html, .scroller").evaluate_all(
                "(all) => all.map((each) => each.scrollTop)"
            ),
            "rows": self.texts("td button"),
            "focus": self.page.evaluate("document.activeElement.textContent"),
        }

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

    def has_on_screen(self, selector, below=0):
        area = self.view.locator(selector).first.bounding_box()
        return below <= area["y"] <= self.page.viewport_size["height"] - area["height"]

    def sees(self, selector, within=".canvas"):
        inner, outer = (self.view.locator(it).first.bounding_box() for it in (selector, within))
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
