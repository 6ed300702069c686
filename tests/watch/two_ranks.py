"""Run by both ranks. Each writes the rules that its watched runs have reported."""

import gc
import json
from contextlib import suppress
from pathlib import Path

import torch
import torch._dynamo
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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
    for case in (ddp, fsdp, fsdp_never_cleared, past_the_wrapper, unused):
        with suppress(RuntimeError), dotgrad.watch() as run:
            case()
        found[case.__name__] = [finding.rule for finding in dotgrad.check(run).findings]
    Path(f"rank{distributed.get_rank()}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()
