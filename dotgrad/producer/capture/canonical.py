"""Brings the many spellings of one torch call to one form.

    x.flatten(1), x.view(2, -1), x[:, None]        aten::view, as the result's shape says the rest
    x.narrow(2, 0, 4), x[..., :4], x[:, :, 0:4]    aten::slice  index=":, :, :4"
    x.softmax(-1), F.softmax(x, dim=2)             aten::softmax  dim=2

A function that is in none of the tables here is recorded all the same, with all that it was given.
"""

from __future__ import annotations

import inspect
import re
import string
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from dotgrad.model.node import DATA
from dotgrad.model.ops import inverted
from dotgrad.producer.capture import arguments
from dotgrad.producer.capture.arguments import (
    ELLIPSIS,
    FALSE,
    SLICE,
    TENSOR,
    TRUE,
    Argument,
    Frozen,
    is_list,
    is_marked,
    revealed,
    text_of,
)
from dotgrad.producer.capture.functions import ALIASES, CASTS, UNSEEN, TorchFunction, bare_name
from dotgrad.producer.tensors import TensorMeta

_ALSO_SPECIAL = ("erf", "erfc", "erfinv", "exp2", "expm1", "log1p", "logit", "logsumexp", "softmax")
_INVERSE = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
_ALIASES = ALIASES | inverted(
    {
        "sub": "rsub",
        "matmul": "mm bmm linalg_matmul",
        "abs": "absolute",
        "neg": "negative",
        "ne": "not_equal",
        "gt": "greater",
        "ge": "greater_equal",
        "lt": "less",
        "le": "less_equal",
        "sigmoid": "special_expit",
        **{name: f"special_{name}" for name in _ALSO_SPECIAL},
        **{f"a{name}": f"arc{name}" for name in _INVERSE},
        **{f"max_pool{n}d": f"max_pool{n}d_with_indices" for n in (1, 2, 3)},
        "threshold": "_threshold",
    }
)
_REFLECTED = re.compile("_*r(sub|div|truediv|floordiv|mod|pow|matmul)_*")
# The result's shape and dtype say all that these do.
_TOLD_BY_RESULT = inverted(
    {
        "view": "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze",
        "expand": "expand expand_as broadcast_to",
        "repeat": "repeat tile",
        "clone": f"clone contiguous deepcopy {CASTS}",
    }
)
# These restate the result's shape or dtype, or say how to compute and not what.
_LEFT_OUT = frozenset(
    {"dtype", "embed_dim_to_check", "running_mean", "running_var"}
    | {"device", "layout", "memory_format", "pin_memory", "requires_grad", "out", "inplace"}
    | {"generator", "cudnn_enable", "cudnn_enabled", "_stacklevel", "implicit", "enable_gqa"}
    | {"return_indices", "need_weights", "average_attn_weights"}
)
AXIS = re.compile("(start_|end_)?dims?[0-2]?|axis[01]|source|destination")
# One number stands for the same along each axis.
_PER_AXIS = frozenset(
    {"kernel_size", "stride", "padding", "dilation", "output_padding", "scale_factor"}
)
_WHOLE = (SLICE, None, None, None)


class Form(NamedTuple):
    """A call as it is stored.

    Attributes:
        operands: For each tensor argument: its name, its slot, and its index among the tensors.
        has_data: An argument may come from the data.
    """

    function: str
    attrs: tuple[tuple[str, str], ...]
    defaults: tuple[tuple[str, str], ...]
    operands: tuple[tuple[str, int, int], ...]
    has_data: bool = False


class _NamedCall:
    """A call with named arguments, which the rules below edit before it becomes a `Form`."""

    def __init__(self, name: str, given: dict[str, Argument], taken: Metas, results: Metas) -> None:
        self.name, self.arguments, self.taken, self.results = name, given, taken, results
        self.shape = tuple(size or 0 for size in (taken[0].shape or ())) if taken else ()

    def __getitem__(self, name: str) -> Frozen:
        return self.arguments[name].value if name in self.arguments else None

    def become(self, name: str, **values: Frozen) -> None:
        """Keep only the first argument, and add `values`."""
        first = next(iter(self.arguments.values()))
        self.name = name
        self.arguments = {"input": first} | {key: Argument(one) for key, one in values.items()}

    def set_default(self, name: str, default: Frozen) -> None:
        """Replace None with the value that it stands for in this argument."""
        if name in self.arguments:
            value = default if self[name] in (None, ()) else self[name]
            self.arguments[name] = Argument(value, default)

    def axis(self, value: Frozen) -> Frozen:
        rank = len(self.shape) + (self.name == "stack")
        return arguments.with_numbers(lambda at: at + rank if at < 0 else at, revealed(value))


