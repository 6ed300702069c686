site_name: dotgrad
site_description: Fold, diff and debug PyTorch autograd graphs
# So that the built pages also open from a folder, with no server.
use_directory_urls: false
plugins:
  - dotgrad
  - search
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Home: index.md
  - gallery.md
  - Getting a graph: [export.md, inputs.md, listings.md]
  - Using it: [pictures.md, layers.md, diff.md, gradients.md, watch.md, check.md, top.md, reports.md, embedding.md]
  - Reference: [formats.md, limits.md, performance.md, architecture.md]
