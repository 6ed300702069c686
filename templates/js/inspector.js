import { element } from "./dom.js";
import { shadingsOf } from "./measures.js";
import { counted, joined, scientific, thousands } from "./wording.js";

const MOST_LISTED = 24;
// What is as true of a layer as of the op that makes its result.
const LAYER_ROWS = ["Module", "Class", "Type", "Device", "Gradient"];

/** Write all that is known of the scene's module or selection into `section`. */
export function inspect(page, section) {
  const { place, selected, module, item } = page.scene;
  section.hidden = !selected && !module;
  const spoken = page.section.querySelector(".spoken");
  spoken.textContent = "";
  // A hidden button would still count among those that the address numbers.
  section.querySelector(".inspector-body").replaceChildren();
  if (section.hidden) return;
  const [heading, parts] = module ? [module.name, moduleParts(page)] : selectionParts(page);
  section.querySelector("h3").textContent = heading;
  section.querySelector(".inspector-body").replaceChildren(...parts.filter(Boolean));
  spoken.textContent = `${heading}, in ${(selected?.place ?? place).body.name}`;
  // In a narrow place the list is out of sight, so the details say which item they belong to.
  const chosen = section.querySelector(".chosen");
  if (!chosen) return;
  chosen.hidden = item === undefined;
  const words = [...(page.items[item]?.childNodes ?? [])].map((each) => each.cloneNode(true));
  const paint = page.items[item]?.parentNode.className;
  chosen.querySelector("p").replaceWith(element("p", { class: paint }, ...words));
}

function selectionParts(page) {
  const { graph } = page;
  const { selected } = page.scene;
  const box = selected.place.boxes[selected.box];
  const nodes = selected.place.nodes(selected.box);
  const isGroup = nodes.length !== 1 && !graph.isOp(nodes[0]);
  const node = selected.node ?? (box.bodies || isGroup ? null : nodes[0]);
  if (node !== null) {
    const isOwnBox = node === nodes[0] && graph.isOp(node);
    const layer = isOwnBox && box.layer ? nodes.filter((each) => graph.isOp(each)) : null;
    return [
      isOwnBox ? box.title : graph.fact(node).title,
      nodeParts(page, node, layer, isOwnBox && box),
    ];
  }
  if (box.bodies) return [box.title, blockParts(page, box, nodes)];
  if (nodes.length) return [box.title, [nodeList(page, "Parameters", nodes)]];
  const about = element("p", {}, joined("Before the change", ...box.about));
  return [box.title, box.port ? portParts(page) : [about]];
}

/** With the ops of its `layer`, a node stands for that, and only its result is its own. */
function nodeParts(page, node, layer, box) {
  const { graph, data } = page;
  const fact = graph.fact(node);
  const rows = [
    ["Change", joined(data.changes[node], data.remarks[node])],
    ["Findings", findingsOn(page, layer ?? [node])],
    ["Kind", graph.isOp(node) ? "" : fact.kind],
    ["Ops", layer && thousands(layer.length)],
    ["Shape", layer && box.shape],
    ...(fact.rows ?? []).filter(([term]) => !layer || LAYER_ROWS.includes(term)),
    ...(box ? totalRows(page, layer ? ["saved", "time", "flops"] : ["time", "flops"]) : []),
    ["Call", data.calls[node] === null ? "" : thousands(data.calls[node] + 1)],
    ...gradientRows(graph, node),
  ];
  if (layer) return [definitions(rows), ...borderParts(page, layer)];
  const isInferred = (from, to) => graph.inferred.has(`${from}>${to}`);
  return [
    definitions(rows),
    nodeList(page, "Inputs", graph.inputs(node), (source) => isInferred(source, node)),
    nodeList(page, "Consumers", graph.consumers(node), (target) => isInferred(node, target)),
    nodeList(page, "Saved tensors", graph.savedBy(node)),
    nodeList(page, "Saved by", graph.saversOf(node)),
  ];
}

function totalRows({ data, scene: { selected } }, names) {
  return names
    .filter((name) => data.measures[name])
    .map((name) => [
      name === "saved" ? "Saves" : data.measures[name].title,
      shadingsOf(data.measures[name], selected.place).boxes[selected.box]?.text,
    ]);
}

/** A hook may have measured only what an op hands back, which is the gradient of its input. */
function gradientRows(graph, node) {
  const [source] = graph.inputs(node);
  const isMeasured = graph.data.grads[node]?.some((value) => value !== null);
  const isBehind = !isMeasured && source >= 0 && graph.consumers(source).length === 1;
  const { rms, norm, largest, zeros } = graph.gradient(isBehind ? source : node) ?? {};
  const size = (value) => (value === null || value === undefined ? "" : scientific(value));
  return [
    ["Gradient RMS", size(rms)],
    ["Gradient norm", size(norm)],
    ["Largest", size(largest)],
    ["Zeros", typeof zeros === "number" ? `${Number((100 * zeros).toFixed(1))}%` : ""],
  ].map(([term, text]) => [isBehind ? `${term} at its input` : term, text]);
}

