"""Records a forward pass, and builds a graph from the record.

`trace.py` watches the pass, with `flow.py`, `call_stack.py` and `cuts.py`. `draft.py` then builds
the graph's parts, each in a `*_part.py`. `snapshot.py` undoes what the pass has changed.
"""
