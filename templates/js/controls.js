import { downloadPicture } from "./download.js";
import { followGestures } from "./gestures.js";
import { handleKey } from "./keyboard.js";
import { Search } from "./search.js";
import { linkFigures } from "./tables.js";
import { toggleTheme } from "./theme.js";
import { steppable } from "./toolbar.js";

const ZOOM_STEP = 1.3;
const TOAST_MILLISECONDS = 2500;

/** Connect a page's buttons, fields, keys and gestures to it. */
export function connectControls(report, page) {
  const { section, canvas } = page;
  const search = new Search(page, section.querySelector(".search"));
  page.actions = actionsOf(report, page, search);
  canvas.tabIndex = 0;
  canvas.setAttribute("role", "application");
  canvas.setAttribute("aria-label", "Graph. Arrow keys select, Enter opens, Escape goes back.");
  followGestures(canvas, page.viewport, () => report.isStandalone || canvas.matches(":focus"));
  linkFigures(page, section);

  canvas.addEventListener("click", ({ target }) => {
    if (!canvas.matches(".dragging")) page.press(page.picture.spotAt(target));
  });
  section.addEventListener("keydown", (event) => handleKey(page, event));
  section.addEventListener("click", ({ target }) => {
    const { action, item, open, side } = target.closest("button")?.dataset ?? {};
    if (action) page.actions[action]();
    else if (item) page.showItem(Number(item));
    else if (open) page.open(page.root.along(open));
    else if (side) report.turnTo(Number(side), `[data-side="${side}"]`);
  });
  section.addEventListener("change", ({ target }) => {
    if (target.matches(".stepper input")) page.showInstance(Math.round(target.value) - 1);
    else if (target.matches("[data-pages]")) report.turnTo(target.selectedIndex, "[data-pages]");
    else if (target.matches("[data-color-by]")) {
      page.colorBy = target.value;
      page.onChange();
    }
  });
}

function actionsOf(report, page, search) {
  const stepInstance = (step) => page.showInstance(steppable(page)?.index + step);
  const deselect = () => {
    page.select(null);
    page.mark([]);
    page.focus();
  };
  return {
    back: () => page.back(),
    deselect,
    escape: () => (page.place.parent ? page.back() : deselect()),
    "previous-instance": () => stepInstance(-1),
    "next-instance": () => stepInstance(1),
    "previous-item": () => page.stepItem(-1),
    "next-item": () => page.stepItem(1),
    "zoom-in": () => page.viewport.zoom(ZOOM_STEP, undefined, true),
    "zoom-out": () => page.viewport.zoom(1 / ZOOM_STEP, undefined, true),
    fit: () => page.viewport.fit(),
    search: () => {
      search.input.focus();
      search.input.select();
    },
    theme: () => toggleTheme(report.element),
    link: () => copyLink(report.link(), page.section.querySelector(".toast")),
    download: () => {
      const title = page.section.querySelector(".titles > *").textContent;
      downloadPicture(page, page.place.parent ? page.place.body.name : title);
    },
  };
}

async function copyLink(link, toast) {
  let lasts = TOAST_MILLISECONDS;
  try {
    await navigator.clipboard.writeText(link);
    toast.textContent = "Link copied";
  } catch {
    // Plain HTTP has no clipboard, so the reader gets the link to copy.
    toast.textContent = link;
    lasts *= 6;
  }
  setTimeout(() => toast.replaceChildren(), lasts);
}
