"""Fuzz one reader with atheris. Only `DotgradError` may come out, and soon.

python fuzz/run.py FORMAT SEED_FOLDER -max_total_time=600

FORMAT is a name that `--from` takes, or `any` to fuzz the detection of formats too.
Inputs that reach new code are added to the folder, so give it a copy of your samples.
"""

import io
import logging
import sys

import atheris

with atheris.instrument_imports(include=["dotgrad"]):
    import dotgrad
    from dotgrad.readers import FORMATS

    FORMAT = sys.argv.pop(1)
    FORMAT = None if FORMAT == "any" else FORMAT
    # These are loaded on demand, which would be too late to instrument them.
    import dotgrad.readers.cleaning.prefixes

    for candidate in FORMATS:
        if FORMAT in (None, candidate.name):
            candidate.reader()


def read_and_store(data):
    try:
        graphs = dotgrad.read_all(io.BytesIO(data), format=FORMAT)
    except dotgrad.DotgradError:
        return
    for graph in graphs:
        graph.validate()
        assert dotgrad.read(io.BytesIO(dotgrad.render(graph, "json"))) == graph


if __name__ == "__main__":
    logging.disable()
    atheris.Setup([sys.argv[0], "-timeout=20", "-max_len=8192", *sys.argv[1:]], read_and_store)
    atheris.Fuzz()
