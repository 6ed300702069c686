"""Graphs from live models. This is the only code that imports torch.

`capture/` records a forward pass and `measure/` a backward pass. `live.py` joins them for a model
that the caller holds, and `launch/` gets such a model out of a user's file.
"""
