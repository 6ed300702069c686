"""Torch functions that models use, each with some values for each of its arguments.

They all take a tensor of 3×4×6. The first value of an argument is the one that is not edited.
"""

import math
import random
from typing import NamedTuple

import numpy
import torch
from torch.nn import functional

RANK = 3
AXES, FLAGS = (2, 1), (False, True)
PLACES = {"torch": torch, "method": torch.Tensor, "functional": functional}


class Use(NamedTuple):
    """A function, where it is found, and how its arguments are given."""

    name: str
    arguments: dict
    place: str = "torch"
    positional: int = 0

    def __call__(self, x):
        given = list(self.arguments.items())
        args, kwargs = [value for _, value in given[: self.positional]], given[self.positional :]
        return getattr(PLACES[self.place], self.name)(x, *args, **dict(kwargs))


# Arguments stand in the order of the signature.
FUNCTIONS = {
    "softmax": {"dim": AXES},
    "log_softmax": {"dim": AXES},
    "cumsum": {"dim": AXES},
    "cumprod": {"dim": AXES},
    "logsumexp": {"dim": AXES, "keepdim": FLAGS},
    "sum": {"dim": AXES, "keepdim": FLAGS},
    "mean": {"dim": (2, (1, 2))},
    "amax": {"dim": AXES},
    "max": {"dim": AXES},
    "median": {"dim": AXES},
    "kthvalue": {"k": (1, 2), "dim": AXES},
    "topk": {"k": (2, 3), "dim": AXES, "largest": FLAGS},
    "sort": {"dim": AXES, "descending": FLAGS},
    "argsort": {"dim": AXES, "descending": FLAGS},
    "argmax": {"dim": AXES},
    "quantile": {"q": (0.2, 0.9), "dim": AXES},
    "std": {"dim": AXES, "unbiased": FLAGS},
    "var": {"dim": AXES, "unbiased": FLAGS},
    "norm": {"p": (1, 3), "dim": AXES},
    "renorm": {"p": (1, 2), "dim": AXES, "maxnorm": (0.1, 0.2)},
    "roll": {"shifts": (1, -1), "dims": AXES},
    "flip": {"dims": ((2,), (1,))},
    "rot90": {"k": (1, 3), "dims": ((1, 2), (2, 1))},
    "tril": {"diagonal": (0, 1)},
    "triu": {"diagonal": (0, 1)},
    "diff": {"n": (1, 2), "dim": AXES},
    "diagonal": {"offset": (1, 2), "dim1": (1, 0), "dim2": (2,)},
    "narrow": {"dim": AXES, "start": (0, 1), "length": (2, 3)},
    "select": {"dim": AXES, "index": (0, -1)},
    "transpose": {"dim0": (1, 0), "dim1": (2,)},
    "movedim": {"source": (0, 1), "destination": (2,)},
    "permute": {"dims": ((2, 0, 1), (1, 2, 0))},
    "chunk": {"chunks": (2, 3), "dim": AXES},
    "unbind": {"dim": AXES},
    "repeat_interleave": {"repeats": (2, 3), "dim": AXES},
    "clamp": {"min": (-0.1, -0.2), "max": (0.1, 0.2)},
    "add": {"other": (1, 1.5)},
    "mul": {"other": (2, -2)},
    "div": {"other": (0.3, 0.4)},
    "pow": {"exponent": (2, 3)},
    "fmod": {"other": (0.3, 0.4)},
    "gt": {"other": (0, 0.2)},
    "leaky_relu": {"negative_slope": (0.01, 0.2)},
    "elu": {"alpha": (1.0, 0.5)},
    "softplus": {"beta": (1, 2), "threshold": (20, 0.1)},
    "hardtanh": {"min_val": (-0.1, -0.2), "max_val": (0.1, 0.2)},
    "softshrink": {"lambd": (0.1, 0.2)},
    "threshold": {"threshold": (0.1, 0.2), "value": (0.0, 1.0)},
    "glu": {"dim": AXES},
    "normalize": {"p": (2, 1), "dim": AXES, "eps": (1e-12, 9.0)},
    "layer_norm": {"normalized_shape": ((6,), (4, 6)), "weight": (None,), "bias": (None,)},
    "rms_norm": {"normalized_shape": ((6,), (4, 6)), "weight": (None,), "eps": (None, 0.1)},
    "group_norm": {"num_groups": (1, 2), "weight": (None,), "bias": (None,), "eps": (1e-5, 0.1)},
    "local_response_norm": {"size": (2, 3), "alpha": (1.0, 2.0)},
    "dropout": {"p": (0.5, 0.2)},
    "pad": {"pad": ((1, 0), (0, 1)), "mode": ("constant", "reflect", "circular")},
    "interpolate": {"size": (9,), "scale_factor": (None,), "mode": ("nearest", "linear")},
    "max_pool1d": {"kernel_size": (3, 2), "stride": (1, 2), "padding": (0, 1)},
    "avg_pool1d": {"kernel_size": (3,), "stride": (1,), "padding": (1,), "ceil_mode": (False,)}
    | {"count_include_pad": FLAGS},
    "unfold": {"kernel_size": (2, 3), "dilation": (1, 2)},
}


