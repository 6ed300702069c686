"""Runs a user's file: a model for `export`, or a training script for `record` and `watch`."""
