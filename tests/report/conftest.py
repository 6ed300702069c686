"""A real Chromium, offline. Any request, console message or script error fails the test."""

from itertools import count
from pathlib import Path

import pytest

import dotgrad
from tests.report.reader import Reader
from tests.support import need_module, need_program

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_USUAL = {"viewport": {"width": 1280, "height": 800}, "reduced_motion": "reduce", "offline": True}


class Tabs:
    """Opening a tab takes longer than most tests, so a tab with the same options is used again."""

    def __init__(self, browser):
        self.browser = browser
        self.idle, self.busy, self.faults = [], [], []

    def take(self, options):
        tab = next((tab for tab in self.idle if tab[0] == options), None)
        if tab is None:
            tab = options, self.opened(options)
        else:
            self.idle.remove(tab)
            tab[1].emulate_media(color_scheme=options.get("color_scheme", "light"))
        self.busy.append(tab)
        return tab[1]

    def opened(self, options):
        page = self.browser.new_context(**_USUAL | options).new_page()
        if options.get("java_script_enabled", True):
            page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda message: self.faults.append(message.text))
        page.on("request", lambda to: to.url.startswith("http") and self.faults.append(to.url))
        return page

    def release(self):
        """The faults since the last release."""
        faults = self.faults
        self.idle, self.busy, self.faults = self.busy + self.idle, [], []
        return faults


@pytest.fixture(scope="package")
def tabs():
    api = need_module("playwright.sync_api")
    program = need_program("chromium")
    with api.sync_playwright() as playwright:
        yield Tabs(playwright.chromium.launch(executable_path=program, args=_QUIET))


@pytest.fixture
def visit(tabs, tmp_path):
    """Open HTML, a file, or the report of a result. Options are those of a browser context."""
    numbers = count()

    def visit(subject, address="", **options):
        path = subject
        if not isinstance(subject, Path):
            path = tmp_path / f"page{next(numbers)}.html"
            is_html = isinstance(subject, str)
            path.write_bytes(subject.encode() if is_html else dotgrad.render(subject, "html"))
        page = tabs.take(options)
        page.goto(path.as_uri() + address)
        if options.get("java_script_enabled", True):
            page.locator(".report.live").first.wait_for()
        return Reader(page)

    yield visit
    assert tabs.release() == []
