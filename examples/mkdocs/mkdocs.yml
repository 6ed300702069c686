# From the repository's root: mkdocs serve -f examples/mkdocs/mkdocs.yml

site_name: dotgrad in MkDocs
plugins:
  - dotgrad
theme:
  name: readthedocs
  highlightjs: false
