"""Findings from the facts that `producer/measure/targets.py` and `mixing.py` have noted."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dotgrad.model.findings import Finding, Severity
from dotgrad.transforms.check.checked_graph import CheckedGraph

_LEAK_CURES = {
    "Conv": "Pad the convolution on the left only.",
    "RNN": "A recurrent layer of a language model must not be bidirectional.",
    "Attention": "Check the causal mask. It may be missing, off by one (it must hide triu(1), not "
    "triu(2)), or added as 0 and 1 instead of 0 and -inf.",
}
_SEQUENCE_MODULE = re.compile("LSTM|GRU|RNN|MultiheadAttention|Transformer(En|De)coderLayer")
_BATCH_MODULE = re.compile("batch|std_?dev", re.IGNORECASE)


def target_leak(checked: CheckedGraph) -> Iterator[Finding]:
    for op in checked.facts.leaks_target or ():
        text = (
            f"The prediction of a token can see that same token, through {checked.described(op)}. "
            "The loss falls, but the model only learns to copy, and cannot generate text. "
        )
        cure = _LEAK_CURES.get(checked.labels[op], _LEAK_CURES["Attention"])
        yield checked.finding([op], text + cure)


def label_shift(checked: CheckedGraph) -> Iterator[Finding]:
    loss, offset = checked.facts.token_loss, checked.facts.target_offset
    if loss is not None and offset is not None:
        text = f"The targets of {checked.described(loss)} are the input ids, " + (
            f"shifted by {offset} places instead of 1, so the model learns to skip a token. Shift "
            "them only once. A transformers model shifts them itself, so give it labels=input_ids."
            if offset
            else "not shifted at all, so the model only learns to repeat its input. Compare "
            "logits[:, :-1] with ids[:, 1:]."
        )
        yield checked.finding([loss], text)


def padding_in_loss(checked: CheckedGraph) -> Iterator[Finding]:
    loss, share = checked.facts.token_loss, checked.facts.padding_share
    if loss is not None and share is not None:
        text = (
            f"{share:.0%} of the targets of {checked.described(loss)} are padding, so the loss "
            "looks better than it is and the model learns to pad. Pass the padding's id as "
            "ignore_index, or set those labels to -100."
        )
        yield checked.finding([loss], text)


def batch_mixing(checked: CheckedGraph) -> Iterator[Finding]:
    for op in checked.facts.mixes_samples or ():
        severity, cure = _mixing_cure(checked, op)
        text = f"{checked.described(op)} makes one sample's output depend on other samples. {cure}"
        yield checked.finding([op], text, severity)


def _mixing_cure(checked: CheckedGraph, op: int) -> tuple[Severity, str]:
    label, kind = checked.labels[op], checked.module_class(op)
    reduces = "Softmax" in label or checked.category(op) in ("pool", "norm")
    if _SEQUENCE_MODULE.fullmatch(kind):
        if _has_several_sequences(checked, checked.nodes[op].module):
            return "warning", f"{kind} treats the first axis as time. Pass batch_first=True."
    elif label in ("View", "Reshape"):
        return "warning", (
            "A view or reshape keeps the values in their order in memory, so it cannot swap axes. "
            "Use transpose or permute instead."
        )
    elif reduces and not _BATCH_MODULE.search(kind):
        return "warning", "It runs over the batch axis. Set its dim to the feature axis."
    return "info", "That is fine if the first axis holds graph nodes or positions, and not samples."


def _has_several_sequences(checked: CheckedGraph, module: str | None) -> bool:
    """Whether the model is given a batch of sequences, or makes one for `module`."""
    nodes = checked.nodes
    inputs = (node for node in nodes if node.role == "input")
    taken = (
        nodes[edge.source].shape or ()
        for edge in checked.graph.edges()
        if nodes[edge.target].module == module != nodes[edge.source].module
    )
    return any(len(node.shape or ()) + node.is_discrete > 2 for node in inputs) or any(
        len(shape) == 3 and 1 not in shape[:2] for shape in taken
    )
