"""Each printed format: ten times the size may cost twelve times as much."""

import io
import logging

import dotgrad
from benchmarks.measure import Row, of_call
from dotgrad.base.collector import collector_paused


def lines(template, count):
    return "".join(template.format(n=n, last=n - 1) + "\n" for n in range(1, count))


def dot(count):
    return "digraph {\n" + lines("{last} -> {n}", count) + "}\n"


TEXTS = {
    "DOT of two ranks in a log": lambda count: "".join(
        f"[rank{rank}]: 2025-01-02 10:00:01,123 - INFO - {line}\n"
        for line in dot(count // 2).splitlines()
        for rank in range(2)
    ),
    "`fx` graph": lambda count: (
        "graph():\n"
        + lines(
            "%x{n} : [num_users=1] = call_method[target=sin](args = (%x{last},), kwargs = {{}})",
            count,
        )
    ),
    "`fx` code": lambda count: (
        "def forward(self, x0):\n"
        + lines('x{n}: "f32[2]" = torch.ops.aten.sin.default(x{last});  x{last} = None', count)
    ),
    "`torchscript`": lambda count: (
        "graph(%0 : Tensor):\n" + lines("%{n} : Tensor = aten::sin(%{last})", count)
    ),
    "`hook-log`": lambda count: lines("fc{n} | grad_output norm: 0.5", count),
    "`grad-fn`": lambda count: lines("<SinBackward0 object at 0x{n}>", count),
    "`anomaly`": lambda count: (
        "Error detected in SinBackward0. Traceback of forward call:\n"
        + lines('  File "net.py", line {n}, in forward', count)
    ),
    "`grad-norms`": lambda count: lines("h.{n}.weight: grad_norm=0.5", count),
    "`torchinfo`": lambda count: (
        "Layer (type:depth-idx)  Output Shape  Param #\n"
        + lines("├─Linear: 1-{n}  [1, 8]  72", count)
    ),
    "`modules`": lambda count: "Net(\n" + lines("  ({n}): ReLU()", count) + ")",
}


def read(text):
    with collector_paused():  # As on the command line.
        dotgrad.read_all(io.StringIO(text))


def rows(folder):
    logging.disable()
    for name, make in TEXTS.items():
        small, large = (
            of_call(lambda text=text: read(text)) for text in (make(2_000), make(20_000))
        )
        yield Row(f"`read`, {name}, 20,000 lines", large, "itself at 2,000", small, 12)
    logging.disable(logging.NOTSET)
