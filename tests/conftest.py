"""Golden files: readable outputs that are kept in `tests/golden` and compared exactly."""

import pytest

from tests.support import GOLDEN


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite tests/golden")


@pytest.fixture
def golden(request):
    """Compare text with the golden file of a name, or rewrite that file."""

    def compare(name, text):
        if request.config.getoption("--update-golden"):
            (GOLDEN / name).write_text(text, encoding="utf-8", newline="\n")
        expected = (GOLDEN / name).read_text(encoding="utf-8")
        assert text == expected, "if this is meant, run `pytest --update-golden` and read the diff"

    return compare
