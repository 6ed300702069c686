"""A model is the same after dotgrad has looked at it, and so is its training."""

import contextlib
import copy
import dataclasses
import functools
import logging
import random
import threading
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import SimpleNamespace

import pytest

import dotgrad
from tests.support import need_module

torch = need_module("torch")
numpy = need_module("numpy")
nn, F = torch.nn, torch.nn.functional
checkpoints = need_module("torch.utils.checkpoint")
activation_wrappers = need_module("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:None of the inputs")
needs_unpack_hooks = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"),
    reason="this torch does not show saved-tensor hooks",
)


def refuse(*_, **__):
    raise AssertionError("a container of the user's was written to")


class FrozenDict(OrderedDict):
    clear = update = pop = popitem = setdefault = __delitem__ = refuse

    def __init__(self, **entries):
        super().__init__(entries)
        self.frozen = True

    def __setitem__(self, key, value):
        (refuse if hasattr(self, "frozen") else super().__setitem__)(key, value)


class FrozenList(list):
    clear = append = extend = pop = __setitem__ = __delitem__ = refuse


class Average:
    def __init__(self):
        self.total, self.values = 0, []

    def __call__(self, _module, _inputs, output):
        self.total += 1
        self.values.append(output)


@dataclasses.dataclass(slots=True)
class Progress:
    step: int = 0


def register(name, value):
    return lambda layer: layer.register_buffer(name, value.clone())


def attribute(make):
    return lambda layer: setattr(layer, "held", make())


def rotate(table):
    first = next(iter(table))
    table[first] = table.pop(first)


# What a layer holds, and what its forward pass does to that.
HABITS = {
    "frozen dict": (attribute(lambda: FrozenDict(width=4, sizes=FrozenList([1]))), None),
    "counter": (attribute(lambda: 0), lambda m, y: setattr(m, "held", m.held + 1)),
    "new attribute": (None, lambda m, y: setattr(m, "last", y)),
    "deleted attribute": (attribute(list), lambda m, y: vars(m).pop("held", None)),
    "cache": (attribute(lambda: {"a": 1}), lambda m, y: m.held.update(a=y, b=y)),
    "reordered": (attribute(lambda: OrderedDict(a=1, b=2)), lambda m, y: rotate(m.held)),
    "nested": (attribute(lambda: ([], defaultdict(list))), lambda m, y: m.held[1][0].append(y)),
    "tally": (attribute(lambda: Counter(a=2)), lambda m, y: m.held.update("ab")),
    "history": (attribute(lambda: [1, 2]), lambda m, y: m.held.insert(1, y)),
    "window": (attribute(lambda: deque([1, 2], 2)), lambda m, y: m.held.append(y)),
    "set": (attribute(lambda: {1}), lambda m, y: m.held.symmetric_difference_update({1, 2})),
    "namespace": (attribute(SimpleNamespace), lambda m, y: setattr(m.held, "y", y)),
    "slots": (attribute(Progress), lambda m, y: setattr(m.held, "step", m.held.step + 1)),
    "hook object": (lambda m: m.fc.register_forward_hook(Average()), None),
    "new hook": (None, lambda m, y: m.fc.register_forward_hook(lambda *_: None)),
    "removed hook": (
        lambda m: m.fc.register_forward_pre_hook(lambda *_: None),
        lambda m, y: m.fc._forward_pre_hooks.clear(),
    ),
    "gradient hook": (None, lambda m, y: m.fc.weight.register_hook(lambda grad: grad * 2)),
    "step in backward": (
        lambda m: m.fc.bias.register_post_accumulate_grad_hook(lambda p: p.data.zero_() and None),
        None,
    ),
    "earlier gradient": (lambda m: setattr(m.fc.weight, "grad", torch.ones(4, 4)), None),
    "zero_grad": (
        lambda m: setattr(m.fc.weight, "grad", torch.ones(4, 4)),
        lambda m, y: m.zero_grad(set_to_none=False),
    ),
    "buffer": (register("mean", torch.ones(4)), lambda m, y: m.mean.lerp_(y[0].detach(), 0.1)),
    "resized buffer": (register("seen", torch.ones(1)), lambda m, y: m.seen.resize_(9).zero_()),
    "replaced buffer": (register("last", torch.ones(4)), lambda m, y: setattr(m, "last", y)),
    "plain tensor": (attribute(lambda: torch.ones(4)), lambda m, y: m.held.add_(y[0])),
    "large tensor": (attribute(lambda: [torch.ones(20_000)]), lambda m, y: m.held[0].mul_(2)),
    "clipped weight": (
        lambda m: setattr(m, "gain", nn.Parameter(torch.ones(3))),
        lambda m, y: torch.no_grad()(m.gain.clamp_)(max=0.5),
    ),
    "replaced data": (None, lambda m, y: setattr(m.fc.bias, "data", torch.zeros(4))),
    "freezing": (None, lambda m, y: m.fc.bias.requires_grad_(False)),
    "mode": (None, lambda m, y: m.eval()),
    "new layer": (None, lambda m, y: setattr(m, "extra", nn.Linear(4, 4))),
    "plain list": (attribute(lambda: [nn.BatchNorm1d(4)]), lambda m, y: m.held[0](y)),
    "batch norm": (lambda m: setattr(m, "fc", nn.BatchNorm1d(4)), None),
    "spectral norm": (lambda m: nn.utils.parametrizations.spectral_norm(m.fc), None),
    "old spectral norm": (lambda m: nn.utils.spectral_norm(m.fc), None),
    "generator": (attribute(torch.Generator), lambda m, y: torch.rand(1, generator=m.held)),
    "numpy generator": (attribute(numpy.random.default_rng), lambda m, y: m.held.random()),
    "global generators": (None, lambda m, y: (random.random(), numpy.random.rand(), F.dropout(y))),
}


