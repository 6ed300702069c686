"""A second set of networks like those of `listing_cnns`. docs/listings.md scores each apart."""

import torch
from torch import nn
from torch.nn import Sequential, functional

from tests.readers.listing_cnns import (
    Wired,
    activated,
    classifier,
    conv,
    image,
    network,
    skip_first,
    skip_last,
    times,
    unit,
)


def _classified(blocks, width=8, act=nn.ReLU):
    return network([*unit(3), act()], blocks, classifier(width)), image()


def grouped_bottleneck():
    def block(takes, gives):
        body = [
            *unit(takes, 16, 1),
            nn.ReLU(),
            *unit(16, 16, groups=4),
            nn.ReLU(),
            *unit(16, gives, 1),
        ]
        return activated(*body, shortcut=unit(takes, gives, 1) if takes != gives else [])

    return _classified([block(8, 32), block(32, 32), block(32, 64), block(64, 64)], 64)


def separable():
    def half(takes, gives):
        return [nn.ReLU(), conv(takes, takes, 3, False, groups=takes), *unit(takes, gives, 1)]

    down = Wired(
        lambda m, x: m.rep(x) + m.skip(x),
        rep=Sequential(*half(8, 16), *half(16, 16), nn.MaxPool2d(2)),
        skip=Sequential(*unit(8, 16, 1, stride=2)),
    )
    middle = times(3, lambda: skip_last(*half(16, 16), *half(16, 16), *half(16, 16)))
    return _classified([down, *middle], 16)


def inverted_skip_first():
    def block():
        wide = [*unit(8, 24, 1), nn.Hardswish(), *unit(24, 24, 5, groups=24), nn.Hardswish()]
        return skip_first(*wide, *unit(24, 8, 1))

    return _classified(times(5, block), act=nn.Hardswish)


def three_branches():
    def block():
        return Wired(
            lambda m, x: (m.dense(x) + m.point(x) + m.identity(x)).relu(),
            dense=Sequential(*unit()),
            point=Sequential(*unit(kernel=1)),
            identity=nn.BatchNorm2d(8),
        )

    return _classified(times(3, block))


def nested_groups():
    def attention():
        layers = [nn.AdaptiveAvgPool2d(1), conv(8, 2, 1), nn.ReLU(), conv(2, 8, 1), nn.Sigmoid()]
        return Wired(lambda m, x: x * m.gate(x), gate=Sequential(*layers))

    def group():
        return skip_last(
            *times(2, lambda: skip_last(conv(), nn.ReLU(), conv(), attention())), conv()
        )

    return network([conv(3)], [skip_last(*times(2, group), conv())], [conv(8, 3)]), image()


def channel_gate():
    def wiring(m, x):
        y = m.conv(functional.adaptive_avg_pool2d(x, 1).squeeze(-1).transpose(1, 2))
        return x * y.transpose(1, 2).unsqueeze(-1).sigmoid()

    def block():
        gate = Wired(wiring, conv=nn.Conv1d(1, 1, 3, padding=1, bias=False))
        return activated(*unit(), nn.ReLU(), *unit(), gate)

    return _classified(times(3, block))


def stochastic_depth():
    def block():
        drop = Wired(lambda _, x: x.div(0.9) * torch.ones(2, 1, 1, 1))
        return activated(*unit(), nn.SiLU(), *unit(), drop, act=nn.SiLU())

    return _classified(times(4, block), act=nn.SiLU)


def learned_scale():
    def block():
        return Wired(
            lambda m, x: x + m.alpha * m.body(x),
            body=Sequential(conv(), nn.Mish(), conv()),
            alpha=nn.Parameter(torch.zeros(1)),
        )

    return network([conv(3), nn.Mish()], times(4, block), classifier()), image()


def style_transfer():
    def half(takes=8):
        return [nn.ReplicationPad2d(1), nn.Conv2d(takes, 8, 3), nn.InstanceNorm2d(8, affine=True)]

    blocks = times(4, lambda: skip_last(*half(), nn.ReLU(), *half()))
    return network(
        [*half(3), nn.ReLU()], blocks, [nn.Upsample(scale_factor=2), *half(), nn.ReLU(), conv(8, 3)]
    ), image()


def autoencoder():
    def blocks():
        return times(
            2,
            lambda: skip_first(nn.ReLU(), conv(16, 4, 3, False), nn.ReLU(), conv(4, 16, 1, False)),
        )

    encoder = [conv(3, 8, stride=2), nn.ReLU(), conv(8, 16), *blocks(), nn.ReLU(), conv(16, 6, 1)]
    decoder = [conv(6, 16), *blocks(), nn.ReLU(), nn.ConvTranspose2d(16, 3, 2, 2)]
    net = network(encoder, [], decoder)
    return Wired(lambda m, x: functional.mse_loss(m.net(x), x), net=net), image()


