import { button, element, setCurrent } from "./dom.js";
import { open, steppable } from "./moves.js";
import { thousands } from "./wording.js";

/** Bring the way back and the instance stepper up to date with the page's open place. */
export function showTrail(page, toolbar) {
  const { place } = page.scene;
  const crumbs = place.trail.flatMap((each) => {
    const goThere = () => {
      open(page, each);
      page.focus();
    };
    const crumb = button(goThere, each.body.name);
    setCurrent(crumb, each === place);
    return each.parent ? [element("span", { "aria-hidden": true }, "/"), crumb] : [crumb];
  });
  const trail = toolbar.querySelector(".trail");
  trail.replaceChildren(...crumbs);

  // Not `disabled`, which would drop the focus of the button that was just pressed.
  const allow = (action, isAllowed) =>
    toolbar.querySelector(`[data-action="${action}"]`).setAttribute("aria-disabled", !isAllowed);
  allow("back", place.parent);
  const run = steppable(page.scene);
  const stepper = toolbar.querySelector(".stepper");
  stepper.hidden = !run;
  if (run) {
    Object.assign(stepper.querySelector("input"), { value: run.index + 1, max: run.repeats });
    stepper.querySelector("span").textContent = `of ${thousands(run.repeats)}`;
    stepper.style.setProperty("--digits", String(run.repeats).length);
    allow("previous-instance", run.index > 0);
    allow("next-instance", run.index + 1 < run.repeats);
  }
  trail.scrollLeft = trail.scrollWidth;
}
