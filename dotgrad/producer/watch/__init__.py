"""Watching a whole training run.

`session` sees each backward call (`backward`), optimizer step and clipping (`updates`), and hands
them to the `rules` once their numbers have arrived from the device, perhaps some steps later.
A few steps are also traced and measured in full (`tracing`). Findings go to the `judge`, and the
values for plots to `history`.
"""
