"""Collapse, group, diff and check. Each adds to a graph and never changes it."""
