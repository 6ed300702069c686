// Mouse, wheel and touch. The wheel scrolls the page around the report, unless the picture has
// the focus and more to show in that direction.

const DRAG_THRESHOLD = 4;
const LINE_HEIGHT = 20;

export function followGestures(canvas, viewport, isEngaged) {
  const inCanvas = ({ clientX, clientY }) => {
    const { left, top } = canvas.getBoundingClientRect();
    return [clientX - left, clientY - top];
  };
  const takesScroll = (dx, dy) => isEngaged() && viewport.canScroll(dx, dy);
  followDrags(canvas, viewport);
  followTouches(canvas, viewport, inCanvas, takesScroll);
  canvas.addEventListener(
    "wheel",
    (event) => {
      const unit = event.deltaMode ? LINE_HEIGHT : 1;
      const [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
      if (event.ctrlKey || event.metaKey) {
        viewport.zoom(Math.exp(-Math.min(Math.max(dy, -25), 25) / 100), inCanvas(event));
      } else if (takesScroll(dx, dy)) {
        viewport.pan(-dx, -dy);
      } else {
        return;
      }
      event.preventDefault();
    },
    { passive: false },
  );
}

function followDrags(canvas, viewport) {
  let last = null;
  canvas.addEventListener("pointerdown", (event) => {
    canvas.classList.remove("dragging");
    last = event.pointerType !== "touch" && event.button === 0 ? event : null;
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!last || !event.buttons) return;
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    if (!canvas.matches(".dragging") && Math.hypot(dx, dy) < DRAG_THRESHOLD) return;
    canvas.classList.add("dragging");
    canvas.setPointerCapture(event.pointerId);
    viewport.pan(dx, dy);
    last = event;
  });
  canvas.addEventListener("pointerup", () => {
    last = null;
    // After the click that ends a drag, which must select nothing.
    setTimeout(() => canvas.classList.remove("dragging"));
  });
}

function followTouches(canvas, viewport, inCanvas, takesScroll) {
  let last = null;
  let isOurs = false;
  const grip = ({ touches }) => {
    const fingers = [...touches].filter(({ target }) => canvas.contains(target));
    const [a, b = a] = fingers.map(inCanvas);
    if (!a) return null;
    const spread = Math.hypot(a[0] - b[0], a[1] - b[1]);
    return { centre: [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2], spread };
  };
  for (const type of ["touchstart", "touchend", "touchcancel"]) {
    canvas.addEventListener(
      type,
      (event) => {
        last = grip(event);
        isOurs &&= last !== null;
      },
      { passive: true },
    );
  }
  canvas.addEventListener(
    "touchmove",
    (event) => {
      const now = grip(event);
      if (!last || !now || !event.cancelable) return;
      const [dx, dy] = now.centre.map((value, axis) => value - last.centre[axis]);
      isOurs ||= now.spread > 0 || Math.abs(dx) > Math.abs(dy) || takesScroll(-dx, -dy);
      if (!isOurs) return;
      event.preventDefault();
      viewport.pan(dx, dy);
      if (now.spread && last.spread) viewport.zoom(now.spread / last.spread, now.centre);
      last = now;
    },
    { passive: false },
  );
}
