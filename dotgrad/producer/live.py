"""Captures the graph of a model, or of tensors, that the caller holds."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from dotgrad.base.collector import collector_paused
from dotgrad.base.errors import DotgradError
from dotgrad.base.wording import listed
from dotgrad.model.graph import Graph
from dotgrad.producer import accelerators
from dotgrad.producer.capture.cuts import describe_cuts, likeliest
from dotgrad.producer.capture.draft import GraphDraft
from dotgrad.producer.capture.names import ModelNames, positional_names
from dotgrad.producer.capture.reach import Reach
from dotgrad.producer.capture.records import ForwardPass
from dotgrad.producer.capture.snapshot import Snapshot
from dotgrad.producer.capture.trace import Trace
from dotgrad.producer.capture.walk import AutogradGraph
from dotgrad.producer.frames import is_own_class
from dotgrad.producer.internals import tree_leaves
from dotgrad.producer.interpreter import closure_variables, warnings_at_callers
from dotgrad.producer.measure.backward import GradientReceiver, measured
from dotgrad.producer.tensors import any_class, differentiable, named_tensors, seeded_noise

Runnable = Callable[..., Any]
ArgsAndKwargs = tuple[Sequence[Any], Mapping[str, Any]]
NamedTensors = list[tuple[str, torch.Tensor]]

_NO_GRAPH = "the output has no grad_fn, so there is no graph: "


class CaptureOptions(NamedTuple):
    """What to do beyond the forward pass.

    Attributes:
        loss: Turns the model's output into a loss, which then ends the graph.
        keep: Is called with the gradients of the inputs.
    """

    order: int = 1
    grads: bool = False
    loss: Callable[[Any], Any] | None = None
    keep: GradientReceiver | None = None
    time: bool = False
    values: bool = False


def capture(
    model: Runnable, args: Sequence[Any], kwargs: Mapping[str, Any], options: CaptureOptions
) -> Graph:
    if options.order not in (1, 2):
        raise DotgradError(f"the order must be 1 or 2, not {options.order!r}")
    if not callable(model):
        raise DotgradError(f"cannot run a {type(model).__name__}; pass a module or a function")
    if not callable(options.loss or model):
        raise DotgradError(
            f"cannot run a {type(options.loss).__name__}; pass a function as the loss"
        )
    with (
        collector_paused(),
        warnings_at_callers(),
        torch.inference_mode(False),
        torch.enable_grad(),
        accelerators.without_tf32() if options.values else nullcontext(),
    ):
        if options.order == 2:
            return _run(model, differentiable((args, kwargs)), options)
        if options.grads and (graph := _run_measuring_inputs(model, (args, kwargs), options)):
            return graph
        graph = _run(model, (args, kwargs), options)
    if options.grads:
        graph.caveats.append(
            "The inputs are not measured: the model runs differently if they need a gradient."
        )
    return graph


def _run_measuring_inputs(
    model: Runnable, given: ArgsAndKwargs, options: CaptureOptions
) -> Graph | None:
    """Make the inputs need a gradient. Return None if that changes how the model behaves."""
    for copied in (False, True):  # The model may write to a copy, but not to a leaf.
        try:
            graph = _run(model, changed := differentiable(given, copied=copied), options)
        except RuntimeError as error:
            if not re.search("requires.grad", str(error)):
                raise
            continue
        had_gradient = any(tensor.requires_grad for _, tensor in named_tensors(given))
        if not had_gradient and _checkpoints_bare_input(graph):
            return None
        # An object of an unknown class cannot be rebuilt around other tensors.
        if kinds := {
            type(one).__name__: None
            for one in tree_leaves(changed)
            if not isinstance(one, torch.Tensor | nn.Module)
            for _, tensor in named_tensors([one, getattr(one, "__dict__", None)])
            if tensor.is_floating_point() and not tensor.requires_grad
        }:
            graph.caveats.append(
                f"The inputs inside {listed([*kinds])} are not measured; pass them in a dataclass "
                "or dict, or call requires_grad_() on them."
            )
        return graph
    return None


def _checkpoints_bare_input(graph: Graph) -> bool:
    """Whether a reentrant checkpoint trains only because dotgrad made an input need a gradient."""
    needs_gradient: list[bool] = []  # As it would be without dotgrad.
    for node, sources in zip(graph.nodes, graph.inputs, strict=True):
        is_own_leaf = node.kind == "leaf" and not (node.role == "input" and node.name)
        needs_gradient.append(is_own_leaf or any(map(needs_gradient.__getitem__, sources)))
        if "Checkpoint" in (node.op or "") and not needs_gradient[-1]:
            return True
    return False


def _run(model: Runnable, given: ArgsAndKwargs, options: CaptureOptions) -> Graph:
    if options.time:  # The first run pays for allocations and the choice of kernels.
        _run_once(model, given, options._replace(keep=None))
    return _run_once(model, given, options)


def _run_once(model: Runnable, given: ArgsAndKwargs, options: CaptureOptions) -> Graph:
    inputs, snapshot = named_inputs(model, *given), Snapshot()
    step = 0 if options.values else None
    trace = Trace(inputs, given, snapshot=snapshot, sketched_step=step, timed=options.time)
    inputs = [(name, _leaf_behind_copy(tensor)) for name, tensor in inputs]
    modules = [one for one in _variables_of(model).values() if isinstance(one, nn.Module)]
    with snapshot.restoring(getattr(model, "__self__", model), given, *modules):
        with trace.watching():
            output = model(*given[0], **given[1])
            if options.loss is not None:
                output = {"loss": _checked_loss(options.loss(output))}
            needs_graph = options.grads or options.time or options.order == 2
            outputs = _outputs(output)
            cause = None if _have_graph(outputs) else why_no_graph(_tensors(outputs), model, trace)
            if cause and (needs_graph or not trace.flow.count):
                raise DotgradError(_NO_GRAPH + cause)
            if options.order == 2:
                names = _names(model, trace, AutogradGraph(_tensors(outputs)), inputs)
                outputs += _gradients(outputs, inputs, names)
        walk = AutogradGraph(_tensors(outputs))
        draft = GraphDraft(outputs, walk, _names(model, trace, walk, inputs), trace)
        graph, plain = draft.builder.graph, {id(tensor) for _, tensor in named_tensors(output)}
        inside = tuple(at for at in graph.outputs if id(draft.tensors[at]) not in plain)
        graph.facts.in_objects = inside if inside and plain else None
        if cause:
            graph.caveats.append(f"No output needs a gradient: {cause}.")
        if options.grads or options.time:
            return measured(draft, snapshot, options.keep, gradients=options.grads)
        return draft.finish()


def _leaf_behind_copy(tensor: Any) -> Any:
    """Return the leaf that `tensor` is a clone of, or else the tensor itself."""
    is_clone = type(tensor.grad_fn).__name__ == "CloneBackward0"
    return getattr(tensor.grad_fn.next_functions[0][0], "variable", tensor) if is_clone else tensor


def _checked_loss(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        kind = type(loss).__name__
        raise DotgradError(f"the loss is a {kind}; it must be a tensor, without .item()")
    return loss


def from_tensor(output: Any, model: Any, grads: bool) -> Graph:
    names = ModelNames()
    if isinstance(model, nn.Module):
        names.add_model(model)
    elif isinstance(model, Mapping):
        for name, tensor in model.items():
            names.add_tensor(tensor, str(name))
    elif model is not None:
        raise DotgradError(
            f"cannot take names from a {type(model).__name__}; pass a module or a dict of tensors"
        )
    outputs = differentiable_outputs(output, model)
    walk = AutogradGraph(_tensors(outputs))
    names.mark_activations(walk.leaves, model if isinstance(model, Mapping) else {})
    draft = GraphDraft(outputs, walk, names)
    if not grads:
        return draft.finish()
    snapshot = Snapshot()  # A checkpoint runs its segment again.
    with warnings_at_callers(), snapshot.restoring(model):
        return measured(draft, snapshot)


def differentiable_outputs(output: Any, model: object, trace: Trace | None = None) -> NamedTensors:
    """Return the tensors in `output`. At least one of them must have a graph."""
    outputs = _outputs(output)
    if not _have_graph(outputs):
        raise DotgradError(_NO_GRAPH + why_no_graph(_tensors(outputs), model, trace))
    return outputs


def _outputs(output: Any) -> NamedTensors:
    """Return its tensors. Those in a library's objects, such as a cache, are the last resort."""
    for objects in (is_own_class, any_class):
        if outputs := named_tensors(output, objects=objects, repeats=True):
            return outputs
    raise DotgradError(f"the output is a {type(output).__name__} that holds no tensor")


