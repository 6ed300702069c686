from tests.support import need_module

need_module("torch")
need_module("numpy")