class Layer(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        prepare, self.act = HABITS[habit]
        if prepare:
            prepare(self)

    def forward(self, x):
        y = self.fc(x)
        if self.act:
            self.act(self, y)
        return y.tanh()


class Failing(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        raise self.error


class Reentrant(nn.Sequential):
    def forward(self, x):
        return checkpoints.checkpoint(self[0], x, use_reentrant=True)


WRAPPERS = [
    lambda layer: layer,
    nn.Sequential,
    Reentrant,
    lambda layer: activation_wrappers.checkpoint_wrapper(layer),
    lambda layer: torch.compile(layer, backend="eager"),
]


def state(value, seen):
    """Identities and contents of all that `value` holds. `seen` keeps the identities unique."""
    if value is None or isinstance(value, int | float | str):
        return value
    if id(value) in seen:
        return id(value)
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        hooks = (value._backward_hooks, value._post_accumulate_grad_hooks)
        content = [value.tolist(), value._version, value.requires_grad, value.is_leaf]
        content += [state(value.grad, seen) if value.is_leaf else None]
        content += [list(table or ()) for table in hooks]
    elif isinstance(value, dict):
        content = [(key, state(part, seen)) for key, part in value.items()]
    elif isinstance(value, list | tuple | deque | set):
        content = [state(part, seen) for part in value]
    elif isinstance(value, nn.Module | SimpleNamespace | Average):
        content = state(vars(value), seen)
    elif isinstance(value, torch.Generator):
        content = value.get_state().tolist()
    elif isinstance(value, numpy.random.Generator):
        content = value.bit_generator.state
    else:
        content = repr(value) if isinstance(value, Progress) else None
    return id(value), type(value), content


def process_state():
    hooks = nn.modules.module
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
        numpy.random.get_state()[2],
        [*warnings.filters, warnings._showwarnmsg, torch.compile, checkpoints._CheckpointFrame],
        [*hooks._global_forward_hooks, *hooks._global_forward_pre_hooks],
        torch.overrides._get_current_function_mode_stack(),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("seed", range(3 * len(HABITS)))
def test_the_state_after_capture_equals_the_state_before(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    habits = [[*HABITS][seed % len(HABITS)], *choose.sample([*HABITS], 3)]
    layers = [choose.choice(WRAPPERS)(Layer(habit)) for habit in habits]
    error = choose.choice([None, None, None, ValueError, KeyboardInterrupt])
    if error:
        layers.insert(choose.randint(1, len(layers)), Failing(error))
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), *layers)
    target = choose.choice([model, model, model.forward, lambda x: model(x)])
    x, kept = torch.randn(3, 4), [{}, {}]
    before = state((model, x), kept[0])[2], process_state()
    with pytest.raises(error) if error else contextlib.nullcontext():
        dotgrad.capture(target, x, grads=choose.random() < 0.6)
    assert (state((model, x), kept[1])[2], process_state()) == before, habits


def test_what_the_model_does_not_own_is_left_to_itself():
    outside, model = [], Layer("counter")
    model.logger = logging.Logger("training")
    model.loader = SimpleNamespace(batches=[], lock=threading.Lock())
    prefetch = threading.Thread(target=model.loader.batches.append, args=[1])

    def act(layer, _):
        outside.append(1)
        layer.logger.setLevel(logging.ERROR)
        prefetch.start()
        prefetch.join()

    model.act = act
    dotgrad.capture(model, torch.randn(3, 4))
    assert (outside, model.logger.level, model.loader.batches) == ([1], logging.ERROR, [1])


def test_a_models_attributes_are_searched_without_running_their_code():
    @dataclasses.dataclass
    class Config:
        width: int = 4

        def __getattribute__(self, name):
            return refuse() if name == "width" else super().__getattribute__(name)

    class Lazy(Mapping):
        __getitem__ = __iter__ = __len__ = refuse

    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.config, self.registry, self.tables = Config(), Lazy(), {"scale": torch.ones(4)}

        def forward(self, x):
            return super().forward(x) * self.tables["scale"]

    assert "tables.scale" in [node.name for node in dotgrad.capture(Net(), torch.ones(4)).nodes]


def gradients(model):
    return [one.grad for one in model.parameters()]


def assert_trains_as_its_twin(model, forward, look):
    """`look` comes between a forward pass and its backward pass."""
    twin = copy.deepcopy(model)
    forward(twin).backward()
    loss = forward(model)
    look(loss)
    loss.backward()
    torch.testing.assert_close(gradients(model), gradients(twin), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


X = torch.linspace(-1, 1, 12).view(3, 4)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def test_a_write_to_a_weight_does_not_spoil_a_pending_backward_pass():
    model = mlp()

    def clipping(x):
        with torch.no_grad():
            model[3].weight.clamp_(-0.01, 0.01)
        return model(x)

    look = lambda _: dotgrad.capture(clipping, X, grads=True)  # noqa: E731
    assert_trains_as_its_twin(model, lambda net: net(X).square().sum(), look)


class Thrifty(torch.autograd.Function):
    """Computes its gradient in the tensor that it saved and frees the rest, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope, ctx.factor = x.cos(), 3
        return 3 * x.sin()

    @staticmethod
    def backward(ctx, gradient):
        result = ctx.slope.mul_(gradient * ctx.factor)
        del ctx.factor
        return result


def under(context):
    def forward(net):
        with context():
            return net(X).square().sum()

    return forward


def checkpointed(**options):
    return lambda net: (
        checkpoints.checkpoint(net, X.clone().requires_grad_(), **options).square().sum()
    )


def one_time_hooks():
    stored = {}

    def pack(tensor):
        stored[key := object()] = tensor.detach()
        return key

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda key: stored.pop(key))


def selective():
    return checkpoints.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize("pass_model", [True, False])
@pytest.mark.parametrize(
    "forward",
    [
        lambda net: Thrifty.apply(net(X)).square().sum(),
        checkpointed(use_reentrant=False),
        under(torch.autograd.graph.save_on_cpu),
        under(
            functools.partial(
                torch.autograd.graph.saved_tensors_hooks, lambda x: x.half(), lambda x: x.float()
            )
        ),
    ],
)
def test_from_tensor_measures_and_leaves_the_backward_pass_to_its_owner(forward, pass_model):
    model, graphs = mlp(), []

    def look(loss):
        graphs.append(dotgrad.from_tensor(loss, model if pass_model else None, grads=True))

    assert_trains_as_its_twin(model, forward, look)
    norms = [node.grad.norm for node in graphs[0].nodes if node.shape == (2, 4) and not node.op]
    assert norms == pytest.approx([model[3].weight.grad.norm().item()], rel=1e-5)


@needs_unpack_hooks
@pytest.mark.parametrize(
    "forward", [checkpointed(use_reentrant=False, context_fn=selective), under(one_time_hooks)]
)
def test_from_tensor_declines_where_only_one_backward_pass_can_run(forward):
    model = mlp()

    def look(loss):
        with pytest.raises(dotgrad.DotgradError, match="one backward pass only"):
            dotgrad.from_tensor(loss, model, grads=True)

    assert_trains_as_its_twin(model, forward, look)
    graph = dotgrad.capture(lambda: forward(model), grads=True)
    assert graph.facts.error is None
    assert all(node.grad for node in graph.nodes if node.is_parameter)


def test_from_tensor_adds_nothing_to_a_retained_gradient():
    model = mlp()
    hidden = model[0](X)
    hidden.retain_grad()
    loss = (2 * hidden).sum()
    dotgrad.from_tensor(loss, model, grads=True)
    loss.backward()
    assert hidden.grad.eq(2).all()


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("cudnn RNN backward can only be called in training mode", "call train"),
        ("call `fabric.backward(loss)` instead of `loss.backward()`.", "dotgrad record"),
    ],
)
def test_an_error_that_only_measuring_causes_is_no_fault_of_the_model(message, advice):
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

        @staticmethod
        def backward(ctx, gradient):
            raise RuntimeError(message)

    with pytest.raises(dotgrad.DotgradError, match=advice):
        dotgrad.from_tensor(Kernel.apply(mlp()(X)), grads=True)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cudnn_rnn_in_evaluation_mode_is_declined():
    with pytest.raises(dotgrad.DotgradError, match="evaluation mode"):
        dotgrad.capture(nn.LSTM(4, 4).cuda().eval(), X.cuda(), grads=True)


def test_a_write_through_an_overload_of_an_aten_op_is_undone():
    model = Layer("large tensor")
    model.act = lambda layer, _: torch.ops.aten.mul_.Scalar(layer.held[0], 2)
    dotgrad.capture(model, X)
    assert model.held[0].eq(1).all()


@pytest.mark.parametrize(
    "write",
    [
        lambda held: held.numpy().fill(0),
        lambda held: torch.neg_(input=held),
        lambda held: held.view(torch.int32).__ilshift__(1),
        lambda held: nn.functional.batch_norm(
            torch.zeros(2, held.numel()), held.view(-1), torch.ones(held.numel()), training=True
        ),
    ],
    ids=["numpy", "keyword", "shift", "running mean"],
)
def test_an_unusual_write_to_a_large_tensor_is_undone(write):
    model = Layer("large tensor")
    model.act = lambda layer, _: write(layer.held[0])
    dotgrad.capture(model, X)
    assert model.held[0].eq(1).all()
    model(X)
    assert not model.held[0].eq(1).any()