def _have_graph(outputs: NamedTensors) -> bool:
    # Asking an outdated view for its `grad_fn` makes a new one, which the trace must see.
    return bool([tensor for _, tensor in outputs if tensor.grad_fn or tensor.requires_grad])


def why_no_graph(outputs: list[torch.Tensor], model: object, trace: Trace | None) -> str:
    """Return the most likely reason why none of the outputs needs a gradient."""
    if not any(one.is_floating_point() or one.is_complex() for one in outputs):
        return (
            f"it is {outputs[0].dtype}, as after argmax or a comparison, and only floating-point "
            "tensors have gradients; return the scores instead"
        )
    if any(one.is_inference() for one in outputs):
        return "it was made under torch.inference_mode(); run the model outside it"
    if isinstance(model, nn.Module) and not any(one.requires_grad for one in model.parameters()):
        state = "every parameter is frozen" if [*model.parameters()] else "it has no parameters"
        return f"{state} and no input needs a gradient; call requires_grad_() on either"
    if trace and any(map(_trains_only_inside_functions, trace.passes)):
        return (
            "the parameters are used only inside a reentrant checkpoint or another custom "
            "Function, none of whose inputs needs a gradient; pass use_reentrant=False"
        )
    if trace and (cuts := likeliest([cut for one in trace.passes for cut in one.cuts.values()])):
        return f"it is cut off by {describe_cuts(cuts[::-1])}"
    if trace and (idle := _parameter_if_none_used(trace)):
        return f"the forward pass uses no parameter that needs a gradient, such as {idle}"
    lines = [origin.source for origin in trace.origins.values() if origin.source] if trace else []
    if lines:
        return (
            f"the last op with a graph is at {lines[-1]}; look there and after it for .detach(), "
            ".data, .item(), torch.tensor(...) or torch.no_grad()"
        )
    return "most likely it was made under torch.no_grad(), or passed through .detach() or .data"


