"""Watching a whole training run.

`session` sees each backward call (`backward`) and each optimizer step. It turns them into `events`,
whose numbers may arrive from the device some steps later, and hands those to the `rules`. A few
steps are also traced and measured in full (`tracing`). Findings go to a `Judge`, which `check`
provides, and the values for plots to `history`.
"""