Metas = tuple[TensorMeta, ...]


@lru_cache(maxsize=4096)
def form_of(
    function: TorchFunction, op: str, frozen: arguments.Given, taken: Metas, results: Metas
) -> Form:
    """`taken` describes the tensors that the frozen arguments refer to."""
    func, spelling, namespace = function.func, function.spelling, function.namespace
    args, kwargs = frozen
    if function is UNSEEN:
        return Form(op, (), (), tuple((f"input[{at}]", at, at) for at in range(len(taken))))
    if isinstance(func, type):
        return _custom_form(func, args)
    name = bare_name(spelling)
    if (_REFLECTED.fullmatch(spelling) or func is torch.Tensor.where) and len(args) > 1:
        args = (args[1], args[0], *args[2:])
    elif name == "square":
        args = (*args, 2)
    name = _ALIASES.get(name, name) if namespace == "aten" else spelling
    is_operator = spelling.startswith("__") or name != bare_name(spelling)
    given = arguments.named(
        None if is_operator else func, f"{namespace}::{name}", args, dict(kwargs)
    )
    call = _NamedCall(name, given, taken, results)
    if namespace == "aten" and name.endswith("_like") and "input" in given:
        call.name = name.removesuffix("_like")
        del given["input"]
    if namespace == "aten" and taken and results and given:
        if name in _TOLD_BY_RESULT and arguments.tensors_of(args[:1]):
            _told_by_result(call)
        elif name in _RULES:
            _RULES[name](call)
    return _form(f"{namespace}::{call.name}", call, as_given=namespace != "aten")


def _custom_form(function: Any, args: tuple[Frozen, ...]) -> Form:
    """The meaning of a custom Function's arguments is not known, so all are stored."""
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    if takes_context and inspect.isfunction(function.forward):
        args = (None, *args)
    name, given = f"{function.__name__}Backward", arguments.named(function.forward, "", args, {})
    return _form(name, _NamedCall(name, given, (), ()), as_given=True)


def _form(function: str, call: _NamedCall, *, as_given: bool = False) -> Form:
    attrs, defaults, operands = {}, {}, []
    slot = 0
    for name, (value, default) in call.arguments.items():
        if not as_given and (name in _LEFT_OUT or _restates_shape(call, name)):
            slot += 1
            continue
        if not as_given:
            value, default = _plain(call, name, value), _plain(call, name, default)
        tensors = arguments.tensors_of(value)
        for at, index in enumerate(tensors):
            operands.append((name if value[0] == TENSOR else f"{name}[{at}]", slot + at, index))
        slot += len(tensors) or 1
        if name == "index" and not is_marked(value, TENSOR) and is_list(value):
            attrs[name] = text_of(value, "[]")[1:-1]
        elif not tensors or (is_list(value) and len(tensors) < len(value)):
            text = text_of(value)
            if text != text_of(None if default == arguments.REQUIRED else default):
                attrs[name] = text
            elif value is not None:
                defaults[name] = text
    texts = {
        name: DATA if DATA in text else arguments.shortened(text) for name, text in attrs.items()
    }
    return Form(
        function,
        tuple(sorted(texts.items())),
        tuple(sorted(defaults.items())),
        tuple(operands),
        DATA in texts.values(),
    )


def _restates_shape(call: _NamedCall, name: str) -> bool:
    """Whether an argument only repeats the result's shape, as `size` does in `interpolate`."""
    if name not in ("size", "shape", "output_size") or not call.results:
        return False
    value = revealed(call[name])
    pairs = zip(
        reversed(value if is_list(value) else (value,)),
        reversed(call.results[0].shape or ()),
        strict=False,
    )
    return all(given in (size, None, -1) for given, size in pairs)


