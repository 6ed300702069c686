import { byteSize, rounded, scientific } from "./wording.js";

const SPELLINGS = { grad: scientific, params: rounded, saved: byteSize };

/** The range of a box's gradients, or its total of parameters or saved bytes. */
export function measureOf(graph, nodes, name) {
  if (name === "grad") {
    const sizes = (among) =>
      among.map((node) => graph.gradient(node)?.rms ?? null).filter((size) => size !== null);
    const ofOps = sizes(nodes.filter((node) => graph.isOp(node)));
    const found = ofOps.length ? ofOps : sizes(nodes);
    if (!found.length) return null;
    return [found.reduce((a, b) => Math.min(a, b)), found.reduce((a, b) => Math.max(a, b))];
  }
  let total = 0;
  for (const node of new Set([...nodes, ...graph.parametersOf(nodes.filter(graph.isOp, graph))])) {
    total += graph.fact(node)[name] ?? 0;
  }
  return total ? [total, total] : null;
}

export function measureText(ends, name) {
  return [...new Set(ends.map((end) => SPELLINGS[name](end)))].join(" to ");
}

/** The name of a colour, as `Scale.shade` in dotgrad/writers/html/shades.py gives it. */
export function shade(value, [low, high], shades) {
  if (value === 0 || value === Infinity) return value ? "error" : "idle";
  const span = Math.log(high) - Math.log(low);
  const share = span ? (Math.log(value) - Math.log(low)) / span : 0.5;
  return `shade${Math.round(Math.min(Math.max(share, 0), 1) * (shades - 1))}`;
}
