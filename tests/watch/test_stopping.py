"""A stop that the user asks for, in a real process."""

import gzip
import os
import sys

import pytest

import dotgrad
from tests.support import cli_process

SCRIPT = """\
import atexit, contextlib, gzip, multiprocessing, os, signal, subprocess, sys, torch

def save(*_):
    open("best.pt", "w").write("untrained")

def work(_):
    signal.signal(signal.SIGTERM, save)
    return os.getpid()

class Worker(torch.utils.data.Dataset):
    def __len__(self): return 20
    def __getitem__(self, index): return torch.ones(4) * (index != 2), os.getpid()
    def __del__(self): save()

atexit.register(save)
log, packed = open("train.log", "w"), gzip.open("train.gz", "wt")
tee = subprocess.Popen("cat > piped.log", shell=True, stdin=subprocess.PIPE, text=True)
pool, helper = multiprocessing.get_context("fork").Pool(1), subprocess.Popen(["sleep", "60"])
workers = [helper.pid, *pool.map(work, [0])]
model = torch.nn.Linear(4, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(Worker(), num_workers=1, multiprocessing_context="fork")
with contextlib.ExitStack() as stack:
    stack.callback(save)
    for step, (x, pid) in enumerate(loader, 1):
        print(*workers, int(pid))
        for file in (log, packed, tee.stdin):
            file.write(f"{step} ")
        try:
            optimizer.zero_grad()
            model(x).abs().sqrt().sum().backward()
            optimizer.step()
        except BaseException:
            save()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and runs cat and sleep")
@pytest.mark.parametrize(
    ("command", "status"),
    [("record --step 3", 0), ("watch --steps 2", 0), ("watch --stop-on error", 1)],
)
def test_no_more_code_runs_and_nothing_is_lost_or_left_behind(tmp_path, command, status):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "best.pt").write_text("trained")
    result = cli_process(*command.split(), "-o", "out.json", "train.py", cwd=tmp_path)
    assert result.returncode == status, result.stderr
    assert dotgrad.read(tmp_path / "out.json").nodes
    assert (tmp_path / "best.pt").read_text() == "trained"
    logs = [(tmp_path / name).read_text() for name in ("train.log", "piped.log")]
    assert [*logs, gzip.decompress((tmp_path / "train.gz").read_bytes()).decode()] == ["1 2 3 "] * 3
    assert len(result.stdout.splitlines()) == 3
    for worker in set(result.stdout.split()):
        with pytest.raises(ProcessLookupError):
            os.kill(int(worker), 0)