def _plain(call: _NamedCall, name: str, value: Frozen) -> Frozen:
    """Count axes from 0 and sort them, and write `(3, 3)` as 3 where that means the same."""
    if AXIS.fullmatch(name) and not arguments.tensors_of(value):
        value = call.axis(value)
        # The last axis of a real FFT is special.
        if (name == "dim" or call.name == "flip") and is_list(value) and "fft" not in call.name:
            value = tuple(sorted(value))
            is_all = len(value) == len(call.shape) > 1 and "keepdim" in call.arguments
            value = None if is_all and call["keepdim"] == FALSE else value
    if is_list(value) and value and name != "index" and not arguments.tensors_of(value):
        is_one = len(value) == 1 or (name in _PER_AXIS and len(set(value)) == 1)
        return value[0] if is_one else value
    return value


def _told_by_result(call: _NamedCall) -> None:
    name, is_cast = _TOLD_BY_RESULT[call.name], call.taken[0].dtype != call.results[0].dtype
    if is_cast:
        name = "_to_copy" if name == "clone" else "view_dtype"
    call.become(name)


def _permute(call: _NamedCall) -> None:
    order = list(range(len(call.shape)))
    given = [call.axis(each.value) for each in call.arguments.values()][1:]
    if call.name == "permute":
        order = list(given[0]) if is_list(given[0]) else given
    elif call.name in ("T", "t"):
        order.reverse()
    elif call.name in ("movedim", "moveaxis"):
        sources, places = (each if is_list(each) else (each,) for each in given)
        order = [axis for axis in order if axis not in sources]
        for place, source in sorted(zip(places, sources, strict=True)):
            order.insert(place, source)
    elif order:
        one, other = given or (-2, -1)
        order[one], order[other] = order[other], order[one]
    moved = [at for at, axis in enumerate(order) if at != axis]
    if len(moved) == 2:
        call.become("transpose", dim0=moved[0], dim1=moved[1])
    elif moved:
        call.become("permute", dims=tuple(order))
    else:
        call.become("view")


def _index(call: _NamedCall) -> None:
    _, index, *written = [each.value for each in call.arguments.values()]
    parts = list(index)
    widths = [_axes_taken(call, part) for part in parts]
    if ELLIPSIS in parts:
        at, count = parts.index(ELLIPSIS), len(call.shape) - sum(widths)
        parts[at : at + 1], widths[at : at + 1] = [_WHOLE] * count, [1] * count
    for at, part in enumerate(parts):
        if is_marked(part, SLICE):
            size, (_, start, stop, step) = call.shape[sum(widths[:at])], part
            stop = None if type(stop) is int and stop >= size else stop
            start = None if type(start) is int and start == -size else start or None
            parts[at] = SLICE, start, stop, None if step == 1 else step
    while parts[-1:] == [_WHOLE]:
        parts.pop()
    kinds = {type(part) if is_list(part) or part is None else _kind(part) for part in parts}
    is_basic = kinds <= {type(None), SLICE, int}
    settings = {"index": tuple(parts), "input_size": call.shape}
    if written:
        call.become("copy_slices" if is_basic else "index_put", **settings, value=written[0])
    elif set(parts) <= {None, _WHOLE}:
        call.become("view")
    else:
        call.become(("select" if int in kinds else "slice") if is_basic else "index", **settings)


def _kind(part: Frozen) -> Any:
    part = revealed(part)
    return part[0] if type(part) is tuple else type(part)


def _axes_taken(call: _NamedCall, part: Frozen) -> int:
    if is_marked(part, TENSOR) and call.taken[part[1]].dtype in ("bool", "uint8"):
        return len(call.taken[part[1]].shape or ())
    return int(part not in (None, ELLIPSIS, TRUE, FALSE))


def _as_index(call: _NamedCall) -> None:
    part, start, length = call["index"], call["start"], call["length"]
    if call.name == "narrow":
        if type(start) is not int or type(length) is not int:
            return
        part = SLICE, start, start + length or None, None
    call.become(call.name, index=(*[_WHOLE] * call.axis(call["dim"]), part))
    _index(call)


def _split(call: _NamedCall) -> None:
    axis = call.axis(call["dim"])
    sizes = tuple((each.shape or ())[axis] for each in call.results)
    call.become(
        "split", dim=axis, parts=len(sizes), **{"sizes": sizes} if len({*sizes}) > 1 else {}
    )


