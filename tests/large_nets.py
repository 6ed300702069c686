"""Generated graphs of any size, for the tests and the benchmarks."""

import random

from tests.nets import Net, torchviz_dot


def gru(nodes, edited=False):
    """An unrolled GRU cell, 16 ops a step. `edited` changes one activation in the middle."""
    net = Net()
    names = ("bias_ih", "weight_ih", "bias_hh", "weight_hh")
    b_in, w_in, b_hidden, w_hidden = (
        net.leaf(f"cell.{name}", *((96,) if "bias" in name else (96, 32))) for name in names
    )
    steps, h = nodes // 16, None
    for step in range(steps):
        gi = net.op("UnsafeSplit", net.op("Addmm", b_in, net.op("T", w_in)))
        gh = net.op("UnsafeSplit", net.op("Addmm", b_hidden, h, net.op("T", w_hidden)))
        reset = net.op("Sigmoid", net.op("Add", gh, gi))
        update = net.op("Sigmoid", net.op("Add", gh, gi))
        squash = "Relu" if edited and step == steps // 2 else "Tanh"
        new = net.op(squash, net.op("Add", gi, net.op("Mul", gh, reset)))
        h = net.op("Add", net.op("Mul", net.op("Sub", h, new), update), new)
    return net.finish(h)


def decoder(layers):
    """A decoder with RMS norms, rotary attention and a gated MLP: 68 ops a layer."""
    net = Net()

    def chain(x, *ops):
        for op in ops:
            x = net.op(op, x)
        return x

    def norm(x, name):
        scaled = net.op("Mul", x, chain(x, "Pow", "MeanBackward1", "Add", "Rsqrt"))
        return net.op("Mul", net.leaf(f"{name}.weight", 64), scaled)

    def linear(x, name):
        weight = net.op("T", net.leaf(f"{name}.weight", 64, 64))
        return net.op("UnsafeView", net.op("Mm", net.op("View", x), weight))

    def rotate(x):
        swapped = net.op("Cat", chain(x, "Slice", "Neg"), net.op("Slice", x))
        return net.op("Add", net.op("Mul", x), net.op("Mul", swapped))

    x = net.op("Embedding", net.leaf("model.embed.weight", 1000, 64))
    for index in range(layers):
        at = f"model.layers.{index}"
        y = norm(x, f"{at}.input_norm")
        q, k, v = (chain(linear(y, f"{at}.attn.{p}_proj"), "View", "Transpose") for p in "qkv")
        y = net.op("ScaledDotProductFlashAttentionForCpu", rotate(q), rotate(k), v)
        x = net.op("Add", x, linear(chain(y, "Transpose", "View", "Clone"), f"{at}.attn.o_proj"))
        y = norm(x, f"{at}.post_norm")
        gate = net.op("Silu", linear(y, f"{at}.mlp.gate_proj"))
        y = net.op("Mul", gate, linear(y, f"{at}.mlp.up_proj"))
        x = net.op("Add", x, linear(y, f"{at}.mlp.down_proj"))
    return net.finish(linear(norm(x, "model.norm"), "head"))


def bottleneck_cnn(depths=(3, 4, 6, 3)):
    """With the default depths, the graph of a 50-layer residual network."""
    net = Net()

    def conv(x, name):
        return net.norm(net.conv(x, f"{name}.conv"), f"{name}.bn")

    x = net.op("MaxPool2DWithIndices", net.op("Relu", conv(None, "stem")))
    for stage, depth in enumerate(depths, 1):
        for index in range(depth):
            at = f"layer{stage}.{index}"
            y = net.op("Relu", conv(net.op("Relu", conv(x, f"{at}.a")), f"{at}.b"))
            shortcut = x if index else conv(x, f"{at}.down")
            x = net.op("Relu", net.op("Add", conv(y, f"{at}.c"), shortcut))
    return net.finish(net.linear(net.op("View", net.op("MeanBackward1", x)), "fc"))


def irregular(nodes):
    """Random ops with random short skips, so that next to nothing repeats."""
    net, rng = Net(), random.Random(0)
    values = [net.leaf("w", 8)]
    for _ in range(nodes):
        skip = rng.choice(values[-12:]) if rng.random() < 0.3 else None
        values.append(net.op(f"Op{rng.randrange(200)}x", values[-1], skip))
    return net.finish(values[-1])


def one_value_feeds_all(nodes):
    net = Net()
    common, x = net.op("Tanh", net.leaf("context", 8)), net.leaf("start", 8)
    for _ in range(nodes // 3):
        x = net.op("Relu", net.op("Add", net.op("Sin", x), common))
    return net.finish(x)


def parallel_branches(nodes):
    net = Net()
    x = net.op("Relu", net.leaf("w", 8))
    return net.finish(net.op("Stack", *[net.op("Select", x) for _ in range(nodes)]))


def dense_fan_in(nodes):
    """Stages of up to 24 layers, in which each layer reads all the earlier ones."""
    net, rng = Net(), random.Random(0)
    x = net.leaf("w", 8)
    while len(net.builder.graph.nodes) < nodes:
        features = [net.op("AvgPool2D", x)]
        for _ in range(rng.randrange(6, 25)):
            features.append(net.op("Gelu", net.op("Relu", net.op("Cat", *features))))
        x = net.op("Cat", *features)
    return net.finish(x)


def saved(graph, path, seed=0):
    path.write_text(torchviz_dot(graph, seed), encoding="utf-8")
    return path
