import { button, element } from "./dom.js";
import { shadingsOf } from "./measures.js";
import { counted, joined, scientific, thousands } from "./wording.js";

const MOST_LISTED = 24;

/** Write all that is known of the page's selection into `section`. */
export function inspect(page, section) {
  const { selected, graph } = page;
  section.hidden = !selected;
  if (!selected) return;
  const box = selected.place.boxes[selected.box];
  const nodes = selected.place.nodes(selected.box);
  const isGroup =
    !box.bodies && (nodes.length === 0 || !graph.isOp(nodes[0])) && nodes.length !== 1;
  const node = selected.node ?? (box.bodies || isGroup ? null : nodes[0]);
  let parts;
  if (node !== null) parts = nodeParts(page, node);
  else if (box.bodies) parts = blockParts(page, box, nodes);
  else parts = nodes.length ? [nodeList(page, "Parameters", nodes)] : portParts(page);
  const isOwnBox = node === null || (node === nodes[0] && graph.isOp(node));
  section.querySelector("h3").textContent = isOwnBox ? box.title : graph.fact(node).title;
  section.querySelector(".inspector-body").replaceChildren(...parts.filter(Boolean));
}

function nodeParts(page, node) {
  const { graph, data } = page;
  const fact = graph.fact(node);
  const { rms, norm, largest, zeros } = graph.gradient(node) ?? {};
  const size = (value) => (value === null || value === undefined ? "" : scientific(value));
  const rows = [
    ["Change", joined(data.changes[node], data.remarks[node])],
    ["Findings", findingsOn(page, (nodes) => nodes.includes(node))],
    ["Kind", graph.isOp(node) ? "" : fact.kind],
    ...(fact.rows ?? []),
    ["Call", data.calls[node] === null ? "" : thousands(data.calls[node] + 1)],
    ["Gradient RMS", size(rms)],
    ["Gradient norm", size(norm)],
    ["Largest", size(largest)],
    ["Zeros", typeof zeros === "number" ? `${Number((100 * zeros).toFixed(1))}%` : ""],
  ];
  const isInferred = (from, to) => graph.inferred.has(`${from}>${to}`);
  return [
    definitions(rows),
    nodeList(page, "Inputs", graph.inputs(node), (source) => isInferred(source, node)),
    nodeList(page, "Consumers", graph.consumers(node), (target) => isInferred(node, target)),
    nodeList(page, "Saved tensors", graph.savedBy(node)),
    nodeList(page, "Saved by", graph.saversOf(node)),
  ];
}

/** An open block tells of the instance in view, and a closed one of them all. */
function blockParts(page, box, all) {
  const { graph, selected } = page;
  const open = page.openIn(selected);
  const ops = open?.ops ?? all;
  const isOutside = (node) => node < ops[0] || node > ops.at(-1);
  const beyond = (next) => [...new Set(ops.flatMap(next))].filter(isOutside);
  const parameters = graph.parametersOf(ops);
  const { params, ...others } = page.data.measures;
  const measured = Object.values(others).map((measure) => {
    const { whole, boxes } = shadingsOf(measure, open ?? selected.place);
    return [measure.title, (open ? whole : boxes[selected.box])?.text];
  });
  // The parameters are listed below, so their row gives the exact count.
  const elements = parameters.reduce((sum, node) => sum + (graph.fact(node).params ?? 0), 0);
  const rows = [
    [
      "Instance",
      open?.repeats > 1 ? `${thousands(open.index + 1)} of ${thousands(open.repeats)}` : "",
    ],
    ["Name", open?.body.name === box.title ? "" : open?.body.name],
    ["Ops", thousands(ops.length)],
    [
      params?.title,
      elements && `${thousands(elements)} in ${counted(parameters.length, "tensor")}`,
    ],
    ...measured,
    ["Findings", findingsOn(page, (nodes) => !nodes.every(isOutside))],
  ];
  const isValue = (node) => graph.fact(node).kind !== "parameter" && graph.prepared(node) === null;
  return [
    element("p", {}, joined(...box.about)),
    definitions(rows),
    nodeList(page, "Inputs", beyond((op) => graph.inputs(op)).filter(isValue)),
    nodeList(
      page,
      "Consumers",
      beyond((op) => graph.consumers(op)),
    ),
    nodeList(page, "Parameters", parameters),
  ];
}

/** A port is where values cross the edge of an instance. */
function portParts(page) {
  const { graph, selected } = page;
  const { place } = selected;
  const isOutside = (node) => node < place.start || node >= place.start + place.body.size;
  const isIn = place.boxes[selected.box].title === "in";
  const ends = place.ops.flatMap((op) => (isIn ? graph.inputs(op) : graph.consumers(op)));
  const values = [...new Set(ends)].filter(
    (node) => isOutside(node) && graph.fact(node).kind !== "parameter",
  );
  return [nodeList(page, `All that ${isIn ? "feeds" : "reads"} ${place.body.name}`, values)];
}

function findingsOn({ data }, touches) {
  const rules = data.findings.filter(({ nodes }) => touches(nodes)).map(({ rule }) => rule);
  return [...new Set(rules)].join(", ");
}

function definitions(rows) {
  const known = rows.filter(([, text]) => text);
  const cells = known.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]);
  return element("dl", {}, ...cells);
}

function nodeList(page, heading, nodes, isInferred = () => false) {
  if (!nodes.length) return null;
  const { graph, data } = page;
  const items = nodes.slice(0, MOST_LISTED).map((node) => {
    const context = joined(
      data.changes[node],
      graph.context(node),
      isInferred(node) && "inferred edge",
    );
    const follow = () => {
      page.showNode(node);
      page.focus();
    };
    return element("li", {}, button(follow, page.titleOf(node), element("small", {}, context)));
  });
  const rest = nodes.length - items.length;
  return element(
    "div",
    {},
    element("h4", {}, heading),
    element("ul", { "aria-label": heading }, ...items),
    rest && element("p", {}, `and ${thousands(rest)} more`),
  );
}
