"""Puts edits into the sentences that a person would use."""
