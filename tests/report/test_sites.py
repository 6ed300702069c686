"""Sphinx and MkDocs, really building the examples and the project's own docs."""

import io
import os
import re
import shutil
import subprocess
import sys
import textwrap
from unittest.mock import Mock

import pytest

from tests.nets import torchviz_dot, unrolled_rnn
from tests.report.reader import SITE, Reader
from tests.support import CORPUS, ROOT, need_module

BROKEN = 'digraph {\n  a -> b\n  c [label="never closed]\n}\n'


def sphinx(*arguments):
    """The exit code. The messages go to `capsys`."""
    return need_module("sphinx.cmd.build").main(["-q", *map(str, arguments)])


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    shutil.copytree(CORPUS, folder / "corpus")
    return shutil.copytree(ROOT / "examples", folder / "examples")


@pytest.fixture(scope="module")
def sphinx_site(examples):
    """Built in a process of its own, since Sphinx forks to work in parallel."""
    need_module("myst_parser")
    options = ["-W", "-j2", "-d", examples / "doctrees", examples / "sphinx", examples / "html"]
    command = [sys.executable, "-m", "sphinx", *options]
    built = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    assert built.returncode == 0, built.stderr
    return examples / "html"


def sphinx_project(folder, page):
    (folder / "conf.py").write_text('extensions = ["dotgrad.integrations.sphinx"]')
    (folder / "index.rst").write_text(f"Title\n=====\n\n{page}\n")


def mkdocs_config(path, **settings):
    return need_module("mkdocs.config").load_config(str(path), **settings)


def mkdocs_project(folder, page, **settings):
    (folder / "docs").mkdir()
    (folder / "docs" / "index.md").write_text(page)
    usual = "site_name: s\nplugins: [dotgrad, search]\nmarkdown_extensions: [admonition]"
    (folder / "mkdocs.yml").write_text(usual)
    return mkdocs_config(folder / "mkdocs.yml", **settings)


def mkdocs_build(config):
    need_module("mkdocs.commands.build").build(config)


def test_the_sphinx_example_builds_live_reports_from_rst_and_myst(sphinx_site, visit):
    reader = visit(sphinx_site / "index.html")
    reader.nth(0).view.locator(".block").first.click()
    assert len(reader.nth(0).trail) == 2
    assert reader.nth(1).texts(".items li")
    assert visit(sphinx_site / "myst.html").titles(".block")


def test_sphinxs_search_knows_the_pages_words_and_not_the_reports(sphinx_site, visit):
    page = visit(sphinx_site / "index.html").page
    page.add_script_tag(path=sphinx_site / "_static" / "searchtools.js")
    html = (sphinx_site / "index.html").read_text(encoding="utf-8")
    excerpts = page.evaluate("(html) => Search.htmlToText(html)", html)
    sources = [each.read_text(encoding="utf-8") for each in (sphinx_site / "_sources").iterdir()]
    assert set() < set(excerpts.split()) <= set(" ".join(sources).split())
    index = (sphinx_site / "searchindex.js").read_text(encoding="utf-8")
    assert not re.search("trust|zoom|batchnorm", index)


def test_latex_gets_a_still_picture(examples, sphinx_site):
    out = examples / "latex"
    assert sphinx("-W", "-b", "latex", "-d", examples / "doctrees", examples / "sphinx", out) == 0
    tex = next(out.glob("*.tex")).read_text(encoding="utf-8")
    names = re.findall(r"sphinxincludegraphics\{\{(.*?)\}\.pdf\}", tex)
    assert len(names) == 3
    picture = io.BytesIO((out / f"{names[0]}.pdf").read_bytes())
    assert "Conv" in need_module("pypdf").PdfReader(picture).pages[0].extract_text()


def test_sphinx_rebuilds_for_a_changed_graph_and_keeps_failing_on_a_bad_one(tmp_path, capsys):
    sphinx_project(tmp_path, '.. dotgrad:: "my net.dot"')
    graph = tmp_path / "my net.dot"
    for steps in (6, 9):
        graph.write_text(torchviz_dot(unrolled_rnn(steps)))
        assert sphinx(tmp_path, tmp_path / "out") == 0
        assert f"×{steps - 1}" in (tmp_path / "out" / "index.html").read_text(encoding="utf-8")
    graph.write_text(BROKEN)
    for _ in range(2):
        assert sphinx(tmp_path, tmp_path / "out") == 1
        messages = capsys.readouterr().err
        assert re.search(r"index\.rst:4: .*my net\.dot:3: ", messages), messages
        assert "Traceback" not in messages


def test_the_mkdocs_example_builds_live_reports(examples, visit):
    mkdocs_build(mkdocs_config(examples / "mkdocs" / "mkdocs.yml", strict=True))
    reader = visit(examples / "mkdocs" / "site" / "index.html")
    reader.nth(0).view.locator(".block").first.click()
    assert len(reader.nth(0).trail) == 2
    assert reader.nth(1).texts(".items li")


