"""How layers are spelled in ops. A new spelling is an entry in `PATTERNS`.

An op with fewer inputs than it takes in Python has constants in their place, such as a scale, a
mask, `eps`, or the cosines of a rotary embedding.
"""

from __future__ import annotations

import re

from dotgrad.layers import formulas
from dotgrad.layers.matcher import Matcher, Pattern, Test, Tree, Value, either, maybe, op
from dotgrad.model import ops

_INTEGER = re.compile("-?[0-9]{1,9}")


def _attribute(matcher: Matcher, node: int, name: str) -> str | None:
    return dict(matcher.wiring.nodes[node].attrs).get(name)


def _set_to(name: str, *texts: str) -> Test:
    """An attribute must agree where it is recorded."""
    return lambda matcher, node: _attribute(matcher, node, name) in (None, *texts)


def _spelled(*stems: str) -> Test:
    return lambda matcher, node: ops.stem(matcher.wiring.names[node] or "") in stems


def _weight(*ranks: int) -> Value:
    """A parameter, of one of these ranks if any is given and the rank is known."""

    def test(matcher: Matcher, node: int) -> bool:
        if node not in matcher.weights.carried:
            return False
        rank = matcher.weights.rank(node)
        return not ranks or rank is None or rank in ranks

    return Value(test=test)


def _is_computed(matcher: Matcher, node: int) -> bool:
    return node not in matcher.weights.carried


def _may_be_data(matcher: Matcher, node: int) -> bool:
    """A leaf without a name may be an input that needs a gradient."""
    leaf = matcher.weights.carried.get(node)
    return leaf is None or matcher.wiring.nodes[leaf].name is None


def _dimensions(matcher: Matcher, node: int) -> tuple[set[int], int] | None:
    """The dimensions that an op works along, counted from 0, and the rank of its input."""
    wiring, text = matcher.wiring, _attribute(matcher, node, "dim")
    shape = wiring.nodes[wiring.inputs[node][0]].shape if wiring.inputs[node] else None
    if text is None or not shape:
        return None
    return {int(each) % len(shape) for each in _INTEGER.findall(text)}, len(shape)


def _over_features(matcher: Matcher, node: int) -> bool:
    """A statistic over the batch, or over each channel's pixels, belongs to another norm."""
    found = _dimensions(matcher, node)
    if found is None:  # Where the axes would be known, it is the mean of everything.
        return not (matcher.wiring.is_call(node) or matcher.wiring.names[node] == "MeanBackward0")
    dimensions, rank = found
    return dimensions in ({rank - 1}, {1}, set(range(1, rank)))


def _over_keys(matcher: Matcher, node: int) -> bool:
    """Among recorded calls, the keys are followed along whichever axis they lie."""
    found = None if matcher.wiring.is_call(node) else _dimensions(matcher, node)
    return found is None or found[0] == {found[1] - 1}


def _has_frozen_matrix(matcher: Matcher, node: int) -> bool:
    """`matmul` restores the batch with an UnsafeView after a product with a plain matrix."""
    wiring = matcher.wiring
    user = wiring.only_user(node)
    stems = [ops.stem(wiring.names[each] or "") for each in (node, user) if each is not None]
    return stems == ["Mm", "UnsafeView"] and wiring.nodes[node].module is None


def _changes_width(sign: int) -> Value:
    """A weight that narrows (-1) or widens (1) what it is applied to."""

    def test(matcher: Matcher, node: int) -> bool:
        features = matcher.weights.features(node) if node in matcher.weights.carried else None
        return features is not None and sign * (features[1] - features[0]) > 0

    return Value(test=test)


def _is_old_relu(matcher: Matcher, node: int) -> bool:
    """Before version 1.1, torch ran ReLU as a threshold, and had no op of that name."""
    vocabulary = matcher.wiring.vocabulary
    return (
        _set_to("threshold", "0", "0.0")(matcher, node)
        and any(map(ops.is_from_old_torch, vocabulary))
        and "ReLU" not in map(ops.label, vocabulary)
    )


