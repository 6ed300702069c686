"""How the ES modules become one script."""

import pytest

import dotgrad
from dotgrad.writers.html.script import linked_script
from dotgrad.writers.html.templates import built_in_folder
from tests.nets import unrolled_rnn


def linked(**modules):
    return linked_script(lambda name: (modules[name[3:-3]], name))


def test_a_module_keeps_its_names_to_itself(visit):
    script = linked(
        main='import { a as first } from "./one.js";\nimport {\n  a,\n} from "./two.js";\n'
        "const own = 0;\nresult = [first(), a, own, typeof secret];",
        one="const own = 1, secret = 1;\nexport function a() { return own; }",
        two='import { a as b } from "./one.js";\nconst own = 2;\nexport const a = b() + own;',
    )
    page = visit("", java_script_enabled=False).page
    assert page.evaluate(f"() => {{ let result; {script}; return result }}") == [
        1,
        3,
        0,
        "undefined",
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('\nimport { nothing } from "./dom.js";', r"theme\.js:2: dom\.js does not export nothing"),
        ('import { a } from "./gone.js";', r"theme\.js:1: there is no gone\.js"),
        ('import * as dom from "./dom.js";', r"theme\.js:1: this import cannot be linked"),
        ("\n\nexport default 1;", r"theme\.js:3: this export cannot be linked"),
        ('import { Report } from "./report.js";', r"circle: .*theme\.js → report\.js"),
    ],
)
def test_what_cannot_be_linked_is_named_with_its_line(tmp_path, text, complaint):
    (tmp_path / "js").mkdir()
    theme = (built_in_folder() / "js" / "theme.js").read_text(encoding="utf-8")
    (tmp_path / "js" / "theme.js").write_text(f"{text}\n{theme}", encoding="utf-8")
    with pytest.raises(dotgrad.DotgradError, match=complaint):
        dotgrad.render(unrolled_rnn(1), "html", templates=tmp_path)


def test_a_folder_of_templates_can_replace_and_add_modules(visit, tmp_path):
    (tmp_path / "js").mkdir()
    (tmp_path / "js" / "house.js").write_text('export const NAME = "ours";')
    (tmp_path / "js" / "theme.js").write_text(
        'import { NAME } from "./house.js";\nexport function followHostTheme() {}\n'
        "export function otherTheme() { document.title = NAME; }"
    )
    reader = visit(dotgrad.render(unrolled_rnn(1), "html", templates=tmp_path).decode())
    reader.press("Switch between light and dark")
    assert reader.page.title() == "ours"
