"""Fragments and notebooks."""

import re
import xml.etree.ElementTree as ET

import pytest

import dotgrad
from tests.nets import residual_cnn, transformer

HOST = """<!doctype html><meta charset="utf-8"><style>{}</style>
<h3 class="viewer count">Host</h3><table><tr><td>cell</table>{}"""
LOUD = """* { color: red !important; font: 40px serif !important; letter-spacing: 9px !important }
div, section, svg, button { padding: 11px; text-transform: uppercase } .box { display: none }"""
STYLES = """(all) => all.map((each) => {
    const { color, font, letterSpacing, textTransform, padding, display } = getComputedStyle(each);
    return [color, font, letterSpacing, textTransform, padding, display].join();
})"""


@pytest.fixture(scope="module")
def fragment():
    return dotgrad.render(residual_cnn((3,)), "html", fragment=True).decode()


def test_two_on_a_page_do_not_collide(visit, fragment):
    page = HOST.format("", fragment * 2)
    reader = visit(page)
    first, second = reader.nth(0), reader.nth(1)
    second.box("layer1.0–2").click()
    second.keys("]")
    assert (first.trail, second.trail) == (["Overview"], ["Overview", "layer1.1"])
    assert "#" not in reader.page.url
    again = visit(page, second.copied_address())
    assert (again.nth(0).trail, again.nth(1).trail) == (["Overview"], ["Overview", "layer1.1"])


def test_styles_leak_neither_in_nor_out(visit, fragment):
    plain, loud = (visit(HOST.format(rules, fragment)) for rules in ("", LOUD))
    inner = "h2, dd, .box, .box text, .trail button"
    styles = [reader.view.locator(inner).evaluate_all(STYLES) for reader in (plain, loud)]
    assert styles[0] == styles[1] != []
    bare = visit(HOST.format("", ""), java_script_enabled=False)
    outer = "body, body > h3, body > table td"
    styles = [reader.page.locator(outer).evaluate_all(STYLES) for reader in (plain, bare)]
    assert styles[0] == styles[1]


def test_follows_the_theme_of_its_host(visit, fragment):
    rules = "body { background: white } body.night { background: oklch(20% 0 0) }"
    reader = visit(HOST.format(rules, fragment), color_scheme="dark")
    reader.page.locator('.report[data-theme="light"]').wait_for()
    reader.page.evaluate("document.body.className = 'night'")
    reader.page.locator('.report[data-theme="dark"]').wait_for()


def test_a_fragment_shows_without_script(visit, fragment):
    reader = visit(HOST.format("", fragment), java_script_enabled=False)
    assert reader.box("layer1.0–2 ×3").is_visible()
    assert not reader.page.get_by_text("is trusted").is_visible()


def test_a_notebook_can_insert_the_html_later(visit, fragment):
    reader = visit(HOST.format("", fragment))
    reader.page.evaluate(
        """(html) => {
            const output = document.body.appendChild(document.createElement("div"));
            // `innerHTML` makes no shadow root either, but Chromium logs a hint about it.
            output.innerHTML = html.replace(' shadowrootmode="open"', "");
            for (const inert of output.querySelectorAll("script")) {
                const { type, text } = inert;
                inert.replaceWith(Object.assign(document.createElement("script"), { type, text }));
            }
        }""",
        transformer(3)._repr_mimebundle_()["text/html"],
    )
    reader.nth(1).box("layers.0–2").click()
    assert reader.nth(1).trail == ["Overview", "layers.0"]


@pytest.mark.parametrize(
    "make",
    [dotgrad.collapse, dotgrad.report, lambda graph: dotgrad.diff(transformer(2), graph)],
)
def test_results_draw_themselves_with_svg_as_the_fallback(make):
    bundle = make(transformer(3))._repr_mimebundle_()
    assert "data-dotgrad" in bundle["text/html"]
    assert "Embedding" in "".join(ET.fromstring(bundle["image/svg+xml"]).itertext())


def test_without_a_picture_a_notebook_gets_text(monkeypatch):
    assert list(dotgrad.info(transformer(1))._repr_mimebundle_()) == ["text/plain"]
    monkeypatch.setenv("DOTGRAD_MAX_DRAWN", "1")
    bundle = dotgrad.collapse(transformer(3))._repr_mimebundle_()
    assert list(bundle) == ["text/plain"]
    assert "layers.0–2" in bundle["text/plain"]
    assert "DOTGRAD_MAX_DRAWN" in bundle["text/plain"]


def test_a_notebook_that_is_not_trusted_shows_the_still_picture_alone(visit):
    html = transformer(3)._repr_mimebundle_()["text/html"]
    # What JupyterLab's sanitiser does to it.
    html = re.sub(r"(?s)<(script|style)\b.*?</\1>|</?template[^>]*>", "", html)
    page = visit(HOST.format("", html), java_script_enabled=False).page
    assert page.get_by_role("img", name="Folded graph").bounding_box()["height"] > 100
    assert page.get_by_text("is trusted").is_visible()
    assert not page.locator(".report").is_visible()