def upsampling_blocks():
    def block(takes, gives):
        up = nn.Upsample(scale_factor=2)
        return Wired(
            lambda m, x: m.body(x) + m.shortcut(x),
            body=Sequential(
                nn.BatchNorm2d(takes),
                nn.ReLU(),
                up,
                *unit(takes, gives),
                nn.ReLU(),
                conv(gives, gives),
            ),
            shortcut=Sequential(up, conv(takes, gives, 1)),
        )

    stem = [nn.Linear(6, 64), nn.Unflatten(1, (16, 2, 2))]
    head = [nn.BatchNorm2d(4), nn.ReLU(), conv(4, 3), nn.Tanh()]
    return network(stem, [block(16, 8), block(8, 8), block(8, 4)], head), torch.zeros(2, 6)


def gated_dilations():
    def block():
        convs = {
            name: nn.Conv1d(8, 8, 3, padding=2, dilation=2) for name in ("filter", "gate", "out")
        }
        return Wired(lambda m, x: m.out(m.filter(x).tanh() * m.gate(x).sigmoid()) + x, **convs)

    return network([nn.Conv1d(1, 8, 1)], times(4, block), [nn.ReLU(), nn.Conv1d(8, 4, 1)]), image(
        1, 1
    )


def vocoder():
    def half():
        return [
            nn.LeakyReLU(),
            nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3, padding=1)),
        ]

    stem = [nn.Conv1d(4, 16, 3), nn.LeakyReLU(), nn.ConvTranspose1d(16, 8, 2, 2)]
    head = [nn.LeakyReLU(), nn.Conv1d(8, 1, 3), nn.Tanh()]
    return network(stem, times(3, lambda: skip_last(*half(), *half())), head), image(4, 1)


def factorised_video():
    def half(takes=8):
        spatial = nn.Conv3d(takes, 6, (1, 3, 3), padding=(0, 1, 1), bias=False)
        temporal = nn.Conv3d(6, 8, (3, 1, 1), padding=(1, 0, 0), bias=False)
        return [spatial, nn.BatchNorm3d(6), nn.ReLU(), temporal, nn.BatchNorm3d(8)]

    blocks = times(3, lambda: activated(*half(), nn.ReLU(), *half()))
    return network([*half(3), nn.ReLU()], blocks, classifier(8, nn.AdaptiveAvgPool3d)), image(3, 3)


def two_heads():
    net = Wired(
        lambda m, x: (m.policy(x), m.value(x)),
        policy=Sequential(*unit(8, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(512, 9)),
        value=Sequential(*unit(8, 1, 1), nn.ReLU(), nn.Flatten(), nn.Linear(256, 1), nn.Tanh()),
    )
    blocks = times(3, lambda: activated(*unit(), nn.ReLU(), *unit()))
    return network([*unit(3), nn.ReLU()], blocks, [net]), image()


def sparse_skips():
    def layer(takes, gives):
        return Sequential(*unit(takes, gives), nn.CELU())

    def stage(takes, gives):
        return [
            layer(takes, gives),
            nn.MaxPool2d(2),
            skip_last(layer(gives, gives), layer(gives, gives)),
        ]

    blocks = [*stage(8, 16), layer(16, 24), nn.MaxPool2d(2), *stage(24, 32)]
    return network([layer(3, 8)], blocks, classifier(32, nn.AdaptiveMaxPool2d)), image()


def local_response():
    features = [
        conv(3),
        nn.ReLU(),
        nn.LocalResponseNorm(3),
        nn.MaxPool2d(2),
        conv(8, 16),
        nn.ReLU(),
    ]
    return network(features, [], [nn.Flatten(), nn.Dropout(), nn.Linear(1024, 5)]), image()


def plain_depthwise():
    def block(takes, gives):
        pad = nn.ZeroPad2d((0, 1, 0, 1))
        return Sequential(
            pad, *unit(takes, takes, groups=takes), nn.ReLU6(), *unit(takes, gives, 1), nn.ReLU6()
        )

    return _classified([block(8, 16), block(16, 16), block(16, 32)], 32, nn.ReLU6)


def unnumbered_preactivation():
    def block():
        return Wired(
            lambda m, x: m.second(m.first(x.relu()).relu()) + x, first=conv(), second=conv()
        )

    return network([conv(3), nn.MaxPool2d(2)], times(3, block), [nn.ReLU(), *classifier()]), image()


def single_layers():
    def block():
        return Wired(
            lambda m, x: m.norm(m.conv(x).relu() + x), conv=conv(), norm=nn.GroupNorm(1, 8)
        )

    return network([conv(3)], times(4, block), classifier()), image()


MODELS = {
    build.__name__: build
    for build in (
        *(grouped_bottleneck, separable, inverted_skip_first, three_branches, nested_groups),
        *(channel_gate, stochastic_depth, learned_scale, style_transfer, autoencoder),
        *(upsampling_blocks, gated_dilations, vocoder, factorised_video, two_heads, sparse_skips),
        *(local_response, plain_depthwise, unnumbered_preactivation, single_layers),
    )
}
