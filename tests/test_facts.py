"""Typed facts, and the strings that stand for them in stored files."""

import io
import json
from dataclasses import fields

import pytest

import dotgrad
from dotgrad.model.builder import renumbered
from dotgrad.model.facts import Facts
from tests.support import CORPUS

STRINGS = {
    "cut:net.py:9": "detach() at net.py:9",
    "parameters": "all",
    "legacy_hook": "fc takes 3",
    "records": "conv fc",
    "error": "RuntimeError: no",
    "overwritten_at": "net.py:4",
    "cotangent": "random",
    "loss_scale": "8.0",
    "overflow": "scaler",
    "batch_norm": "untrained",
    "saliency:x": "AAAA",
    "non_finite_forward": "",
    "error_at": "0",
    "non_finite_from": "3 5",
    "zero_parameters": "1",
    "labels": "verbatim",
    "settings": "printed",
    "in_objects": "4",
    "idle_ops": "2",
    "overwritten_by": "2",
    "carried_into": "2",
    "carried_by": "h = cell(x, h)",
    "steps": "one",
    "non_finite_cause": "data",
    "adds_number": "2",
    "number_from": "net.py:7",
    "loss": "diverged",
    "unordered": "3",
    "mixes_samples": "",
    "token_loss": "1",
    "target_offset": "2",
    "padding_share": "0.4",
    "leaks_target": "",
    "odd_target": "255",
    "odd_target_at": "1",
    "transforms": "used",
    "stand_ins": "depth=2",
    "result:body": "2×8",
    "later:key": "unknown",
}
UNREADABLE = [
    {"error_at": "1 2"},
    {"error_at": ""},
    {"error_at": "99999"},
    {"non_finite_from": "1  2"},
    {"non_finite_from": "01"},
    {"zero_parameters": "9" * 5000},
    {"parameters": "some"},
    {"cut": "x"},
    {"error:": "x"},
]


def stored_with(strings):
    data = json.loads(dotgrad.render(dotgrad.read(CORPUS / "unet.dot"), "json"))
    data["graph"]["facts"] = strings
    return dotgrad.read(io.StringIO(json.dumps(data)))


def test_stored_strings_become_typed_fields():
    facts = stored_with(STRINGS).facts
    assert (facts.cuts, facts.saliency) == ({"net.py:9": "detach() at net.py:9"}, {"x": "AAAA"})
    assert (facts.error_at, facts.non_finite_from, facts.non_finite_forward) == (0, (3, 5), ())
    assert (facts.records, facts.other) == (("conv", "fc"), {"later:key": "unknown"})
    assert facts.all_parameters is True
    names = [each.name for each in fields(Facts)]
    assert [name for name in names if getattr(facts, name) is getattr(Facts(), name)] == []


@pytest.mark.parametrize("strings", [STRINGS, *UNREADABLE])
def test_any_strings_are_written_back_unchanged(strings):
    graph = stored_with(strings)
    assert strings is STRINGS or graph.facts.other == strings
    again = dotgrad.read(io.BytesIO(dotgrad.render(graph, "dot")))
    written = json.loads(dotgrad.render(again, "json"))["graph"]["facts"]
    assert list(written.items()) == list(strings.items())


def test_facts_follow_renumbered_nodes():
    graph = stored_with(STRINGS)
    last = len(graph.nodes) - 1
    facts = renumbered(graph, list(range(last, -1, -1))).facts
    assert (facts.error_at, facts.non_finite_from) == (last, (last - 3, last - 5))
