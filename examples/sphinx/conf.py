# From the repository's root: sphinx-build examples/sphinx build/sphinx

project = "dotgrad in Sphinx"
extensions = ["dotgrad.integrations.sphinx", "myst_parser"]
