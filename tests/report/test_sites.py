"""Sphinx and MkDocs, really building the examples and the project's own docs."""

import io
import os
import re
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest

from tests.nets import torchviz_dot, unrolled_rnn
from tests.support import CORPUS, ROOT, need_module

BROKEN = 'digraph {\n  a -> b\n  c [label="never closed]\n}\n'


def run(module, *arguments):
    need_module(module)
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)


@pytest.fixture
def examples(tmp_path):
    shutil.copytree(CORPUS, tmp_path / "corpus")
    return shutil.copytree(ROOT / "examples", tmp_path / "examples")


def sphinx_project(folder, page):
    (folder / "conf.py").write_text('extensions = ["dotgrad.integrations.sphinx"]')
    (folder / "index.rst").write_text(f"Title\n=====\n\n{page}\n")


def mkdocs_project(folder, page):
    (folder / "docs").mkdir()
    (folder / "docs" / "index.md").write_text(page)
    settings = "site_name: s\nplugins: [dotgrad, search]\nmarkdown_extensions: [admonition]"
    (folder / "mkdocs.yml").write_text(settings)
    return need_module("mkdocs.config").load_config(str(folder / "mkdocs.yml"))


def mkdocs_build(config):
    need_module("mkdocs.commands.build").build(config)


def test_the_sphinx_example_builds_live_reports_from_rst_and_myst(examples, visit):
    need_module("myst_parser")
    built = run("sphinx", "-W", "-j2", examples / "sphinx", examples / "out")
    assert built.returncode == 0, built.stderr
    reader = visit(examples / "out" / "index.html")
    reader.nth(0).view.locator(".block").first.click()
    assert len(reader.nth(0).trail) == 2
    assert reader.nth(1).texts(".items li")
    assert visit(examples / "out" / "myst.html").titles(".block")


def test_latex_gets_a_still_picture(examples):
    need_module("myst_parser")
    built = run("sphinx", "-W", "-b", "latex", examples / "sphinx", examples / "out")
    assert built.returncode == 0, built.stderr
    tex = next((examples / "out").glob("*.tex")).read_text(encoding="utf-8")
    names = re.findall(r"sphinxincludegraphics\{\{(.*?)\}\.pdf\}", tex)
    assert len(names) == 3
    picture = io.BytesIO((examples / "out" / f"{names[0]}.pdf").read_bytes())
    assert "Conv" in need_module("pypdf").PdfReader(picture).pages[0].extract_text()


def test_sphinx_rebuilds_for_a_changed_graph_and_keeps_failing_on_a_bad_one(tmp_path):
    sphinx_project(tmp_path, '.. dotgrad:: "my net.dot"')
    graph = tmp_path / "my net.dot"

    def build(text):
        if text is not None:
            graph.write_text(text)
        return run("sphinx", tmp_path, tmp_path / "out")

    for steps in (6, 9):
        assert build(torchviz_dot(unrolled_rnn(steps))).returncode == 0
        assert f"×{steps - 1}" in (tmp_path / "out" / "index.html").read_text(encoding="utf-8")
    for failed in (build(BROKEN), build(None)):
        assert failed.returncode == 1
        assert re.search(r"index\.rst:4: .*my net\.dot:3: ", failed.stderr), failed.stderr
        assert "Traceback" not in failed.stderr


def test_the_mkdocs_example_builds_live_reports(examples, visit):
    built = run("mkdocs", "build", "--strict", "-f", examples / "mkdocs" / "mkdocs.yml")
    assert built.returncode == 0, built.stderr
    reader = visit(examples / "mkdocs" / "site" / "index.html")
    reader.nth(0).view.locator(".block").first.click()
    assert len(reader.nth(0).trail) == 2
    assert reader.nth(1).texts(".items li")


def test_mkdocs_leaves_examples_alone_and_watches_the_graph(tmp_path):
    example = "````text\n```dotgrad\ngraph: absent.dot\n```\n````\n"
    config = mkdocs_project(
        tmp_path, f"{example}\n!!! note\n    ~~~dotgrad\n    ../net.dot\n    ~~~\n"
    )
    (tmp_path / "net.dot").write_text(torchviz_dot(unrolled_rnn(6)))
    mkdocs_build(config)
    html = (tmp_path / "site" / "index.html").read_text(encoding="utf-8")
    assert "graph: absent.dot" in html
    assert re.search(
        r'class="admonition note">\s*<p[^>]*>Note</p>\s*<div class="dotgrad-report">', html
    )
    assert "shadowRoot" not in (tmp_path / "site" / "search" / "search_index.json").read_text()
    server = Mock()
    config.plugins["dotgrad"].on_serve(server, config=config, builder=None)
    server.watch.assert_any_call(os.path.realpath(tmp_path / "net.dot"))


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("graph: bad.dot", r"bad\.dot:3: "),
        ("graph: gone.dot", r"gone\.dot: cannot be read"),
        ("graph: bad.dot\ncolour: grad", "no option 'colour'"),
        ("graph: bad.dot\nheight: 1px;color:red", "height must be a length"),
        ("title: nothing", "needs a line `graph: FILE`"),
        ("graph: [", "not YAML"),
    ],
)
def test_mkdocs_fails_with_the_file_and_the_line(tmp_path, caplog, block, complaint):
    config = mkdocs_project(tmp_path, f"---\ntitle: T\n---\n\nText.\n\n```dotgrad\n{block}\n```\n")
    (tmp_path / "docs" / "bad.dot").write_text(BROKEN)
    with pytest.raises(SystemExit):
        mkdocs_build(config)
    assert re.search(rf"index\.md:7: .*{complaint}", caplog.text)


def test_the_manual_builds_as_a_site_with_live_reports(tmp_path, visit):
    built = run("mkdocs", "build", "--strict", "-f", ROOT / "mkdocs.yml", "-d", tmp_path / "site")
    assert built.returncode == 0, built.stderr
    # MkDocs' search needs a server.
    (tmp_path / "site" / "search" / "main.js").write_text("")
    reader = visit(tmp_path / "site" / "gallery.html")
    assert all(reader.nth(index).titles() for index in range(5))