def test_reports_survive_materials_instant_navigation(tmp_path, tabs):
    need_module("material")
    theme = {"name": "material", "font": False, "features": ["navigation.instant"]}
    config = mkdocs_project(tmp_path, "# Home", theme=theme, site_url=SITE, plugins=["dotgrad"])
    for name, steps in (("Short", 6), ("Long", 9)):
        (tmp_path / f"{name}.dot").write_text(torchviz_dot(unrolled_rnn(steps)))
        (tmp_path / "docs" / f"{name}.md").write_text(f"```dotgrad\n../{name}.dot\n```\n")
    mkdocs_build(config)

    def serve(route):
        path = tmp_path / "site" / route.request.url.removeprefix(SITE)
        route.fulfill(path=path / "index.html" if path.is_dir() else path)

    page = tabs.opened({})
    page.route(f"{SITE}**", serve)
    page.goto(SITE, wait_until="networkidle")
    page.evaluate("window.isSameDocument = true")
    for name, repeats in (("Short", 5), ("Home", 0), ("Short", 5), ("Long", 8)):
        page.locator(".md-nav--primary").get_by_role("link", name=name).click()
        page.wait_for_function(
            "(name) => document.querySelector('h1').textContent === name", arg=name
        )
        if repeats:
            reader = Reader(page).nth(0)
            reader.view.locator(".block", has_text=f"×{repeats}").click()
            reader.keys("]", "n")
            assert reader.view.get_by_role("spinbutton").input_value() == "2"
    assert page.evaluate("window.isSameDocument")
    page.context.close()
    assert tabs.release() == []


@pytest.fixture(scope="module")
def material_page(tmp_path_factory):
    need_module("material")
    folder = tmp_path_factory.mktemp("material")
    block, text = "```dotgrad\n../net.dot\n```\n\n", "Text.\n\n" * 60
    tabs = '=== "One"\n    Text.\n\n=== "Two"\n' + textwrap.indent(block, "    ")
    config = mkdocs_project(
        folder,
        f"# Home\n\n{block}{block}## Below\n\n{text}{tabs}{text}",
        theme={"name": "material", "font": False},
        plugins=["dotgrad"],
        markdown_extensions=[{"pymdownx.tabbed": {"alternate_style": True}}],
    )
    (folder / "net.dot").write_text(torchviz_dot(unrolled_rnn(6)))
    mkdocs_build(config)
    return folder / "site" / "index.html"


def test_a_link_to_a_heading_below_reports_lands_on_it(material_page, visit):
    page = visit(material_page, "#below").page
    page.locator(".report.live").nth(2).wait_for(state="attached")
    assert 0 <= page.locator("#below").bounding_box()["y"] < 120


def test_a_link_to_a_report_in_a_closed_tab_opens_the_tab(material_page, visit):
    page = visit(material_page).page
    host = page.locator(".tabbed-block [data-started]")
    assert not host.is_visible()
    name = host.get_attribute("data-started")
    page = visit(material_page, f"#report={name}").page
    page.locator(".tabbed-block .report.live .block").first.wait_for()
    assert abs(page.locator(".tabbed-block .report").bounding_box()["y"]) < 120


def test_a_blog_shows_each_posts_own_report_on_every_page(tmp_path):
    need_module("material")
    block = "```dotgrad\ngraph: /net.dot\ntitle: {}\n```\n"
    theme = {"name": "material", "font": False}
    posts = tmp_path / "docs" / "blog" / "posts"
    config = mkdocs_project(tmp_path, "# Home", theme=theme, plugins=["material/blog", "dotgrad"])
    posts.mkdir(parents=True)
    (tmp_path / "docs" / "net.dot").write_text("digraph { a -> b }")
    (posts.parent / "index.md").write_text("# Blog\n\n" + block.format("OfTheIndex"))
    (posts / "p.md").write_text("---\ndate: 2024-01-01\n---\n# P\n\n" + block.format("OfThePost"))
    mkdocs_build(config)
    for page, titles in (("", ["Index", "Post"]), ("archive/2024", ["Post"])):
        html = (tmp_path / "site" / "blog" / page / "index.html").read_text(encoding="utf-8")
        assert list(dict.fromkeys(re.findall(r"OfThe(\w+)", html))) == titles


@pytest.mark.parametrize(
    "block",
    [
        '```dotgrad title="My net"\nnet.dot\n```',
        "``` { .dotgrad title='My net' height=300 }\ngraph: net.dot\n```",
        "> Text.\n> ```dotgrad\n> graph: net.dot\n>\n> title: My net\n> ```\n> More.",
    ],
)
def test_a_block_with_options_on_its_fence_or_in_a_quote(tmp_path, block):
    config = mkdocs_project(tmp_path, f"# Home\n\n{block}\n")
    (tmp_path / "docs" / "net.dot").write_text("digraph { a -> b }")
    mkdocs_build(config)
    html = (tmp_path / "site" / "index.html").read_text(encoding="utf-8")
    assert re.search(r"<h2[^>]*>\s*My net", html)
    assert html.count("<blockquote>") == block.startswith(">")
    assert '<p><div class="dotgrad' not in html


def test_sphinx_reads_its_pages_again_after_an_upgrade(monkeypatch):
    extension = need_module("dotgrad.integrations.sphinx")
    before = extension.setup(Mock())["env_version"]
    monkeypatch.setattr(extension, "__version__", "9.9")
    assert extension.setup(Mock())["env_version"] != before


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
    mkdocs_build(mkdocs_config(ROOT / "mkdocs.yml", strict=True, site_dir=str(tmp_path / "site")))
    # MkDocs' search needs a server.
    (tmp_path / "site" / "search" / "main.js").write_text("")
    reader = visit(tmp_path / "site" / "gallery.html")
    assert all(reader.nth(index).titles() for index in range(5))
    too_wide = """[...document.querySelectorAll(".section table")]
        .filter((table) => table.scrollWidth > table.closest(".section").offsetWidth)
        .map((table) => table.rows[0].innerText)"""
    for source in (ROOT / "docs").rglob("*.md"):
        page = (tmp_path / "site" / source.relative_to(ROOT / "docs")).with_suffix(".html")
        reader.page.goto(page.as_uri())
        assert reader.page.evaluate(too_wide) == [], page.name
