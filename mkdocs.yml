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
