"""The ways in which printed text arrives: each takes clean text and gives it wrapped."""

import html


def _each_line(template):
    def wrap(text):
        rows = enumerate(text.splitlines(), 1)
        return "".join(template.format(line=line, number=number) + "\n" for number, line in rows)

    return wrap


WRAPPINGS = {
    "comment": _each_line("# {line}"),
    "indented comment": _each_line("    // {line}"),
    "quote": _each_line("> > {line}"),
    "break": _each_line("{line} <br>"),
    "colour": _each_line("\x1b[1;32m{line}\x1b[0m"),
    "logging": _each_line("2024-03-01 12:00:01,123 - train.loop - INFO - {line}"),
    "default logging": _each_line("INFO:root:{line}"),
    "level": _each_line("INFO {line}"),
    "loguru": _each_line("2024-03-01 12:00:01.123 | INFO     | __main__:<module>:12 - {line}"),
    "hydra": _each_line("[2024-03-01 12:00:01,123][__main__][INFO] - {line}"),
    "ci": _each_line("2024-03-01T12:00:01.1234567Z {line}"),
    "clock": _each_line("[12:00:01] {line}"),
    "glog": _each_line("[rank0]:I0301 12:00:01.123000 4242 torch/fx/graph.py:12] {line}"),
    "jit log": _each_line("[DUMP graph_executor.cpp:049] {line}"),
    "container": _each_line("trainer-1  | {line}"),
    "line numbers": _each_line("{number:6}\t{line}"),
    "fence": lambda text: f"Here is what I get:\n\n```text\n{text}\n```\nAny idea why?\n",
    "html": lambda text: "<pre><code>" + html.escape(text, quote=False) + "</code></pre>",
    "one html line": lambda text: text.replace("\n", "<br/>"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "double spacing": lambda text: text.replace("\n", "\n\n"),
}
