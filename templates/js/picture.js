import { svgElement } from "./dom.js";
import { shadingsOf } from "./measures.js";
import { thousands } from "./wording.js";

// How far above its block a body may start.
const MAX_RISE = 170;
const STATES = ["selected", "input", "consumer", "opened", "marked"];

/** Draws places side by side, as panels: `{place, x, y, width, height, axis, boxes, arrows}`. */
export class Picture {
  panels = [];

  constructor(svg, graph) {
    Object.assign(this, { svg, graph, data: graph.data });
    // Then each body goes below the one before.
    this.isSideways = ["LR", "RL"].includes(this.data.rankdir);
  }

  /** With `alignToBlock`, a body stands level with its block; otherwise all start at the top. */
  draw(places, alignToBlock) {
    const [cards, connectors, drawings] = [1, 2, 3].map(() => svgElement("g"));
    this.svg.replaceChildren(cards, connectors, drawings);
    this.panels = [];
    for (const place of places) {
      const left = this.panels.at(-1);
      const { width, height } = place.body;
      const panel = {
        place,
        width,
        height,
        y: left && this.isSideways ? left.y + left.height + this.data.gap : 0,
        x: left && !this.isSideways ? left.x + left.width + this.data.gap : 0,
      };
      if (alignToBlock && place.parent && !this.isSideways) {
        const outer = this.panelOf(place.parent);
        const source = this.rectangle({ place: place.parent, box: place.box });
        panel.y = Math.max(outer.y, source.y + source.height / 2 - Math.min(height / 2, MAX_RISE));
        if (outer === left) connectors.append(connector(source, outer, panel));
      }
      this.#fill(panel, cards, drawings);
      this.panels.push(panel);
      // Where most boxes are. A panel that is wider than the canvas is centred there.
      const middles = panel.boxes
        .map((_, box) => this.rectangle({ place, box }))
        .map(({ x, width }) => x + width / 2);
      panel.axis = middles.sort((a, b) => a - b)[middles.length >> 1] ?? panel.x + width / 2;
    }
    this.bounds = union(this.panels);
    const { width, height } = this.bounds;
    this.svg.setAttribute("width", width);
    this.svg.setAttribute("height", height);
    this.svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  }

  #fill(panel, cards, drawings) {
    const { place, x, y } = panel;
    const [card, drawing] = [cards, drawings].map((layer) =>
      layer.appendChild(svgElement("g", { transform: `translate(${x} ${y})` })),
    );
    // This markup is the report's own, and the templates have escaped the text in it.
    card.innerHTML = place.body.card;
    drawing.innerHTML = this.data.drawings[place.body.drawing];
    if (place.repeats > 1) {
      const count = ` · ${thousands(place.index + 1)} of ${thousands(place.repeats)}`;
      card.querySelector(".subheading")?.append(count);
    }
    panel.boxes = [...drawing.querySelectorAll(".box")];
    panel.arrows = [...drawing.querySelectorAll(".arrow")];
  }

  panelOf(place) {
    return this.panels.find((panel) => panel.place.key === place.key);
  }

  spotAt(target) {
    const hit = target.closest(".box");
    const panel = this.panels.find(({ boxes }) => boxes.includes(hit));
    return panel ? { place: panel.place, box: panel.boxes.indexOf(hit) } : null;
  }

  spots() {
    return this.panels.flatMap(({ place, boxes }) => boxes.map((_, box) => ({ place, box })));
  }

  /** The spot of the first change, after that of the first change inside it if that is `shown`. */
  firstChange(place, shown) {
    const box = this.panelOf(place).boxes.findIndex((each) =>
      each.matches(".added, .removed, .changed"),
    );
    if (box < 0) return [];
    const body = shown.find((panel) => panel.place.parent === place && panel.place.box === box);
    return [...(body ? this.firstChange(body.place, []) : []), { place, box }];
  }

  rectangle({ place, box }) {
    const panel = this.panelOf(place);
    const shape = panel.boxes[box];
    const [own, inner] = [shape, shape.parentNode].map((each) => each.transform.baseVal[0].matrix);
    const ring = shape.querySelector(".ring");
    return {
      x: panel.x + inner.e + own.e + ring.x.baseVal.value,
      y: panel.y + inner.f + own.f + ring.y.baseVal.value,
      width: ring.width.baseVal.value,
      height: ring.height.baseVal.value,
    };
  }

  colorBy(name) {
    const measure = this.data.measures[name];
    for (const { place, boxes } of this.panels) {
      const shadings = measure ? shadingsOf(measure, place).boxes : [];
      for (const [box, shape] of boxes.entries()) {
        const shading = shadings[box];
        shape.removeAttribute("style");
        shape.querySelector(".measure").textContent = shading?.text ?? "";
        if (!shading) continue;
        shape.style.setProperty("--low", `var(--${shading.low})`);
        shape.style.setProperty("--high", `var(--${shading.high})`);
      }
    }
  }

  /** Show what is selected, what is open, and which boxes hold any of the `marked` nodes. */
  highlight(selected, open, marked) {
    for (const { place, boxes, arrows } of this.panels) {
      for (const shape of [...boxes, ...arrows]) shape.classList.remove(...STATES);
      for (const [box, shape] of marked.size ? boxes.entries() : []) {
        if (place.nodes(box).some((node) => marked.has(node))) shape.classList.add("marked");
      }
    }
    for (const { parent, box } of open.trail.slice(1)) {
      this.panelOf(parent).boxes[box].classList.add("opened");
    }
    if (!selected) return;
    const { boxes, arrows } = this.panelOf(selected.place);
    boxes[selected.box].classList.add("selected");
    if (boxes[selected.box].matches(".opened")) return;
    for (const arrow of arrows) {
      const [from, to] = [arrow.dataset.from, arrow.dataset.to].map(Number);
      if (to === selected.box) for (const each of [arrow, boxes[from]]) each.classList.add("input");
      if (from === selected.box)
        for (const each of [arrow, boxes[to]]) each.classList.add("consumer");
    }
  }
}

export function union(rectangles) {
  const least = (side) => Math.min(...rectangles.map((each) => each[side]));
  const most = (side, size) => Math.max(...rectangles.map((each) => each[side] + each[size]));
  const [x, y] = [least("x"), least("y")];
  return { x, y, width: most("x", "width") - x, height: most("y", "height") - y };
}

/** The shaded band from an open block's box to the card that shows its body. */
function connector(box, outer, card) {
  const start = box.x + box.width - 8;
  const bend = outer.x + outer.width - 20;
  const middle = (bend + card.x) / 2;
  const [top, bottom] = [box.y + 4, box.y + box.height - 4];
  const [high, low] = [card.y + 10, card.y + card.height - 10];
  const path = [
    `M${start} ${top}H${bend}C${middle} ${top} ${middle} ${high} ${card.x} ${high}`,
    `V${low}C${middle} ${low} ${middle} ${bottom} ${bend} ${bottom}H${start}z`,
  ];
  return svgElement("path", { class: "connector", d: path.join("") });
}
