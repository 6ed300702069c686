"""What goes on a report's page, apart from how it looks: nodes, bodies, tables and plots.

The package cannot be called `report`, which would hide the function `dotgrad.report`.
"""
