"""Graphs that also hold what needs no gradient, built by hand so that their structure is known."""

import json

import networkx as nx
import pytest

import dotgrad
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.graph import Edge, EdgeDetail
from dotgrad.model.hierarchy import ops_in
from dotgrad.model.node import Node
from dotgrad.view.build import view_of
from tests.nets import parse
from tests.support import backward_graph


class Recorder:
    """An op is autograd's if one of its inputs needs a gradient, and a forward node otherwise."""

    def __init__(self):
        self.builder = GraphBuilder()
        self.nodes = self.builder.graph.nodes

    def tensor(self, name, role, *shape, dtype="float32"):
        return self.builder.add(Node("value", name=name, role=role, shape=shape, dtype=dtype))

    def weight(self, module, *shape, trained=False):
        kind, status = ("leaf", None) if trained else ("value", "frozen")
        name = f"{module}.weight"
        return self.builder.add(
            Node(kind, name=name, module=module, shape=shape, role="parameter", status=status)
        )

    def has_gradient(self, node):
        return self.nodes[node].kind in ("op", "leaf")

    def op(self, name, module, *inputs, dtype="float32", cut=None):
        if any(map(self.has_gradient, inputs)) and not cut:
            op = self.builder.add(Node("op", f"{name}Backward0", module=module, dtype=dtype))
        else:
            op = self.builder.add(
                Node("forward", f"aten::{name.lower()}", module=module, dtype=dtype)
            )
        for slot, source in enumerate(inputs):
            if self.has_gradient(source) and not cut:
                self.builder.connect(source, op, EdgeDetail(slot))
            else:
                self.builder.graph.links.append(
                    Edge(source, op, kind="forward", slot=slot, label=cut)
                )
        return op

    def linear(self, x, module, *shape, trained=False):
        self.builder.graph.classes[module] = "Linear"
        weight = self.weight(module, *shape, trained=trained)
        if not (trained or self.has_gradient(x)):
            return self.op("Linear", module, x, weight)
        factor = self.op("T", module, weight) if trained else weight
        flat = self.op("View", module, x) if self.has_gradient(x) else x
        return self.op("UnsafeView", module, self.op("Mm", module, flat, factor))

    def finish(self, result):
        self.builder.add(Node("output"), result)
        return self.builder.build()


def fine_tuned(depth, masks=1):
    net = Recorder()
    tokens = net.tensor("tokens", "input", 2, 5, dtype="int64")
    ones = [net.op("Ones", "", dtype="bool") for _ in range(masks)]
    masks = [net.op("Tril", "", each, dtype="bool") for each in ones]
    x = net.op("Embedding", "embed", net.weight("embed", 50, 8), tokens)
    for index in range(depth):
        at = f"layers.{index}"
        net.builder.graph.classes[at] = "Layer"
        y = net.op("LayerNorm", f"{at}.norm", x, net.weight(f"{at}.norm", 8))
        adapter = net.linear(y, f"{at}.q.down", 4, 8, trained=True)
        adapter = net.op("Mul", f"{at}.q", net.linear(adapter, f"{at}.q.up", 8, 4, trained=True))
        q = net.op("Add", f"{at}.q", net.linear(y, f"{at}.q.base", 8, 8), adapter)
        k, v = (net.op("Transpose", at, net.linear(y, f"{at}.{name}", 8, 8)) for name in "kv")
        mask = net.op("Slice", at, masks[index % len(masks)], dtype="bool")
        y = net.op("ScaledDotProductAttention", at, q, k, v, mask)
        x = net.op("Add", at, x, net.linear(y, f"{at}.out", 8, 8))
    return net.finish(net.linear(x, "head", 50, 8))


