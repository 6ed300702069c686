"""Directives and plugins for documentation tools."""
