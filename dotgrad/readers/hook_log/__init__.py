"""What module backward hooks printed, as a chain of the hooked modules. Each step is one graph.

A record's layers are ops, or the module is one op if it was not printed. All have the record's
name as their module or as its prefix, and `facts.records` lists those names in forward order.
`Node.grad` is the gradient with respect to a node's result. So:

- `grad_output` is the `grad` of the record's last op.
- `grad_input` is the `grad` of the record's one node that has `GRAD_INPUT` among its attrs. For a
  full hook that is a `value` in the chain, just before the first layer.
- A legacy hook reports the first input of the module's last autograd op instead. If the last layer
  is a single op, that input is the result of the layer before, which then carries it. Otherwise,
  as with the bias of a Linear, it is a `value` that feeds the last layer from the side.

A log never says which kind of hook wrote it. `facts.legacy_hook` is set, to the evidence, when
some `grad_input` does not fit the input of its module.
"""

from __future__ import annotations

import re
from collections import defaultdict

from dotgrad.base.wording import shape_text
from dotgrad.model import ops
from dotgrad.model.graph import Graph
from dotgrad.model.node import Node, Shape
from dotgrad.readers.chains import GUESSED, Chain
from dotgrad.readers.hook_log.records import FIELD, HookLog, HookRecord, split_steps
from dotgrad.readers.modules import layers
from dotgrad.readers.printed_values import NO_GRADIENT, NUMERIC, value_at
from dotgrad.readers.source import Source

GRAD_INPUT = ("hook", "grad_input")

_CHAIN = (
    "the edges are a guess: the modules are joined in the reverse order of the log. "
    "Modules and ops without a hook are missing"
)
_NUMBERED = "some modules have no name in the log, so they are numbered in forward order"
_KIND_UNKNOWN = (
    "grad_input is shown at each module's input; if the hooks came from register_backward_hook, "
    "it belongs to the module's last op"
)
_MAYBE_STEPS = "the same modules repeat in the log, so this may be several steps of a smaller model"
_CONVOLUTION = re.compile(r"Conv(?:Transpose)?([123])d")

# What forward hooks saw a module take, by its class and the shape of its output.
_InputShapes = dict[tuple[str | None, Shape | None], set[Shape]]


def recognises(source: Source) -> bool:
    text = source.joined
    return any(_has_value(found, text) for found in FIELD.finditer(text) if found["grad"])


def _has_value(field: re.Match[str], text: str) -> bool:
    aspect = field["aspect"] and field["aspect"].lower()
    if value := value_at(text, field.end(), aspect):
        return value[0] != NO_GRADIENT
    return aspect == "norm" and NUMERIC.match(text, field.end()) is not None


def read(source: Source) -> list[Graph]:
    graphs = []
    for records in HookLog(source).passes:
        seen: _InputShapes = defaultdict(set)
        for record in records:
            if shape := record.shape("input"):
                seen[record.class_name, record.shape("output")].add(shape)
        steps, may_be_several = split_steps([record for record in records if record.is_backward])
        for step in filter(None, steps):
            graphs.append(_chain(step[::-1], seen))
            graphs[-1].caveats += [_MAYBE_STEPS] if may_be_several else []
            source.account_for(graphs[-1], [at for record in step for at in record.positions])
    for number, graph in enumerate(graphs, 1) if len(graphs) > 1 else ():
        graph.title = f"backward pass {number}"
    return graphs


def _chain(records: list[HookRecord], seen: _InputShapes) -> Graph:
    chain = Chain(_CHAIN)
    graph = chain.graph
    hooked = []
    for number, record in enumerate(records, 1):
        name = record.name or f"{record.class_name or 'module'}_{number}"
        if record.class_name:
            graph.classes[name] = record.class_name
        body = list(layers(record.module, name, graph.classes)) if record.module else []
        body = body or [Node("op", record.class_name or "Module", module=name)]
        if mismatch := _mismatch(record, body[0], seen):
            graph.facts.legacy_hook = f"{name} {mismatch}"
        hooked.append((record, name, body, mismatch))
    for record, name, body, mismatch in hooked:
        is_legacy = bool(mismatch or (len(body) > 1 and graph.facts.legacy_hook))
        _append(chain, record, name, body, is_legacy)
    graph.facts.records = tuple(name for _, name, _, _ in hooked)
    if not all(record.name for record in records):
        graph.caveats.append(_NUMBERED)
    if not graph.facts.legacy_hook and any("grad_input" in record.tensors for record in records):
        graph.caveats.append(_KIND_UNKNOWN)
    return chain.build()


def _append(chain: Chain, record: HookRecord, name: str, body: list[Node], is_legacy: bool) -> None:
    """Add one module's layers, with its gradients placed as the top of this file says."""
    by_output, by_input = record.tensor("grad_output"), record.tensor("grad_input")
    if by_output != NO_GRADIENT:
        body[-1] = body[-1]._replace(shape=by_output.shape, grad=by_output)
    value = Node("value", shape=by_input.shape, module=name, attrs=(GRAD_INPUT,), grad=by_input)
    values = [] if by_input == NO_GRADIENT else [value]
    ends_in_one_op = len(body) > 1 and ops.category(body[-1].op or "") in ("activation", "pool")
    if values and is_legacy and ends_in_one_op:
        attrs = tuple(dict([*body[-2].attrs, GRAD_INPUT]).items())
        body[-2], values = body[-2]._replace(shape=by_input.shape, grad=by_input, attrs=attrs), []
    for node in body if is_legacy else values + body:
        last = chain.append(node)
    if values and is_legacy:
        chain.connect(chain.add(value), last, GUESSED)


def _mismatch(record: HookRecord, first: Node, seen: _InputShapes) -> str | None:
    """Why the record's `grad_input` cannot be the gradient by its module's input, if so."""
    shape = record.shape("grad_input")
    if not shape or None in shape:
        return None
    attrs = dict(first.attrs)
    convolution = _CONVOLUTION.fullmatch(first.op or "")
    if inputs := seen.get((record.class_name, record.shape("grad_output"))):
        fits, takes = shape in inputs, shape_text(min(inputs, key=str))
    elif first.op == "Linear" and "in_features" in attrs:
        batched = len(record.shape("grad_output") or ()) > 1
        fits = str(shape[-1]) == attrs["in_features"] and (len(shape) > 1 or not batched)
        takes = f"{attrs['in_features']} features"
    elif convolution and "args" in attrs:
        channels, axis = attrs["args"].partition(",")[0], int(convolution[1]) + 1
        fits, takes = len(shape) >= axis and str(shape[-axis]) == channels, f"{channels} channels"
    else:
        return None
    return None if fits else f"takes {takes}, but its grad_input is {shape_text(shape)}"