def places(name):
    if name in ("unfold", "layer_norm", "rms_norm", "group_norm", "dropout", "threshold"):
        return ["functional"]  # Their namesakes take other arguments.
    return [place for place, owner in PLACES.items() if hasattr(owner, name)]


def usual(name):
    return Use(name, {key: values[0] for key, values in FUNCTIONS[name].items()}, places(name)[0])


def edits(name):
    use = usual(name)
    for key, values in FUNCTIONS[name].items():
        for value in values[1:]:
            yield use._replace(arguments=use.arguments | {key: value})


def respelled(use, seed):
    """Another place, other keywords, and axes counted from the end."""
    draw = random.Random(f"{use.name} {seed}")

    def other(key, value):
        if key.startswith(("dim", "source", "destination")):
            if isinstance(value, tuple):
                return [axis - RANK * draw.randrange(2) for axis in value]
            return value - RANK * draw.randrange(2)
        return float(value) if key in ("other", "exponent") else value

    arguments = {key: other(key, value) for key, value in use.arguments.items()}
    return Use(use.name, arguments, draw.choice(places(use.name)), draw.randint(0, len(arguments)))


def written(index, value):
    def write(x):
        x = x.clone()
        x[index] = value
        return x

    return write


def filled(index):
    def fill(x):
        x = x.clone()
        x[index].fill_(2)
        return x

    return fill


def band(low, high):
    offsets = torch.arange(6) - torch.arange(6)[:, None]
    return (low <= offsets) & (offsets <= high)


def masked(mask, way="fill"):
    def attend(x):
        scores = x.mT @ x
        added = torch.zeros(6, 6).masked_fill(~mask(), -math.inf)
        return (scores.masked_fill(~mask(), -9) if way == "fill" else scores + added).softmax(-1)

    return attend


def table(base, dtype=torch.float32):
    return (
        (torch.arange(4.0)[:, None] * base ** -torch.linspace(0, 1, 6, dtype=dtype)).cos().float()
    )


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bound):
        return torch.from_numpy(x.detach().numpy().clip(-bound, bound))

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


S = numpy.s_

