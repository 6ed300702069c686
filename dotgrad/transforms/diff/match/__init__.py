"""Finds which node of one graph is which node of the other, and the edits that this implies."""
