"""Healthy runs that resemble faulty ones."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.watch.runs import cross_entropy, data, expect, mlp, step_in_backward, train


@expect()
def large_targets():
    model = mlp(8, 1)
    train(model, lambda step: F.mse_loss(model(data()[0]), torch.randn(12, 1) * 1e5 + 5e5))


@expect()
def large_targets_by_hand():
    model = mlp(8, 1)
    train(model, lambda step: ((model(data()[0]) - torch.randn(12, 1) * 1e5 - 5e5) ** 2).mean())


@expect()
def lbfgs():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, lr=0.1)
    x, y = data()

    def c():
        optimizer.zero_grad()
        value = F.cross_entropy(model(x), y)
        value.backward()
        return value

    for _ in range(5):
        optimizer.step(c)


@expect()
def by_hand():
    w = torch.randn(8, 3, requires_grad=True)
    b = torch.zeros(3, requires_grad=True)
    for _ in range(20):
        x, y = data()
        F.cross_entropy(x @ w + b, y).backward()
        for p in (w, b):
            p.data -= 0.1 * p.grad.data
            p.grad.data.zero_()


@expect()
def loss_scaler():
    model = mlp(8, 3, nn.LayerNorm(16))
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=3)
    for _ in range(20):
        with torch.autocast("cpu", torch.float16):
            value = cross_entropy(model)
        optimizer.zero_grad()
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()


@expect()
def wgan():
    g, d = mlp(4, 8), mlp(8, 1, nn.Dropout(0.1))
    og, od = torch.optim.Adam(g.parameters()), torch.optim.Adam(d.parameters())
    for step in range(10):
        f = g(torch.randn(12, 4))
        r = data()[0]
        mix = (f.detach() + r).div(2).requires_grad_()
        gp = (
            (torch.autograd.grad(d(mix).sum(), mix, create_graph=True)[0].norm(dim=1) - 1)
            .square()
            .mean()
        )
        d.zero_grad()
        d(f.detach()).mean().backward()
        (gp - d(r).mean()).backward()
        od.step()
        if step % 5 == 4:
            g.zero_grad()
            (-d(g(torch.randn(12, 4))).mean()).backward()
            og.step()


@expect()
def sparse_experts():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.g = nn.Linear(8, 16)
            self.e = nn.ModuleList(nn.Linear(8, 3) for _ in range(16))

        def forward(self, x):
            w, k = self.g(x).softmax(1).topk(1)
            out = torch.zeros(len(x), 3)
            for i, e in enumerate(self.e):
                at = (k[:, 0] == i).nonzero()[:, 0]
                if len(at):
                    out = out.index_add(0, at, e(x[at]) * w[at])
            return out

    model = Net()
    model.g.bias.data[3] = -99
    train(model, lambda i: cross_entropy(model), 6)


@expect()
def simclr():
    model = mlp(8, 8, nn.BatchNorm1d(16))

    def loss_at(step):
        x = data()[0]
        z = F.normalize(model(torch.cat([x, x + 0.1 * torch.randn_like(x)])), dim=1)
        scores = (z @ z.T / 0.1).masked_fill(torch.eye(24).bool(), -math.inf)
        mx = scores.max(1, keepdim=True).values
        return F.cross_entropy(scores - mx.detach(), torch.arange(24).roll(12))

    train(model, loss_at)


@expect()
def supcon():
    model = mlp(8, 8)

    def loss_at(step):
        x, y = data()
        z = F.normalize(model(x), dim=1)
        scores = z @ z.T
        scores = scores - scores.max(1, keepdim=True)[0].detach()
        k = (y[:, None] == y).float()
        lp = scores - scores.exp().sum(1, keepdim=True).log()
        return -((k * lp).sum(1) / k.sum(1)).mean() + ((z[:, 0][:, None] - z[:, 0]) ** 2).mean()

    train(model, loss_at)


@expect()
def target_network():
    q = mlp()
    t = copy.deepcopy(q)

    def loss_at(step):
        x, a = data()
        if step % 5 == 0:
            t.load_state_dict(q.state_dict())
        with torch.no_grad():
            y = 1 + 0.9 * t(x).gather(1, q(x).argmax(1, keepdim=True))
        return (q(x).gather(1, a[:, None]) - y).pow(2).mean()

    train(q, loss_at)


@expect()
def actor_critic():
    q = mlp(8, 4)

    def loss_at(step):
        x, a = data()
        out = q(x)
        d = torch.distributions.Categorical(logits=out[:, :3])
        adv = torch.randn(12) - out[:, 3]
        return (
            -(d.log_prob(a) * adv.detach()).mean() + adv.pow(2).mean() - 0.01 * d.entropy().mean()
        )

    train(q, loss_at)


@expect()
def straight_through():
    model = nn.ModuleDict({"e": mlp(8, 4), "c": nn.Embedding(6, 4), "d": mlp(4, 8)})

    def loss_at(step):
        x = data()[0]
        z = model.e(x)
        q = model.c(torch.cdist(z, model.c.weight).argmin(1))
        return (
            F.mse_loss(model.d(z + (q - z).detach()), x)
            + F.mse_loss(q, z.detach())
            + 0.25 * F.mse_loss(z, q.detach())
        )

    train(model, loss_at)


@expect()
def self_distillation():
    model = mlp()

    def loss_at(step):
        x = data()[0]
        with torch.no_grad():
            p = model(x).softmax(1)
        return F.kl_div(model(x + 0.1).log_softmax(1), p, reduction="batchmean")

    train(model, loss_at)


@expect()
def truncated_backpropagation():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.e = nn.Embedding(20, 8)
            self.r = nn.LSTM(8, 8, 2, dropout=0.1)
            self.h = nn.Linear(8, 20)

        def forward(self, x, h):
            optimizer, h = self.r(self.e(x), h)
            return self.h(optimizer), h

    model = Net()
    h = None
    optimizer = torch.optim.SGD(model.parameters(), 1)
    for _ in range(10):
        text = torch.randint(0, 20, (7, 6))
        out, h = model(text[:-1], h)
        h = tuple(v.detach() for v in h)
        optimizer.zero_grad()
        F.cross_entropy(out.flatten(0, 1), text[1:].flatten()).backward()
        optimizer.step()


@expect()
def graph_network():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(8, 8)
            self.b = nn.Linear(8, 3)

        def forward(self, x, A):
            return A @ self.b((A @ self.a(x)).relu())

    model = Net()
    train(model, lambda step: F.cross_entropy(model(data()[0], torch.rand(12, 12)), data()[1]))


@expect()
def cnn():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.Dropout2d(0.1),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(36, 3),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        model.train()
        train(
            model,
            lambda step: F.cross_entropy(model(torch.randn(12, 1, 8, 8)), data()[1]),
            5,
            optimizer,
        )
        model.eval()
        with torch.no_grad():
            model(torch.randn(2, 1, 8, 8))


@expect()
def zero_initialised_with_warm_up():
    model = mlp()
    nn.init.zeros_(model[2].weight)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-8)
    train(
        model,
        lambda step: (optimizer.param_groups[0].update(lr=1e-9 * step**3), cross_entropy(model))[1],
        12,
        optimizer,
    )


@expect()
def two_passes_an_update():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        cross_entropy(model).backward()
        e = [0.05 * p.grad for p in model.parameters()]
        for p, d in zip(model.parameters(), e, strict=False):
            p.data += d
        optimizer.zero_grad()
        cross_entropy(model).backward()
        for p, d in zip(model.parameters(), e, strict=False):
            p.data -= d
        optimizer.step()
        optimizer.zero_grad()


@expect()
def adversarial_training():
    model = mlp(8, 3, nn.Dropout(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(8):
        x, y = data()
        model.eval()
        for _ in range(3):
            x = x.detach().requires_grad_()
            F.cross_entropy(model(x), y).backward()
            x = x + 0.01 * x.grad.sign()
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(x.detach()), y).backward()
        optimizer.step()


@expect()
def sparse_gradients():
    model = nn.Embedding(50, 4, sparse=True)
    train(
        model,
        lambda step: model(torch.randint(0, 50, (5,))).square().sum(),
        10,
        torch.optim.SparseAdam(model.parameters()),
    )


@expect()
def checkpoints():
    model = nn.ModuleList([mlp(8, 8), mlp(8, 8, nn.Dropout(0.2)), mlp(8, 3, nn.BatchNorm1d(16))])
    train(
        model,
        lambda step: (
            checkpoint(
                model[2],
                checkpoint(model[1], model[0](data()[0]), use_reentrant=True),
                use_reentrant=False,
            )
            .square()
            .mean()
        ),
    )


@expect()
def optimizer_in_backward():
    model = mlp()
    step_in_backward(model)
    for _ in range(10):
        cross_entropy(model).backward()


@expect()
def divergence_from_a_detached_target():
    model = mlp()

    def loss_at(step):
        x = data()[0]
        target = model(x).softmax(1).detach()
        return (target * target.log() - target * model(x + 1).log_softmax(1)).sum(1).mean()

    train(model, loss_at)


@expect()
def scaler_that_overflows_the_loss():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(10):
        optimizer.zero_grad()
        scaler.scale(8 * cross_entropy(model)).backward()
        scaler.step(optimizer)
        scaler.update()


@expect()
def teacher_in_the_optimizer():
    model = nn.ModuleList([mlp(), mlp()])
    student, teacher = model

    def loss_at(step):
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)
        x = data()[0]
        return F.mse_loss(student(x), teacher(x).detach())

    train(model, loss_at)


@expect()
def master_weights():
    model = mlp(8, 3, nn.LayerNorm(16)).bfloat16()
    master = nn.utils.parameters_to_vector(model.parameters()).detach().float().requires_grad_()
    optimizer = torch.optim.Adam([master], 1e-5)
    for _ in range(12):
        model(data()[0].bfloat16()).float().square().mean().backward()
        master.grad = torch.cat([one.grad.flatten() for one in model.parameters()]).float()
        optimizer.step()
        model.zero_grad()
        nn.utils.vector_to_parameters(master.detach().bfloat16(), model.parameters())


@expect()
def loss_scaler_by_hand():
    model, factor = mlp(), 2.0**22
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            (cross_entropy(model) * factor).backward()
        if all(one.grad.div_(factor).isfinite().all() for one in model.parameters()):
            optimizer.step()
        else:
            factor /= 2
    assert factor < 2**22


@expect()
def fused_optimizer_that_skips_by_itself():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(14):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@expect()
def nan_that_is_mended_in_every_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(40):
        optimizer.zero_grad()
        (cross_entropy(model) + (model[2].bias * 0).sqrt().sum()).backward()
        model[2].bias.grad.data.nan_to_num_()
        optimizer.step()


@expect()
def offloaded_layer():
    model = mlp(8, 3, nn.Linear(16, 16, bias=False).requires_grad_(False))
    kept = model[2].weight.data

    def move(device):
        model[2].weight = nn.Parameter(kept.to(device), requires_grad=False)

    model[2].register_forward_pre_hook(lambda *_: move("cpu"))
    model[2].register_forward_hook(lambda *_: move("meta"))
    train(model, lambda step: cross_entropy(model))


@expect()
def kernel_that_overwrites_what_it_saved():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, torch.full((4,), math.nan))  # Scratch memory.
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].detach().numpy()[:] = math.nan
            return 2 * gradient

    model = mlp()
    train(model, lambda step: F.cross_entropy(Double.apply(model(data()[0])), data()[1]))


@expect()
def stages_of_a_pipeline():
    first, last = mlp(8, 8), mlp()
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], 0.1)
    for _ in range(8):
        sent = [first(data()[0]) for _ in range(4)]
        for hidden in sent:
            received = hidden.detach().requires_grad_()
            F.cross_entropy(last(received), data()[1]).backward()
            hidden.backward(received.grad)
        optimizer.step()
        optimizer.zero_grad()


@expect()
def accumulation_by_hand():
    model = mlp()
    for step in range(1, 25):
        cross_entropy(model).backward()
        if step % 6 == 0:
            for one in model.parameters():
                one.data -= 0.1 * one.grad
            model.zero_grad()


@expect()
def episodes_of_any_length():
    policy = mlp()

    def loss_at(step):
        choices = [torch.distributions.Categorical(logits=policy(data(1)[0])) for _ in range(step)]
        return sum(one.log_prob(one.sample()) * torch.randn(1) for one in choices).sum()

    train(policy, loss_at, 12)


@expect()
def gradient_that_vanishes_only_at_first():
    model = nn.ModuleList([nn.Linear(8, 8), mlp()])

    def loss_at(step):
        x = data()[0]
        return model[1](x + (1e-12 if step < 5 else 1) * model[0](x)).square().mean()

    train(model, loss_at, 16)


@expect()
def torchscript():
    model = torch.jit.script(mlp())
    train(model, lambda step: cross_entropy(model))


@expect()
def term_whose_weight_decays():
    model = nn.ModuleList([mlp(), mlp()])
    train(model, lambda step: cross_entropy(model[0]) + 0.1**step * cross_entropy(model[1]), 24)


@expect()
def contrastive_loss_over_both_axes():
    model, pairs = mlp(8, 12), torch.arange(12)

    def loss_at(step):
        scores = model(data()[0])
        return F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)

    train(model, loss_at)


@expect()
def evaluation_mode_of_a_model_that_has_no_modes():
    model = mlp()
    train(model, lambda step: cross_entropy(model.train(step < 4)))


@expect()
def gradients_that_are_replaced_by_hand():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        before = [0 if one.grad is None else one.grad.clone() for one in model.parameters()]
        cross_entropy(model).backward()
        for one, old in zip(model.parameters(), before, strict=True):
            one.grad = one.grad - old
        optimizer.step()


@expect()
def warm_up_that_has_not_moved_bfloat16_yet():
    model = mlp(8, 3, nn.LayerNorm(16)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())

    def loss_at(step):
        optimizer.param_groups[0]["lr"] = step * 1e-6
        return model(data()[0].bfloat16()).float().square().mean()

    train(model, loss_at, 10, optimizer)


@expect()
def kernel_that_writes_the_gradient_elsewhere():
    weight, total = nn.Parameter(torch.ones(8)), torch.zeros(8)

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: x * weight)
        backward = staticmethod(
            lambda ctx, gradient: (total.copy_(gradient.sum(0)), (None, None))[1]
        )

    optimizer = torch.optim.SGD([weight], 0.1)
    optimizer.register_step_post_hook(lambda *_: weight.data.sub_(0.1 * total))
    train(None, lambda step: Scale.apply(data()[0], weight).square().mean(), 6, optimizer)


@expect()
def detached_weight_that_follows_a_moving_average():
    model = mlp()

    def loss_at(step):
        hidden = model[:2](data()[0])
        model[2].weight.data.lerp_(hidden.detach()[:3], 0.1)
        return nn.functional.linear(hidden, model[2].weight.detach(), model[2].bias).square().mean()

    train(model, loss_at, 8)
