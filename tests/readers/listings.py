"""Networks of known wiring, and the listings that Graphviz paints for them."""

import html
import re

from tests.nets import Net, torchviz_dot
from tests.support import graphviz

_OLD_NAMES = {
    "ConvolutionBackward0": "ThnnConv2DBackward",
    "NativeBatchNormBackward0": "ThnnBatchNormBackward",
    "ReluBackward0": "ThresholdBackward1",
    "AddBackward0": "ThAddBackward",
    "AddmmBackward0": "ThAddmmBackward",
}


def painted(dot, layout="osage"):
    """Graphviz's SVG. Every layout paints in the same order, and osage is quick on any size."""
    return graphviz(dot, f"-K{layout}", "-Tsvg")


def text_of(svg):
    return "\n".join(html.unescape(text) for text in re.findall(r"<text[^>]*>([^<]*)</text>", svg))


def listing_of(dot):
    return text_of(painted(dot))


def old_dot(graph):
    """`graph` as torchviz 0.0.1 printed it: no AccumulateGrad, and a green op for the output."""
    (root,) = graph.inputs[graph.outputs[0]]
    lines, seen, stack = ["digraph {"], set(), [(root, None)]
    while stack:
        index, consumer = stack.pop()
        if consumer is not None:
            lines.append(f"{index} -> {consumer}")
        if index in seen:
            continue
        seen.add(index)
        node = graph.nodes[index]
        if node.op:
            green = " fillcolor=darkolivegreen1" * (index == root)
            lines.append(f"{index} [label={_OLD_NAMES.get(node.op, node.op)}{green}]")
        else:
            size = ", ".join(map(str, node.shape))
            lines.append(f'{index} [label="{node.name or ""}\\n ({size})" fillcolor=lightblue]')
        stack += [(source, index) for source in reversed(graph.inputs[index])]
    return "\n".join([*lines, "}"])


DIALECTS = {"modern": torchviz_dot, "old": old_dot}


class Cnn(Net):
    """Layers with true shapes. A value is a (node, channels) pair."""

    def __init__(self, named=True, bias=False):
        super().__init__(named)
        self.bias = bias

    def convolve(self, x, name, width, kernel=3, groups=1):
        weight = self.leaf(f"{name}.weight", width, x[1] // groups, kernel, kernel)
        bias = self.leaf(f"{name}.bias", width) if self.bias else None
        return self.op("Convolution", x[0], weight, bias), width

    def normalise(self, x, name):
        return self.norm(x[0], name, x[1]), x[1]

    def apply(self, op, x, *others):
        return self.op(op, x[0], *[other[0] for other in others]), x[1]

    def unit(self, x, name, width, kernel=3, groups=1, activation="Relu"):
        x = self.normalise(self.convolve(x, f"{name}.conv", width, kernel, groups), f"{name}.bn")
        return self.apply(activation, x) if activation else x

    def preactivate(self, x, name):
        return self.apply("Relu", self.normalise(x, name))

    def concat(self, *parts):
        return self.op("Cat", *[part[0] for part in parts]), sum(part[1] for part in parts)

    def stem(self):
        return self.apply("MaxPool2DWithIndices", self.unit((None, 3), "stem", 16, 7))

    def classify(self, x):
        weight = self.op("T", self.leaf("fc.weight", 10, x[1]))
        features = self.op("View", self.op("MeanBackward1", x[0]))
        return self.finish(self.op("Addmm", self.leaf("fc.bias", 10), features, weight))


def _basic(net, x, name, width):
    return net.unit(net.unit(x, f"{name}.a", width), f"{name}.b", width, activation=None)


def _bottleneck(net, x, name, width):
    y = net.unit(net.unit(x, f"{name}.a", width // 4, 1), f"{name}.b", width // 4)
    return net.unit(y, f"{name}.c", width, 1, activation=None)


def _inverted(net, x, name, width):
    wide = 3 * x[1]
    y = net.unit(x, f"{name}.expand", wide, 1, activation="Hardtanh")
    y = net.unit(y, f"{name}.depthwise", wide, groups=wide, activation="Hardtanh")
    return net.unit(y, f"{name}.project", width, 1, activation=None)


def _excited(net, x, name, width):
    y = _basic(net, x, name, width)
    gate = net.apply("Relu", net.convolve(net.apply("MeanBackward1", y), f"{name}.se.a", 4, 1))
    return net.apply("Mul", net.apply("Sigmoid", net.convolve(gate, f"{name}.se.b", width, 1)), y)


def _preactivated(net, x, name, width):
    y = net.preactivate(net.convolve(x, f"{name}.conv1", width), f"{name}.bn2")
    return net.convolve(y, f"{name}.conv2", width)


BLOCKS = {
    "basic": _basic,
    "bottleneck": _bottleneck,
    "inverted": _inverted,
    "excited": _excited,
    "preactivated": _preactivated,
}


def residual(block, depths=(2, 3, 2), *, skip_first=False, **options):
    """`skip_first` writes `x + f(x)`, which paints quite unlike `f(x) + x`."""
    net = Cnn(**options)
    x = net.stem()
    for stage, depth in enumerate(depths):
        for index in range(depth):
            name, width = f"layer{stage}.{index}", 16 << stage
            entry = net.preactivate(x, f"{name}.bn1") if block == "preactivated" else x
            y = BLOCKS[block](net, entry, name, width)
            if width != x[1] and block == "inverted":
                x = y
                continue
            if width != x[1] and block == "preactivated":
                x = net.convolve(entry, f"{name}.down", width, 1)
            elif width != x[1]:
                x = net.unit(x, f"{name}.down", width, 1, activation=None)
            x = net.apply("Add", x, y) if skip_first else net.apply("Add", y, x)
            if block not in ("inverted", "preactivated"):
                x = net.apply("Relu", x)
    return net.classify(x)


def plain(depth=6, **options):
    net = Cnn(**options)
    x = net.stem()
    for index in range(depth):
        x = net.unit(x, f"features.{index}", 16 << index // 2)
    return net.classify(x)


def dense(depths=(4, 6, 4), **options):
    net = Cnn(**options)
    x = net.stem()
    for stage, depth in enumerate(depths):
        features = [x]
        for index in range(depth):
            at = f"block{stage}.layer{index}"
            y = net.preactivate(net.concat(*features), f"{at}.norm1")
            y = net.preactivate(net.convolve(y, f"{at}.conv1", 32, 1), f"{at}.norm2")
            features.append(net.convolve(y, f"{at}.conv2", 8))
        x = net.preactivate(net.concat(*features), f"transition{stage}.norm")
        x = net.apply("AvgPool2D", net.convolve(x, f"transition{stage}.conv", x[1] // 2, 1))
    return net.classify(x)


def u_shaped(depth=3, *, skip_first=False, **options):
    net = Cnn(**options)

    def double(x, name, width):
        return net.unit(net.unit(x, f"{name}.a", width), f"{name}.b", width)

    x, skips = (None, 3), []
    for level in range(depth):
        skips.append(double(x, f"down.{level}", 8 << level))
        x = net.apply("MaxPool2DWithIndices", skips[-1])
    x = double(x, "bottom", 8 << depth)
    for level, skip in enumerate(reversed(skips)):
        x = net.apply("UpsampleBilinear2D", x)
        x = double(
            net.concat(skip, x) if skip_first else net.concat(x, skip), f"up.{level}", skip[1]
        )
    return net.finish(net.convolve(x, "head", 1, 1)[0])
