"""Run by both ranks. Each writes the rules that its watched runs have reported."""

import gc
import json
from contextlib import suppress
from pathlib import Path

import torch
import torch._dynamo
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import dotgrad
from tests.watch.runs import cross_entropy, mlp, train


def sharded():
    model, mesh = mlp(), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def ddp():
    model = DistributedDataParallel(mlp())
    train(model, lambda step: cross_entropy(model))


def fsdp():
    model = sharded()
    train(model, lambda step: cross_entropy(model))


def ddp_with_own_parameters():
    inner = mlp()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["2.bias"])
    nn.init.zeros_(inner[2].bias)
    model = DistributedDataParallel(inner)
    train(model, lambda step: cross_entropy(model))


def fsdp1():
    model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"), use_orig_params=True)
    train(model, lambda step: cross_entropy(model))


def pipeline():
    """The stages begin with equal weights under equal names."""
    torch.manual_seed(0)
    stage, hidden = mlp(8, 8), torch.empty(12, 8)
    optimizer = torch.optim.SGD(stage.parameters(), 0.1)
    for _ in range(6):
        optimizer.zero_grad()
        if distributed.get_rank() == 0:
            out = stage(torch.randn(12, 8))
            distributed.send(out.detach(), 1)
            distributed.recv(hidden, 1)
            out.backward(hidden)
        else:
            distributed.recv(hidden, 0)
            received = hidden.clone().requires_grad_()
            stage(received).square().mean().backward()
            distributed.send(received.grad, 0)
        optimizer.step()


def fsdp_never_cleared():
    model = sharded()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        cross_entropy(model).backward()
        optimizer.step()


def past_the_wrapper():
    model = DistributedDataParallel(mlp())
    train(model, lambda step: cross_entropy(model.module))


def unused():
    inner = mlp()
    inner[0].spare = nn.Linear(2, 2)
    model = DistributedDataParallel(inner)
    train(model, lambda step: cross_entropy(model))


if __name__ == "__main__":
    gc.freeze()  # Traced steps then need not search what the imports have made.
    distributed.init_process_group("gloo")
    torch.manual_seed(distributed.get_rank())
    found = {}
    faulty = fsdp_never_cleared, past_the_wrapper, unused
    for case in (ddp, ddp_with_own_parameters, fsdp, fsdp1, *faulty, pipeline):
        with suppress(RuntimeError), dotgrad.watch() as run:
            case()
        found[case.__name__] = [finding.rule for finding in dotgrad.check(run).findings]
    Path(f"rank{distributed.get_rank()}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()
