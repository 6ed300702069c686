"""Language models, with faults in their targets and without."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.watch.runs import expect, train

WORDS, LENGTH = 150, 10
CASES = []


class Decoder(nn.Module):
    """`mask` is the first diagonal that the second layer hides. The first layer is causal."""

    def __init__(self, mask=1, wrap=lambda layer, *inputs: layer(*inputs), hidden=-math.inf):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)
        self.first, self.second = (
            nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True) for _ in range(2)
        )
        self.mask, self.wrap, self.hidden = mask, wrap, hidden

    def forward(self, ids):
        square = torch.ones(ids.shape[1], ids.shape[1])
        h = self.first(self.embed(ids), (square * -math.inf).triu(1))
        return self.head(self.wrap(self.second, h, (square * self.hidden).triu(self.mask)))


class Recurrent(nn.Module):
    """It takes positions before samples."""

    def __init__(self, ways=1):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 8), nn.Linear(8 * ways, WORDS)
        self.rnn = nn.LSTM(8, 8, bidirectional=ways == 2)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids.T))[0])


def text(padded=False):
    ids = torch.randint(1, WORDS, (4, LENGTH))
    return ids * (torch.arange(LENGTH) < torch.tensor([[4], [5], [10], [7]])) if padded else ids


def entropy(scores, targets, **options):
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten(), **options)


def next_token(model, ids, **options):
    return entropy(model(ids[:, :-1]), ids[:, 1:], **options)


def case(name, make, loss, rule=None, *words):
    @expect(rule, *words)
    def run():
        model = make()
        train(model, lambda step: loss(model, text(padded="padd" in name)), 4)

    run.__name__ = name
    CASES.append((run, rule, words))


def frozen_embedding(**options):
    model = Decoder(**options)
    model.embed.requires_grad_(False)
    return model


def masked_words(model, ids):
    is_hidden = torch.arange(LENGTH) % 3 == 0
    return entropy(model(ids * ~is_hidden), ids)


def weighed_afterwards(model, ids):
    losses = next_token(model, ids, reduction="none")
    return (losses * (ids[:, 1:].flatten() != 0)).mean()


def after_a_prefix(model, ids):
    """The second layer sees one token ahead, which is right only where nothing is predicted."""
    model.wrap = lambda layer, h, mask: layer(h, mask.index_fill(1, torch.arange(4), 0))
    return entropy(model(ids[:, :-1]), ids[:, 1:].index_fill(1, torch.arange(3), -100))


def several_tokens_ahead(model, ids):
    scores = model(ids)
    return sum(entropy(scores[:, :-ahead], ids[:, ahead:]) for ahead in (2, 3))


def copy_task(model, ids):
    """The encoder rightly reads the very text that the decoder is to write."""
    summary = model["encoder"](ids[:, :-1]).mean(1, keepdim=True)
    return entropy(model["decoder"](ids[:, :-1]) + summary, ids[:, 1:])


def time_major(model, ids):
    return entropy(model(ids[:, :-1]), ids[:, 1:].T)


case("causal", Decoder, next_token)
case("mask_off_by_one", lambda: Decoder(2), next_token, "target-leak", "second.self_attn")
case(
    "not_shifted",
    Decoder,
    lambda model, ids: entropy(model(ids), ids),
    "label-shift",
    "not shifted",
)
case(
    "not_shifted_beside_another_call",
    Decoder,
    lambda model, ids: model(ids).square().mean() + entropy(model(ids), ids),
    "label-shift",
    "not shifted",
)
case("no_mask", lambda: Decoder(LENGTH), next_token, "target-leak", "second.self_attn")
case("mask_of_0_and_1", lambda: Decoder(hidden=-1), next_token, "target-leak", "0 and 1")
case("leak_behind_a_frozen_embedding", lambda: frozen_embedding(mask=2), next_token, "target-leak")
case("frozen_embedding", frozen_embedding, next_token)
case("recurrent", Recurrent, time_major)
case("bidirectional", lambda: Recurrent(2), time_major, "target-leak", "rnn")
case(
    "classes_on_axis_1",
    lambda: Decoder(2),
    lambda model, ids: F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]),
    "target-leak",
)
case(
    "shifted_twice",
    Decoder,
    lambda model, ids: entropy(model(ids[:, :-1])[:, :-1], ids[:, 2:]),
    "label-shift",
    "2 places",
)
case(
    "first_prediction_left_out",
    Decoder,
    lambda model, ids: entropy(model(ids)[:, 1:-1], ids[:, 2:]),
)
case("padding_counts", Decoder, next_token, "padding-in-loss", "ignore_index")
case("padding_ignored", Decoder, lambda model, ids: next_token(model, ids, ignore_index=0))
case(
    "padding_weighs_0",
    Decoder,
    lambda model, ids: next_token(model, ids, weight=torch.arange(WORDS).float()),
)
case("padding_weighed_afterwards", Decoder, weighed_afterwards)
case("masked_words", lambda: Decoder(LENGTH), masked_words)
case("autoencoder", lambda: Decoder(LENGTH), lambda model, ids: entropy(model(ids), ids))
case("prefix", Decoder, after_a_prefix)
case("several_tokens_ahead", Decoder, several_tokens_ahead)
case(
    "copy_task",
    lambda: nn.ModuleDict({"encoder": Decoder(LENGTH), "decoder": Decoder()}),
    copy_task,
)
