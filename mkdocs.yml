site_name: dotgrad
site_description: Draw, compare and debug PyTorch models
# So that the built pages also open from a folder, with no server.
use_directory_urls: false
plugins:
  - dotgrad
  - search
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [style.css]
validation:
  anchors: warn
nav:
  - Home: index.md
  - gallery.md
  - Tasks: [draw.md, compare.md, port.md, cost.md, debug.md, paste.md, embed.md]
  - Reference:
      - reference/options.md
      - reference/rules.md
      - reference/python.md
      - reference/models.md
      - reference/figures.md
      - reference/layers.md
      - reference/diff.md
      - reference/git.md
      - reference/watch.md
      - reference/measuring.md
      - reference/reports.md
      - reference/inputs.md
      - reference/listings.md
      - reference/formats.md
      - reference/limits.md
      - reference/performance.md
      - reference/architecture.md