/** An open block tells of the instance in view, and a closed one of them all. */
function blockParts(page, box, all) {
  const { place, selected } = page.scene;
  const open = place.through(selected);
  const ops = open?.contents ?? all;
  const { params, ...others } = page.data.measures;
  const measured = Object.values(others).map((measure) => {
    const { whole, boxes } = shadingsOf(measure, open ?? selected.place);
    return [measure.title, (open ? whole : boxes[selected.box])?.text];
  });
  const rows = [
    ["Instance", instanceText(open)],
    ["Name", open?.body.name === box.title ? "" : open?.body.name],
    ["Ops", thousands(ops.length)],
    ...parameterRows(page.graph, page.graph.parametersOf(ops)),
    ...measured,
    ["Findings", findingsOn(page, ops)],
  ];
  return [element("p", {}, joined(...box.about)), definitions(rows), ...borderParts(page, ops)];
}

/** The figures are those of the module's row, with the modules inside it. */
function moduleParts(page) {
  const { graph } = page;
  const { place, module } = page.scene;
  const nodes = graph.nodesOf(module.name);
  const parameters = nodes.filter((node) => graph.fact(node).kind === "parameter");
  const sizes = nodes
    .filter((node) => graph.isOp(node))
    .flatMap((op) => graph.gradient(op)?.rms ?? [])
    .sort((a, b) => a - b);
  const ends = new Set(sizes.length ? [sizes[0], sizes.at(-1)].map(scientific) : []);
  const instance = place.body.module === module.name ? place : null;
  const ops = module.ops || instance?.body.size;
  const rows = [
    ["Class", module.kind],
    ["Instance", instanceText(instance)],
    ["Ops", ops && thousands(ops)],
    ...parameterRows(graph, parameters),
    ["Gradient RMS", [...ends].join(" to ")],
    ...module.totals,
    ["Findings", findingsOn(page, nodes)],
  ];
  const link = ({ name, kind }) => [{ "data-module": name }, name, kind];
  return [
    definitions(rows),
    linkList("Modules", graph.modulesIn(module.name), link),
    nodeList(page, "Parameters", parameters),
  ];
}

function instanceText(place) {
  return place?.repeats > 1 ? `${thousands(place.index + 1)} of ${thousands(place.repeats)}` : "";
}

function parameterRows(graph, parameters) {
  const tally = (some) => {
    const elements = some.reduce((sum, node) => sum + (graph.fact(node).params ?? 0), 0);
    return elements && `${thousands(elements)} in ${counted(some.length, "tensor")}`;
  };
  return [
    ["Parameters", tally(parameters)],
    ["Frozen", tally(parameters.filter((node) => graph.fact(node).frozen))],
  ];
}

function borderParts(page, ops) {
  const { inputs, consumers } = page.graph.border(ops);
  const layers = (nodes) => [...new Set(nodes.map((node) => page.finder.results[node] ?? node))];
  return [
    nodeList(page, "Inputs", layers(inputs)),
    nodeList(page, "Consumers", layers(consumers)),
    nodeList(page, "Parameters", page.graph.parametersOf(ops)),
  ];
}

/** A port is where values cross the edge of an instance or a layer. */
function portParts(page) {
  const { place, box } = page.scene.selected;
  const border = page.graph.border(place.contents.filter((node) => page.graph.isOp(node)));
  const [verb, nodes] =
    place.boxes[box].port === "in" ? ["feeds", border.inputs] : ["reads", border.consumers];
  return [nodeList(page, `All that ${verb} ${place.body.name}`, nodes)];
}

function findingsOn({ data }, some) {
  const among = new Set(some);
  const found = data.findings.filter(({ nodes }) => nodes.some((node) => among.has(node)));
  return [...new Set(found.map(({ rule }) => rule))].join(", ");
}

function definitions(rows) {
  const known = rows.filter(([, text]) => text);
  const cells = known.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]);
  return element("dl", {}, ...cells);
}

function nodeList({ graph, data, finder }, heading, nodes, isInferred = () => false) {
  return linkList(heading, nodes, (node) => [
    { "data-node": node },
    finder.titleOf(node),
    joined(data.changes[node], graph.context(node), isInferred(node) && "inferred edge"),
  ]);
}

/** `describe` gives the attributes, the title and the second line of an entry's button. */
function linkList(heading, entries, describe) {
  if (!entries.length) return null;
  const items = entries.slice(0, MOST_LISTED).map((entry) => {
    const [attributes, title, context] = describe(entry);
    const words = [title, element("small", {}, context)];
    return element("li", {}, element("button", { type: "button", ...attributes }, ...words));
  });
  const rest = entries.length - items.length;
  return element(
    "div",
    {},
    element("h4", {}, heading),
    element("ul", { "aria-label": heading }, ...items),
    rest && element("p", {}, `and ${thousands(rest)} more`),
  );
}
