"""The trees of ops that make up each type of layer. To add another form, add a tree to `PATTERNS`.

An op with fewer inputs than it takes in Python has constants in their place, such as a scale, a
mask, `eps`, or the cosines of a rotary embedding.
"""

from __future__ import annotations

from dotgrad.layers.matcher import AnyNode, LayerPattern, Test, Tree, maybe, op
from dotgrad.layers.wiring import Wiring
from dotgrad.model import ops


def _attribute(wiring: Wiring, node: int, name: str) -> str | None:
    return dict(wiring.nodes[node].attrs).get(name)


def _set_to(name: str, number: str) -> Test:
    """Tests that an attribute is this number, if it is recorded at all."""
    return lambda wiring, node: _attribute(wiring, node, name) in (None, number, f"{number}.0")


def _stem(wiring: Wiring, node: int | None) -> str:
    return "" if node is None else ops.stem(wiring.names[node] or "")


def _is_bmm(wiring: Wiring, node: int) -> bool:
    return _stem(wiring, node) == "Bmm"


def _moves_before(wiring: Wiring, node: int) -> list[str]:
    """The labels of the moves that end in `node`."""
    labels = []
    while node in wiring.moves:
        labels.append(wiring.labels[node])
        node = wiring.moves[node]
    return labels


def _weight(rank: int | None = None) -> AnyNode:
    """A parameter, or one of a stack of them, with this rank if both ranks are known."""

    def test(wiring: Wiring, node: int) -> bool:
        if (leaf := wiring.weights.carried.get(node)) is None:
            return False
        if rank is None or (shape := wiring.nodes[leaf].shape) is None:
            return True
        moves = [] if wiring.before_reshapes(node) == leaf else _moves_before(wiring, node)
        return len(shape) - moves.count("Select") - moves.count("Unbind") == rank

    return AnyNode(test=test)


def _changes_width(sign: int) -> AnyNode:
    """A weight that narrows (-1) or widens (1) the data, as the second factor of a product."""

    def test(wiring: Wiring, node: int) -> bool:
        leaf = wiring.weights.carried.get(node)
        shape = () if leaf is None else wiring.nodes[leaf].shape or ()
        if len(shape) < 2 or not (shape[0] and shape[1]):
            return False
        turns = sum(label in ("Transpose", "Permute") for label in _moves_before(wiring, node))
        # A convolution's kernel has its outputs first, as a transposed matrix does.
        growth = shape[0] - shape[1] if turns % 2 or len(shape) > 2 else shape[1] - shape[0]
        return sign * growth > 0

    return AnyNode(test=test)


def _is_computed(wiring: Wiring, node: int) -> bool:
    return node not in wiring.weights.carried


def _may_be_data(wiring: Wiring, node: int) -> bool:
    """True unless the node is a named weight. A leaf without a name may be an input."""
    leaf = wiring.weights.carried.get(node)
    return leaf is None or wiring.nodes[leaf].name is None


def _has_axes(wiring: Wiring, node: int) -> bool:
    return _attribute(wiring, node, "dim") is not None and wiring.input_rank(node) > 0


def _over_features(wiring: Wiring, node: int) -> bool:
    """Whether a statistic is over the features, and not over the batch or a channel's pixels."""
    if not _has_axes(wiring, node):  # If the file records `dim`, this is the mean of everything.
        return not (wiring.is_call(node) or wiring.names[node] == "MeanBackward0")
    second = 1 - wiring.input_rank(node)
    return wiring.axes(node) in ({-1}, {second}, set(range(second, 0)))


def _over_keys(wiring: Wiring, node: int) -> bool:
    """In a recorded call the keys may lie along any axis, which `formulas` then checks."""
    return wiring.is_call(node) or not _has_axes(wiring, node) or wiring.axes(node) == {-1}


def _has_frozen_matrix(wiring: Wiring, node: int) -> bool:
    """`matmul` restores the batch with an UnsafeView after a product with a plain matrix."""
    stems = _stem(wiring, node), _stem(wiring, wiring.only_user(node))
    return stems == ("Mm", "UnsafeView") and wiring.nodes[node].module is None


