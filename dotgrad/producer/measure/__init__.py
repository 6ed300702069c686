"""Measuring the gradients of a backward pass."""
