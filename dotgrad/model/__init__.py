"""The types that every other part exchanges: graphs, and what transforms add to them."""
