// The plots of a run: the values at a step, a layer picked out, and a heat map for many layers.

import { element, setCurrent, svgElement } from "./dom.js";

const HINT = "Point at the plot, or use the arrow keys, for the values at a step.";
// From the least value to the greatest. They differ in lightness too.
const HEAT = [
  [45, 20, 90],
  [50, 105, 145],
  [55, 175, 125],
  [250, 230, 60],
];
const [ZERO, NOT_FINITE] = ["#9aa3b2", "#e5484d"];

export function connectRun(page, data) {
  const { section } = page;
  const figures = [...section.querySelectorAll(".series-figure")];
  const pick = (name) => {
    for (const plot of plots) plot.pick(name);
  };
  const plots = figures.map((figure, at) => new Plot(figure, data[at], pick));
  section.querySelector(".run")?.addEventListener("click", ({ target }) => {
    const item = Number(target.closest("[data-finding]")?.dataset.finding);
    if (!item) return;
    page.choose({ item });
    page.focus();
    section.querySelector(".viewer").scrollIntoView();
  });
}

class Plot {
  #picked = -1;
  #step = null;

  /** `pickEverywhere` takes the name of a layer, for all the plots that have it. */
  constructor(figure, data, pickEverywhere) {
    Object.assign(this, { figure, data, svg: figure.querySelector(".plot") });
    this.choose = (series) =>
      data.isByLayer ? pickEverywhere(data.names[series]) : this.pick(data.names[series]);
    this.cursor = svgElement("line", { class: "cursor", y2: "100%", visibility: "hidden" });
    this.extra = svgElement("path", { class: "series picked-line" });
    this.readout = element("output", {}, HINT);
    this.svg.prepend(this.cursor);
    this.svg.querySelector("svg").append(this.extra);
    this.svg.tabIndex = 0;
    if (data.hasMap) this.#addMap();
    figure.append(this.readout);

    for (const type of ["pointermove", "click"]) {
      this.svg.addEventListener(type, (event) => this.#show(this.#stepAt(event)));
    }
    this.svg.addEventListener("keydown", (event) => this.#press(event));
    figure.querySelector(".series-names").addEventListener("click", ({ target }) => {
      const series = Number(target.dataset.series ?? -1);
      this.choose(series === this.#picked ? -1 : series);
    });
  }

  pick(name) {
    if (name && !this.data.names.includes(name)) return;
    const series = this.data.names.indexOf(name);
    this.#picked = series;
    this.figure.classList.toggle("has-pick", series >= 0);
    for (const each of this.figure.querySelectorAll("[data-series]")) {
      setCurrent(each, Number(each.dataset.series) === series);
    }
    if (this.data.hasMap) {
      this.extra.setAttribute("d", series < 0 ? "" : this.#path(series));
      this.menu.selectedIndex = series + 1;
      this.row.style.top = `${(100 * (series + 0.5)) / this.data.names.length}%`;
    }
    if (this.#step !== null) this.#show(this.#step);
  }

  #x(step) {
    return (100 * (step - 1)) / Math.max(this.data.last - 1, 1);
  }

  /** From 0 at the bottom of a log scale to 1 at its top. */
  #level(value) {
    const [low, high] = this.data.range;
    return (Math.log10(value) - low) / (high - low);
  }

  #path(series) {
    const values = this.data.values[series];
    const parts = this.data.steps[series].map((step, at) => {
      const place = `${this.#x(step)},${100 - 100 * this.#level(values[at])}h0`;
      return values[at] ? (values[at - 1] ? "L" : "M") + place : "";
    });
    return parts.join("");
  }

  #stepAt({ clientX }) {
    const { left, width } = this.svg.getBoundingClientRect();
    return 1 + ((clientX - left) / width) * (this.data.last - 1);
  }

  /** The index of the series' stored point that is nearest to a step. */
  #nearest(series, step) {
    const distances = this.data.steps[series].map((each) => Math.abs(each - step));
    return distances.indexOf(Math.min(...distances));
  }

