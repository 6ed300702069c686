"""Watching a whole training run.

`session` sees each backward call (`backward`), optimizer step and clipping. It passes their
records (`state`) to the `rules` once the numbers have arrived from the device, perhaps steps later.
A few steps are also traced and measured in full (`tracing`). Findings go to the `judge`, and the
values for plots to `history`.
"""