def _has_rate(matcher: Matcher, node: int) -> bool:
    """A CPU runs dropout as a product, to which an export adds the rate."""
    return _attribute(matcher, node, "p") is not None


ANY, X = Value(), Value("x")
COMPUTED = Value(test=_is_computed)


def _power(base: Tree, exponent: str) -> Tree:
    return op("Pow", base, test=_set_to("exponent", exponent, f"{exponent}.0"))


def _linear() -> Tree:
    matrix = _weight(2)
    product = either(
        op("MatMul Einsum Linear", Value(test=_may_be_data), matrix),
        op("MatMul Einsum", matrix, COMPUTED),
        op("MatMul", matrix),
        op("MatMul", COMPUTED, test=_has_frozen_matrix),
    )
    return maybe("Add", product, _weight(1))


def _lora() -> Tree:
    def adapter(*data: Tree) -> Tree:
        down = op("MatMul Conv", *data, _changes_width(-1))
        # Unlike a product, `linear` takes its weight as it is stored: outputs first.
        frozen = op("Linear", op("Linear", *data, _changes_width(1)), _changes_width(-1))
        return either(op("MatMul Conv", down, _changes_width(1)), frozen)

    def beside(base: Tree, *data: Tree) -> Tree:
        return op("Add", base, maybe("Mul Div", adapter(*data)))

    bases = "Linear MatMul Conv"
    return either(
        beside(op(bases, X, any_weights=True), maybe("Mul Dropout", X)),
        # Where the input needs no gradient, a frozen base is not in the graph at all.
        beside(op(bases, any_weights=True)),
        op("Add", op("Mul Div", adapter())),
    )


def _mean_square(value: Tree) -> Tree:
    square = either(_power(value, "2"), op("Mul", value, value))
    return op("Mean", square, test=_over_features)


def _normalised(value: Tree, variance: Tree, *deviations: Tree) -> Tree:
    """`value` over the root of `variance`, and perhaps times a weight, in any order."""
    padded = maybe("Add", variance)
    deviation = maybe("Add", either(op("Sqrt", padded), _power(padded, "0.5"), *deviations))
    inverse = either(op("Rsqrt", padded), _power(padded, "-0.5"), op("Reciprocal", deviation))
    weight = maybe("Add", _weight())  # Some store the weight less one.
    scaled = maybe("Mul", value, weight)
    return either(
        op("Mul", either(op("Mul", value, inverse), op("Div", value, deviation)), weight),
        op("Mul", scaled, maybe("Mul", inverse, weight)),
        op("Div", scaled, deviation),
    )


def _layer_norm() -> Tree:
    centred = op("Sub", X, op("Mean", X, test=_over_features))
    either_one = either(centred, X)
    variance = either(_mean_square(centred), op("Var", either_one, test=_over_features))
    deviation = op("Std", either_one, test=_over_features)
    return maybe("Add", _normalised(centred, variance, deviation), _weight())


def _unit_length() -> Tree:
    """`x` over its Euclidean norm."""
    total = maybe("Add", op("Sum", either(_power(X, "2"), op("Mul", X, X))))
    named = op("Norm LinalgNorm LinalgVectorNorm", X, test=_is_euclidean)
    length = maybe("Add", either(op("Sqrt", total), _power(total, "0.5"), named))
    return either(op("Div", X, length), op("Mul", X, op("Rsqrt", total)))


def _is_euclidean(matcher: Matcher, node: int) -> bool:
    orders = {_attribute(matcher, node, name) for name in ("p", "ord")}
    return orders <= {None, "2", "2.0", "fro"}


