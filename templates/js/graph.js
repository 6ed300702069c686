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

  /** A closed block knows only its ops, so a parameter is marked with the ops that use it. */
  withUsers(nodes) {
    const parameters = nodes.filter((node) => this.fact(node).kind === "parameter");
    const users = parameters.flatMap((node) => this.consumers(node));
    const prepared = users.filter((op) => this.prepared(op) !== null);
    return new Set([...nodes, ...users, ...prepared.flatMap((op) => this.consumers(op))]);
  }

  /** Whether a node is in a module, or in one inside it. */
  isIn(node, module) {
    return Boolean(module) && `${this.fact(node).module ?? ""}.`.startsWith(`${module}.`);
  }

  nodesOf(module) {
    return [...this.data.factOf.keys()].filter((node) => this.isIn(node, module));
  }

  /** The modules directly inside one. */
  modulesIn(module) {
    return this.data.modules.filter(
      ({ name }) => name.startsWith(`${module}.`) && !name.includes(".", module.length + 1),
    );
  }

  /** The values that some ops take from outside, and the nodes outside that read them. */
  border(ops) {
    const own = new Set(ops);
    const beyond = (next) => [...new Set(ops.flatMap(next))].filter((node) => !own.has(node));
    const isValue = (node) => this.fact(node).kind !== "parameter" && this.prepared(node) === null;
    return {
      inputs: beyond((op) => this.inputs(op)).filter(isValue),
      consumers: beyond((op) => this.consumers(op)),
    };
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
