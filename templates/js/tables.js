import { element, makePressable, scrollWithin, setCurrent } from "./dom.js";

const natural = new Intl.Collator("en", { numeric: true });
const ORDERS = { 1: "ascending", "-1": "descending" };

/** A page's tables. In the address, `sort=-3,1` gives each one's column, negative if descending. */
export class Tables {
  #sort = [];

  constructor(page) {
    this.page = page;
    this.tables = [...page.section.querySelectorAll("table")];
    this.originals = this.tables.map((table) => [...table.tBodies[0].rows]);
    for (const [number, table] of this.tables.entries()) {
      for (const heading of table.tHead.rows[0].cells) {
        makePressable(heading);
        heading.addEventListener("click", () => this.#cycle(number, heading));
      }
      table.closest("details").addEventListener("click", ({ target }) => {
        if (target.closest("summary")) requestAnimationFrame(() => revealRow(table));
      });
    }
    for (const row of this.originals.flat()) {
      const name = row.cells[0].textContent.trim();
      if (!row.dataset.node) row.dataset.module = name;
      // A long name breaks after a dot, and not inside a number.
      row.cells[0].replaceChildren(...name.split(/(?<=\.)/).flatMap((it) => [it, element("wbr")]));
      makePressable(row.cells[0]);
    }
  }

  sort(text = "") {
    const wanted = text.split(",").map(Number);
    for (const [number, table] of this.tables.entries()) {
      const signed = wanted[number] || 0;
      if (signed !== (this.#sort[number] ?? 0)) sortTable(table, this.originals[number], signed);
      this.#sort[number] = signed;
    }
  }

  /** Pick out the row of the module in view, or those of the selected nodes and their modules. */
  highlight() {
    const { graph, scene } = this.page;
    const { place, selected, module } = scene;
    const box = selected?.place.boxes[selected.box];
    const whole = module?.name ?? (box?.bodies && place.through(selected)?.body.module);
    const nodes = box?.nodes && !whole ? selected.place.nodes(selected.box) : [];
    const modules = new Set([whole, ...nodes.map((node) => graph.fact(node).module)]);
    for (const row of this.originals.flat()) {
      const { node, module } = row.dataset;
      const isOwn = (number) => nodes.includes(number) || graph.isIn(number, whole);
      setCurrent(row, node === undefined ? modules.has(module) : isOwn(Number(node)));
    }
    this.tables.forEach(revealRow);
  }

  /** A heading sorts one way, then the other, then back to the model's order. */
  #cycle(number, heading) {
    const first = (heading.cellIndex + 1) * (heading.matches(".n") ? -1 : 1);
    const cycle = [0, first, -first, 0];
    const sort = this.#sort.with(number, cycle[cycle.indexOf(this.#sort[number]) + 1]);
    this.page.adjust({ sort: sort.some(Boolean) && sort.join() });
  }
}

function revealRow(table) {
  const rows = table.querySelectorAll("tr[aria-current]");
  const scroller = table.closest(".scroller");
  // As many as fit, and at any rate the first.
  for (const row of rows.length ? [rows[rows.length - 1], rows[0]] : []) {
    scrollWithin(scroller, row, table.tHead.offsetHeight);
  }
}

function sortTable(table, original, signed) {
  const headings = [...table.tHead.rows[0].cells];
  const [column, sign] = [Math.abs(signed) - 1, Math.sign(signed)];
  for (const each of headings) each.removeAttribute("aria-sort");
  headings[column]?.setAttribute("aria-sort", ORDERS[sign]);
  const compare = headings[column]?.matches(".n") ? byNumber : byText;
  const order = (a, b) => sign * compare(a.cells[column], b.cells[column]);
  table.tBodies[0].replaceChildren(...(headings[column] ? original.toSorted(order) : original));
}

function byText(a, b) {
  return natural.compare(a.textContent, b.textContent);
}

function byNumber(a, b) {
  return numberIn(a) - numberIn(b) || byText(a, b);
}

function numberIn(cell) {
  const text = cell.dataset.value ?? cell.textContent.trim().replaceAll(",", "");
  if (text === "not finite") return Infinity;
  const number = Number.parseFloat(text);
  return Number.isNaN(number) ? -1 : number;
}
