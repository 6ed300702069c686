import { joined } from "./wording.js";

/** Shapes read alike however they are typed: `(64, 3, 7)`, `64x3x7` or `64×3×7`. */
function normalised(text) {
  return text
    .toLowerCase()
    .replace(/(?<=[\d?])\s*[x×,*]\s*(?=[\d?])/g, "×")
    .replace(/(?:torch\.size)?[([]+([\d?×]+),?[)\]]+/g, "$1");
}

/**
 * A number in a term is a whole number: `layers.1` is not `layers.17`, nor `64×3` `64×32`.
 * `*` is any part of a name.
 */
function pattern(term) {
  const literal = term.replace(/[\\^$.+?()[\]{}|]/g, "\\$&").replace(/\*+/g, "\\S*");
  return new RegExp(
    `${/^\d/.test(term) ? "(?<!\\d)" : ""}${literal}${/\d$/.test(term) ? "(?!\\d)" : ""}`,
  );
}

/** Finds modules and nodes by any words of their names, ops, shapes and places. */
export class Finder {
  #last = {};

  constructor(graph, root) {
    this.graph = graph;
    const { facts, modules } = graph.data;
    this.texts = facts.map(({ title, rows = [] }) =>
      normalised(
        [title, ...rows.filter(([, , isSearched]) => isSearched).map(([, text]) => text)].join(
          "\n",
        ),
      ),
    );
    this.modules = modules.map(({ name, kind }) => ({ module: name, title: name, kind }));
    this.titles = new Array(graph.size);
    this.results = new Array(graph.size);
    this.instanceNames = new Array(graph.size);
    this.#indexBoxes(root.body, 0, "");
  }

  /** Note what each op's box is called, the result of its layer, and the instance that it is in. */
  #indexBoxes(body, start, instance) {
    for (const { title, nodes, offset, bodies } of body.boxes) {
      if (nodes?.[0] >= 0) {
        this.titles[start + nodes[0]] = title;
        for (const op of nodes.filter((code) => code >= 0)) {
          this.results[start + op] = start + nodes[0];
          this.instanceNames[start + op] = instance;
        }
      }
      let at = start + offset;
      for (const inner of (bodies ?? []).map((number) => this.graph.data.bodies[number])) {
        this.#indexBoxes(inner, at, inner.module ?? instance);
        at += inner.size;
      }
    }
  }

  titleOf(node) {
    return this.titles[node] ?? this.graph.fact(node).title;
  }

  /** Hits are `{module}` or `{node}`. Those whose very name is the query come first. */
  find(query) {
    if (this.#last.query !== query)
      this.#last = { query, hits: query.trim() ? this.#hits(query) : [] };
    return this.#last.hits;
  }

  #hits(query) {
    const wanted = normalised(query.trim());
    // `top` writes rows such as `Mul in layers.*.mlp at model.py:47 ×4`.
    const terms = wanted.split(/\s+/).filter((term, at) => !at || !/^(in|at|×[\d,]+)$/.test(term));
    const whole = terms.map(pattern).map((each) => (text) => each.test(text));
    const partial = terms.map((term) => (text) => text.includes(term));
    let hits = this.#matching(whole, wanted);
    // While a number is still being typed, its start has to do.
    if (!hits.length) hits = this.#matching(partial, wanted);
    return [true, false].flatMap((rank) => hits.filter(({ isExact }) => isExact === rank));
  }

  contextOf({ node, kind }) {
    if (node === undefined) return joined("module", kind);
    const context = this.graph.context(node);
    const instance = this.instanceNames[node] ?? "";
    return joined(context, !context.includes(instance) && `in ${instance}`);
  }

  #matching(tests, wanted) {
    const hits = this.modules
      .filter(({ module, kind }) => tests.every((test) => test(normalised(joined(module, kind)))))
      .map((hit) => ({ ...hit, isExact: normalised(hit.module) === wanted }));
    // The steps of a loop repeat the same few nodes, so the last match of each fact is kept.
    const matches = [];
    for (const [node, fact] of this.graph.data.factOf.entries()) {
      const [title, instance] = [this.titleOf(node), this.instanceNames[node] ?? ""];
      if (matches[fact]?.title !== title || matches[fact].instance !== instance) {
        const own = `${this.texts[fact]}\n${title.toLowerCase()}`;
        const isHit =
          tests.some((test) => test(own)) &&
          tests.every((test) => test(own) || test(instance.toLowerCase()));
        const isExact = isHit && [normalised(title), this.graph.fact(node).shape].includes(wanted);
        matches[fact] = { title, instance, isHit, isExact };
      }
      if (matches[fact].isHit) hits.push({ node, title, isExact: matches[fact].isExact });
    }
    // A layer that matches stands for the ops inside it.
    const found = new Set(hits.map(({ node }) => node));
    const isInside = (node) => this.results[node] !== node && found.has(this.results[node] ?? -1);
    return hits.filter(({ node }) => !isInside(node));
  }
}