def _einsum(call: _NamedCall) -> None:
    equation, *operands = [each.value for each in call.arguments.values()]
    if type(equation) is not str:
        return
    factors, arrow, result = equation.replace(" ", "").partition("->")
    letters = [each for each in factors if each.isalpha()]
    if not arrow:
        once = sorted(each for each in letters if letters.count(each) == 1)
        result = "..." * ("..." in factors) + "".join(once)
    renamed = dict(zip(map(ord, dict.fromkeys(letters)), string.ascii_letters, strict=False))
    call.arguments = {
        "equation": Argument(f"{factors}->{result}".translate(renamed)),
        "operands": Argument(tuple((TENSOR, at) for at in arguments.tensors_of(tuple(operands)))),
    }


def _norm_over(call: _NamedCall) -> None:
    sizes, rank = call["normalized_shape"], len(call.shape)
    axes = tuple(range(rank - (len(sizes) if is_list(sizes) else 1), rank))
    call.arguments = {
        "dim" if name == "normalized_shape" else name: each for name, each in call.arguments.items()
    } | {"dim": Argument(axes)}
    if call.name == "rms_norm":
        call.set_default("eps", 2.0 ** (-52 if call.taken[0].dtype == "float64" else -23))


def _variance(call: _NamedCall) -> None:
    if (unbiased := call.arguments.pop("unbiased", None)) and unbiased.value is not None:
        call.arguments["correction"] = Argument(int(unbiased.value != FALSE))
    call.set_default("correction", 1)


def _multi_head_attention(call: _NamedCall) -> None:
    if call.arguments.pop("training").value == FALSE:
        call.arguments["dropout_p"] = Argument(0)
    if call["attn_mask"] is not None:  # It is only a hint then.
        call.arguments["is_causal"] = Argument(FALSE, FALSE)


def _extreme(call: _NamedCall) -> None:
    if "other" in call.arguments:
        call.name += "imum"


def _hardtanh(call: _NamedCall) -> None:
    if (call["min_val"], call["max_val"]) == (0, 6):  # As `nn.ReLU6` calls it.
        call.become("relu6")


def _stacked(call: _NamedCall) -> None:
    """`hstack` and `vstack` of matrices are `cat`."""
    if all(len(each.shape or ()) > 1 for each in call.taken):
        call.arguments["dim"] = Argument(int(call.name == "hstack"), 0)
        call.name = "cat"


def _vector_norm(call: _NamedCall) -> None:
    order, axes = call["p"] if call.name == "norm" else call["ord"], call["dim"]
    is_of_matrix = len(axes) > 1 if is_list(axes) else axes is None and order is not None
    if order != "nuc" and not (call.name == "linalg_norm" and is_of_matrix):
        given = {"ord": 2 if order in (None, "fro") else order, "dim": axes}
        call.become("linalg_vector_norm", **given, keepdim=call["keepdim"])


_RULES: dict[str, Callable[[_NamedCall], None]] = {
    name: rule
    for names, rule in {
        "permute transpose swapaxes swapdims movedim moveaxis t T mT": _permute,
        "getitem setitem": _index,
        "narrow select": _as_index,
        "split split_with_sizes chunk tensor_split": _split,
        "einsum": _einsum,
        "layer_norm rms_norm": _norm_over,
        "var std var_mean std_mean": _variance,
        "max min": _extreme,
        "hardtanh": _hardtanh,
        "hstack vstack": _stacked,
        "norm linalg_norm linalg_vector_norm": _vector_norm,
        "clamp_min clamp_max": lambda call: setattr(call, "name", "clamp"),
        "multi_head_attention_forward": _multi_head_attention,
        "sort argsort": lambda call: call.arguments.update(
            stable=Argument(call["stable"] or FALSE, FALSE)
        ),
        "pad": lambda call: call.set_default("value", 0),
        "scaled_dot_product_attention": lambda call: call.set_default(
            "scale", (call.shape[-1] or 1) ** -0.5
        ),
        "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d": lambda call: (
            call.set_default("stride", call["kernel_size"])
        ),
    }.items()
    for name in names.split()
}
