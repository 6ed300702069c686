"""Where the wiring allows several accounts, each weight of the matching decides one of them."""

import pytest

import dotgrad
from dotgrad.model.graph import Graph
from dotgrad.model.node import Node

WEIGHTED = {"Conv": "Convolution", "Norm": "NativeBatchNorm"}


def chain(text):
    """Words are `op:module:size`. The size is a weight's, or else the op's `alpha`."""
    graph, last = Graph(), ()
    for word in text.split():
        op, module, size = [*word.split(":"), "", ""][:3]
        node = Node("op", f"{WEIGHTED.get(op, op)}Backward0")
        if op in WEIGHTED:
            last += (len(graph.nodes),)
            name = f"{module}.weight" if module else None
            graph.nodes.append(Node("leaf", name=name, shape=(int(size or 8),)))
            graph.inputs.append(())
        else:
            node = node._replace(module=module or None, attrs=(("alpha", size),) if size else ())
        graph.nodes.append(node)
        graph.inputs.append(last)
        last = (len(graph.nodes) - 1,)
    graph.outputs += last
    return graph


CASES = {
    "a norm stays with its convolution": (
        "Elu Conv Norm",
        "Elu Conv Conv Norm",
        "Conv added before Conv #2 (1 op)",
    ),
    "new ops end where a module does": (
        "Relu:a.r0:8 Relu:a.r1:4 Relu:b.r2:4 Elu:a.e3:8 Conv:a.c4",
        "Relu:a.r0:8 Relu:a.r1:4 Relu:b.r2:4 Relu:a.r3:8 Elu:a.e4:8 Conv:a.c5",
        "ReLU added at a.r3 (1 op)",
    ),
    "shapes": (
        "Elu::8 Norm::4 Norm::8 Elu::4 Conv::4",
        "Elu::8 Norm::4 Norm::8 Elu::4 Norm::8 Norm::4 Elu::8 Conv::4",
        "BatchNorm ×2 and ELU added before Conv (3 ops)",
    ),
    "attributes": (
        "Elu::4 Conv Relu::4 Relu::4",
        "Elu::4 Conv Relu::4 Conv Relu::8 Relu::4",
        "Conv and ReLU added after Conv #1 (2 ops)",
    ),
    "names but for their numbers": (
        "Conv:b.c0 Conv:a.c1:4 Conv:a.c2",
        "Conv:b.c0 Conv:a.c1:4 Conv:b.c2:4 Conv:b.c3:4 Conv:a.c4 Conv:a.c5",
        "Conv ×3 added at b.c2–3 and a.c4 (3 ops)",
    ),
    "names but for their indices": (
        "Norm:f.0 Elu:f.1:8 Relu:f.2:8 Conv:f.3 Conv:f.4 Elu:f.5:8",
        "Norm:f.0 Norm:f.1 Elu:f.2:8 Relu:f.3:8 Conv:f.4 Conv:f.5 Elu:f.6:8",
        "BatchNorm added at f.1 (1 op)",
    ),
    "different ops are no pair for nothing": (
        "Conv:a.c0:4 Conv:a.c1:4 Norm:a.n2:4",
        "Norm:a.n0:4 Conv:a.c1:4 Conv:a.c2:4 Norm:a.n3:4",
        "BatchNorm added at a.n0, and 2 ops rewired (1 op)",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_tie_is_broken_by(case):
    before, after, text = CASES[case]
    assert dotgrad.diff(chain(before), chain(after)).changes[0].text == text


def test_an_account_that_keeps_the_shapes_is_preferred():
    kept = "Norm:a.n{} Conv:a.c{}:4 Relu:a.r{}:8 Elu:b.e{}:4"
    before = chain(kept.format(0, 1, 2, 3))
    after = chain("Norm:a.n0:4 Conv:b.c1:4 Relu:b.r2:4 " + kept.format(3, 4, 5, 6))
    assert "shape" not in [change.kind for change in dotgrad.diff(before, after).changes]
