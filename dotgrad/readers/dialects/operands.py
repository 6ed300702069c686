"""Which operand is which, where a torchviz file does not say.

torchviz walks depth first from the output, and writes an op's edges in the order of its operands.
Graphviz and networkx write them by source instead. The sources still come in the order of the walk,
which orders the operands that the walk first met at their op. If it had met `q` before,
`p - q` and `q - p` are printed alike.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby

from dotgrad.base.wording import counted, listed, shape_text
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.readers.diagram import Diagram

# The order in which layers take their operands.
_ADDMM_BIAS, _DATA, _MATRIX, _VECTOR, _BIAS = range(5)
_MOST_OPS_PASSED = 8


def restore_order(graph: Graph, diagram: Diagram) -> None:
    """Reorder the inputs of `graph`, which has the diagram's numbers, and note what is unknown."""
    if not _is_reprint(graph, diagram):
        return
    unknown = [op for op in _in_doubt(graph, diagram) if not _order_by_role(graph, op)]
    graph.facts.unordered = tuple(unknown) or None
    names = [graph.nodes[op].op or "" for op in unknown]
    if labels := [ops.label(name) for name in names if not ops.is_commutative(name)]:
        graph.caveats.append(
            f"another tool reordered the edges, so the order of operands is unknown for "
            f"{counted(len(labels), 'op')} ({listed(sorted(set(labels)))}) and is not compared"
        )


def _is_reprint(graph: Graph, diagram: Diagram) -> bool:
    """Whether the file starts at an output, as torchviz does, but groups the edges by source."""
    tails, heads = diagram.tails, diagram.heads
    return (
        0 in tails[:1] + heads[:1]
        and sum(1 for _ in groupby(tails)) == len(set(tails))
        and not any(0 in sources for sources in graph.inputs)
    )


def _in_doubt(graph: Graph, diagram: Diagram) -> list[int]:
    """The ops whose operands could have been in another order, and be printed the same."""
    inputs, sources = graph.inputs, {source for each in graph.inputs for source in each}
    printed = [node for node in dict.fromkeys(diagram.tails) if node in sources]
    met_at: dict[int, int] = {}
    doubtful = set()
    for root in [node for node in range(len(inputs)) if node not in sources]:
        stack = [(source, root) for source in reversed(inputs[root])]
        while stack:
            node, consumer = stack.pop()
            if node not in met_at:
                met_at[node] = consumer
                if any(source in met_at for source in inputs[node]):
                    doubtful.add(node)
                stack += [(source, node) for source in reversed(inputs[node])]
            elif len(inputs[consumer]) > 2:
                doubtful.add(consumer)
    # Printing it a second time loses the order of the walk as well.
    suspects = doubtful if list(met_at) == printed else range(len(inputs))
    return sorted(node for node in suspects if len(set(inputs[node])) > 1)


def _order_by_role(graph: Graph, op: int) -> bool:
    """Put a layer's data before its weights, as torch has them. True if that leaves no doubt."""
    name = graph.nodes[op].op or ""
    if ops.category(name) not in ("linear", "norm"):
        return False
    places = {source: _place(graph, source, name) for source in graph.inputs[op]}
    graph.inputs[op] = tuple(sorted(graph.inputs[op], key=places.__getitem__))
    # `x @ w` is the usual product, but `w @ x` exists too.
    return len(set(places.values())) == len(places) and ops.label(name) != "MatMul"


def _place(graph: Graph, operand: int, op: str) -> int:
    """The rank of an operand among those of a layer. Addmm takes its bias first."""
    tensor = graph.nodes[_origin(graph, operand, ops.is_move)]
    if not tensor.is_parameter:
        return _DATA
    if len(tensor.shape or ()) > 1:
        return _MATRIX
    if ops.label(op) == "Linear":
        return _ADDMM_BIAS
    return _BIAS if (tensor.name or "").endswith("bias") else _VECTOR


def name_inputs(graph: Graph) -> None:
    """torchviz draws an input that needs a gradient as it does a parameter that has no name.

    Its place shows what it is: it comes before the weight of a layer, and is not a vector.
    """
    for op, sources in enumerate(graph.inputs):
        category = ops.category(graph.nodes[op].op or "") if len(sources) > 1 else None
        if category not in ("linear", "norm"):
            continue
        origins = [_origin(graph, source, _has_no_weights) for source in sources]
        first, *rest = [at for at in origins if len(graph.nodes[at].shape or (0, 0)) > 1] or [op]
        weights = [graph.nodes[at] for at in (origins[1:] if category == "norm" else rest)]
        data = graph.nodes[first]
        if data.is_parameter and not data.name and weights and weights[0].is_parameter:
            graph.nodes[first] = data._replace(name="input")
            graph.caveats.append(
                f"the unnamed {shape_text(data.shape or ())} tensor is treated as an input, "
                "because a layer takes it as its data"
            )


def _has_no_weights(op: str) -> bool:
    return ops.category(op) not in ("linear", "other")


def _origin(graph: Graph, node: int, is_passed: Callable[[str], bool]) -> int:
    """Where a value comes from, behind a few ops that have no other input."""
    for _ in range(_MOST_OPS_PASSED):
        if len(graph.inputs[node]) == 1 and is_passed(graph.nodes[node].op or ""):
            node = graph.inputs[node][0]
    return node
