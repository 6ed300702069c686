"""Algorithms on the shape of a graph: order, dominators, runs, alignment."""
