import { joined } from "./wording.js";

/** The nodes of one graph, as dotgrad/page/nodes.py stores them. Ops come first. */
export class Graph {
  #edges;

  constructor(data) {
    this.data = data;
    this.size = data.factOf.length;
    this.inferred = new Set(data.inferred);
  }

  isOp(node) {
    return node < this.data.opCount;
  }

  fact(node) {
    return this.data.facts[this.data.factOf[node]];
  }

  inputs(node) {
    return this.data.inputs[node].map((code) => (code % 2 ? (code - 1) / 2 : node - code / 2));
  }

  consumers(node) {
    this.#edges ??= this.#edgesBySource();
    const { first, next, targets } = this.#edges;
    const found = [];
    for (let edge = first[node]; edge >= 0; edge = next[edge]) found.push(targets[edge]);
    return found;
  }

  /** Linked lists in flat arrays: an array for each node takes several times as long to make. */
  #edgesBySource() {
    const [first, next, targets] = [new Int32Array(this.size).fill(-1), [], []];
    for (let target = this.size - 1; target >= 0; target--) {
      for (const source of this.inputs(target)) {
        next.push(first[source]);
        first[source] = targets.push(target) - 1;
      }
    }
    return { first, next, targets };
  }

  savedBy(op) {
    return this.data.saves.filter((link) => link[1] === op).map((link) => link[0]);
  }

  saversOf(tensor) {
    return this.data.saves.filter((link) => link[0] === tensor).map((link) => link[1]);
  }

  gradient(node) {
    const values = this.data.grads[node]?.map((value) => (value === -1 ? Infinity : value));
    if (!values) return null;
    const [rms, norm, largest, zeros] = values;
    return { rms, norm, largest, zeros };
  }

  /** The parameters that some ops use, directly or through an op that only prepares one. */
  parametersOf(ops) {
    const found = new Set();
    for (const op of ops) {
      for (const source of this.inputs(op)) {
        const origin = this.prepared(source) ?? source;
        if (this.fact(origin).kind === "parameter") found.add(origin);
      }
    }
    return [...found];
  }

  /** The parameter behind an op such as the Transpose of a weight. */
  prepared(node) {
    if (!this.fact(node).prepares || this.data.inputs[node].length !== 1) return null;
    const [source] = this.inputs(node);
    return this.fact(source).kind === "parameter" ? source : null;
  }

  /** The nodes of a module and of the modules inside it. */
  nodesOf(module) {
    const { facts, factOf } = this.data;
    const isInside = facts.map((fact) => `${fact.module ?? ""}.`.startsWith(`${module}.`));
    return [...factOf.keys()].filter((node) => isInside[factOf[node]]);
  }

  /** A second line that tells a node from others of its title. */
  context(node) {
    const fact = this.fact(node);
    if (!this.isOp(node)) return joined(fact.kind === fact.title ? "" : fact.kind, fact.shape);
    const weight = this.prepared(node);
    if (weight !== null) return joined(`of ${this.fact(weight).title}`, this.fact(weight).shape);
    const [parameter] = this.parametersOf([node]);
    const module = fact.module ?? (parameter === undefined ? "" : this.fact(parameter).module);
    return joined(module, fact.name, fact.shape);
  }
}
