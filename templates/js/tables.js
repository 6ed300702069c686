import { makePressable, setCurrent } from "./dom.js";

const natural = new Intl.Collator("en", { numeric: true });

/** Make the tables sortable, and let their rows and the plots lead to the picture. */
export function linkFigures(page, section) {
  for (const table of section.querySelectorAll("table")) {
    sortOnRequest(table);
    for (const row of table.tBodies[0].rows) {
      if (!row.dataset.node) row.dataset.module = row.cells[0].textContent.trim();
      makePressable(row.cells[0]);
    }
  }
  for (const label of section.querySelectorAll(".bars [data-module]")) makePressable(label);
  section.addEventListener("click", ({ target }) => {
    const { node, module } = target.closest("[data-node], [data-module]")?.dataset ?? {};
    if (node === undefined && module === undefined) return;
    page.mark([]);
    if (node === undefined) page.showModule(module);
    else page.showNode(Number(node));
    page.focus();
    page.canvas.scrollIntoView({ block: "nearest" });
  });
}

/** Pick out the rows of some nodes and of the modules that they are directly in. */
export function highlightRows(graph, section, nodes) {
  const modules = new Set(nodes.map((node) => graph.fact(node).module));
  for (const row of section.querySelectorAll("tbody tr")) {
    const { node, module } = row.dataset;
    setCurrent(row, node === undefined ? modules.has(module) : nodes.includes(Number(node)));
  }
}

/** A heading sorts one way, then the other, then back to the model's order. */
function sortOnRequest(table) {
  const headings = [...table.tHead.rows[0].cells];
  const original = [...table.tBodies[0].rows];
  for (const [column, heading] of headings.entries()) {
    const isNumeric = heading.matches(".n");
    const cycle = isNumeric ? ["descending", "ascending"] : ["ascending", "descending"];
    makePressable(heading);
    heading.addEventListener("click", () => {
      const order = cycle[cycle.indexOf(heading.getAttribute("aria-sort")) + 1];
      for (const each of headings) each.removeAttribute("aria-sort");
      if (order) heading.setAttribute("aria-sort", order);
      const sign = { ascending: 1, descending: -1 }[order] ?? 0;
      const compare = isNumeric ? byNumber : byText;
      const rows = original.toSorted((a, b) => sign * compare(a.cells[column], b.cells[column]));
      table.tBodies[0].replaceChildren(...rows);
    });
  }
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
