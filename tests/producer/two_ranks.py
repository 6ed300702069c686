"""What `test_distributed.py` runs on two ranks. A failed assertion ends the rank."""

import contextlib
import copy
import functools
import gc
import math
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import dotgrad
from tests.support import cli

X = torch.linspace(-1, 1, 10).view(2, 5)


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(5, 4)
        self.block = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.head, self.reentrant = nn.Linear(4, 3), reentrant
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, fail=False):
        x = self.stem(x)
        if self.reentrant is None:
            x = self.block(x)
        else:
            x = checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.head(x[:, 99] if fail else x)


def loss_of(output):
    return output.sin().sum()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@functools.cache
def mesh():
    return init_device_mesh("cpu", (2,))


def sharded(model):
    model.block = checkpoint_wrapper(model.block) if model.reentrant is None else model.block
    fully_shard(model.block, mesh=mesh())
    return fully_shard(model, mesh=mesh())


def split(model):
    plan = {"block.0": ColwiseParallel(), "block.2": RowwiseParallel()}
    return parallelize_module(model, mesh(), plan)


def assert_healthy(graph, measured):
    """Each parameter is there once, whole, with the gradient of an unsharded model."""
    plain = Net()
    loss_of(plain(X)).backward()
    nodes = [node for node in graph.nodes if node.is_parameter]
    assert sorted((node.name, node.shape) for node in nodes) == sorted(
        (name, tuple(one.shape)) for name, one in plain.named_parameters()
    )
    assert graph.title == "Net"
    assert dotgrad.check(graph).findings == []
    for node in nodes if measured else ():
        expected = plain.get_parameter(node.name).grad.norm().item()
        assert math.isclose(node.grad.norm, expected, rel_tol=1e-4), node


def trained(model, look):
    """The gradients of two steps of two micro-batches, with `look` called at every turn."""
    results, optimizer = [], torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for last in (False, True):
            held = [*map(id, model.parameters())]
            look(model, None)
            assert [*map(id, model.parameters())] == held
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(last)
            loss = loss_of(model(X + distributed.get_rank()))
            look(model, loss)
            loss.backward()
        results += [whole(one.grad).clone() for one in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()
    return results


def look_in_every_way(model, loss):
    if loss is not None:
        with contextlib.suppress(dotgrad.DotgradError):
            dotgrad.from_tensor(loss, model, grads=True)
    elif not isinstance(model, nn.parallel.DistributedDataParallel) or distributed.get_rank() == 0:
        dotgrad.capture(model, X)
        with contextlib.suppress(dotgrad.DotgradError):
            dotgrad.capture(model, X, grads=True)
        with contextlib.suppress(IndexError):
            dotgrad.capture(model, X, kwargs={"fail": True})


def ddp(**options):
    return lambda model: nn.parallel.DistributedDataParallel(model, **options)


def check_models():
    for wrap, checkpoints in (
        (sharded, (False, True)),
        (split, (None,)),
        (ddp(), (True,)),
        (ddp(find_unused_parameters=True), (None,)),
        (ddp(static_graph=True), (None, True)),
    ):
        model = wrap(Net())
        assert_healthy(dotgrad.capture(model, X), measured=False)
        assert_healthy(dotgrad.capture(model, X, grads=True, loss=loss_of), measured=True)
        for reentrant in checkpoints:
            expected = trained(wrap(Net(reentrant)), lambda *_: None)
            found = trained(wrap(Net(reentrant)), look_in_every_way)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
    for wrap in (sharded, split):
        model = wrap(Net())
        assert_healthy(dotgrad.from_tensor(loss_of(model(X)), model, grads=True), measured=True)
        assert_healthy(dotgrad.capture(wrap(Net(True)), X, grads=True, loss=loss_of), measured=True)

    # An output that is a DTensor gets the same cotangent as a plain one.
    block = Net().block
    split_block = parallelize_module(
        copy.deepcopy(block), mesh(), {"2": ColwiseParallel(use_local_output=False)}
    )
    last = [dotgrad.capture(one, X[:, :4], grads=True).nodes[-1] for one in (block, split_block)]
    assert last[0].grad == last[1].grad

    layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 16))
    fully_shard(layers[0], mesh=mesh())
    graph = dotgrad.capture(fully_shard(layers, mesh=mesh()), torch.ones(2, 4))
    assert dotgrad.diff(dotgrad.read(Path(__file__).parent / "baselines/sharded.json"), graph).equal

    model = sharded(Net())
    try:
        dotgrad.capture(model.block, X[:, :4])
    except dotgrad.DotgradError:
        model(X).sum().backward()
    else:
        raise AssertionError("a part became the root")


SCRIPT = """
from tests.producer.two_ranks import Net, X, loss_of, {wrap}
model, example_inputs = {wrap}(Net()), X
if __name__ == "__main__":
    loss_of(model(X)).backward()
"""


def check_commands():
    for wrap in ("sharded", "split"):
        script = Path(f"{wrap}{distributed.get_rank()}.py")
        script.write_text(SCRIPT.format(wrap=wrap))
        options = ("--grads", "-o", wrap + "{rank}.json")
        for command in (
            ("export", script, "--loss", "loss_of", *options),
            ("record", "--continue", *options, script),
        ):
            result = cli(*command)
            assert result.exit_code == 0, result.stderr
            assert_healthy(dotgrad.read(script.with_suffix(".json")), measured=True)
            script.with_suffix(".json").unlink()


def main():
    gc.freeze()  # dotgrad searches the heap, and need not search what the imports made.
    distributed.init_process_group("gloo")
    check_models()
    check_commands()
    distributed.destroy_process_group()
