"""Turns a result into a view: the boxes, arrows and text that writers then draw."""
