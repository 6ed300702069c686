"""Turns the calls of modules and helper functions that made a draft's ops into `invocations`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dotgrad.model.invocations import Invocation, Named
from dotgrad.producer.capture.records import Caller, HelperCall, ModuleCall, TensorValue
from dotgrad.producer.capture.value_nodes import ValueNodes


def invocations_of(values: ValueNodes, final: Mapping[int, int]) -> list[Invocation]:
    """`final` has the number that each node of the draft will have in the graph."""
    draft, paths = values.draft, values.draft.names.modules
    # For each invocation: its parent, its name and whether it is a module's; its ops; and its call.
    heads, ops, modules = [(-1, "", True)], [list[int]()], dict[int, ModuleCall]()
    numbers: dict[Caller, int] = {None: 0}

    def add(caller: Caller) -> None:
        new = []
        while caller is not None and caller not in numbers:
            new.append(caller)
            caller = caller.caller
        for each in reversed(new):
            parent = numbers[each] = numbers[each.caller]
            is_module = isinstance(each, ModuleCall)
            name = each.name if isinstance(each, HelperCall) else paths.get(id(each.module))
            if name is None:  # An unregistered module is part of its caller.
                continue
            # A wrapper such as DDP has the path of the module inside it.
            if not is_module or (name, True) != heads[parent][1:]:
                numbers[each] = len(heads)
                heads.append((parent, name, is_module))
                ops.append([])
            if isinstance(each, ModuleCall):
                modules[numbers[each]] = each

    def named(tensors: Sequence[tuple[str, TensorValue]]) -> tuple[Named, ...]:
        found = [(name, values.find(value)) for name, value in tensors]
        return tuple({Named(name, final[at[0]], at[1]): None for name, at in found if at})

    forward = [(op, call.site) for call, op in values.forward.items()]
    for op, site in (*zip(draft.ops.values(), draft.sites, strict=True), *forward):
        if site.caller not in numbers:
            add(site.caller)
        ops[numbers[site.caller]].append(final[op])
    return [
        Invocation(*head, (*sorted(ops[at]),), named(call.arguments), named(call.results))
        if (call := modules.get(at)) and (call.arguments or call.results)
        else Invocation(*head, (*sorted(ops[at]),))
        for at, head in enumerate(heads)
    ]
