import { scrollWithin, setCurrent } from "./dom.js";
import { Finder } from "./finder.js";
import { Graph } from "./graph.js";
import { inspect } from "./inspector.js";
import { Picture, union } from "./picture.js";
import { locate, Place } from "./place.js";
import { highlightRows } from "./tables.js";
import { showTrail, steppable } from "./toolbar.js";
import { Viewport } from "./viewport.js";

/** One graph of a report: what is open and selected in it, and every way to change that. */
export class Page {
  /** The innermost open place. */
  place;
  selected = null;
  marked = new Set();
  /** The index of the change or finding in view. */
  item = null;
  #finder;

  constructor(section, data, onChange) {
    Object.assign(this, { section, data, onChange });
    this.graph = new Graph(data);
    this.canvas = section.querySelector(".canvas");
    this.picture = new Picture(section.querySelector(".picture"), this.graph);
    this.viewport = new Viewport(this.canvas, this.picture);
    this.tops = (data.apart ? [0, data.apart] : [0]).map(
      (number) => new Place(data.bodies, number),
    );
    [this.root] = this.tops;
    this.items = [...section.querySelectorAll("[data-item]")];
  }

  get finder() {
    this.#finder ??= new Finder(this.graph, this.root);
    return this.#finder;
  }

  get colorBy() {
    return this.section.dataset.color;
  }

  set colorBy(name) {
    const known = Object.hasOwn(this.data.measures, name) ? name : "op";
    this.section.dataset.color = known;
    for (const key of this.section.querySelectorAll("[data-key]"))
      key.hidden = key.dataset.key !== known;
    for (const menu of this.section.querySelectorAll("[data-color-by]")) menu.value = known;
    this.picture.colorBy(known);
  }

  titleOf(node) {
    return this.finder.titleOf(node);
  }

  focus() {
    this.canvas.focus({ preventScroll: true });
  }

  /** Show a place beside those around it. By default the block that it is in gets selected. */
  open(place, selected = place.parent && { place: place.parent, box: place.box }) {
    const glide = Boolean(this.place);
    this.#draw(place.parent ? place : this.root, selected);
    const { panels } = this.picture;
    // As many panels as can be read, giving up those farthest from the open one first.
    const wanted = panels.map((_, cut) =>
      union(place.parent ? panels.slice(cut) : panels.slice(0, panels.length - cut)),
    );
    const sight = selected?.place.key === place.key ? selected : this.picture.firstChange(place);
    const essential = sight ? this.picture.rectangle(sight) : this.picture.panelOf(place);
    this.viewport.frame(wanted, essential, glide);
  }

  select(spot) {
    this.selected = spot;
    this.#refresh();
    if (spot) this.viewport.reveal(this.picture.rectangle(spot));
  }

  /** The instance that is open of the block at a spot. */
  openIn(spot) {
    return (
      spot &&
      this.place.trail.find(({ parent, box }) => parent?.key === spot.place.key && box === spot.box)
    );
  }

  /** What a click on a box does. */
  press(spot) {
    const inside = spot?.place.child(spot.box);
    if (inside && !this.openIn(spot)) this.open(inside);
    else this.select(spot);
  }

  enter() {
    if (!this.selected) return;
    const inside = this.openIn(this.selected) ?? this.selected.place.child(this.selected.box);
    if (inside) this.open(inside, inside.boxes.length ? { place: inside, box: 0 } : null);
  }

  back() {
    const { parent, box } = this.place;
    if (parent) this.open(parent, { place: parent, box });
  }

  /** Go to another instance of the open run, and to the same place and box within it. */
  showInstance(index) {
    const run = steppable(this);
    const sibling = run?.parent.child(run.box, Math.min(Math.max(index, 0), run.repeats - 1));
    if (!sibling) return;
    const moved = (place) =>
      place.trail.some(({ key }) => key === run.key)
        ? sibling.along(place.path.slice(run.path.length + 1))
        : place;
    let { selected } = this;
    if (selected) {
      const { place, box, node } = selected;
      const position = place.nodes(box).indexOf(node);
      const there = moved(place);
      const isAlike = there.boxes.length === place.boxes.length;
      selected = isAlike ? { place: there, box, node: there.nodes(box)[position] } : null;
    }
    this.#draw(moved(this.place), selected);
  }

  showNode(node) {
    const spot = locate(this.graph, this.tops, node);
    if (spot) this.#show(spot);
  }

  showModule(module) {
    this.showNodes(this.graph.nodesOf(module));
  }

  /** Mark some nodes, open the innermost place that holds them all, and select the first. */
  showNodes(nodes) {
    this.#setMarks(nodes);
    const ops = [...this.marked].filter((node) => this.graph.isOp(node)).sort((a, b) => a - b);
    const place = ops.length ? this.root.around(ops[0], ops.at(-1)) : null;
    const box = ops.map((op) => place.boxOf(op)).find((each) => each >= 0);
    if (box !== undefined) this.#show({ place, box });
    else if (nodes.length) this.showNode(nodes[0]);
    else this.open(this.root);
  }

  showItem(index) {
    if (!this.items[index]) return;
    this.item = index;
    const finding = this.data.findings[index];
    if (finding?.nodes.length) {
      this.#setMarks(finding.nodes);
      this.showNode(finding.nodes[0]);
    } else {
      this.showNodes(this.data.changed[index] ?? []);
    }
    scrollWithin(this.items[index].closest("ol"), this.items[index].parentNode);
  }

  stepItem(step) {
    const count = this.items.length;
    this.showItem(((this.item ?? (step > 0 ? -1 : 0)) + step + count) % count);
  }

  mark(nodes) {
    this.item = null;
    this.#setMarks(nodes);
    this.#refresh();
  }

  /** A closed block knows only its ops, so a marked parameter marks the ops that use it. */
  #setMarks(nodes) {
    const isParameter = (node) => this.graph.fact(node).kind === "parameter";
    const users = nodes.filter(isParameter).flatMap((node) => this.graph.consumers(node));
    const prepared = users.filter((op) => this.graph.prepared(op) !== null);
    this.marked = new Set([
      ...nodes,
      ...users,
      ...prepared.flatMap((op) => this.graph.consumers(op)),
    ]);
  }

  #show(spot) {
    if (spot.place.key === this.place?.key) this.select(spot);
    else this.open(spot.place, spot);
  }

  #draw(place, selected) {
    Object.assign(this, { place, selected });
    const previews = this.data.previews.map((box) => this.root.child(box));
    const overview = [this.root, ...previews, ...this.tops.slice(1)];
    const alignToBlock = place.parent !== null || this.section.matches(".by-change");
    this.picture.draw(place.parent ? place.trail : overview, alignToBlock);
    this.picture.colorBy(this.colorBy);
    this.#refresh();
  }

  #refresh() {
    const { section, selected } = this;
    this.picture.highlight(selected, this.place, this.marked);
    showTrail(this, section.querySelector(".toolbar"));
    const inspector = section.querySelector(".inspector");
    inspect(this, inspector);
    for (const [index, item] of this.items.entries()) setCurrent(item, index === this.item);
    const box = selected?.place.boxes[selected.box];
    highlightRows(this.graph, section, box?.nodes ? selected.place.nodes(selected.box) : []);
    const heading = inspector.querySelector("h3").textContent;
    section.querySelector(".spoken").textContent = box
      ? `${heading}, in ${selected.place.body.name}`
      : "";
    this.onChange();
  }
}
