// Where the reader was: pan and zoom, scroll and focus. These change without a word to the report,
// so they are noted in the address afterwards, and read from it only on arrival.

const FOCUSABLE = "button, input, select, summary, [tabindex]";
// Pixels mean something else in a window whose width differs by more than this share.
const LIKE_WIDTH = 0.15;

export const NO_POSITION = { view: null, scroll: null, width: null, focus: null };

function scrollersOf({ section }) {
  const inside = section.querySelectorAll(".scroller, .sidebar, .items ol");
  return [...(section.closest(".standalone") ? [document.scrollingElement] : []), ...inside];
}

/** `before` holds the focus from before the reader turned to "Copy link" and the like. */
export function positionOf(page, before) {
  const { section, canvas, viewport } = page;
  const tops = scrollersOf(page).map(({ scrollTop }) => Math.round(scrollTop));
  const view = viewport.view?.join();
  const scroll = tops.some(Boolean) && tops.join().replace(/(,0)+$/, "");
  const active = section.getRootNode().activeElement;
  const index = [...section.querySelectorAll(FOCUSABLE)].indexOf(active);
  const focus = active?.closest(".tools") ? before.focus : active !== canvas && index >= 0 && index;
  return { view, scroll, width: (view || scroll) && section.clientWidth, focus };
}

export function resetPosition(page) {
  for (const each of scrollersOf(page)) each.scrollTop = 0;
  page.viewport.reframe();
}

export function restorePosition(page, { view, scroll, width, focus }) {
  const { section, viewport } = page;
  section.querySelectorAll(FOCUSABLE)[Number(focus)]?.focus({ preventScroll: true });
  if (Math.abs(width / section.clientWidth - 1) > LIKE_WIDTH) return;
  const numbers = (text) => text?.split(",").map(Number) ?? [];
  const [x, y, scale] = numbers(view);
  if (Number.isFinite(x + y + scale)) viewport.view = [x, y, scale];
  const tops = numbers(scroll);
  for (const [at, each] of scroll ? scrollersOf(page).entries() : [])
    each.scrollTop = tops[at] ?? 0;
}
