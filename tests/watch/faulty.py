"""Runs with one fault each. `expect` gives the rule, and words that the finding must hold."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.watch.runs import LATE, cross_entropy, data, expect, mlp, step_in_backward, train


@expect("non-finite", "data", "9")
def nan_data():
    model = mlp()

    def loss_at(step):
        x, y = data()
        if step == LATE:
            x[2, 1] = float("nan")
        return F.cross_entropy(model(x), y)

    train(model, loss_at)


@expect("non-finite", "data", "9")
def nan_target():
    model = mlp(8, 1)

    def loss_at(step):
        x, y = data()
        y = y.float()
        if step == LATE:
            y[2] = float("nan")
        return ((model(x)[:, 0] - y) ** 2).mean()

    train(model, loss_at)


@expect("non-finite", "weights", "2.weight", "9")
def nan_weights():
    model = mlp()

    def loss_at(step):
        if step == LATE:
            model[2].weight.data[0, 0] = float("nan")
        return cross_entropy(model)

    train(model, loss_at)


@expect("non-finite", "Log", "forward", "9")
def square_of_a_log_of_a_negative():
    model = mlp()
    train(
        model, lambda step: (model(data()[0]).sigmoid() - float(step == LATE)).log().square().mean()
    )


@expect("non-finite", "Div", "9")
def zero_over_zero():
    model = mlp()

    def loss_at(step):
        x, y = data()
        k = torch.ones(12) * (step != LATE)
        return (F.cross_entropy(model(x), y, reduction="none") * k).sum() / k.sum()

    train(model, loss_at)


@expect("non-finite", "Softmax", "9")
def masked_row():
    model = nn.MultiheadAttention(8, 2, batch_first=True)

    def loss_at(step):
        x = torch.randn(3, 5, 8)
        pad = torch.zeros(3, 5, dtype=torch.bool)
        pad[2] = step == LATE
        return model(x, x, x, key_padding_mask=pad)[0][:2].square().mean()

    train(model, loss_at)


@expect("non-finite", "learning")
def divergence():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    train(
        model,
        lambda step: F.mse_loss(model(data()[0]), torch.randn(12, 1) * 3),
        200,
        torch.optim.SGD(model.parameters(), 1.5),
    )


@expect("backward-failed", "Mul", "9")
def late_inplace():
    model = mlp(8, 3, nn.Sigmoid())

    def loss_at(step):
        h = model[:3](data()[0])
        if step == LATE:
            h *= 2
        return model[3](h).sum()

    train(model, loss_at)


@expect("no-graph", "item")
def loss_made_anew():
    model = mlp()
    train(model, lambda step: torch.tensor(cross_entropy(model).item(), requires_grad=True))


@expect("growing-graph", "detach")
def retained_hidden():
    h = torch.zeros(12, 8)
    w = nn.Parameter(torch.ones(8))
    optimizer = torch.optim.SGD([w], 0.01)
    for _ in range(8):
        h = h * 0.5 + w
        optimizer.zero_grad()
        h.square().mean().backward(retain_graph=True)
        optimizer.step()


@expect("growing-graph", "history")
def losses_in_a_list():
    model = mlp()
    history = []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(20):
        loss = cross_entropy(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss)


@expect("not-updated", "step()")
def no_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _step in range(10):
        optimizer.zero_grad()
        cross_entropy(model).backward()


@expect("not-updated", "rate")
def rate_of_zero():
    model = mlp()
    train(model, lambda step: cross_entropy(model), 10, torch.optim.AdamW(model.parameters(), 0.0))


@expect("not-updated", "rounding")
def updates_lost_in_bfloat16():
    model = mlp(8, 3, nn.LayerNorm(16)).bfloat16()
    train(
        model,
        lambda step: model(data()[0].bfloat16()).float().square().mean(),
        10,
        torch.optim.Adam(model.parameters(), 1e-4),
    )


@expect("not-updated", "zero_grad")
def zeroed_before_the_step():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(10):
        cross_entropy(model).backward()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()


@expect("not-optimized", "2.weight")
def head_replaced_after_the_optimizer():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    model[2] = nn.Linear(16, 3)
    train(model, lambda step: cross_entropy(model), 10, optimizer)


@expect("stale-gradient", "zero_grad")
def never_cleared_by_hand():
    model = mlp()
    for _ in range(10):
        cross_entropy(model).backward()
        for p in model.parameters():
            p.data -= 0.1 * p.grad


@expect("broadcast", "12×12")
def manual_broadcast():
    model = mlp(8, 1)
    train(model, lambda step: ((model(data()[0]) - torch.randn(12)) ** 2).mean())


@expect("broadcast", "12×12")
def target_broadcast():
    model = mlp(8, 1)
    train(model, lambda step: F.smooth_l1_loss(model(data()[0]).squeeze(), torch.randn(12, 1)))


@expect("broadcast", "12×12")
def advantage_broadcast():
    model = mlp()
    train(model, lambda step: -(model(data()[0]).log_softmax(1)[:, 0] * torch.randn(12, 1)).mean())


@expect("constant-term", ".data passes on no gradient")
def penalty_on_data():
    model = mlp()
    train(
        model,
        lambda step: cross_entropy(model) + 0.01 * sum(p.data.norm() for p in model.parameters()),
    )


@expect("constant-term", "item")
def penalty_of_items():
    model = mlp()
    train(
        model,
        lambda step: cross_entropy(model) + 0.01 * sum(p.norm().item() for p in model.parameters()),
    )


@expect("constant-term")
def penalty_made_anew():
    model = mlp()
    train(
        model,
        lambda step: (
            cross_entropy(model) + torch.tensor([p.norm() for p in model.parameters()]).sum()
        ),
    )


@expect("constant-term", "detach")
def detach_term():
    model = mlp()

    def loss_at(step):
        x, y = data()
        out = model(x)
        return F.cross_entropy(out, y) + out.detach().square().mean()

    train(model, loss_at)


@expect("batch-mixing", "Softmax")
def softmax_over_the_batch():
    model = mlp(8, 3, nn.Softmax(dim=0))
    train(model, lambda step: cross_entropy(model))


@expect("batch-mixing", "batch_first")
def lstm_without_batch_first():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.r = nn.LSTM(4, 8)
            self.h = nn.Linear(8, 3)

        def forward(self, x):
            return self.h(self.r(x)[0][:, -1])

    model = Net()
    train(model, lambda step: F.cross_entropy(model(torch.randn(12, 5, 4)), data()[1]))


@expect("batch-mixing", "batch_first")
def rows_of_a_flat_input_without_batch_first():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.r, self.h = nn.GRU(2, 8), nn.Linear(8, 3)

        def forward(self, x):
            return self.h(self.r(x.view(-1, 4, 2))[0][:, -1])

    model = Net()
    train(model, lambda step: cross_entropy(model))


@expect("not-updated", "scheduler")
def decay_at_every_batch():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        cross_entropy(model).backward()
        optimizer.step()
        scheduler.step()


@expect("non-finite", "weights", "eps")
def adam_in_half_precision():
    model = mlp().half()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        (model(data()[0].half()).mean() / 100).backward()
        optimizer.step()


@expect("batch-mixing", "batch_first")
def encoder_without_batch_first():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.e = nn.Embedding(20, 8)
            self.r = nn.TransformerEncoderLayer(8, 2, 16)
            self.h = nn.Linear(8, 3)

        def forward(self, x):
            return self.h(self.r(self.e(x)).mean(1))

    model = Net()
    train(model, lambda step: F.cross_entropy(model(torch.randint(0, 20, (12, 5))), data()[1]))


@expect("batch-mixing", "Mean")
def mean_over_the_batch():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(8, 3)
            self.v = nn.Linear(8, 1)

        def forward(self, x):
            a = self.a(x)
            return self.v(x) * (a - a.mean())

    model = Net()
    train(model, lambda step: cross_entropy(model))


@expect("vanishing", "Sigmoid")
def eight_sigmoids():
    model = nn.Sequential(
        *[value for _ in range(8) for value in (nn.Linear(8 if _ == 0 else 32, 32), nn.Sigmoid())],
        nn.Linear(32, 3),
    )
    train(model, lambda step: cross_entropy(model))


@expect("double-softmax")
def dropout_after_softmax():
    model = mlp()
    train(
        model, lambda step: F.cross_entropy(F.dropout(model(data()[0]).softmax(1), 0.1), data()[1])
    )


@expect("zero", "negative")
def dead_relu6():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU6(), nn.Linear(16, 3))
    model[0].bias.data.fill_(-20)
    train(model, lambda step: cross_entropy(model))


@expect("zero", "dead", "step 5 ")
def relu_that_dies():
    model = mlp()

    def loss_at(step):
        if step == 5:
            model[0].bias.data.fill_(-50)
        return cross_entropy(model)

    train(model, loss_at, 20)


@expect("unused", "aux")
def unused_head():
    model = mlp()
    model = nn.ModuleDict({"net": model, "aux": nn.Linear(3, 3)})
    train(model, lambda step: cross_entropy(model.net))


@expect("detached", "use_reentrant")
def checkpoint_of_bare_inputs():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = mlp(8, 8)
            self.h = nn.Linear(8, 3)

        def forward(self, x):
            return self.h(checkpoint(self.a, x, use_reentrant=True))

    model = Net()
    train(model, lambda step: cross_entropy(model))


@expect("backward-failed", "no_grad")
def leaf_write():
    model = mlp()
    cross_entropy(model).backward()
    for p in model.parameters():
        p -= p.grad


@expect("eval-mode", "train()")
def left_in_evaluation_mode():
    model = mlp(8, 3, nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        train(model, lambda step: cross_entropy(model), 4, optimizer)
        model.eval()


@expect("stale-gradient", "zero_grad")
def never_cleared():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        cross_entropy(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


@expect("not-optimized", "extra.0", "ModuleList")
def layers_in_a_list():
    model = mlp()
    model.extra = [nn.Linear(8, 8)]
    model.register_forward_pre_hook(lambda module, given: module.extra[0](*given))
    train(model, lambda step: cross_entropy(model))


@expect("not-optimized", "shift", "wrap last")
def parameter_converted():
    model = mlp()
    model.shift = nn.Parameter(torch.zeros(3).double()).float()
    train(model, lambda step: (model(data()[0]) + model.shift).square().mean())


@expect("backward-failed", "state = cell(", "detach", "9")
def state_not_detached_at_last():
    cell, state = nn.GRUCell(8, 4), torch.zeros(12, 4)
    optimizer = torch.optim.SGD(cell.parameters(), 0.1)
    for step in range(1, 12):
        state = state if step == LATE else state.detach()
        state = cell(data()[0], state)
        optimizer.zero_grad()
        state.sum().backward()
        optimizer.step()


@expect("non-finite", "Sqrt", "backward", "9")
def root_of_zero():
    model = mlp()
    train(model, lambda step: (model(data()[0]).square() * (step != LATE)).sqrt().sum())


@expect("non-finite", "hooks", "9")
def nan_from_a_hook():
    model, factors = mlp(), iter([1] * (LATE - 1) + [math.nan, 1])
    model[0].bias.register_hook(lambda gradient: gradient * next(factors))
    train(model, lambda step: cross_entropy(model))


@expect("constant-term", "create_graph")
def penalty_on_a_plain_gradient():
    model = mlp()

    def loss_at(step):
        x = data()[0].requires_grad_()
        return cross_entropy(model) + torch.autograd.grad(model(x).sum(), x)[0].norm()

    train(model, loss_at)


@expect("non-finite", "Exp", "overflows", "9")
def softmax_by_hand_overflows():
    model = mlp()

    def loss_at(step):
        weights = (model(data()[0]) * (1e3 if step == LATE else 1)).exp()
        return -(weights / weights.sum(1, keepdim=True))[:, 0].mean()

    train(model, loss_at)


@expect("constant-term", "no_grad")
def penalty_without_gradients():
    model = mlp()
    penalty = torch.no_grad()(lambda: sum(one.square().sum() for one in model.parameters()))
    train(model, lambda step: cross_entropy(model) + penalty())


@expect("broadcast", "12×12")
def l1_loss_broadcast():
    model = mlp(8, 1)
    train(model, lambda step: F.l1_loss(model(data()[0]), torch.randn(12)))


@expect("batch-mixing", "transpose")
def view_in_place_of_transpose():
    class Net(nn.GRU):
        def forward(self, x):
            return super().forward(x.view(5, 12, 4))[0][-1]

    model = Net(4, 3)
    train(model, lambda step: model(torch.randn(12, 5, 4)).square().mean(), 2)


@expect("batch-mixing", "Mean")
def language_model_that_mixes_before_its_own_loss():
    class Net(nn.Embedding):
        def forward(self, tokens):
            scores = super().forward(tokens)
            return F.cross_entropy((scores - scores.mean()).view(-1, 9), tokens.view(-1))

    model = Net(9, 9)
    train(model, lambda step: model(torch.randint(0, 9, (4, 5))), 2)


@expect("non-finite", "Sqrt", "6")
def nan_in_a_micro_batch():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 13):
        (model(data()[0]).square() * (step != 6)).sqrt().sum().backward()
        if step % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()


@expect("non-finite", "Sqrt", "9")
def nan_that_is_skipped_only_the_first_time():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 13):
        optimizer.zero_grad()
        (model(data()[0]).square() * (step not in (LATE - 1, LATE))).sqrt().sum().backward()
        if step != LATE - 1:
            optimizer.step()


@expect("non-finite", "Sqrt", "9")
def nan_in_the_gradient_of_a_script_without_an_optimizer():
    weight = torch.ones(3, requires_grad=True)
    for step in range(1, LATE + 1):
        (weight * (step != LATE)).sqrt().sum().backward()
        weight.data -= 0.01 * weight.grad.nan_to_num()
        weight.grad = None


@expect("non-finite", "Sqrt", "9")
def nan_that_an_optimizer_takes_inside_backward():
    model = mlp()
    step_in_backward(model)
    for step in range(1, 12):
        (model(data()[0]).square() * (step != LATE)).sqrt().sum().backward()


@expect("not-updated", "all skipped", "step 1")
def every_step_is_skipped():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        optimizer.zero_grad()
        (model(data()[0]) * 0).sqrt().sum().backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()


@expect("not-updated", "has been 0")
def rate_of_zero_in_a_tensor():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.0))
    train(model, lambda step: cross_entropy(model), 10, optimizer)


@expect("non-finite", "learning rate")
def late_divergence_on_finite_data():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def loss_at(step):
        optimizer.param_groups[0]["lr"] = 0.01 if step < 20 else 2.0
        x = data()[0]
        return (model(x) - 3 * x[:, :1]).square().mean()

    train(model, loss_at, 40, optimizer)


@expect("non-finite", "29")
def nan_in_the_last_of_many_models():
    """Their parameters take over the ids of earlier ones."""
    for fold in range(6):
        model = mlp()
        train(
            model,
            lambda step, model=model, fold=fold: (
                (model(data()[0]).abs() * (fold * step != 20)).sqrt().sum()
                if fold == 5
                else cross_entropy(model)
            ),
            5,
        )
        del model
