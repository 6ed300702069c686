/**
 * The top level of a graph, one instance of a block, or the ops of a layer. Equal instances share a
 * body, so a place adds its path from the top level and the number of its first op.
 *
 * A spot is `{place, box}`, perhaps with the `node` that is meant among those of the box.
 */
export class Place {
  constructor(bodies, number, parent = null, box = 0, index = 0, start = 0) {
    Object.assign(this, { bodies, number, parent, box, index, start });
    this.body = bodies[number];
    this.boxes = this.body.boxes;
    const steps = parent ? [parent.path, `${box}.${index}`] : [number && "apart"];
    this.path = steps.filter(Boolean).join("-");
    this.key = `${number}/${this.path}`;
  }

  /** How many instances its run has. */
  get repeats() {
    return this.parent?.boxes[this.box].bodies?.length ?? 1;
  }

  /** Its box in the place around it. */
  get spot() {
    return this.parent && { place: this.parent, box: this.box };
  }

  get trail() {
    return this.parent ? [...this.parent.trail, this] : [this];
  }

  /** Its ops, at any depth. A layer also has its parameters. */
  get contents() {
    return range(this.start, this.body.size);
  }

  /** The place on the way to this one that a spot opens to, if there is one. */
  through(spot) {
    return this.trail.find(
      ({ parent, box }) => parent && parent.key === spot?.place.key && box === spot.box,
    );
  }

  child(box, index = 0) {
    const layer = this.boxes[box]?.layer;
    if (layer) return new LayerPlace(this.bodies, layer, this, box);
    const numbers = this.boxes[box]?.bodies;
    if (numbers?.[index] === undefined) return null;
    let start = this.start + this.boxes[box].offset;
    for (let at = 0; at < index; at++) start += this.bodies[numbers[at]].size;
    return new Place(this.bodies, numbers[index], this, box, index, start);
  }

  /** As far along a path as exists, since a link may be older than the report. */
  along(path) {
    let place = this;
    for (const step of path ? path.split("-") : []) {
      const child = place.child(...step.split(".").slice(0, 2).map(Number));
      if (!child) break;
      place = child;
    }
    return place;
  }

  /** The nodes that a box stands for: a block's ops, or an op and what is written inside it. */
  nodes(box) {
    const { nodes, offset, size } = this.boxes[box];
    if (!nodes) return range(this.start + offset, size);
    return nodes.map((code) => (code < 0 ? ~code : this.start + code));
  }

  /** The innermost place that holds all the ops from `first` to `last`. */
  around(first, last = first) {
    for (const [box, { bodies: numbers, offset, size }] of this.boxes.entries()) {
      let start = this.start + offset;
      if (!numbers || first < start || last >= start + size) continue;
      for (const [index, number] of numbers.entries()) {
        const stop = start + this.bodies[number].size;
        if (first >= start && last < stop) return this.child(box, index).around(first, last);
        start = stop;
      }
    }
    return this;
  }

  /** The box that shows a node, or hides it; its own box before one that only mentions it. */
  boxOf(node) {
    const own = this.boxes.findIndex(({ nodes }, box) => nodes && this.nodes(box)[0] === node);
    if (own >= 0) return own;
    return this.boxes.findIndex(({ nodes, offset, size }, box) => {
      const at = node - this.start - offset;
      return nodes ? this.nodes(box).includes(node) : at >= 0 && at < size;
    });
  }
}

/** Its boxes refer to nodes by their position in the layer's own box. */
class LayerPlace extends Place {
  get contents() {
    return this.parent.nodes(this.box);
  }

  nodes(box) {
    const { contents } = this;
    return this.boxes[box].nodes.map((position) => contents[position]);
  }
}

function range(start, size) {
  return Array.from({ length: size }, (_, index) => start + index);
}

// A node without a box is looked for this many consumers on: weight, Cast, Transpose, Linear.
const MAX_HOPS = 4;

/** The spot where a node is seen, or else where its first user is. `tops` have no parent. */
export function locate(graph, tops, node) {
  let host = node;
  for (let step = 0; step < MAX_HOPS && host !== undefined; step++) {
    for (const place of graph.isOp(host) ? [tops[0].around(host)] : tops) {
      const box = [node, host].map((each) => place.boxOf(each)).find((each) => each >= 0);
      if (box !== undefined) return withinLayer(graph, { place, box, node });
    }
    host = graph.consumers(host)[0] ?? graph.saversOf(host)[0];
  }
  return null;
}

/** A layer's box stands for its result and its parameters. Its other ops are inside it. */
function withinLayer(graph, spot) {
  const { place, box, node } = spot;
  if (!place.boxes[box].layer || !graph.isOp(node) || place.nodes(box)[0] === node) return spot;
  const layer = place.child(box);
  return layer.boxOf(node) < 0 ? spot : { place: layer, box: layer.boxOf(node), node };
}