def _is_euclidean(wiring: Wiring, node: int) -> bool:
    return {_attribute(wiring, node, name) for name in ("p", "ord")} <= {None, "2", "2.0", "fro"}


def _is_old_relu(wiring: Wiring, node: int) -> bool:
    """Before version 1.1, torch ran ReLU as a threshold, and had no op of that name."""
    return (
        _set_to("threshold", "0")(wiring, node)
        and any(map(ops.is_from_old_torch, wiring.vocabulary))
        and "ReLU" not in map(ops.label, wiring.vocabulary)
    )


def _has_rate(wiring: Wiring, node: int) -> bool:
    """A CPU runs dropout as a product, to which an export adds the rate."""
    return _attribute(wiring, node, "p") is not None


ANY, X, COMPUTED = AnyNode(), AnyNode("x"), AnyNode(test=_is_computed)


def _power(base: Tree, exponent: str) -> Tree:
    return op("Pow", base, test=_set_to("exponent", exponent))


def _square(value: Tree) -> Tree:
    return [_power(value, "2"), op("Mul", value, value)]


def _linear() -> Tree:
    matrix = _weight(2)
    product: Tree = [
        op("MatMul Einsum Linear", AnyNode(test=_may_be_data), matrix),
        op("MatMul Einsum", matrix, COMPUTED),
        op("MatMul", matrix),
        op("MatMul", COMPUTED, test=_has_frozen_matrix),
    ]
    return maybe("Add", product, _weight(1))


def _lora() -> Tree:
    narrow, wide, bases = _changes_width(-1), _changes_width(1), "Linear MatMul Conv"

    def adapter(*data: Tree) -> Tree:
        # Unlike a product, `linear` takes its weight as it is stored: outputs first.
        frozen = op("Linear", op("Linear", *data, wide), narrow)
        return [op("MatMul Conv", op("MatMul Conv", *data, narrow), wide), frozen]

    def beside(base: Tree, *data: Tree) -> Tree:
        return op("Add", base, maybe("Mul Div", adapter(*data)))

    return [
        beside(op(bases, X, any_weights=True), maybe("Mul Dropout", X)),
        beside(op(bases, any_weights=True)),  # The input needs no gradient.
        op("Add", op("Mul Div", adapter())),  # A frozen base is then not in the graph at all.
    ]


def _mean_square(value: Tree) -> Tree:
    return op("Mean", _square(value), test=_over_features)


def _normalised(value: Tree, variance: Tree, *deviations: Tree) -> Tree:
    """`value` over the root of `variance`, and perhaps times a weight, in any order."""
    padded = maybe("Add", variance)
    deviation = maybe("Add", [op("Sqrt", padded), _power(padded, "0.5"), *deviations])
    inverse: Tree = [op("Rsqrt", padded), _power(padded, "-0.5"), op("Reciprocal", deviation)]
    weight = maybe("Add", _weight())  # Some store the weight less one.
    scaled = maybe("Mul", value, weight)
    return [
        op("Mul", [op("Mul", value, inverse), op("Div", value, deviation)], weight),
        op("Mul", scaled, maybe("Mul", inverse, weight)),
        op("Div", scaled, deviation),
    ]


def _layer_norm() -> Tree:
    centred = op("Sub", X, op("Mean", X, test=_over_features))
    variance = [_mean_square(centred), op("Var", [centred, X], test=_over_features)]
    deviation = op("Std", [centred, X], test=_over_features)
    return maybe("Add", _normalised(centred, variance, deviation), _weight())


def _unit_length() -> Tree:
    """`x` over its Euclidean norm."""
    total = maybe("Add", op("Sum", _square(X)))
    named = op("Norm LinalgNorm LinalgVectorNorm", X, test=_is_euclidean)
    length = maybe("Add", [op("Sqrt", total), _power(total, "0.5"), named])
    return [op("Div", X, length), op("Mul", X, op("Rsqrt", total))]


