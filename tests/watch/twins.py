"""Each function is a faulty run if `fault` is true, and else a healthy one that resembles it."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_

from tests.watch.runs import cross_entropy, data, mlp, train

CASES = []


def twins(rule, *words):
    def register(run):
        for fault in (True, False):
            case = partial(run, fault)
            case.__name__ = run.__name__ + "_ok" * (not fault)
            CASES.append((case, rule, words) if fault else (case, None, ()))

    return register


def losses(name, faulty, healthy, *words, rule="loss-input", make=mlp, shape=(12, 8)):
    """Twins that differ only in the function from the model's output to the loss."""

    def run(fault):
        model = make()
        train(model, lambda step: (faulty if fault else healthy)(model(torch.randn(shape))), 2)

    run.__name__ = name
    twins(rule, *words)(run)


def labels(*shape):
    return torch.randint(3, shape or (12,))


def shares():
    return torch.rand(12, 3).softmax(1)


binary = F.binary_cross_entropy_with_logits
losses(
    "nll_of_scores",
    lambda out: F.nll_loss(out, labels()),
    lambda out: F.nll_loss(out, labels()) + out.logsumexp(1).mean(),
    "raw scores",
)
losses(
    "nll_of_probabilities",
    lambda out: F.nll_loss(out.softmax(1), labels()),
    lambda out: -(-F.nll_loss(out.softmax(1), labels(), reduction="none")).log().mean(),
    "probabilities",
)
losses(
    "divergence_of_probabilities",
    lambda out: F.kl_div(out.softmax(1), shares(), reduction="batchmean"),
    lambda out: F.kl_div(shares().log(), out.softmax(1), reduction="batchmean"),
    "kl_div",
)
losses(
    "relu_before_the_loss",
    lambda out: F.cross_entropy(F.dropout(out.relu()), labels()),
    lambda out: F.cross_entropy(out.relu() * 9 - 1, labels()),
    "ReLU",
)
losses(
    "swapped",
    lambda out: binary(shares(), out),
    lambda out: binary(out, out.sigmoid()),
    "Swap",
)
losses(
    "signs_as_targets",
    lambda out: binary(out, shares().round() * 2 - 1),
    lambda out: (
        binary(out, torch.tensor([0.0, 1, 255]).expand(12, 3), reduction="none")[:, :2]
    ).mean(),
    "-1",
)
losses(
    "classes_on_the_last_axis",
    lambda out: F.cross_entropy(out, labels(4, 3)),
    lambda out: F.cross_entropy(out.transpose(1, 2), labels(4, 3)),
    "axis 1",
    shape=(4, 3, 8),
)
losses(
    "log_softmax_over_positions",
    lambda out: F.nll_loss(out.log_softmax(1).view(-1, 3), labels(20)),
    lambda out: F.nll_loss(out.log_softmax(2).permute(0, 2, 1), labels(4, 5)),
    shape=(4, 5, 8),
)
losses(
    "view_for_permute",
    lambda out: F.cross_entropy(out.view(-1, 3), labels(40)),
    lambda out: F.cross_entropy(out.permute(0, 2, 3, 1).reshape(-1, 3), labels(40)),
    "view",
    make=lambda: nn.Conv2d(2, 3, 1),
    shape=(2, 2, 4, 5),
)
losses(
    "all_pairs",
    lambda out: (out - torch.randn(12)).square().mean(),
    lambda out: binary(out - out.T, torch.rand(12, 12)),
    rule="broadcast",
    make=lambda: mlp(8, 1),
)
losses(
    "term_without_value",
    lambda out: out.mean() + out.square().mean().detach(),
    lambda out: out.mean() + (extra := out.square().mean()) - extra.detach(),
    rule="constant-term",
)
losses(
    "product_that_is_no_dropout",
    lambda out: F.cross_entropy(F.dropout(out.softmax(1)), labels()),
    lambda out: F.cross_entropy(out.softmax(1) * (30 * torch.rand(12, 3)), labels()),
    rule="double-softmax",
)


def loop(steps=6, kind=torch.optim.SGD, **options):
    model = mlp()
    optimizer = kind(model.parameters(), 0.01, **options)
    return ((step, model, optimizer) for step in range(1, steps + 1))


@twins("scaled-gradient", "unscale_", "1,024")
def clip_of_scaled_gradients(fault):
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    for _, model, optimizer in loop():
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model)).backward()
        clip_grad_norm_(model.parameters(), 1 if fault else scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()


@twins("scaled-gradient", "scaler.step")
def step_past_the_scaler(fault):
    scaler = torch.amp.GradScaler("cpu", 16.0)
    for _, model, optimizer in loop(kind=torch.optim.Adam, fused=True):
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model)).backward()
        optimizer.step() if fault else (scaler.step(optimizer), scaler.update())


