import { makePressable } from "./dom.js";
import { downloadPicture } from "./download.js";
import { followGestures } from "./gestures.js";
import { handleKey } from "./keyboard.js";
import { back, goToInstance, press, stepItem, steppable } from "./moves.js";
import { connectRun } from "./run.js";
import { fieldsOf } from "./scene.js";
import { otherTheme } from "./theme.js";

const ZOOM_STEP = 1.3;
const TOAST_MILLISECONDS = 2500;

/** Connect a page's buttons, fields, keys and gestures to it. */
export function connectControls(report, page) {
  const { section, canvas } = page;
  page.actions = actionsOf(report, page);
  canvas.tabIndex = 0;
  canvas.setAttribute("role", "application");
  canvas.setAttribute("aria-label", "Graph. Arrow keys select, Enter opens, Escape goes back.");
  followGestures(canvas, page.viewport, () => report.isStandalone || canvas.matches(":focus"));
  section.querySelectorAll(".bars [data-module]").forEach(makePressable);
  connectRun(page, report.data[report.sections.indexOf(section)].plots);

  canvas.addEventListener("click", ({ target }) => {
    if (!canvas.matches(".dragging")) press(page, page.picture.spotAt(target));
  });
  section.addEventListener("keydown", (event) => handleKey(page, event));
  section.addEventListener("click", ({ target }) => {
    const { action, item, open: path, side } = target.closest("button")?.dataset ?? {};
    const { node, module } = target.closest("[data-node], [data-module]")?.dataset ?? {};
    if (action) page.actions[action]();
    else if (item) page.choose({ item: Number(item) + 1 });
    else if (path) page.choose(fieldsOf(page.root.along(path), page.root.along(path).spot));
    else if (side) report.turnTo(Number(side), `[data-side="${side}"], [data-pages]`);
    else if (node ?? module) {
      page.choose({ node, module });
      page.focus();
    }
  });
  section.addEventListener("change", ({ target }) => {
    if (target.matches(".stepper input")) {
      goToInstance(page, Math.round(target.value) - 1);
      target.value = steppable(page.scene).index + 1;
    } else if (target.matches("[data-pages]")) report.turnTo(target.selectedIndex, "[data-pages]");
    else if (target.matches("[data-color-by]")) page.adjust({ color: target.value });
  });
}

function actionsOf(report, page) {
  const { search } = page;
  const stepInstance = (step) => goToInstance(page, steppable(page.scene)?.index + step);
  const deselect = () => {
    page.deselect();
    page.focus();
  };
  return {
    back: () => back(page),
    deselect,
    escape: () => (page.scene.place.parent ? back(page) : deselect()),
    "previous-instance": () => stepInstance(-1),
    "next-instance": () => stepInstance(1),
    "previous-item": () => stepItem(page, -1),
    "next-item": () => stepItem(page, 1),
    "zoom-in": () => page.viewport.zoom(ZOOM_STEP, undefined, true),
    "zoom-out": () => page.viewport.zoom(1 / ZOOM_STEP, undefined, true),
    fit: () => page.viewport.fit(),
    search: () => {
      search.input.focus();
      search.input.select();
    },
    theme: () => page.adjust({ theme: otherTheme(report.element) }),
    link: () => copyLink(report.link, page.section.querySelector(".toast")),
    download: () => {
      const { place } = page.scene;
      const title = page.section.querySelector(".titles > *").textContent;
      downloadPicture(page, place.parent ? place.body.name : title);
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
