"""A short text that differs between any two graphs that `diff` tells apart."""

from __future__ import annotations

import hashlib
import marshal
import math
from operator import attrgetter

from dotgrad.layers import layers_of
from dotgrad.layers.sameness import as_applied, is_read
from dotgrad.model.graph import Graph
from dotgrad.model.node import Constant

_COMPARED = attrgetter(
    "kind", "op", "name", "shape", "dtype", "attrs", "status", "aliases", "values"
)
# Finer than the tolerance for float32, and much coarser than its rounding.
_STEP = 2e-5


def digest_of(graph: Graph) -> str:
    """Other spellings of one computation may have other digests too."""
    layers = layers_of(graph)
    graph = layers.calls.graph if layers.calls else layers.graph
    constants = [
        (index, name, _rounded(as_applied(name, constant)))
        for index, node in enumerate(graph.nodes if layers.calls else ())
        for name, constant in node.constants
    ]
    sparse = repr((constants, sorted(graph.details.items()), sorted(graph.scopes.items())))
    # Much faster than `repr`. Version 2 gives equal bytes for equal values, shared or not.
    data = marshal.dumps(
        (list(map(_COMPARED, graph.nodes)), graph.inputs, graph.outputs, sparse), 2
    )
    return hashlib.sha256(data).hexdigest()[:12]


def _rounded(constant: Constant) -> object:
    if not is_read(constant):
        return constant.shape, constant.recipe
    norm, *projections = constant.sketch or (0,)
    if "float" not in (constant.dtype or "") or not 0 < norm < math.inf:
        return constant.shape, constant.mask, constant.sketch
    steps = [round(each / norm / _STEP) for each in projections if math.isfinite(each)]
    return constant.shape, constant.mask, f"{norm:.4e}", steps
