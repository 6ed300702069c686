"""The main ways through a report, in Firefox. Playwright cannot drive a stock one; Marionette can.

Starting the browser is most of the cost, so this is one test.
"""

import pytest

import dotgrad
from tests.nets import residual_cnn
from tests.report.reader import CUT_NUMBERS
from tests.support import need_module, need_program

# Finds an element in the document, or in the report that is embedded in it.
FIND = """const root = document.querySelector("[data-dotgrad]").shadowRoot ?? document;
const all = (selector) => [...root.querySelectorAll(selector)];"""


class Firefox:
    def __init__(self, client):
        self.client = client
        self.key = need_module("marionette_driver.keys").Keys

    def evaluate(self, expression):
        return self.client.execute_script(f"{FIND} return {expression}", sandbox=None)

    def wait_for(self, expression):
        wait = need_module("marionette_driver.wait").Wait(self.client, timeout=30, interval=0.02)
        wait.until(lambda _: self.evaluate(expression), message=expression)

    def visit(self, path):
        self.client.navigate(path.as_uri())
        self.wait_for("all('.live').length")

    def click(self, selector, text):
        x, y = self.evaluate(
            f"""all({selector!r}).filter((it) => it.textContent.includes({text!r})).map((it) => {{
                if (!it.ownerSVGElement) it.scrollIntoView({{ block: "center" }});
                const {{ x, y, width, height }} = it.getBoundingClientRect();
                return [x + width / 2, y + height / 2].map(Math.round);
            }})[0]"""
        )
        self.client.actions.sequence("pointer", "mouse").pointer_move(x, y).click().perform()

    def type(self, keys):
        self.client.actions.sequence("key", "keyboard").send_keys(keys).perform()

    def texts(self, selector):
        return self.evaluate(f"all({selector!r}).map((it) => it.textContent)")

    @property
    def state(self):
        return self.texts(".trail button")[-1], *self.texts(".inspector:not([hidden]) h3")


@pytest.fixture
def firefox(tmp_path):
    client = need_module("marionette_driver.marionette").Marionette(
        bin=need_program("firefox-esr"),
        headless=True,
        port=0,
        gecko_log=str(tmp_path / "firefox.log"),
        prefs={"ui.prefersReducedMotion": 1, "dom.ipc.processPrelaunch.enabled": False},
    )
    try:
        client.start_session()
        client.set_window_rect(width=1440, height=990)
        yield Firefox(client)
    finally:
        client.instance.close(clean=True)


def test_a_reader_explores_a_page_and_a_fragment(firefox, decoder_page, tmp_path):
    firefox.visit(decoder_page)
    assert firefox.evaluate("all('.picture')[0].getBoundingClientRect().bottom < innerHeight")
    assert firefox.evaluate(f"({CUT_NUMBERS})(all('.scroller'))") == []
    firefox.type(firefox.key.ARROW_DOWN)
    assert firefox.state == ("Overview", "Embedding")
    firefox.click(".box", "post_norm")
    firefox.click(".drawing:last-of-type .box > text", "Rsqrt")
    assert firefox.state == ("RMSNorm", "Rsqrt")
    firefox.type("/layers.3.mlp.up_proj.weight" + firefox.key.ENTER + "+")
    found = ("model.layers.3", "model.layers.3.mlp.up_proj.weight")
    assert firefox.state == found
    zoom = firefox.evaluate("all('.picture')[0].getBoundingClientRect().width")
    firefox.click("[data-module='model.layers.5'] button", "")
    assert firefox.state == ("model.layers.5", "model.layers.5")
    firefox.evaluate("history.back()")
    firefox.wait_for("location.hash.includes('find=')")
    assert firefox.state == found
    again = firefox.evaluate("all('.picture')[0].getBoundingClientRect().width")
    assert again == pytest.approx(zoom, abs=1)
    assert firefox.evaluate("scrollY") > 300

    fragment = dotgrad.render(residual_cnn((3,)), "html", fragment=True).decode()
    host = f'<!doctype html><meta charset="utf-8"><body style="background: #000">{fragment}'
    (tmp_path / "host.html").write_text(host, encoding="utf-8")
    firefox.visit(tmp_path / "host.html")
    firefox.click(".box", "layer1.0–2")
    firefox.type("]")
    assert firefox.state[0] == "layer1.1"
    assert firefox.evaluate("all('.report')[0].dataset.theme") == "dark"
