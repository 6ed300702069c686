"""A real Chromium, offline. Any request, console message or script error fails the test."""

from itertools import count

import pytest

import dotgrad
from tests.report.reader import Reader
from tests.support import need_module, need_program

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="package")
def chromium():
    api = need_module("playwright.sync_api")
    program = need_program("chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@pytest.fixture
def visit(chromium, tmp_path):
    """Open HTML, a file, or the report of a result. Options are those of a browser context."""
    contexts, faults, numbers = [], [], count()

    def visit(subject, address="", **options):
        path = subject
        if not hasattr(subject, "as_uri"):
            path = tmp_path / f"page{next(numbers)}.html"
            is_html = isinstance(subject, str)
            path.write_bytes(subject.encode() if is_html else dotgrad.render(subject, "html"))
        defaults = {"viewport": {"width": 1280, "height": 800}, "reduced_motion": "reduce"}
        contexts.append(chromium.new_context(offline=True, **defaults | options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda each: each.url.startswith("http") and faults.append(each.url))
        page.goto(path.as_uri() + address)
        if options.get("java_script_enabled", True):
            page.locator(".report.live").first.wait_for()
        return Reader(page)

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