  #listed() {
    const drawn = [...this.svg.querySelectorAll("[data-series]")];
    return this.#picked >= 0 ? [this.#picked] : drawn.map((path) => Number(path.dataset.series));
  }

  #show(wanted, listed = this.#listed()) {
    const { names, steps, values, hasMap, last } = this.data;
    this.#step = steps[listed[0]][this.#nearest(listed[0], wanted)];
    const parts = listed.map((series) => {
      const at = this.#nearest(series, this.#step);
      const other = steps[series][at] === this.#step ? "" : ` at ${spelled(steps[series][at])}`;
      return `${names[series]}: ${valueText(values[series][at])}${other}`;
    });
    const heading = `${hasMap && last > 128 ? "Near step" : "Step"} ${spelled(this.#step)}`;
    this.readout.replaceChildren(element("b", {}, heading), ` · ${parts.join(" · ")}`);
    for (const name of ["x1", "x2"]) this.cursor.setAttribute(name, `${this.#x(this.#step)}%`);
    this.cursor.removeAttribute("visibility");
  }

  #press(event) {
    const [series] = this.#listed();
    const steps = this.data.steps[series];
    const at = this.#step === null ? -1 : this.#nearest(series, this.#step);
    const place = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: steps.length - 1 };
    const turn = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const count = this.data.names.length;
    if (event.key in place) this.#show(steps[place[event.key]] ?? this.#step ?? 1);
    else if (turn) this.choose((Math.max(this.#picked, -turn) + turn + count) % count);
    else if (event.key === "Escape") this.choose(-1);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  /** One row for each layer, under the plot and with its axis of steps. */
  #addMap() {
    const { names, steps, values, last, range } = this.data;
    const canvas = element("canvas", { width: Math.min(last, 256), height: names.length });
    const context = canvas.getContext("2d");
    for (const [row, own] of steps.entries()) {
      // Each point is painted from halfway since the one before, until the next paints over it.
      for (const [at, step] of own.entries()) {
        const [from, to] = [(step + (own[at - 1] ?? step)) / 2, own[at + 1] ?? step];
        const [left, right] = [from, to].map((each) => (this.#x(each) * canvas.width) / 100);
        context.fillStyle = this.#color(values[row][at]);
        context.fillRect(Math.floor(left), row, Math.ceil(right - left) + 1, 1);
      }
    }
    const rowAt = ({ clientY }) => {
      const { top, height } = canvas.getBoundingClientRect();
      const row = Math.floor(((clientY - top) / height) * names.length);
      return Math.min(Math.max(row, 0), names.length - 1);
    };
    canvas.addEventListener("pointermove", (at) => this.#show(this.#stepAt(at), [rowAt(at)]));
    canvas.addEventListener("click", (at) => this.choose(rowAt(at)));
    canvas.style.height = `${Math.min(Math.max(3 * names.length, 120), Math.max(names.length, 330))}px`;

    const options = ["Pick a layer", ...names].map((name) => element("option", {}, name));
    this.menu = element("select", { "aria-label": "Layer to pick out" }, ...options);
    this.menu.addEventListener("change", () => this.choose(this.menu.selectedIndex - 1));
    this.row = element("i", {}, "▶");
    const swatch = (paint) => element("i", { style: `background:${paint}` });
    const ramp = swatch(`linear-gradient(90deg,${HEAT.map((each) => `rgb(${each})`)})`);
    ramp.className = "ramp";
    const scale = [`1e${range[0]}`, ramp, `1e${range[1]}`, swatch(ZERO), "zero"];
    const ends = ["first", "last"].map((end) => element("span", {}, end));
    this.figure.append(
      element(
        "div",
        { class: "heat", role: "img", "aria-label": "Layers by step" },
        canvas,
        this.row,
        ...ends,
      ),
      element("p", { class: "heat-key" }, this.menu, ...scale, swatch(NOT_FINITE), "not finite"),
    );
  }

  #color(value) {
    if (!value) return value === null ? NOT_FINITE : ZERO;
    const place = Math.min(Math.max(this.#level(value), 0), 0.999) * (HEAT.length - 1);
    const [from, to] = HEAT.slice(Math.floor(place));
    return `rgb(${from.map((part, at) => part + (to[at] - part) * (place % 1))})`;
  }
}

function spelled(step) {
  return step.toLocaleString("en");
}

function valueText(value) {
  if (value === null) return "not finite";
  return value && (Math.abs(value) < 0.01 || Math.abs(value) >= 1e5)
    ? value.toExponential()
    : value;
}