def _gelu() -> Tree:
    cube = either(
        op("Mul", _power(X, "3")),
        op("Mul", op("Mul", op("Mul", X), X), X),
        op("Mul", op("Mul", op("Mul", X, X), X)),
    )
    polynomial = either(
        op("Mul", op("Add", X, cube)),
        op("Mul", op("Mul", X), op("Add", op("Mul", op("Mul", X), X))),
    )
    gate = op("Add", either(op("Tanh", polynomial), op("Erf", op("Mul Div", X))))
    return either(
        op("Mul", op("Mul Div", X), gate),
        op("Mul", X, op("Mul Div", gate)),
        op("Mul Div", op("Mul", X, gate)),
    )


def _rope() -> Tree:
    def part(whole: Tree) -> Tree:
        selections = " ".join(ops.SELECTIONS)
        for _ in range(3):  # `x[:, :, :, ::2]` can be a slice for each dimension.
            whole = maybe(selections, whole)
        return op(selections, whole)

    def rotation(value: Tree) -> Tree:
        half = part(value)
        negated = op("Neg", half)
        swapped = either(op("Cat Stack", negated, half), op("Cat Stack", half, negated))
        product = op("Mul", half)
        return either(
            op("Add", op("Mul", value), op("Mul", swapped)),
            op("Cat Stack", op("Sub", product, product), op("Add", product, product)),
            op("ViewAsReal", op("Mul", op("ViewAsComplex", value))),
        )

    # Some models rotate only a part of each head.
    rotated = rotation(Value("rotated", tree=part(X)))
    return either(op("Cat", rotated, part(X)), rotation(X))


# A scale, or the concatenation with a cache that needs no gradient.
_QUERY = maybe("Mul Div", Value("query", _is_computed))
_KEY = maybe("Mul Div", maybe("Cat", Value("key", _is_computed)))
_VALUE = maybe("Cat", Value("value", _is_computed))


def _attention() -> Tree:
    scores: Tree = either(
        op("MatMul Baddbmm Einsum", _QUERY, _KEY),
        op("Baddbmm", ANY, _QUERY, _KEY),
        op("MatMul", _KEY, test=_spelled("Bmm")),
    )
    # Scales, masks, a position bias and a soft cap, in any order.
    product = scores
    for _ in range(7):
        scores = either(
            op("Mul Div Add Sub MaskedFill Where Tanh Clamp Maximum", scores),
            op("Mul Div Cat", scores, _weight()),
            op("Add Mul", scores, ANY),
            product,
        )
    named = Value("scores", tree=scores)
    shifted = either(op("Sub", named, op("Max Amax", named)), scores)
    exponential = Value("exponential", tree=op("Exp", shifted))
    weights: Tree = either(
        op("Softmax", shifted, test=_over_keys, is_shown=True),
        op("Div", exponential, op("Sum", exponential, test=_over_keys), is_shown=True),
    )
    for _ in range(2):
        weights = either(op("Mul Dropout MaskedFill Slice", weights, is_shown=True), weights)
    return either(
        op("MatMul Einsum", weights, _VALUE),
        op("MatMul", _VALUE, weights),
        op("MatMul", weights, test=_spelled("Bmm")),
    )


def _fused_attention() -> Tree:
    operands = (_QUERY, _KEY, _VALUE, ANY)
    return either(*(op("Attention", *operands[:count]) for count in range(1, 5)))


# Where several end in one op, the first that fits is taken.
PATTERNS = (
    Pattern("LoRA", _lora(), spans_modules=True),
    Pattern("LayerNorm", _layer_norm(), formulas.is_layer_norm),
    Pattern("RMSNorm", _normalised(X, _mean_square(X)), formulas.is_rms_norm),
    Pattern("Normalize", _unit_length(), formulas.is_unit_length),
    Pattern("GELU", _gelu(), formulas.is_gelu),
    Pattern("RoPE", _rope(), formulas.is_rope),
    Pattern("Attention", _attention(), formulas.is_attention, spans_modules=True),
    Pattern("Attention", _fused_attention()),
    Pattern("Linear", _linear(), formulas.is_linear),
    Pattern("Dropout", op("Mul", ANY, test=_has_rate), is_stated=True),
    Pattern("ReLU", op("Threshold", ANY, test=_is_old_relu)),
)