def _parameter_if_none_used(trace: Trace) -> str | None:
    """Return the name of a trainable parameter, if torch calls were seen and none used any."""
    used = set().union(*(one.used for one in trace.passes))
    trainable = {
        id(parameter): name
        for one in trace.passes
        for name, parameter in one.module.named_parameters()
        if parameter.requires_grad
    }
    is_seen = trace.flow.count and not (trace.threaded or trace.origins)
    return next(iter(trainable.values()), None) if is_seen and used.isdisjoint(trainable) else None


def _trains_only_inside_functions(one: ForwardPass) -> bool:
    trainable = {id(each) for each in one.module.parameters() if each.requires_grad}
    inside = trainable & set().union(*one.used_inside.values())
    return bool(inside) and trainable.isdisjoint(one.used)


def _tensors(named: NamedTensors) -> list[torch.Tensor]:
    return [tensor for _, tensor in named]


def _variables_of(model: Runnable) -> dict[str, Any]:
    """Return the global and enclosing variables that a plain function mentions."""
    if not inspect.isfunction(model):
        return {}
    scope = model.__globals__
    mentioned = {name: scope[name] for name in model.__code__.co_names if name in scope}
    return mentioned | closure_variables(model)


def _names(model: Runnable, trace: Trace, walk: AutogradGraph, inputs: NamedTensors) -> ModelNames:
    if not isinstance(model, nn.Module):
        return names_in_run(trace, walk, _variables_of(model), inputs)
    names = ModelNames()
    names.add_model(model)
    for name, tensor in inputs:
        names.add_tensor(tensor, name, "input")
    names.mark_activations(walk.leaves, {})
    return names


def names_in_run(
    trace: Trace, walk: AutogradGraph, variables: Mapping[str, Any], inputs: NamedTensors
) -> ModelNames:
    """Find the models behind a graph: those that were called, or whose parameters it uses."""
    passes = trace.passes_since(walk.first_number())
    inside = set().union(*(one.used for one in passes))
    loose = [leaf for key, leaf in walk.leaves.items() if key not in inside]
    names = ModelNames()
    names.add_owners([*(one.module for one in passes), *loose], variables, is_main=True)
    names.variables = {
        name: value for name, value in variables.items() if issubclass(type(value), torch.Tensor)
    }
    # Only the data flow leads to a model that is cut off.
    others = [one for one in trace.passes if id(one.module) not in names.modules]
    if others and not trace.threaded and (cut_off := Reach(trace.flow, walk).reached(others)):
        names.add_owners([one.module for one in cut_off], variables, is_main=False)
    for name, value in variables.items():
        if id(value) in walk.leaves and id(value) not in names.tensors:
            names.add_tensor(value, name)
    for name, tensor in inputs:
        names.add_tensor(tensor, name, "input")
    names.mark_activations(walk.leaves, variables, inside)
    return names


def named_inputs(model: Runnable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NamedTensors:
    """Return the input tensors, under the names that the model's `forward` has for them."""
    names = positional_names(model, len(args))
    return named_tensors({**dict(zip(names, args, strict=False)), **kwargs}, objects=any_class)


def _gradients(outputs: NamedTensors, inputs: NamedTensors, names: ModelNames) -> NamedTensors:
    """Return the gradients by the inputs, or by the parameters if no input can have one."""
    targets = [(name, tensor) for name, tensor in inputs if tensor.requires_grad] or [
        (names.tensors[key][0], parameter)
        for key, (parameter, _) in names.parameters.items()
        if parameter.requires_grad
    ]
    if not targets:
        raise DotgradError("a second order needs a floating-point input or a parameter")
    results = [tensor for _, tensor in outputs if tensor.requires_grad]
    seeds, by = seeded_noise(results), _tensors(targets)
    gradients = torch.autograd.grad(results, by, seeds, create_graph=True, allow_unused=True)
    return [
        (f"gradient of {name}", gradient)
        for (name, _), gradient in zip(targets, gradients, strict=True)
        if gradient is not None
    ]