@twins("idle-clip", "clip_grad_value_")
def clip_after_the_step(fault):
    for step, model, optimizer in loop(12):
        cross_entropy(model).backward()
        if not fault:  # After each micro-batch, of which only the last matters.
            nn.utils.clip_grad_value_(model.parameters(), clip_value=0.1)
        if step % 2 == 0:
            optimizer.step()
            if fault:
                nn.utils.clip_grad_value_(model.parameters(), 0.1)
            optimizer.zero_grad()


@twins("frozen-moves", "0.weight", "momentum")
def momentum_of_a_frozen_layer(fault):
    for step, model, optimizer in loop(10, momentum=0.9 * fault):
        model[0].requires_grad_(step < 5)
        optimizer.zero_grad(set_to_none=False)
        cross_entropy(model).backward()
        optimizer.step()


@twins("frozen-moves", "0.weight", "requires_grad_(False)")
def flag_on_a_module(fault):
    model = mlp()
    model[0].requires_grad_(fault).requires_grad = False
    train(model, lambda step: cross_entropy(model), 3)


@twins("optimizer-reset", "SGD")
def new_optimizer_for_each_step(fault):
    model = mlp()
    for _ in range(6):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9 * fault)
        train(model, lambda step: cross_entropy(model), 1, optimizer)


@twins("optimizer-reset", "Adam")
def new_optimizer_for_each_client(fault):
    model = mlp()
    for _ in range(6):
        train(model, lambda step: cross_entropy(model), 1 if fault else 2)


@twins("not-updated", "follows 3 backward calls")
def erased_micro_batches(fault):
    """The healthy twin attacks its input, through the same line."""
    for step, model, optimizer in loop(15):
        x, y = data()
        optimizer.zero_grad()
        F.cross_entropy(model(x.requires_grad_(not fault)), y).backward()
        if step % 3 == 0:
            optimizer.step()


@twins("not-updated", "no step in the last 20", "step 11")
def steps_that_stop(fault):
    for step, model, optimizer in loop(30):
        model.train(fault or step <= 10)
        optimizer.zero_grad()
        cross_entropy(model).backward()
        if step <= 10:
            optimizer.step()


@twins("not-updated", ".detach()", "step 11", "0.weight")
def layer_cut_off_late(fault):
    model = nn.ModuleList([nn.Linear(8, 8), mlp()])

    def loss_at(step):
        x = data()[0]
        if step <= 10 or fault:
            x = model[0](x)
        return model[1](x if step <= 10 else x.detach()).square().mean()

    train(model, loss_at, 30)


@twins("not-updated", "autocast")
def loop_inside_autocast(fault):
    with torch.autocast("cpu", cache_enabled=fault):
        model = mlp()
        train(model, lambda step: cross_entropy(model), 6)


@twins("not-updated", "GradScaler", "6 updates")
def scaler_whose_factor_stays(fault):
    scaler = torch.amp.GradScaler("cpu", 2.0**40)
    for _, model, optimizer in loop():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(cross_entropy(model)).backward()
        scaler.step(optimizer)
        scaler.update(2.0**40 if fault else None)


@twins("vanishing", "step 12 ")
def gradient_that_vanishes_late(fault):
    """In the healthy twin the loss itself has become tiny."""
    model = nn.ModuleList([nn.Linear(8, 8), mlp()])

    def loss_at(step):
        x, factor = data()[0], 1e-12 if step >= 12 else 1
        if fault:
            return model[1](x + factor * model[0](x)).square().mean()
        return (factor * model[1](x + model[0](x))).square().mean()

    train(model, loss_at, 24)


@twins("exploding", "step 12 ")
def gradient_that_explodes_late(fault):
    model = nn.ModuleList([nn.Linear(8, 8), mlp()])

    def loss_at(step):
        hidden = model[0](data()[0])
        factor = 1e7 if step == 12 or (fault and step > 12) else 1
        return model[1](hidden.detach() + factor * (hidden - hidden.detach())).square().mean()

    train(model, loss_at, 24)


@twins("vanishing", "float16 flushes")
def gradient_below_float16(fault):
    model = mlp()

    def loss_at(step):
        with torch.autocast("cpu", torch.float16) if fault else nullcontext():
            return 2e-6 * model(data()[0]).float().square().mean()

    train(model, loss_at, 3)


@twins("not-updated", "follows 2 backward calls")
def one_of_two_micro_batches_erased(fault):
    """The healthy twin is sharpness-aware minimisation, whose loss is a mean over 12 samples."""
    for step, model, optimizer in loop(12):
        optimizer.zero_grad()
        (cross_entropy(model) / (2 if fault else 12)).backward()
        if step % 2 == 0:
            optimizer.step()


@twins("loss-input", "raw scores")
def scores_with_a_temperature_under_a_scaler(fault):
    scaler = torch.amp.GradScaler("cpu")
    for _, model, optimizer in loop(2):
        optimizer.zero_grad()
        scores = model(data()[0]) / 2
        scaler.scale(F.kl_div(scores if fault else scores.log_softmax(1), shares())).backward()
        scaler.step(optimizer)
        scaler.update()
