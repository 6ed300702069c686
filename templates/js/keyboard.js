import { enter } from "./moves.js";

const PAN_STEP = 80;
// A box straight ahead beats a nearer one off to the side.
const SIDEWAYS_COST = 2.5;

const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const SHORTCUTS = {
  Escape: "escape",
  Backspace: "back",
  "[": "previous-instance",
  "]": "next-instance",
  p: "previous-item",
  n: "next-item",
  "+": "zoom-in",
  "=": "zoom-in",
  "-": "zoom-out",
  0: "fit",
  "/": "search",
};

export function handleKey(page, event) {
  const [target] = event.composedPath();
  const isTyping = target.matches("input, select");
  // Ctrl and Alt together are AltGr, which some keyboards need for brackets.
  const isChord = event.metaKey || event.ctrlKey !== event.altKey;
  if (isTyping) event.stopPropagation();
  const action = isTyping || isChord ? null : actionOf(page, event, target);
  if (!action) return;
  event.preventDefault();
  event.stopPropagation();
  action();
  // What had the focus may be gone now.
  if (DIRECTIONS[event.key] || !page.section.matches(":focus-within")) page.focus();
}

function actionOf(page, { key, shiftKey }, target) {
  const direction = steersPicture(page, target) && DIRECTIONS[key];
  if (direction && shiftKey) {
    return () => page.viewport.pan(...direction.map((step) => -step * PAN_STEP), true);
  }
  if (direction) return () => page.moveTo(page.scene.place, neighbour(page, direction), false);
  if (target === page.canvas && (key === "Enter" || key === " ")) return () => enter(page);
  return page.actions[SHORTCUTS[key]];
}

/** Arrows are left to a list or a table, and to a document that has scrolled past the picture. */
function steersPicture({ canvas }, target) {
  const { top, height } = canvas.getBoundingClientRect();
  const isInView = top + height / 2 > 0 && top < innerHeight;
  return target === canvas || (isInView && !target.closest(".sidebar, .tables"));
}

function neighbour({ picture, scene: { selected, place } }, [dx, dy]) {
  if (!selected) return place.boxes.length ? { place, box: 0 } : null;
  const centre = (spot) => {
    const { x, y, width, height } = picture.rectangle(spot);
    return [x + width / 2, y + height / 2];
  };
  const [x, y] = centre(selected);
  let [best, leastCost] = [selected, Infinity];
  for (const spot of picture.spots()) {
    if (dy && spot.place.key !== selected.place.key) continue;
    const [toX, toY] = centre(spot);
    const ahead = (toX - x) * dx + (toY - y) * dy;
    const cost = ahead + SIDEWAYS_COST * Math.abs((toX - x) * dy + (toY - y) * dx);
    if (ahead > 8 && cost < leastCost) [best, leastCost] = [spot, cost];
  }
  return best;
}
