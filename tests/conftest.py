"""Golden files, kept in `tests/golden` and compared exactly; and skipping on an old torch."""

import sys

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


def _has_old_torch():
    return "torch" in sys.modules and sys.modules["torch"].__version__ < "2.10"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Before 2.10, gradients and saved memory cannot be measured, and dotgrad says so."""
    try:
        return (yield)
    except Exception as error:
        if not _has_old_torch() or "2.10 or later" not in str(error):
            raise
        pytest.skip("needs torch 2.10")
