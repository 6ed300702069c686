"""Faults in the targets of a language model. `producer/measure/targets.py` notes the facts."""

from __future__ import annotations

from collections.abc import Iterator

from dotgrad.model.findings import Finding
from dotgrad.transforms.check.checked_graph import CheckedGraph

_CURES = {
    "Conv": "Pad the convolution on the left only.",
    "RNN": "A recurrent layer of a language model must not be bidirectional.",
    "Attention": "Check the causal mask. It may be missing, off by one (it must hide triu(1), not "
    "triu(2)), or added as 0 and 1 instead of 0 and -inf.",
}


def target_leak(checked: CheckedGraph) -> Iterator[Finding]:
    for op in checked.graph.facts.leaks_target or ():
        text = (
            f"The prediction of a token can see that same token, through {checked.described(op)}. "
            "The loss falls, but the model only learns to copy, and cannot generate text. "
            + _CURES.get(checked.op(op), _CURES["Attention"])
        )
        yield Finding("target-leak", "warning", checked.where(op), text, (op,))


def label_shift(checked: CheckedGraph) -> Iterator[Finding]:
    loss, offset = checked.graph.facts.token_loss, checked.graph.facts.target_offset
    if loss is not None and offset is not None:
        text = f"The targets of {checked.described(loss)} are the input ids, " + (
            f"shifted by {offset} places instead of 1, so the model learns to skip a token. Shift "
            "them only once. A transformers model shifts them itself, so give it labels=input_ids."
            if offset
            else "not shifted at all, so the model only learns to repeat its input. Compare "
            "logits[:, :-1] with ids[:, 1:]."
        )
        yield Finding("label-shift", "warning", checked.where(loss), text, (loss,))


def padding_in_loss(checked: CheckedGraph) -> Iterator[Finding]:
    loss, share = checked.graph.facts.token_loss, checked.graph.facts.padding_share
    if loss is not None and share is not None:
        text = (
            f"{share:.0%} of the targets of {checked.described(loss)} are padding, so the loss "
            "looks better than it is and the model learns to pad. Pass the padding's id as "
            "ignore_index, or set those labels to -100."
        )
        yield Finding("padding-in-loss", "warning", checked.where(loss), text, (loss,))