def _gelu() -> Tree:
    cube: Tree = [
        op("Mul", _power(X, "3")),
        op("Mul", op("Mul", op("Mul", X), X), X),
        op("Mul", op("Mul", op("Mul", X, X), X)),
    ]
    polynomial: Tree = [
        op("Mul", op("Add", X, cube)),
        op("Mul", op("Mul", X), op("Add", op("Mul", op("Mul", X), X))),
    ]
    gate = op("Add", [op("Tanh", polynomial), op("Erf", op("Mul Div", X))])
    return [
        op("Mul", op("Mul Div", X), gate),
        op("Mul", X, op("Mul Div", gate)),
        op("Mul Div", op("Mul", X, gate)),
    ]


def _rope() -> Tree:
    def part(whole: Tree) -> Tree:
        selections = " ".join(ops.SELECTIONS)
        for _ in range(3):  # `x[:, :, :, ::2]` can be a slice for each dimension.
            whole = maybe(selections, whole)
        return op(selections, whole)

    def rotation(value: Tree) -> Tree:
        half = part(value)
        negated, product = op("Neg", half), op("Mul", half)
        swapped: Tree = [op("Cat Stack", negated, half), op("Cat Stack", half, negated)]
        return [
            op("Add", op("Mul", value), op("Mul", swapped)),
            op("Cat Stack", op("Sub", product, product), op("Add", product, product)),
            op("ViewAsReal", op("Mul", op("ViewAsComplex", value))),
        ]

    # Some models rotate only a part of each head.
    return [op("Cat", rotation(AnyNode("rotated", tree=part(X))), part(X)), rotation(X)]


# These may be scaled, or concatenated with a cache that needs no gradient.
_QUERY = maybe("Mul Div", COMPUTED)
_KEY = maybe("Mul Div", maybe("Cat", COMPUTED))
_VALUE = maybe("Cat", COMPUTED)


def _attention() -> Tree:
    product: Tree = [
        op("MatMul Baddbmm Einsum", _QUERY, _KEY),
        op("Baddbmm", ANY, _QUERY, _KEY),
        op("MatMul", _KEY, test=_is_bmm),
    ]
    scores = product
    for _ in range(7):  # Scales, masks, a position bias and a soft cap, in any order.
        scores = [
            op("Mul Div Add Sub MaskedFill Where Tanh Clamp Maximum", scores),
            op("Mul Div Cat", scores, _weight()),
            op("Add Mul", scores, ANY),
            product,
        ]
    named = AnyNode("scores", tree=scores)
    shifted = [op("Sub", named, op("Max Amax", named)), scores]
    exponential = AnyNode("exponential", tree=op("Exp", shifted))
    weights: Tree = [
        op("Softmax", shifted, test=_over_keys, is_shown=True),
        op("Div", exponential, op("Sum", exponential, test=_over_keys), is_shown=True),
    ]
    for _ in range(2):
        weights = [op("Mul Dropout MaskedFill Slice", weights, is_shown=True), weights]
    return [
        op("MatMul Einsum", weights, _VALUE),
        op("MatMul", _VALUE, weights),
        op("MatMul", weights, test=_is_bmm),
    ]


def _fused_attention() -> Tree:
    return [op("Attention", *(_QUERY, _KEY, _VALUE, ANY)[:count]) for count in range(1, 5)]


# Where several end in one op, the first that fits is taken.
PATTERNS = (
    LayerPattern("LoRA", _lora(), spans_modules=True),
    LayerPattern("LayerNorm", _layer_norm()),
    LayerPattern("RMSNorm", _normalised(X, _mean_square(X))),
    LayerPattern("Normalize", _unit_length()),
    LayerPattern("GELU", _gelu()),
    LayerPattern("RoPE", _rope()),
    LayerPattern("Attention", _attention(), spans_modules=True),
    LayerPattern("Attention", _fused_attention()),
    LayerPattern("Linear", _linear()),
    LayerPattern("Dropout", op("Mul", ANY, test=_has_rate), is_stated=True),
    LayerPattern("ReLU", op("Threshold", ANY, test=_is_old_relu)),
)
