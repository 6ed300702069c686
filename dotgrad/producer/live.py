"""The graph of a model, or of tensors, that the caller holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dotgrad.errors import DotgradError
from dotgrad.model.graph import Graph
from dotgrad.producer.draft import Draft
from dotgrad.producer.names import Names, discovered, unwrapped
from dotgrad.producer.snapshot import Snapshot
from dotgrad.producer.tensors import named_tensors, seeded_noise
from dotgrad.producer.trace import Trace
from dotgrad.producer.walk import Walk

Named = list[tuple[str, torch.Tensor]]


def capture(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], order: int
) -> Graph:
    if order not in (1, 2):
        raise DotgradError(f"the order must be 1 or 2, not {order!r}")
    if not callable(model):
        raise DotgradError(f"cannot run a {type(model).__name__}; pass a module or a function")
    with torch.inference_mode(False), torch.enable_grad():
        if order == 2:
            args = [_differentiable(value) for value in args]
            kwargs = {name: _differentiable(value) for name, value in kwargs.items()}
        inputs = _named_inputs(model, args, kwargs)
        snapshot = Snapshot(getattr(model, "__self__", model))
        trace = Trace(snapshot.before_call)
        with snapshot.restoring():
            with trace.watching():
                outputs = differentiable_outputs(model(*args, **kwargs), model, trace)
                if order == 2:
                    outputs += _gradients(outputs, inputs, _names(model, trace, outputs))
            names = _names(model, trace, outputs)
            for name, tensor in inputs:
                names.add_tensor(tensor, name, "input")
            return Draft(outputs, _walk(outputs), names, trace).finish()


def from_tensor(output: Any, model: Any) -> Graph:
    names = Names()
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
    return Draft(outputs, _walk(outputs), names).finish()


def differentiable_outputs(output: Any, model: object, trace: Trace | None = None) -> Named:
    """The tensors in `output`, of which at least one must have a graph."""
    outputs = named_tensors(output)
    if not outputs:
        raise DotgradError(
            f"the output is a {type(output).__name__} that holds no tensor; "
            "return a tensor, or a tuple, dict or dataclass of tensors"
        )
    # Asking for `grad_fn` also renews that of a stale view, while the trace still watches.
    if not [tensor for _, tensor in outputs if tensor.grad_fn or tensor.requires_grad]:
        cause = _why_no_graph([tensor for _, tensor in outputs], model, trace)
        raise DotgradError(f"the output has no grad_fn, so there is no graph: {cause}")
    return outputs


def _why_no_graph(outputs: list[torch.Tensor], model: object, trace: Trace | None) -> str:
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
    lines = [site.source for site in trace.sites.values() if site.source] if trace else []
    if lines:
        return (
            f"the last op with a graph is at {lines[-1]}; look there and after it for .detach(), "
            ".data, .item(), torch.tensor(...) or torch.no_grad()"
        )
    return "most likely it was made under torch.no_grad(), or passed through .detach() or .data"


def _walk(outputs: Named) -> Walk:
    return Walk([tensor for _, tensor in outputs])


def _names(model: Callable[..., Any], trace: Trace, outputs: Named) -> Names:
    if not isinstance(model, nn.Module):
        closure = inspect.getclosurevars(model) if inspect.isfunction(model) else None
        variables = {**closure.globals, **closure.nonlocals} if closure else {}
        return names_in_run(trace, _walk(outputs), variables)
    names = Names()
    names.add_model(model)
    return names


def names_in_run(trace: Trace, walk: Walk, variables: Mapping[str, Any]) -> Names:
    """Find the models behind a graph: those that were called, or whose parameters it uses."""
    passes = trace.passes_since(walk.first_number())
    inside = set().union(*(one.used for one in passes))
    loose = [leaf for key, leaf in walk.leaves.items() if key not in inside]
    names = discovered([one.calls[0].module for one in passes], loose, variables)
    for name, value in variables.items():
        if id(value) in walk.leaves and id(value) not in names.tensors:
            names.add_tensor(value, name)
    return names


def _named_inputs(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Named:
    """Input tensors, called as the model's `forward` calls them."""
    try:
        forward = unwrapped(model).forward if isinstance(model, nn.Module) else model
        declared = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError, AttributeError):  # TorchScript and built-ins have no signature.
        names = []
    else:
        names = [one.name for one in declared if one.kind <= one.POSITIONAL_OR_KEYWORD]
    names += [f"input{position or ''}" for position in range(len(names), len(args))]
    return named_tensors({**dict(zip(names, args, strict=False)), **kwargs})


def _differentiable(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point() and not value.requires_grad:
        return value.detach().requires_grad_()
    return value


def _gradients(outputs: Named, inputs: Named, names: Names) -> Named:
    """The gradients by the inputs, or by the parameters if no input can have one."""
    targets = [(name, tensor) for name, tensor in inputs if tensor.requires_grad] or [
        (names.tensors[key][0], parameter)
        for key, (parameter, _) in names.parameters.items()
        if parameter.requires_grad
    ]
    if not targets:
        raise DotgradError("a second order needs a floating-point input or a parameter")
    results = [tensor for _, tensor in outputs if tensor.requires_grad]
    gradients = torch.autograd.grad(
        results,
        [tensor for _, tensor in targets],
        seeded_noise(results),
        create_graph=True,
        allow_unused=True,
    )
    return [
        (f"gradient of {name}", gradient)
        for (name, _), gradient in zip(targets, gradients, strict=True)
        if gradient is not None
    ]