def test_a_fine_tuned_model_is_one_run_with_one_body():
    view = view_of(dotgrad.collapse(fine_tuned(6)))
    spine, body = ([box.title for box in panel.boxes()] for panel in view.panels)
    assert sorted(spine) == ["Embedding", "Layer ×6", "Linear", "Mask", "output", "tokens"]
    assert [title for title in body if title not in ("in", "out")] == [
        *("LayerNorm", "Linear + LoRA", "Linear", "Linear", "Attention", "Linear", "Add")
    ]
    (run,) = [box for box in view.boxes() if box.block]
    assert "differ" not in " ".join(run.details)
    assert {box.title for box in view.boxes() if box.frozen} == {"Embedding", "LayerNorm", "Linear"}
    assert "384 trained, 2,384 frozen" in view.summary
    without = {arrow.source.title for arrow in view.panels[0].arrows if not arrow.has_gradient}
    assert without == {"tokens", "Embedding", "Mask"}


def test_another_mask_is_said_and_breaks_no_run():
    view = view_of(dotgrad.collapse(fine_tuned(4, masks=2)))
    (run,) = [box for box in view.boxes() if box.block]
    assert "1 and 3 differ: takes Mask 2" in run.details


def test_a_cut_is_a_marked_edge_between_two_drawn_parts():
    net = Recorder()
    x = net.linear(net.tensor("x", "input", 2, 8), "encoder", 8, 8, trained=True)
    stopped = net.op("Detach", "", net.op("Relu", "", x), cut="detach")
    view = view_of(dotgrad.collapse(net.finish(net.linear(stopped, "head", 2, 8, trained=True))))
    (arrow,) = [arrow for arrow in view.arrows() if arrow.label]
    assert (arrow.source.title, arrow.label, arrow.target.title) == ("ReLU", "detach", "Linear")
    assert not arrow.has_gradient


@pytest.mark.parametrize("level", ["layer", "op"])
@pytest.mark.parametrize("transform", [dotgrad.collapse, dotgrad.group])
def test_every_op_is_in_one_layer_and_one_place(transform, level):
    graph = fine_tuned(3, masks=2)
    figure = transform(graph, level=level)
    ops = [index for index, node in enumerate(graph.nodes) if node.op]
    stored = json.loads(dotgrad.render(figure, "json"))
    assert sorted(op for layer in stored["layers"] for op in layer["nodes"]) == ops
    assert sorted(ops_in(figure.items)) == ops
    assert "Mask" in dotgrad.render(figure, "text").decode() or transform is dotgrad.group


@pytest.mark.parametrize("format", ["dot", "json"])
def test_it_is_stored_whole_as_version_two(format):
    graph = fine_tuned(2)
    assert parse(dotgrad.render(graph, format)) == graph
    stored = json.loads(dotgrad.render(graph, "json"))
    assert stored["version"] == 2
    assert nx.is_weakly_connected(nx.node_link_graph(stored, edges="edges"))
    assert json.loads(dotgrad.render(backward_graph(graph), "json"))["version"] == 1
    assert dotgrad.diff(backward_graph(graph), graph).equal


def test_other_moves_in_one_instance_are_said():
    net = Recorder()
    x = net.tensor("x", "input", 2, 8)
    for index in range(6):
        x = net.linear(x, f"net.{index}.fc", 8, 8, trained=True)
        x = net.op("Permute", f"net.{index}", x) if index == 3 else x
        x = net.op("Relu", f"net.{index}", x)
    (run,) = [box for box in view_of(dotgrad.collapse(net.finish(x))).boxes() if box.block]
    assert (len(run.block.instances), run.details[-1]) == (6, "3 differs: extra Permute")


def test_a_table_that_each_block_builds_is_no_difference():
    net = Recorder()
    x = net.tensor("x", "input", 2, 8)
    for at in ("net.0", "net.1", "net.2"):
        table = net.op("Cos", at, net.op("Arange", at))
        x = net.op("Mul", at, net.linear(x, f"{at}.fc", 8, 8, trained=True), table)
    (run,) = [box for box in view_of(dotgrad.collapse(net.finish(x))).boxes() if box.block]
    assert len(run.block.instances) == 3
    assert "takes" not in " ".join(run.details)
