import gc
from importlib.util import find_spec

import pytest

from tests.support import need_module

# These import torch at once.
collect_ignore_glob = [] if find_spec("torch") else ["*.py"]


@pytest.fixture(autouse=True, scope="package")
def small_heap():
    """Each traced step searches the heap. What is there already need not be searched."""
    need_module("torch._dynamo")
    gc.freeze()
    yield
    gc.unfreeze()
