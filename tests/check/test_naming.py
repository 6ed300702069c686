"""`check` calls ops and modules what the other commands call them."""

from dataclasses import replace

import pytest

import dotgrad
from dotgrad.model.node import Gradient
from tests.check.test_command import with_idle
from tests.diff.test_layers import normed
from tests.nets import Net, parse


def test_a_step_of_a_layer_is_named_with_the_layer():
    graph = normed()
    root = next(at for at, node in enumerate(graph.nodes) if node.op == "RsqrtBackward0")
    nodes = [
        node._replace(grad=Gradient(rms=1.0, finite=at >= root))
        for at, node in enumerate(graph.nodes)
    ]
    (finding,) = dotgrad.check(replace(graph, nodes=nodes)).findings
    assert (finding.where, finding.text[:22]) == ("norm", "Rsqrt in RMSNorm norm ")


@pytest.mark.parametrize(("glob", "left"), [("fc.{0,2}", 0), ("fc.0", 1), ("fc.0–2", 1)])
def test_a_place_is_ignored_by_the_name_that_the_finding_gives(glob, left):
    graph = parse(with_idle(fc_0_weight="unused", fc_1_weight="hidden", fc_2_weight="unused"))
    (finding,) = dotgrad.check(graph).findings
    assert (finding.where, finding.places) == ("fc.{0,2}", ("fc.0", "fc.2"))
    assert len(dotgrad.check(graph, ignore=f"unused:{glob}").findings) == left


def squashed_twice(between):
    net = Net()
    scores = net.op(between, net.op("Softmax", net.linear(None, "head.fc")))
    return net.finish(net.op("NllLoss", net.op("LogSoftmax", scores)))


@pytest.mark.parametrize("glob", ["head", "Softmax"])
def test_an_op_whose_module_is_implied_is_ignored_by_either(glob):
    graph = squashed_twice("View")
    assert [finding.where for finding in dotgrad.check(graph).findings] == ["head"]
    assert not dotgrad.check(graph, ignore=f"double-softmax:{glob}").findings


@pytest.mark.parametrize(("between", "found"), [("Gather", 1), ("Flip", 1), ("ScatterAdd", 0)])
def test_probabilities_stay_so_only_through_ops_that_keep_values(between, found):
    assert len(dotgrad.check(squashed_twice(between)).findings) == found
