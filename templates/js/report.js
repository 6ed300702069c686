import { addressOf, followAddress, spelledAddress } from "./address.js";
import { connectControls } from "./controls.js";
import { element } from "./dom.js";
import { handleKey } from "./keyboard.js";
import { Page } from "./page.js";

/** The pages of one report, and its part in the address of the document. */
export class Report {
  pages = [];
  number = 0;
  #isQuiet = false;
  #lastStop = "";

  /** `name` tells this report from others in the same document. */
  constructor(root, data, name) {
    Object.assign(this, { element: root, data, name });
    this.isStandalone = root.matches(".standalone");
    this.sections = [...root.querySelectorAll(".page")];
    root.classList.add("live");
    if (!this.#follow()) this.#quietly(() => this.turnTo(0));
    addEventListener("hashchange", () => this.#follow());
    if (!this.isStandalone) return;
    document.addEventListener("keydown", (event) => {
      if (event.target === document.body) handleKey(this.page, event);
    });
  }

  get page() {
    return this.pages[this.number];
  }

  /** The sides of a diff are pages too, and stay on the same change. */
  turnTo(number, toFocus) {
    const item = this.sections[number].querySelector(".sides") ? this.page?.item : null;
    this.number = number;
    for (const [index, section] of this.sections.entries()) section.hidden = index !== number;
    if (!this.page) this.#quietly(() => this.#start());
    const { section } = this.page;
    for (const menu of section.querySelectorAll("[data-pages]")) menu.selectedIndex = number;
    this.page.showItem(item);
    if (toFocus) section.querySelector(toFocus).focus({ preventScroll: true });
    this.#record();
  }

  link() {
    const own = {
      report: !this.isStandalone && this.name,
      graph: this.number > 0 && this.number + 1,
    };
    const fields = spelledAddress({ ...own, ...addressOf(this.page) });
    return location.href.split("#")[0] + (fields && `#${fields}`);
  }

  #start() {
    const page = new Page(this.sections[this.number], this.data[this.number], () => this.#record());
    this.pages[this.number] = page;
    for (const menu of page.section.querySelectorAll("[data-pages]")) {
      menu.append(...this.data.map(({ name }) => element("option", {}, name)));
    }
    page.firstColorBy = page.colorBy;
    page.colorBy = page.firstColorBy;
    connectControls(this, page);
    page.open(page.root);
  }

  /** Go where the document's address says, if it speaks of this report. */
  #follow() {
    const fields = new URLSearchParams(location.hash.slice(1));
    if (!this.isStandalone && fields.get("report") !== this.name) return false;
    const number = Number(fields.get("graph")) - 1;
    this.#quietly(() => {
      this.turnTo(this.sections[number] ? number : 0);
      followAddress(this.page, fields);
    });
    this.#lastStop = this.#stop();
    if (!this.isStandalone) this.element.scrollIntoView();
    return true;
  }

  /** On a page of its own, the browser's Back button retraces the blocks that were opened. */
  #record() {
    if (!this.isStandalone || this.#isQuiet) return;
    const stop = this.#stop();
    const method = stop === this.#lastStop ? "replaceState" : "pushState";
    this.#lastStop = stop;
    try {
      if (this.link() !== location.href) history[method](null, "", this.link());
    } catch {
      // A browser refuses in a sandboxed frame, or while a key is held down. "Copy link" still works.
    }
  }

  /** Steps through a run are one stop in the history. */
  #stop() {
    return [this.number, ...this.page.place.trail.map(({ box }) => box)].join();
  }

  #quietly(action) {
    const wasQuiet = this.#isQuiet;
    this.#isQuiet = true;
    action();
    this.#isQuiet = wasQuiet;
  }
}
