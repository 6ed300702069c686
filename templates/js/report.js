import { Address, spelled } from "./address.js";
import { connectControls } from "./controls.js";
import { element } from "./dom.js";
import { reveal } from "./host.js";
import { handleKey } from "./keyboard.js";
import { Page } from "./page.js";
import { NO_POSITION, positionOf, resetPosition, restorePosition } from "./position.js";
import { counterpart } from "./scene.js";

// Browsers limit how often the address may change.
const NOTE_MILLISECONDS = 150;

/** The pages of one report. It shows what its address says, and `go` is the way to change that. */
export class Report {
  #pages = [];
  #timer;

  /** `name` tells this report from others in the same document. */
  constructor(root, data, name) {
    Object.assign(this, { element: root, data });
    this.isStandalone = root.matches(".standalone");
    this.sections = [...root.querySelectorAll(".page")];
    this.address = new Address(!this.isStandalone && name, () => this.#arrive(true));
    root.classList.add("live");
    this.#arrive(false);
    if (!this.isStandalone) return;
    for (const type of ["scroll", "focusin", "viewchange"]) {
      document.addEventListener(type, () => this.#noteSoon(), { capture: true });
    }
    document.addEventListener("keydown", (event) => {
      if (event.target === document.body) handleKey(this.page, event);
    });
  }

  get page() {
    const wanted = Number(this.address.fields.graph) - 1;
    return this.#numbered(this.sections[wanted] ? wanted : 0);
  }

  get link() {
    this.#note();
    return this.address.link;
  }

  /** A jump is one entry in the history, unless it leads to where the reader is. */
  go(fields, isJump) {
    const [from, to] = [this.address.fields, fields].map((each) => ({ ...each, ...NO_POSITION }));
    const sorted = (each) => spelled(each).split("&").sort().join();
    if (isJump) this.#note();
    this.address.write(to, isJump && sorted(from) !== sorted(to));
    this.#show();
    this.#noteSoon();
  }

  /** The sides of a diff are pages too, and stay at the same change and in the same place. */
  turnTo(number, toFocus) {
    const { item, color, theme } = this.address.fields;
    const isDiff = this.element.querySelector(".sides");
    // Only the second page is of the first graph.
    const isAcross = (this.page.section === this.sections[1]) !== (number === 1);
    const place = isDiff && counterpart(this.page, this.#numbered(number), isAcross);
    const kept = isDiff ? { item, color, ...place } : {};
    this.go({ graph: number > 0 && number + 1, ...kept, theme }, true);
    this.page.section.querySelector(toFocus).focus({ preventScroll: true });
  }

  #numbered(number) {
    this.#pages[number] ??= this.#started(number);
    return this.#pages[number];
  }

  #started(number) {
    const page = new Page(this.sections[number], this.data[number], this);
    for (const menu of page.section.querySelectorAll("[data-pages]")) {
      menu.append(...this.data.map(({ name }) => element("option", {}, name)));
    }
    connectControls(this, page);
    return page;
  }

  #show() {
    const { page } = this;
    const { theme } = this.address.fields;
    if (theme === "light" || theme === "dark") this.element.dataset.theme = theme;
    for (const section of this.sections) section.hidden = section !== page.section;
    for (const menu of page.section.querySelectorAll("[data-pages]")) {
      menu.selectedIndex = this.sections.indexOf(page.section);
    }
    page.show(this.address.fields);
  }

  /** By a link, or by the browser's Back and Forward. */
  #arrive(takesFocus) {
    clearTimeout(this.#timer);
    const isLinked = !this.isStandalone && (takesFocus || this.address.isLinked);
    if (isLinked) reveal(this.element.getRootNode().host);
    resetPosition(this.page);
    this.#show();
    if (takesFocus) this.page.focus();
    restorePosition(this.page, this.address.fields);
    if (isLinked) this.element.scrollIntoView();
  }

  #note() {
    clearTimeout(this.#timer);
    const { fields } = this.address;
    this.address.write({ ...fields, ...positionOf(this.page, fields) });
  }

  #noteSoon() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#note(), NOTE_MILLISECONDS);
  }
}
