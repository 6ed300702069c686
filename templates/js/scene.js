// From an address to a scene, and back. A scene has the open `place`, the `selected` spot, the
// `marked` nodes, and perhaps the `module` or the `item` (a change or finding) that is described.

import { locate } from "./place.js";

/** A node, module or item alone leads to its place. Invalid fields are ignored. */
export function sceneOf(page, fields) {
  const { data, graph, root } = page;
  const below = (text, limit, first = 0) =>
    /^\d+$/.test(text) && text >= first && text - first < limit ? text - first : undefined;
  const node = below(fields.node, graph.size);
  const item = below(fields.item, page.items.length, 1);
  const module = data.modules.find(({ name }) => name === fields.module);
  const ofItem = data.findings[item]?.nodes ?? data.changed[item] ?? [];
  const hits = fields.find ? page.finder.find(fields.find).flatMap((hit) => hit.node ?? []) : [];
  const marked = graph.withUsers([...ofItem, ...hits]);
  let scene;
  if (fields.open || fields.select) scene = asSpelled(page, fields, node);
  else if (node !== undefined) scene = atNode(page, node);
  else if (module) scene = atModule(page, module);
  else if (data.findings[item]) scene = atNode(page, ofItem[0]);
  else scene = atNodes(page, ofItem);
  return { place: root, selected: null, marked, item, ...scene };
}

/** The fields that say what is open and selected. `isDue` if others would lead elsewhere. */
export function fieldsOf(place, selected, isDue) {
  const select = selected ? `${selected.place.path}:${selected.box}` : isDue && "none";
  return { open: place.parent && place.path, select, node: selected?.node };
}

/** The fields that show on another page of a diff what one shows. `isAcross` if graphs differ. */
export function counterpart({ scene, data, graph }, other, isAcross) {
  const { place, selected } = scene;
  const there = (nodes) =>
    nodes
      .filter((node) => graph.isOp(node) && !(isAcross && data.partners[node] === null))
      .map((node) => (isAcross ? node + data.partners[node] : node))
      .sort((a, b) => a - b);
  const home = (ops) => (ops.length ? other.root.around(ops[0], ops.at(-1)) : other.root);
  let open = place.parent ? home(there(place.contents)) : other.root;
  // A block that holds just one other has the same ops.
  while (open.trail.length > place.trail.length) open = open.parent;
  const chosen = new Set(selected ? there(selected.place.nodes(selected.box)) : []);
  const [spot] = placesOf(other, open)
    .toSorted((a, b) => gapOf(a, selected) - gapOf(b, selected))
    .flatMap((each) => spotsWith(each, chosen));
  // What only this side has is left to the change that is chosen, if there is one.
  return spot || scene.item === undefined ? fieldsOf(open, spot) : {};
}

function gapOf(place, spot) {
  return Math.abs(place.trail.length - (spot?.place.trail.length ?? 0));
}

/** The places that are drawn: the way to the open one, or else the overview. */
export function placesOf({ data, root, tops }, place) {
  const previews = data.previews.map((box) => root.child(box));
  return place.parent ? place.trail : [root, ...previews, ...tops.slice(1)];
}

/** The spots of a place that hold any of some nodes. */
export function spotsWith(place, nodes) {
  const boxes = [...place.boxes.keys()];
  return boxes
    .filter((box) => place.nodes(box).some((node) => nodes.has(node)))
    .map((box) => ({ place, box }));
}

function asSpelled(page, { open, select = "" }, node) {
  const place = page.root.along(open);
  const [path, box] = select.split(":");
  const home = placesOf(page, place).find((each) => each.path === path);
  const isThere = /^\d+$/.test(box) && home?.boxes[Number(box)];
  return { place, selected: isThere ? { place: home, box: Number(box), node } : null };
}

function atSpot({ root }, spot) {
  return spot && { place: spot.place.parent ? spot.place : root, selected: spot };
}

function atNode(page, node) {
  return atSpot(page, locate(page.graph, page.tops, node));
}

/** The innermost place that holds all of some nodes, and its boxes that do. */
function holders({ graph, root }, marked) {
  const ops = [...marked].filter((node) => graph.isOp(node)).sort((a, b) => a - b);
  const place = ops.length ? root.around(ops[0], ops.at(-1)) : root;
  return { place, spots: spotsWith(place, new Set(ops)) };
}

function atNodes(page, nodes) {
  const { spots } = holders(page, page.graph.withUsers(nodes));
  return spots.length ? atSpot(page, spots[0]) : atNode(page, nodes[0]);
}

/** A module is an instance of a block, one layer, or else some marked boxes. */
function atModule(page, module) {
  const nodes = page.graph.nodesOf(module.name);
  const marked = page.graph.withUsers(nodes);
  const { place, spots } = holders(page, marked);
  const own = place.trail.find(({ body }) => body.module === module.name);
  if (own) return { place: own, selected: own.spot, module };
  if (!spots.length) return { ...atNode(page, nodes[0]), module };
  const isLayer = spots.length === 1 && !page.graph.modulesIn(module.name).length;
  if (isLayer && place.boxes[spots[0].box].nodes) return atSpot(page, spots[0]);
  return { place, marked, module };
}
