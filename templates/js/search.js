import { element, scrollWithin } from "./dom.js";
import { counted } from "./wording.js";

const MOST_SHOWN = 100;

/** The search field and its list of hits. */
export class Search {
  hits = [];
  active = 0;
  #query = "";

  constructor(page, holder) {
    this.page = page;
    this.input = holder.querySelector("input");
    this.popup = holder.querySelector(".hits");
    this.list = holder.querySelector("ul");
    this.input.addEventListener("input", () => {
      page.adjust({ find: this.input.value });
      this.#expand(this.input.value.trim() !== "");
    });
    this.input.addEventListener("focus", () => this.#expand(this.input.value.trim() !== ""));
    this.input.addEventListener("blur", () => this.#expand(false));
    this.input.addEventListener("keydown", (event) => this.#press(event));
    // The field keeps the focus, so that the list is still there for the click.
    this.popup.addEventListener("mousedown", (event) => event.preventDefault());
  }

  show(query) {
    if (query === this.#query) return;
    this.#query = query;
    if (this.input.value !== query) this.input.value = query;
    const { finder } = this.page;
    this.hits = finder.find(query);
    const options = this.hits.slice(0, MOST_SHOWN).map((hit, index) => {
      const attributes = { role: "option", id: `${this.list.id}-${index}` };
      const option = element(
        "li",
        attributes,
        hit.title,
        element("small", {}, finder.contextOf(hit)),
      );
      option.addEventListener("click", () => this.#land(index));
      return option;
    });
    this.list.replaceChildren(...options);
    const cut = this.hits.length > MOST_SHOWN ? `; these are the first ${MOST_SHOWN}` : "";
    const total = this.hits.length ? counted(this.hits.length, "hit") + cut : "Nothing matches";
    this.popup.querySelector("p").textContent = total;
    this.#activate(0);
  }

  #press(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const shown = this.list.children.length;
    if (step && shown) this.#activate((this.active + step + shown) % shown);
    else if (event.key === "Enter" && shown) this.#land(this.active);
    else if (event.key === "Escape") this.#cancel();
    else return;
    event.preventDefault();
  }

  #activate(index) {
    this.active = index;
    for (const [at, option] of [...this.list.children].entries()) {
      option.setAttribute("aria-selected", at === index);
    }
    const option = this.list.children[index];
    this.input.setAttribute("aria-activedescendant", option?.id ?? "");
    if (option) scrollWithin(this.list, option);
  }

  #land(index) {
    const { node, module } = this.hits[index];
    this.#activate(index);
    this.page.choose({ node, module, find: this.#query });
    this.page.focus();
  }

  #cancel() {
    this.page.adjust({ find: null });
    this.page.focus();
  }

  #expand(isOpen) {
    this.popup.hidden = !isOpen;
    this.input.setAttribute("aria-expanded", isOpen);
  }
}
