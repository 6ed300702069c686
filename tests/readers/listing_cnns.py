"""Small convolutional networks in torch, each with one habit that real models have.

`MODELS` maps a name to a function that gives the model and its input.
"""

import torch
import torchviz
from torch import nn
from torch.nn import Sequential, functional


class Wired(nn.Module):
    """Named parts, and a function of the module and its input that wires them."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.wiring(self, x)


def conv(takes=8, gives=8, kernel=3, bias=True, **options):
    return nn.Conv2d(takes, gives, kernel, padding=kernel // 2, bias=bias, **options)


def unit(takes=8, gives=8, kernel=3, **options):
    return [conv(takes, gives, kernel, False, **options), nn.BatchNorm2d(gives)]


def skip_last(*layers):
    return Wired(lambda m, x: m.body(x) + x, body=Sequential(*layers))


def skip_first(*layers):
    return Wired(lambda m, x: x + m.body(x), body=Sequential(*layers))


def activated(*layers, shortcut=(), act=None):
    return Wired(
        lambda m, x: m.act(m.body(x) + m.shortcut(x)),
        body=Sequential(*layers),
        shortcut=Sequential(*shortcut),
        act=act or nn.ReLU(),
    )


def times(count, block):
    return [block() for _ in range(count)]


def network(stem, blocks, head):
    parts = {"stem": Sequential(*stem), "blocks": Sequential(*blocks), "head": Sequential(*head)}
    return Wired(lambda m, x: m.head(m.blocks(m.stem(x))), **parts)


def classifier(width=8, pool=nn.AdaptiveAvgPool2d):
    return [pool(1), nn.Flatten(), nn.Linear(width, 5)]


def image(channels=3, rank=2):
    return torch.zeros(2, channels, *[16] * rank)


def generator():
    def padded():
        return [nn.ReflectionPad2d(1), nn.Conv2d(16, 16, 3), nn.InstanceNorm2d(16)]

    down = [
        conv(3, 8, 7),
        nn.InstanceNorm2d(8),
        nn.ReLU(),
        conv(8, 16, stride=2),
        nn.InstanceNorm2d(16),
        nn.ReLU(),
    ]
    up = [
        nn.ConvTranspose2d(16, 8, 4, 2, 1),
        nn.InstanceNorm2d(8),
        nn.ReLU(),
        conv(8, 3),
        nn.Tanh(),
    ]
    return network(down, times(3, lambda: skip_first(*padded(), nn.ReLU(), *padded())), up), image()


def discriminator():
    layers = [conv(3, 8), nn.LeakyReLU()]
    for width in (8, 16, 32):
        layers += [conv(width, 2 * width, stride=2), nn.InstanceNorm2d(2 * width), nn.LeakyReLU()]
    return Sequential(*layers, conv(64, 1)), image()


def transposed():
    layers = []
    for takes, gives in ((12, 32), (32, 16), (16, 8)):
        layers += [
            nn.ConvTranspose2d(takes, gives, 2, bias=False),
            nn.BatchNorm2d(gives),
            nn.ReLU(),
        ]
    return Sequential(*layers, nn.ConvTranspose2d(8, 3, 2, bias=False), nn.Tanh()), image(12)


def wide():
    def wiring(m, x):
        entry = m.bn1(x).relu()
        y = m.conv2(functional.dropout(m.bn2(m.conv1(entry)).relu(), 0.3))
        return (x if m.shortcut is None else m.shortcut(entry)) + y

    def block(takes, gives):
        shortcut = conv(takes, gives, 1, False) if takes != gives else None
        norms = {"bn1": nn.BatchNorm2d(takes), "bn2": nn.BatchNorm2d(gives)}
        convs = {"conv1": conv(takes, gives, 3, False), "conv2": conv(gives, gives, 3, False)}
        return Wired(wiring, shortcut=shortcut, **norms, **convs)

    blocks = [block(8, 16), block(16, 16), block(16, 32), block(32, 32)]
    return network(
        [conv(3, 8, 3, False)], blocks, [nn.BatchNorm2d(32), nn.ReLU(), *classifier(32)]
    ), image()


def preactivated():
    def half():
        return [nn.GroupNorm(2, 8), nn.SiLU(), conv()]

    blocks = times(3, lambda: skip_last(*half(), nn.Dropout(), *half()))
    return network([conv(3)], blocks, half()), image()


def group_norm():
    def block(takes, gives):
        shortcut = [conv(takes, gives, 1), nn.GroupNorm(2, gives)] if takes != gives else []
        body = [conv(takes, gives), nn.GroupNorm(2, gives), nn.GELU(), conv(gives, gives)]
        return activated(*body, nn.GroupNorm(2, gives), shortcut=shortcut, act=nn.GELU())

    blocks = [block(8, 8), block(8, 16), block(16, 16)]
    return network([conv(3), nn.GroupNorm(2, 8), nn.GELU()], blocks, classifier(16)), image()


def prelu():
    blocks = times(3, lambda: activated(*unit(), nn.PReLU(8), *unit(), act=nn.PReLU(8)))
    return network([*unit(3), nn.PReLU()], blocks, classifier()), image()


def leaky():
    def stage(width):
        def block():
            narrow = [*unit(width, width // 2, 1), nn.LeakyReLU()]
            return skip_first(*narrow, *unit(width // 2, width), nn.LeakyReLU())

        return [*unit(width // 2, width, stride=2), nn.LeakyReLU(), *times(2, block)]

    return network([*unit(3), nn.LeakyReLU()], stage(16) + stage(32), classifier(32)), image()


def _excitation():
    return Wired(
        lambda m, x: x * m.fc(x.mean((2, 3))).view(2, 8, 1, 1).expand_as(x),
        fc=Sequential(nn.Linear(8, 2, False), nn.ReLU(), nn.Linear(2, 8, False), nn.Sigmoid()),
    )


def excited():
    blocks = times(3, lambda: activated(*unit(), nn.ReLU(), *unit(), _excitation()))
    return network([*unit(3), nn.ReLU()], blocks, classifier()), image()


def cbam():
    def wiring(m, x):
        pools = functional.adaptive_avg_pool2d(x, 1), functional.adaptive_max_pool2d(x, 1)
        x = x * (m.mlp(pools[0]) + m.mlp(pools[1])).sigmoid()
        return x * m.spatial(torch.cat([x.mean(1, True), x.max(1, True)[0]], 1)).sigmoid()

    def block():
        mlp = Sequential(conv(8, 2, 1, False), nn.ReLU(), conv(2, 8, 1, False))
        gate = Wired(wiring, mlp=mlp, spatial=conv(2, 1, 7, False))
        return activated(*unit(), nn.ReLU(), *unit(), gate)

    return network([*unit(3), nn.ReLU()], times(2, block), classifier()), image()


def super_resolution():
    def block():
        return Wired(lambda m, x: m.body(x) * 0.1 + x, body=Sequential(conv(), nn.ReLU(), conv()))

    body = skip_last(*times(3, block), conv())
    return network([conv(3)], [body], [conv(8, 32), nn.PixelShuffle(2), conv(8, 3)]), image()


def global_skip_first():
    body = skip_first(*times(3, lambda: skip_first(*unit(), nn.PReLU(), *unit())), *unit())
    head = [conv(8, 32), nn.PixelShuffle(2), nn.PReLU(), conv(8, 3, 9)]
    return network([conv(3, 8, 9), nn.PReLU()], [body], head), image()


def layer_scale():
    def wiring(m, x):
        return x + (m.gamma * m.mlp(m.depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)

    def block():
        mlp = Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
        return Wired(wiring, depthwise=conv(groups=8), mlp=mlp, gamma=nn.Parameter(torch.ones(8)))

    return network([conv(3)], times(3, block), classifier()), image()


def padded_shortcut():
    def block(takes, gives):
        pad = Wired(lambda _, x: functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, gives - takes)))
        body = [*unit(takes, gives, stride=gives // takes), nn.ReLU(), *unit(gives, gives)]
        return activated(*body, shortcut=[pad] if takes != gives else [])

    blocks = [block(8, 8), block(8, 16), block(16, 16), block(16, 32)]
    return network([*unit(3), nn.ReLU()], blocks, classifier(32)), image()


def pooled_shortcut():
    def block(takes):
        body = [conv(takes, 2 * takes), nn.ReLU(), conv(2 * takes, 2 * takes), nn.AvgPool2d(2)]
        return activated(*body, shortcut=[nn.AvgPool2d(2), conv(takes, 2 * takes, 1)])

    return network([conv(3)], [block(8), block(16), block(32)], classifier(64)), image()


def one_dimensional():
    def half(takes, gives):
        return [nn.Conv1d(takes, gives, 7, padding=3), nn.BatchNorm1d(gives)]

    def block(takes, gives):
        body = [*half(takes, gives), nn.ReLU(), nn.Dropout(), *half(gives, gives)]
        return activated(*body, shortcut=half(takes, gives) if takes != gives else [])

    blocks = [block(8, 8), nn.MaxPool1d(2), block(8, 16), block(16, 16)]
    return network([*half(2, 8), nn.ReLU()], blocks, classifier(16, nn.AdaptiveAvgPool1d)), image(
        2, 1
    )


def three_dimensional():
    def half(takes=4):
        return [nn.Conv3d(takes, 4, 3, padding=1), nn.InstanceNorm3d(4, affine=True)]

    blocks = times(3, lambda: activated(*half(), nn.ELU(), *half(), act=nn.ELU()))
    return network([*half(1), nn.ELU()], blocks, [nn.Conv3d(4, 2, 1)]), image(1, 3)


def temporal():
    def causal(takes):
        layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(takes, 8, 3, padding=2))
        return [layer, Wired(lambda _, x: x[:, :, :-2].contiguous()), nn.ReLU(), nn.Dropout()]

    first = activated(*causal(2), *causal(8), shortcut=[nn.Conv1d(2, 8, 1)])
    blocks = times(3, lambda: activated(*causal(8), *causal(8)))
    return network([first], blocks, [Wired(lambda _, x: x[:, :, -1]), nn.Linear(8, 1)]), image(2, 1)


def without_norms():
    def stage(takes, gives):
        blocks = times(
            2, lambda: skip_last(nn.ReLU(), conv(gives, gives), nn.ReLU(), conv(gives, gives))
        )
        return [conv(takes, gives), nn.MaxPool2d(2), *blocks]

    return network(stage(3, 8), stage(8, 16), [nn.ReLU(), nn.Flatten(), nn.Linear(256, 5)]), image()


def mixer():
    def block():
        spatial = skip_last(conv(groups=8), nn.GELU(), nn.BatchNorm2d(8))
        return Sequential(spatial, conv(kernel=1), nn.GELU(), nn.BatchNorm2d(8))

    return network([conv(3), nn.GELU(), nn.BatchNorm2d(8)], times(3, block), classifier()), image()


def plain():
    features = [conv(1), nn.ReLU(), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Dropout2d()]
    features += [conv(8, 16), nn.MaxPool2d(2), nn.ReLU(), nn.BatchNorm2d(16, affine=False)]
    head = [nn.Flatten(), nn.Linear(256, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout()]
    return network(features, [], [*head, nn.Linear(32, 5), nn.LogSoftmax(1)]), image(1)


def _basic():
    blocks = times(3, lambda: activated(*unit(), nn.ReLU(), *unit()))
    return network([*unit(3), nn.ReLU()], blocks, classifier())


def with_loss():
    labels = torch.zeros(2, dtype=torch.long)
    return Wired(lambda m, x: functional.cross_entropy(m.net(x), labels), net=_basic()), image()


def input_gradient():
    denoiser = skip_last(conv(3), nn.ReLU(), *unit(), nn.ReLU(), *unit(), nn.ReLU(), conv(8, 3))
    return Sequential(denoiser, _basic()), image().requires_grad_()


def flat_names():
    def wiring(m, x):
        x = m.conv0(x).relu()
        x = (m.conv2(m.conv1(x).relu()) + x).relu()
        x = functional.max_pool2d(m.conv3(x).relu(), 2)
        x = (m.conv5(m.conv4(x).relu()) + x).relu()
        return m.fc(x.mean((2, 3)))

    widths = [(3, 8), (8, 8), (8, 8), (8, 16), (16, 16), (16, 16)]
    convs = {f"conv{index}": conv(*pair) for index, pair in enumerate(widths)}
    return Wired(wiring, fc=nn.Linear(16, 5), **convs), image()


MODELS = {
    build.__name__: build
    for build in (
        *(generator, discriminator, transposed, wide, preactivated, group_norm, prelu, leaky),
        *(excited, cbam, super_resolution, global_skip_first, layer_scale, padded_shortcut),
        *(pooled_shortcut, one_dimensional, three_dimensional, temporal, without_norms, mixer),
        *(plain, with_loss, input_gradient, flat_names),
    )
}


def exported(build):
    """torchviz's DOT."""
    model, x = build()
    return torchviz.make_dot(model(x), dict(model.named_parameters())).source
