"""Random architectures, and random edits whose right account is known."""

import random
from dataclasses import replace

from dotgrad.model.builder import canonical, renumbered
from dotgrad.model.node import Node
from tests.nets import Net

UNARY = ["ReluBackward0", "TanhBackward0", "SigmoidBackward0", "GeluBackward0", "NegBackward0"]


def architecture(seed, named=False):
    """Stages of residual, attention, dense, gated and plain layers, in which much repeats."""
    rng, net = random.Random(seed), Net(named)
    x = net.op("Relu", net.conv(None, "stem"))
    for stage in range(rng.randrange(1, 5)):
        kind, features = rng.choice(["residual", "attention", "dense", "gated", "plain"]), [x]
        for index in range(rng.randrange(1, 5)):
            name = f"stage{stage}.{index}"
            if kind == "residual":
                x = net.residual(x, name, project=index == 0)
            elif kind == "attention":
                x = net.encoder_layer(x, name)
            elif kind == "dense":
                features.append(net.op("Relu", net.conv(x, f"{name}.conv")))
                x = net.op("Cat", *features)
            elif kind == "gated":
                gate = net.op("Sigmoid", net.linear(x, f"{name}.gate"))
                x = net.op("Sub", x, net.op("Mul", gate, net.op("Tanh", x)))
            else:
                x = net.op("Relu", net.linear(x, f"{name}.fc"))
    return net.finish(net.linear(x, "head"))


def shuffled(graph, seed):
    order = list(range(len(graph.nodes)))
    random.Random(seed).shuffle(order)
    return renumbered(graph, order)


def edited(graph, kind, rng):
    """`graph` after one edit of the kind: insert, delete, replace or rewire. None if none fits."""
    nodes, inputs = list(graph.nodes), list(graph.inputs)
    steps = [n for n, node in enumerate(nodes) if node.kind == "op" and node.op != "TBackward0"]
    unary = [node for node in steps if nodes[node].op in UNARY]
    is_step = set(steps).__contains__
    edges = [(t, at) for t, row in enumerate(inputs) for at, s in enumerate(row) if is_step(s)]

    def point(target, at, source):
        inputs[target] = (*inputs[target][:at], source, *inputs[target][at + 1 :])

    keep = list(range(len(nodes)))
    if not unary:
        return None
    if kind == "insert":
        target, at = rng.choice(edges)
        source = inputs[target][at]
        everywhere = rng.random() < 0.5
        for user, slot in edges:
            if inputs[user][slot] == source and (everywhere or (user, slot) == (target, at)):
                point(user, slot, len(nodes))
        keep.append(len(nodes))
        nodes.append(Node("op", rng.choice(UNARY)))
        inputs.append((source,))
    elif kind == "delete":
        victim = rng.choice(unary)
        inputs = [tuple(inputs[victim][0] if s == victim else s for s in row) for row in inputs]
        keep.remove(victim)
    elif kind == "replace":
        victim = rng.choice(unary)
        nodes[victim] = Node("op", rng.choice([op for op in UNARY if op != nodes[victim].op]))
    else:
        consumers = graph.consumers()
        spare = [(t, at) for t, at in edges if len(consumers[inputs[t][at]]) > 1]
        if not spare:
            return None
        target, at = rng.choice(spare)
        others = [step for step in steps if step < target and step not in inputs[target]]
        if not others:
            return None
        point(target, at, rng.choice(others))
    return canonical(renumbered(replace(graph, nodes=nodes, inputs=inputs), keep))
