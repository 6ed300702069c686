import { joined } from "./wording.js";

/** Shapes read alike however they are typed: `(64, 3, 7)`, `64x3x7` or `64×3×7`. */
function normalised(text) {
  return text
    .toLowerCase()
    .replace(/(?<=[\d?])\s*[x×,*]\s*(?=[\d?])/g, "×")
    .replace(/(?:torch\.size)?[([]+([\d?×]+),?[)\]]+/g, "$1");
}

/** A number in a term is a whole number: `layers.1` is not `layers.17`, nor `64×3` `64×32`. */
function pattern(term) {
  const literal = term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp(
    `${/^\d/.test(term) ? "(?<!\\d)" : ""}${literal}${/\d$/.test(term) ? "(?!\\d)" : ""}`,
  );
}

/** Finds modules and nodes by any words of their names, ops, shapes and places. */
export class Finder {
  constructor(graph, root) {
    this.graph = graph;
    const { facts, classes } = graph.data;
    this.texts = facts.map(({ title, rows = [] }) =>
      normalised(
        [title, ...rows.filter(([, , isSought]) => isSought).map(([, text]) => text)].join("\n"),
      ),
    );
    const modules = new Set();
    for (const { module } of facts) {
      for (const dot of module ? `${module}.`.matchAll(/\./g) : [])
        modules.add(module.slice(0, dot.index));
    }
    const kinds = new Map(classes);
    this.modules = [...modules].map((module) => ({
      module,
      title: module,
      kind: kinds.get(module),
    }));
    this.titles = new Array(graph.size);
    this.homes = new Array(graph.size);
    this.#survey(root.sheet, 0, "");
  }

  /** Note what each op's box is called, and the instance that it is in. */
  #survey(sheet, start, home) {
    for (const { title, nodes, offset, sheets } of sheet.boxes) {
      if (nodes?.[0] >= 0) {
        this.titles[start + nodes[0]] = title;
        this.homes[start + nodes[0]] = home;
      }
      let at = start + offset;
      for (const inner of (sheets ?? []).map((number) => this.graph.data.sheets[number])) {
        this.#survey(inner, at, inner.module ?? home);
        at += inner.size;
      }
    }
  }

  titleOf(node) {
    return this.titles[node] ?? this.graph.fact(node).title;
  }

  /** Hits are `{module}` or `{node}`. Those whose very name is the query come first. */
  find(query) {
    const wanted = normalised(query.trim());
    const terms = wanted.split(/\s+/);
    // While a number is still being typed, its start has to do.
    const hits = this.#matching(terms.map(pattern).map((each) => (text) => each.test(text)));
    const found = hits.length
      ? hits
      : this.#matching(terms.map((term) => (text) => text.includes(term)));
    const rank = (hit) =>
      normalised(hit.title) === wanted || this.#shapeOf(hit) === wanted ? 0 : 1;
    return [0, 1].flatMap((level) => found.filter((hit) => rank(hit) === level));
  }

  contextOf({ node, kind }) {
    if (node === undefined) return joined("module", kind);
    const context = this.graph.context(node);
    const home = this.homes[node] ?? "";
    return joined(context, !context.includes(home) && `in ${home}`);
  }

  #shapeOf({ node }) {
    return node === undefined ? null : this.graph.fact(node).shape;
  }

  #matching(tests) {
    const hits = this.modules.filter(({ module, kind }) =>
      tests.every((test) => test(normalised(joined(module, kind)))),
    );
    for (const [node, fact] of this.graph.data.factOf.entries()) {
      const own = `${this.texts[fact]}\n${this.titles[node]?.toLowerCase() ?? ""}`;
      const home = this.homes[node]?.toLowerCase() ?? "";
      if (tests.some((test) => test(own)) && tests.every((test) => test(own) || test(home))) {
        hits.push({ node, title: this.titleOf(node) });
      }
    }
    return hits;
  }
}
