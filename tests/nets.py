"""Graphs of known structure, built without torch, and the DOT that torchviz would write."""

import io
import random

import dotgrad
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import EdgeDetail
from dotgrad.model.node import Node


class Net:
    """Builds an autograd graph layer by layer. `None` is an input that needs no gradient."""

    def __init__(self, named=True):
        self.builder = GraphBuilder()
        self.named = named

    def leaf(self, name, *shape):
        return self.builder.add(Node("leaf", name=name if self.named else None, shape=shape))

    def op(self, name, *inputs):
        op = name if "Backward" in name else f"{name}Backward0"
        return self.builder.add(Node("op", op), *[x for x in inputs if x is not None])

    def conv(self, x, name, width=8):
        return self.op("Convolution", x, self.leaf(f"{name}.weight", width, width, 3, 3))

    def norm(self, x, name, width=8, op="NativeBatchNorm"):
        return self.op(op, x, self.leaf(f"{name}.weight", width), self.leaf(f"{name}.bias", width))

    def linear(self, x, name, width=8):
        weight = self.op("T", self.leaf(f"{name}.weight", width, width))
        return self.op("Addmm", self.leaf(f"{name}.bias", width), x, weight)

    def residual(self, x, name, width=8, *, project=False, skip=True, activation="Relu"):
        """7 ops, or 9 with a projection on the shortcut."""
        y = self.op(
            activation, self.norm(self.conv(x, f"{name}.conv1", width), f"{name}.bn1", width)
        )
        y = self.norm(self.conv(y, f"{name}.conv2", width), f"{name}.bn2", width)
        if project:
            x = self.norm(self.conv(x, f"{name}.down.0", width), f"{name}.down.1", width)
        return self.op("Relu", self.op("Add", y, x) if skip else y)

    def encoder_layer(self, x, name, activation="Gelu", bias=None):
        """A pre-norm transformer layer of 18 ops. `bias` is a value that all layers share."""
        y = self.norm(x, f"{name}.attn.norm", op="NativeLayerNorm")
        q, k, v = (self.linear(y, f"{name}.attn.{part}") for part in "qkv")
        y = self.op("ScaledDotProductFlashAttentionForCpu", q, k, v, bias)
        x = self.op("Add", x, self.linear(y, f"{name}.attn.out"))
        y = self.norm(x, f"{name}.mlp.norm", op="NativeLayerNorm")
        y = self.op(activation, self.linear(y, f"{name}.mlp.up"))
        return self.op("Add", x, self.linear(y, f"{name}.mlp.down"))

    def finish(self, *results, shape=(1, 10)):
        for result in results:
            self.builder.add(Node("output", shape=shape), result)
        return self.builder.build()


def residual_cnn(depths, named=True, odd=None):
    """Stages of residual blocks. `odd` maps a block's name to options of `Net.residual`."""
    net = Net(named)
    x = net.op("MaxPool2DWithIndices", net.op("Relu", net.norm(net.conv(None, "conv1"), "bn1")))
    for stage, depth in enumerate(depths, 1):
        for index in range(depth):
            name = f"layer{stage}.{index}"
            options = (odd or {}).get(name, {})
            x = net.residual(x, name, 8 * stage, project=stage > 1 and index == 0, **options)
    return net.finish(net.linear(net.op("View", net.op("MeanBackward1", x)), "fc"))


def transformer(depth, named=True, odd=None):
    """`odd` maps a layer's index to another activation."""
    net = Net(named)
    x = net.op("Embedding", net.leaf("embed.weight", 100, 8))
    for index in range(depth):
        x = net.encoder_layer(x, f"layers.{index}", (odd or {}).get(index, "Gelu"))
    return net.finish(net.linear(net.norm(x, "norm", op="NativeLayerNorm"), "head"))


def unrolled_rnn(steps, named=True):
    """One cell with shared weights: 5 ops a step, and fewer in the first."""
    net = Net(named)
    w_in, w_hidden = net.leaf("cell.weight_ih", 8, 4), net.leaf("cell.weight_hh", 8, 8)
    bias = net.leaf("cell.bias", 8)
    h = None
    for _ in range(steps):
        y = net.op("Addmm", bias, net.op("T", w_in))
        h = net.op("Tanh", net.op("Addmm", y, h, net.op("T", w_hidden)))
    return net.finish(h)


def one_inferred_edge():
    """A chain of three ops and an output. The edge into the second op is inferred."""
    net = Net()
    graph = net.finish(net.op("Exp", net.op("Sin", net.op("Cos"))))
    graph.details[1, 0] = EdgeDetail(inferred=True)
    return graph


def torchviz_dot(graph, seed=0):
    """`graph` as torchviz 0.0.3 prints it, with ids that depend on `seed`."""
    ids = random.Random(seed).sample(range(10**14, 2 * 10**14, 16), 2 * len(graph.nodes))
    lines = ["digraph {", "\tnode [align=left fontsize=10 shape=box style=filled]"]

    def tensor(index, id_, colour):
        node = graph.nodes[index]
        size = ", ".join(map(str, node.shape))
        lines.append(f'\t{id_} [label="{node.name or ""}\n ({size})" fillcolor={colour}]')

    seen = set()
    for output in graph.outputs:
        tensor(output, ids[output], "darkolivegreen1")
        stack = [(source, None) for source in graph.inputs[output]]
        while stack:
            index, consumer = stack.pop()
            if consumer is not None:
                lines.append(f"\t{ids[index]} -> {ids[consumer]}")
            if index in seen:
                continue
            seen.add(index)
            if graph.nodes[index].kind == "leaf":
                tensor(index, ids[~index], "lightblue")
                lines.append(f"\t{ids[~index]} -> {ids[index]}")
            lines.append(f"\t{ids[index]} [label={graph.nodes[index].op or 'AccumulateGrad'}]")
            stack += [(source, index) for source in reversed(graph.inputs[index])]
        lines += [f"\t{ids[source]} -> {ids[output]}" for source in graph.inputs[output]]
    return "\n".join([*lines, "}", ""])


def parse(text, **options):
    """Read text or bytes as dotgrad reads a file, and check the result."""
    graph = dotgrad.read(io.BytesIO(text if isinstance(text, bytes) else text.encode()), **options)
    graph.validate()
    return graph


def legacy_hook_log():
    """What `register_backward_hook` prints for two Sequentials behind a saturated Softmax."""
    records = [
        (["Linear(in_features=64, out_features=5, bias=True)", "Softmax(dim=1)"], "2, 5", 1e-10),
        (["Conv2d(3, 4, kernel_size=(3, 3))", "Dropout(p=0.3)", "ReLU()"], "2, 4, 4, 4", 1e-12),
    ]
    lines = []
    for layers, shape, norm in records:
        lines += ["Sequential(", *[f"  ({at}): {each}" for at, each in enumerate(layers)], ")"]
        lines += [f"grad_{end} size: torch.Size([{shape}])" for end in ("input", "output")]
        lines.append(f"grad_input norm: {norm}")
    return "\n".join(lines)