# What no table of arguments can say. In each row, every function computes something else.
FAMILIES = {
    "index": [
        lambda x, at=at: x[at]
        for at in (S[:, 0], S[:, -1], S[:, 1:2], S[:, -2:], S[:, ::2], S[:, 1::2], S[:, [0, 1]])
    ],
    "write": [written(S[:, 0], 0), written(S[:, 1], 0), written(S[:, 0], 1), written(S[[0]], 0)],
    "fill a view": [filled(S[:, 0]), filled(S[:, 1])],
    "all but the last": [lambda x: x[:, :3], lambda x: x[:, :4]],
    "stack": [lambda x, at=at: torch.stack([x, x.sin()], at) for at in (-1, 2)],
    "scaled summand": [
        lambda x: torch.add(table(10), x, alpha=2),
        lambda x: torch.add(x, table(10), alpha=2),
    ],
    "part": [lambda x, at=at: x.chunk(3, -1)[at] for at in range(3)],
    "operands": [lambda x: x - x.sin(), lambda x: x.sin() - x],
    "side of a number": [lambda x: 2 - x, lambda x: x - 2, lambda x: 2**x, lambda x: x**2],
    "side of a table": [lambda x: table(10) - x, lambda x: x - table(10)],
    "order in a list": [
        lambda x: torch.cat([table(10), x[0]]),
        lambda x: torch.cat([x[0], table(10)]),
    ],
    "equation": [
        lambda x, e=e: torch.einsum(e, x, x.cos()) for e in ("bij,bkj->bik", "bij,bkj->bki")
    ],
    "table": [lambda x: x * table(100), lambda x: x * table(101), lambda x: x * table(100).flip(0)],
    "rows or columns": [
        lambda x: x[..., :4] * torch.arange(4.0),
        lambda x: x[..., :4] * torch.arange(4.0)[:, None],
    ],
    "mask": [masked(lambda b=b: band(*b)) for b in ((-9, 0), (0, 9), (-2, 0), (-1, 0), (-1, 1))],
    "added mask": [masked(lambda b=b: band(*b), "add") for b in ((-9, 0), (-9, 1), (-1, 0))],
    "ragged mask": [masked(lambda at=at: band(-9, 0) | (torch.arange(6) == at)) for at in (4, 5)],
    "draw": [lambda x: x + torch.rand_like(x), lambda x: x + torch.randn_like(x)],
    "hidden kernel": [lambda x, bound=bound: Clip.apply(x, bound) for bound in (0.1, 0.2)],
}

# In each row, every function computes the same.
SPELLINGS = {
    "last": [
        lambda x: x[:, -1],
        lambda x: x[:, 3],
        lambda x: x.select(1, -1),
        lambda x: x[:, -1, :],
    ],
    "half": [lambda x: x[..., :3], lambda x: x[:, :, 0:3], lambda x: x.narrow(-1, 0, 3)],
    "reshape": [
        lambda x: x.flatten(1),
        lambda x: x.reshape(3, -1),
        lambda x: x.contiguous().view(3, 24),
    ],
    "new axis": [lambda x: x[:, None], lambda x: x.unsqueeze(1), lambda x: x.view(3, 1, 4, 6)],
    "transpose": [lambda x: x.mT, lambda x: x.transpose(2, 1), lambda x: x.permute(0, 2, 1)],
    "split": [lambda x: x.chunk(2, -1), lambda x: x.split(3, 2), lambda x: x.split([3, 3], -1)],
    "scale": [
        lambda x: x * 2,
        lambda x: 2.0 * x,
        lambda x: x.clone().mul_(2),
    ],
    "stack": [lambda x, at=at: torch.stack([x, x.sin()], at) for at in (-1, 3)],
    "where": [lambda x: torch.where(x > 0, x, 0.5), lambda x: x.where(x > 0, 0.5)],
    "mean of all": [lambda x: x.mean(), lambda x: x.mean((0, 1, -1))],
    "noise": [lambda x: x + torch.rand(3, 4, 6), lambda x: x + torch.rand_like(x)],
    "sort": [lambda x: x.sort().values, lambda x: x.sort(dim=2, stable=False).values],
    "square": [lambda x: x**2, lambda x: x.square(), lambda x: torch.pow(x, 2.0)],
    "relu": [torch.relu, functional.relu, lambda x: functional.relu(x.clone(), inplace=True)],
    "bound": [lambda x: x.clamp(min=0.1), lambda x: x.clamp_min(0.1), lambda x: x.clip(0.1)],
    "equation": [
        lambda x, e=e: torch.einsum(e, x, x.cos())
        for e in ("bij,bkj->bik", "n q d, n k d -> n q k")
    ],
    "table": [
        lambda x: x * table(1e4),
        lambda x: table(1e4, torch.float64)[None].repeat(3, 1, 1) * x,
    ],
    "mask": [masked(lambda: band(-9, 0)), masked(lambda: torch.ones(6, 6).tril().bool())],
}
