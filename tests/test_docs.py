"""Runs every shell and Python example in the README and the manual, and checks the output shown.

A `text` block right after an example is its output, in which `[...]` stands for any text.
`pytest --update-golden` rewrites the blocks that no longer match.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from dotgrad.cli import main
from dotgrad.transforms.check.rules import RULES, RUN_RULES
from tests.support import CORPUS, ROOT, need_module, need_program

README, REFERENCE = ROOT / "README.md", ROOT / "docs" / "reference"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(
    r"^```(?P<language>sh|python)\n(?P<code>.*?)^```$(?:\n\n```text\n(?P<output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)
# These two install the project. tests/test_release.py runs the first, and CI the second.
SET_UP = "python3 -m venv"
# Measured numbers round differently from one processor to the next.
MEASURED = re.compile(r"(?<![\w.])\d+(\.\d+(e[+-]\d+)?|e[+-]\d+)")


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples_of(page):
    return [one for one in EXAMPLE.finditer(text_of(page)) if not one["code"].startswith(SET_UP)]


def outputs_of(examples, folder):
    shutil.copytree(CORPUS, folder / "corpus")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [sys.executable, "-u", Path(__file__).with_name("run_examples.py")],
        cwd=folder,
        env=os.environ | {"PATH": path, "PYTHONUTF8": "1", "COLUMNS": "100"},
        input=json.dumps([one.group("language", "code") for one in examples]),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=400,
    )
    *outputs, rest = result.stdout.split("\f")
    assert result.returncode == 0, rest
    return outputs


def is_shown(output, shown):
    output, shown = (" ".join(MEASURED.sub("0", text).split()) for text in (output, shown))
    pattern = ".*".join(re.escape(part.strip()) for part in shown.split("[...]"))
    return bool(re.fullmatch(pattern, output))


@pytest.mark.parametrize("page", [*filter(examples_of, PAGES)], ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, request):
    need_program("bash")
    examples, text = examples_of(page), text_of(page)
    if re.search(r"import torch|--run|dotgrad (export|record|watch)", text):
        need_module("torch")
    for example, output in reversed([*zip(examples, outputs_of(examples, tmp_path), strict=True)]):
        if example["output"] is not None and not is_shown(output, example["output"]):
            start, end = example.span("output")
            text = text[:start] + output.strip("\n") + "\n" + text[end:]
    if request.config.getoption("--update-golden"):
        page.write_text(text, encoding="utf-8", newline="\n")
    assert text_of(page) == text, "if this is meant, run `pytest --update-golden`"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", text_of(page))
    targets = re.findall(r'(?:\]\(|src=")(?!https?:|#)([^)#"]+)', prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_rule_has_an_example_that_causes_its_finding():
    sections = dict(re.findall(r"(?ms)^### (\S+)$(.*?)(?=^##|\Z)", text_of(REFERENCE / "rules.md")))
    for rule in (*(rule.name for rule in RULES), *RUN_RULES):
        assert f"[{rule}]" in EXAMPLE.search(sections[rule])["output"]


def test_each_option_is_in_the_reference():
    named = set(re.findall(r"-[-\w]+", text_of(REFERENCE / "options.md")))
    context = click.Context(main)
    for name in main.list_commands(context):
        for option in main.get_command(context, name).params:
            assert isinstance(option, click.Argument) or named & {
                *option.opts,
                *option.secondary_opts,
            }


def test_ci_runs_the_readmes_test_command():
    (command,) = [
        one["code"] for one in EXAMPLE.finditer(text_of(README)) if "pytest" in one["code"]
    ]
    assert command in (ROOT / ".ci" / "run").read_text()
