import { scrollWithin, setCurrent } from "./dom.js";
import { Finder } from "./finder.js";
import { Graph } from "./graph.js";
import { inspect } from "./inspector.js";
import { Picture, union } from "./picture.js";
import { Place } from "./place.js";
import { fieldsOf, placesOf, sceneOf, spotsWith } from "./scene.js";
import { Search } from "./search.js";
import { Tables } from "./tables.js";
import { showTrail } from "./toolbar.js";
import { Viewport } from "./viewport.js";

// So much of a selection's details counts as being in view.
const DETAILS_IN_VIEW = 200;

/** One graph of a report. `show` draws what an address says; the rest only asks for an address. */
export class Page {
  /** That of the address; see scene.js. */
  scene;
  #report;
  #finder;
  #firstColorBy;

  constructor(section, data, report) {
    Object.assign(this, { section, data });
    this.#report = report;
    this.#firstColorBy = section.dataset.color;
    this.graph = new Graph(data);
    this.canvas = section.querySelector(".canvas");
    this.picture = new Picture(section.querySelector(".picture"), this.graph);
    this.viewport = new Viewport(this.canvas, this.picture);
    this.tops = (data.apart ? [0, data.apart] : [0]).map((top) => new Place(data.bodies, top));
    [this.root] = this.tops;
    this.items = [...section.querySelectorAll("[data-item]")];
    this.search = new Search(this, section.querySelector(".search"));
    this.tables = new Tables(this);
  }

  get finder() {
    this.#finder ??= new Finder(this.graph, this.root);
    return this.#finder;
  }

  focus() {
    this.canvas.focus({ preventScroll: true });
  }

  /** Change some fields of the address, and stay in place. */
  adjust(fields) {
    this.#report.go({ ...this.#report.address.fields, ...fields }, false);
  }

  /** Open and select something, and keep to the same search and the same change or finding. */
  moveTo(place, selected, isJump = true) {
    const { item, find } = this.#report.address.fields;
    this.#go({ ...fieldsOf(place, selected, item), item, find }, isJump);
  }

  /** Jump to a `node`, `module` or `item` that was chosen outside the picture. */
  choose(fields) {
    this.#go(fields, true);
    this.#bringIntoView();
  }

  deselect() {
    this.#go(fieldsOf(this.scene.place, null), false);
  }

  show(fields) {
    const { section, picture } = this;
    const before = this.scene;
    this.scene = sceneOf(this, fields);
    const { place, selected, marked, item } = this.scene;
    if (place.key !== before?.place.key) {
      picture.draw(placesOf(this, place), place.parent !== null || section.matches(".by-change"));
    }
    this.#showColors(fields.color ?? this.#firstColorBy);
    picture.highlight(selected, place, marked);
    showTrail(this, section.querySelector(".toolbar"));
    this.search.show(fields.find ?? "");
    for (const [index, each] of this.items.entries()) setCurrent(each, index === item);
    inspect(this, section.querySelector(".inspector"));
    this.tables.sort(fields.sort);
    if (!this.viewport.isStale && subjectOf(before) === subjectOf(this.scene)) return;
    this.tables.highlight();
    section.querySelector(".sidebar").scrollTop = 0;
    if (this.items[item]) scrollWithin(this.items[item].closest("ol"), this.items[item].parentNode);
    this.#aim(before?.place);
  }

  #go(fields, isJump) {
    const { graph, color, sort, theme } = this.#report.address.fields;
    this.#report.go({ graph, ...fields, color, sort, theme }, isJump);
  }

  #showColors(name) {
    const { section } = this;
    const known = Object.hasOwn(this.data.measures, name) ? name : "op";
    section.dataset.color = known;
    for (const key of section.querySelectorAll("[data-key]"))
      key.hidden = key.dataset.key !== known;
    for (const menu of section.querySelectorAll("[data-color-by]")) menu.value = known;
    this.picture.colorBy(known);
  }

  /** Turn the viewport to the scene. From one instance of a run to another, it stays. */
  #aim(previous) {
    const { picture, viewport } = this;
    const { place, selected, marked, module } = this.scene;
    let spots = selected && !place.through(selected) ? [selected] : [];
    if (module && !selected) spots = spotsWith(place, marked);
    const areas = (some) => some.map((spot) => picture.rectangle(spot));
    const way = ({ trail }) => trail.map(({ box }) => box).join();
    if (!viewport.isStale && way(previous) === way(place)) {
      viewport.reveal(spots.length ? union(areas(spots)) : null);
      return;
    }
    // As many panels as can be read, giving up those farthest from the open one first.
    const { panels } = picture;
    const wanted = panels.map((_, cut) =>
      place.parent ? panels.slice(cut) : panels.slice(0, panels.length - cut),
    );
    viewport.frame(wanted, (shown) => {
      const sights = areas(spots.length ? spots : picture.firstChange(place, shown));
      return sights.length ? [union(sights), sights[0]] : [picture.panelOf(place)];
    });
  }

  /** Scroll the document, if the toolbar, the picture or the details are out of sight. */
  #bringIntoView() {
    const [viewer, inspector] = [".viewer", ".inspector"].map((each) =>
      this.section.querySelector(each),
    );
    if (inspector.hidden) return;
    const details = inspector.getBoundingClientRect();
    const bottom = Math.max(
      this.canvas.getBoundingClientRect().bottom,
      Math.min(details.bottom, details.top + DETAILS_IN_VIEW),
    );
    const margin = Number.parseFloat(getComputedStyle(viewer).scrollMarginTop);
    if (viewer.getBoundingClientRect().top < margin || bottom > innerHeight) {
      viewer.scrollIntoView({ behavior: "instant" });
    }
  }
}

/** Equal for scenes that differ only in colours and halos. */
function subjectOf({ place, selected, module, item }) {
  return [place.key, selected?.place.key, selected?.box, selected?.node, module?.name, item].join();
}
