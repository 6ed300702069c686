"""JSON that holds every node and reads back whole."""

from __future__ import annotations

from dotgrad.layers import Layers, layers_of
from dotgrad.model.graph import Graph
from dotgrad.model.hierarchy import Figure, blocks_in, ops_in
from dotgrad.model.records import Record, graph_to_data
from dotgrad.writers.style import Style
from dotgrad.writers.texts import json_text


def write_json(result: Graph | Figure, style: Style) -> str:
    if isinstance(result, Graph):
        return json_text(**graph_to_data(result))
    data = graph_to_data(result.graph)
    data["blocks"] = _block_records(result)
    layers = layers_of(result.graph)
    data["layers"] = _layer_records(layers)
    if result.groups is not None:
        data["groups"] = [group._asdict() for group in result.groups]
        for op, record in enumerate(data["nodes"] if any(layers.stated.values()) else ()):
            if record["kind"] == "op" and "module" not in record:
                record |= {"module": layers.module(op), "inferred": op not in layers.stated}
    return json_text(**data)


def _layer_records(layers: Layers) -> list[Record]:
    """The experts of a mixture are one layer, however they are written."""
    mixtures = {op: each for each in layers.mixtures for op in each.experts}
    records: dict[int, Record] = {}
    for layer in layers:
        key, kind, name, inferred = layer.main, layer.type, layers.name(layer), layer.inferred
        if mixture := mixtures.get(layer.main):
            key, kind, name, inferred = mixture.experts[0], "Experts", mixture.experts_module, True
        record: Record = {"type": kind, "name": name or None, "nodes": [], "inferred": inferred}
        records[key] = records.pop(key, record)  # It stands where its last op does.
        records[key]["nodes"] += layer.ops
    return list(records.values())


def _block_records(figure: Figure) -> list[Record]:
    return [
        {
            "template": block.template,
            "name": block.name or block.title or f"block {block.letter}",
            "kind": block.kind,
            "instances": [ops_in(instance.items) for instance in block.instances],
        }
        for block in blocks_in(figure.items)
        if block.template is not None
    ]
