"""The base class of all results. `dotgrad/__init__.py` gives it its display in notebooks."""


class Drawable:
    """A result that `write` takes."""
