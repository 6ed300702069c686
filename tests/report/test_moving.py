"""Panning and zooming, and whose scroll it is."""

import pytest

import dotgrad
from tests.nets import residual_cnn


@pytest.fixture(scope="module")
def alone():
    return dotgrad.render(residual_cnn((2, 2, 2, 2)), "html").decode()


@pytest.fixture(scope="module")
def embedded():
    fragment = dotgrad.render(residual_cnn((2, 2, 2, 2)), "html", fragment=True).decode()
    head = (
        '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    )
    return f'{head}{fragment}<div style="height: 4000px"></div>'


def touch(reader, *moves):
    """Each move is the places of the fingers, relative to the middle of the canvas."""
    session = reader.page.context.new_cdp_session(reader.page)
    x, y = reader.middle
    for kind, fingers in zip(["Start"] + ["Move"] * len(moves), moves, strict=False):
        points = [{"x": x + dx, "y": y + dy, "id": n} for n, (dx, dy) in enumerate(fingers)]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_dragging_pans_and_selects_nothing(visit, alone):
    reader = visit(alone)
    before = reader.frame
    reader.box("MaxPool").hover()
    start = reader.box("MaxPool").bounding_box()
    x, y = start["x"] + start["width"] / 2, start["y"] + start["height"] / 2
    reader.page.mouse.down()
    reader.page.mouse.move(x + 50, y - 80, steps=4)
    reader.page.mouse.up()
    moved = [reader.frame[axis] - before[axis] for axis in "xy"]
    assert moved == pytest.approx([50, -80], abs=2)
    assert reader.selection is None


def test_buttons_and_keys_zoom_pan_and_fit(visit, alone):
    reader = visit(alone, viewport={"width": 1280, "height": 600})
    first = reader.frame
    assert not reader.sees(".picture")
    reader.press("Zoom in")
    assert reader.frame["width"] > first["width"]
    reader.canvas.focus()
    reader.keys("-", "Shift+ArrowDown")
    assert reader.frame["width"] == pytest.approx(first["width"])
    assert reader.frame["y"] < first["y"]
    reader.keys("0")
    assert reader.sees(".picture")
    reader.keys("+", "+")
    reader.press("Fit")
    assert reader.sees(".picture")


def test_the_wheel_scrolls_the_host_page_until_the_reader_turns_to_the_picture(visit, embedded):
    reader = visit(embedded)
    page, picture = reader.page, reader.view.locator(".picture")
    resting = picture.get_attribute("style")
    page.mouse.move(*reader.middle)
    page.mouse.wheel(0, 60)
    page.wait_for_function("scrollY === 60")
    assert picture.get_attribute("style") == resting

    width = reader.frame["width"]
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    reader.view.locator(f'.picture:not([style="{resting}"])').wait_for()
    assert reader.frame["width"] > width

    reader.canvas.evaluate("(canvas) => canvas.focus({preventScroll: true})")
    zoomed = picture.get_attribute("style")
    page.mouse.wheel(0, 5000)
    reader.view.locator(f'.picture:not([style="{zoomed}"])').wait_for()
    assert page.evaluate("scrollY") == 60
    # At the end of the picture, the page takes over again.
    page.mouse.wheel(0, 100)
    page.wait_for_function("scrollY > 60")


def test_fingers_pan_pinch_tap_and_leave_scrolling_to_the_page(visit, embedded):
    reader = visit(embedded, has_touch=True, is_mobile=True, viewport={"width": 390, "height": 800})
    before = reader.frame
    touch(reader, *[[(-10 * step, 0)] for step in range(6)])
    assert reader.frame["x"] == pytest.approx(before["x"] - 50, abs=2)
    touch(reader, *[[(-20 - 8 * step, 0), (20 + 8 * step, 0)] for step in range(6)])
    assert reader.frame["width"] > 1.5 * before["width"]
    reader.view.get_by_role("button", name="Fit").tap()
    reader.box("layer1.0–1").tap()
    assert reader.trail == ["Overview", "layer1.0"]

    reader.canvas.blur()
    resting = reader.view.locator(".picture").get_attribute("style")
    touch(reader, *[[(0, -20 * step)] for step in range(6)])
    reader.page.wait_for_function("scrollY > 0")
    assert reader.view.locator(".picture").get_attribute("style") == resting
