"""A real Chromium, offline. Any request, console message or script error fails the test."""

import shutil
from itertools import count
from pathlib import Path

import pytest

import dotgrad
from tests.large_nets import decoder
from tests.report.reader import SITE, Reader
from tests.support import need_module, need_program

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-gpu",
]
_WINDOW = {"width": 1280, "height": 800}
_USUAL = {"viewport": _WINDOW, "reduced_motion": "reduce", "offline": True}


class Tabs:
    """Opening a tab takes longer than most tests, so a tab with the same options is used again."""

    def __init__(self, browser):
        self.browser = browser
        self.idle, self.busy, self.faults = [], [], []

    def take(self, options, viewport):
        tab = next((tab for tab in self.idle if tab[0] == options), None)
        if tab is None:
            tab = options, self.opened(options)
        else:
            self.idle.remove(tab)
            tab[1].emulate_media(color_scheme=options.get("color_scheme", "light"))
        if tab[1].viewport_size != viewport:
            tab[1].set_viewport_size(viewport)
        self.busy.append(tab)
        return tab[1]

    def opened(self, options):
        page = self.browser.new_context(**_USUAL | options).new_page()
        if options.get("java_script_enabled", True):
            page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda message: self.faults.append(message.text))
        page.on("request", self._note_request)
        page.set_default_timeout(15_000)
        return page

    def _note_request(self, request):
        if request.url.startswith("http") and not request.url.startswith(SITE):
            self.faults.append(request.url)

    def release(self):
        """The faults since the last release."""
        faults = self.faults
        self.idle, self.busy, self.faults = self.busy + self.idle, [], []
        return faults


@pytest.fixture(scope="package")
def tabs():
    api = need_module("playwright.sync_api")
    # The shell does the same in half the time.
    program = shutil.which("chromium-headless-shell") or need_program("chromium")
    with api.sync_playwright() as playwright:
        yield Tabs(playwright.chromium.launch(executable_path=program, args=_QUIET))


@pytest.fixture(scope="package")
def decoder_page(tmp_path_factory):
    path = tmp_path_factory.mktemp("reports") / "decoder.html"
    dotgrad.write(decoder(6), path)
    return path


@pytest.fixture
def visit(tabs, tmp_path):
    """Open HTML, a file, or the report of a result. Options are those of a browser context."""
    numbers = count()

    def visit(subject, address="", viewport=_WINDOW, **options):
        path = subject
        if not isinstance(subject, Path):
            path = tmp_path / f"page{next(numbers)}.html"
            is_html = isinstance(subject, str)
            path.write_bytes(subject.encode() if is_html else dotgrad.render(subject, "html"))
        page = tabs.take(options, viewport)
        if page.url.partition("#")[0] == path.as_uri():
            page.goto("about:blank")  # Or else the browser would only follow the address.
        page.goto(path.as_uri() + address)
        if options.get("java_script_enabled", True):
            page.locator(".report.live").first.wait_for()
        return Reader(page)

    yield visit
    assert tabs.release() == []
