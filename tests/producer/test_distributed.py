"""Two real processes on gloo. Starting them is slow, so each test holds many checks."""

import os
import socket
import subprocess
import sys

import pytest

import dotgrad
from tests.support import ROOT, backward_graph, cli, need_module

torch = need_module("torch")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def run_two_ranks(folder, *arguments):
    """As torchrun does, without the cost of a third process that imports torch."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
    }
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, *arguments],
                cwd=folder,
                env=environment | {"RANK": rank},
                stderr=log,
            )
            for rank in "01"
        ]
    try:
        codes = [rank.wait(timeout=180) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0, 0], (folder / "log").read_text()


def test_sharded_and_replicated_models_are_measured_and_train_as_before(tmp_path):
    if not hasattr(need_module("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    run_two_ranks(tmp_path, "-c", "from tests.producer.two_ranks import main; main()")


SKIPPING = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        return self.body(x) if torch.distributed.get_rank() else self.extra(self.body(x)).tanh()

torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Net())
while True:
    model(torch.randn(2, 4)).sum().backward()
"""


def test_a_rank_that_skips_a_module_does_not_hang_the_other(tmp_path):
    (tmp_path / "train.py").write_text(SKIPPING)
    run_two_ranks(tmp_path, "-m", "dotgrad", "record", "--grads", "-o", "{rank}.json", "train.py")
    paths = [tmp_path / f"{rank}.json" for rank in (0, 1)]
    graphs = [dotgrad.read(path) for path in paths]
    found = [[one[:3] for one in dotgrad.check(graph).findings] for graph in graphs]
    assert found == [[], [("unused", "warning", "extra")]]
    nodes = [node for graph in graphs for node in backward_graph(graph).nodes]
    assert all(node.grad for node in nodes if not node.status)
    assert "Tanh" in cli("diff", *paths).stdout
