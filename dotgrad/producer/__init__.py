"""Graphs from live models. This is the only code that imports torch."""
