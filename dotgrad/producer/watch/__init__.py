"""Watching a whole training run.

`session` sees each backward call. A few are traced and measured in full (`tracing`). The others
get only cheap checks (`sentry`), which cost one transfer from the device (`readings`). Across all
steps, `parameters` follows gradients and updates, `retention` old graphs, `replicas` the other
ranks, and `history` the values for plots. All that goes to a `Judge`, which `check` provides.
"""
