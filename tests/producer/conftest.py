# These import torch at once, and are no tests themselves.
collect_ignore = ["baselines", "two_ranks.py"]
