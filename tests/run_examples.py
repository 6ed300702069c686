"""Runs the examples of one page of the manual in order, with a form feed after each one's output.

The examples come as JSON on standard input. Those in Python share their variables, as the cells
of a notebook do.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def run_shell(code):
    code = re.sub(r"(?m)# exits (\d)$", r"&& exit 9 || test $? = \1", code)
    subprocess.run(["bash", "-ec", code], stdin=subprocess.DEVNULL, check=True)


def run_python(code, variables):
    # A file for each example, so that a finding's line number counts from the example's top.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "example.py")
        path.write_text(code, encoding="utf-8")
        should_raise = "# raises RuntimeError" in code
        try:
            exec(compile(code, str(path), "exec"), variables)
        except RuntimeError:
            if not should_raise:
                raise
        else:
            assert not should_raise, code


if __name__ == "__main__":
    variables = {"__name__": "__main__"}
    for language, code in json.load(sys.stdin):
        run_shell(code) if language == "sh" else run_python(code, variables)
        print(end="\f")
