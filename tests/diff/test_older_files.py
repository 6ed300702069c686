"""An export without calls is compared by its ops, and equals a new export of the same model."""

import io
import json
from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.builder import GraphBuilder
from dotgrad.model.node import Node
from tests.diff.models import Decoder, exported, nn, torch
from tests.diff.test_sentences import told


def older(graph):
    return replace(graph, calls=[])


@pytest.mark.parametrize("old_grads", [False, True])
@pytest.mark.parametrize("new_grads", [False, True])
def test_measured_or_not(old_grads, new_grads):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.ones(2, 3, 4)
    model[0].requires_grad_(False)
    old, new = (dotgrad.capture(model, x, grads=grads) for grads in (old_grads, new_grads))
    assert told(older(old), new) == []


def test_what_an_older_export_holds_is_compared():
    def frozen(**options):
        model = Decoder(**options).requires_grad_(False)
        model.head.requires_grad_()
        return exported(model)

    (text,) = told(older(frozen()), frozen(eps=0.1))
    assert "LayerNorm eps 1e-05 → 0.1" in text


def test_parameters_that_a_sharded_model_listed_twice():
    builder = GraphBuilder()
    weight = Node("leaf", shape=(4, 4), role="parameter")
    builder.add(Node("output"), builder.add(Node("op", "TBackward0"), builder.add(weight)))
    builder.add(weight._replace(name="fc.weight", status="unused"))
    builder.add(weight._replace(name="spare", shape=(3,), status="unused"))
    stored = replace(builder.build(), classes={"": "FSDPNet"})
    graph = dotgrad.read(io.BytesIO(dotgrad.render(stored, "json")))
    assert [node.name for node in graph.nodes if node.status] == ["spare"]


def test_facts_that_are_no_longer_kept_are_dropped():
    data = json.loads(dotgrad.render(graph := older(exported(Decoder(1))), "json"))
    data["graph"]["facts"]["found_by_flow"] = "1"
    assert dotgrad.read(io.StringIO(json.dumps(data))) == graph
