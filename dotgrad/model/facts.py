"""What is known about a graph as a whole, and the strings that stored files hold for it.

>>> Facts(all_parameters=True, cuts={"net.py:9": "detach()"}, non_finite_from=(3, 5)).strings()
{'cut:net.py:9': 'detach()', 'parameters': 'all', 'non_finite_from': '3 5'}
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from dotgrad.base.wording import listed


@dataclass(slots=True)
class Facts:
    """
    Attributes:
        cuts: By source line, the calls there that cut parameters off from the output.
        all_parameters: The model's parameters are all nodes, even those that no edge reaches.
        legacy_hook: The evidence that `register_backward_hook` wrote a log.
        records: In a hook log, the names of its records, in forward order.
        error: The exception that ended the backward pass or the log.
        error_at: The op whose backward raised it.
        overwritten_at: The source line that overwrote a tensor which that op had saved.
        overwritten_by: The op that did so.
        carried_into: The op through which an earlier step's graph joins this one.
        carried_by: The code on that op's line.
        recorded: The graph is one step of a script, whose other steps were not seen.
        cotangent: What the backward pass started from, such as `random`; None if none ran.
        loss_scale: The factor of a loss scaler. It has been divided out of the gradients.
        scaler_overflow: That factor is all that makes gradients not finite.
        untrained_batch_norm: A BatchNorm normalises by running statistics that have seen no data.
        saliency: By input name, a picture of its gradient as a base64 PNG.
        non_finite_forward: None unless the forward pass is not finite. Then the node at which that
            starts, if one was found.
        non_finite_cause: That node is an `op` that made it, an op that took it in with `data`,
            or a tensor of `weights`; `unseen data` is a guess.
            None if it may have started shortly before.
        non_finite_from: The ops that made a non-finite gradient from a finite one.
        zero_parameters: The parameters that may be all zeros; None if values were not read.
        adds_number: An op that adds a Python number, which `.item()` took at `number_from`.
        diverged: In a run, the loss had grown far before it ceased to be finite.
        mixes_samples: The op that makes one sample's output depend on others; empty if none
            does, and None if that was not probed.
        token_loss: A loss whose targets are the ids that an embedding took.
        target_offset: How many places after its prediction each of those stands, if that is not 1.
        padding_share: The share of them that is padding, if that is much.
        leaks_target: As `mixes_samples`, for a prediction that depends on its own target.
        odd_target: A target outside 0 to 1, which the binary loss `odd_target_at` takes.
        verbatim_labels: The nodes are labelled freely, not with the names of ops.
        printed_settings: The nodes' attributes come from a printed model.
        unordered: The ops for which the file does not show the order of the operands.
        in_objects: The outputs that were found inside an object of the user's own class.
        idle_ops: How many ops of a whole-model export were left out, as they reached no output.
        stand_ins: The arguments of the model that `export` made up, each as `name=value`.
        other: Stored strings that this version cannot interpret. They are written back unchanged.
    """

    cuts: dict[str, str] = field(default_factory=dict)
    all_parameters: bool = False
    legacy_hook: str | None = None
    records: tuple[str, ...] | None = None
    error: str | None = None
    error_at: int | None = None
    overwritten_at: str | None = None
    overwritten_by: int | None = None
    carried_into: int | None = None
    carried_by: str | None = None
    recorded: bool = False
    cotangent: str | None = None
    loss_scale: float | None = None
    scaler_overflow: bool = False
    untrained_batch_norm: bool = False
    saliency: dict[str, str] = field(default_factory=dict)
    non_finite_forward: tuple[int, ...] | None = None
    non_finite_cause: str | None = None
    non_finite_from: tuple[int, ...] | None = None
    zero_parameters: tuple[int, ...] | None = None
    diverged: bool = False
    adds_number: int | None = None
    number_from: str | None = None
    mixes_samples: tuple[int, ...] | None = None
    token_loss: int | None = None
    target_offset: int | None = None
    padding_share: float | None = None
    leaks_target: tuple[int, ...] | None = None
    odd_target: str | None = None
    odd_target_at: int | None = None
    verbatim_labels: bool = False
    printed_settings: bool = False
    unordered: tuple[int, ...] | None = None
    in_objects: tuple[int, ...] | None = None
    idle_ops: int | None = None
    stand_ins: tuple[str, ...] | None = None
    other: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_strings(cls, strings: Mapping[str, str], node_count: int) -> Facts:
        """The reverse of `strings`, for a graph of `node_count` nodes. Any strings will do."""
        facts = cls()
        for key, text in strings.items():
            prefix, colon, name = key.partition(":")
            stored = _STORED.get(prefix + colon)
            if stored is None or (value := _parsed(stored, text, node_count)) is None:
                facts.other[key] = text
            elif stored.kind == "family":
                getattr(facts, stored.field)[name] = value
            else:
                setattr(facts, stored.field, value)
        return facts

    def renumbered(self, new: Sequence[int]) -> Facts:
        """The same facts for a graph in which node `i` has become `new[i]`."""
        changes: dict[str, Any] = {}
        for name, kind, _ in _STORED.values():
            if kind in ("node", "nodes") and (old := getattr(self, name)) is not None:
                changes[name] = new[old] if kind == "node" else tuple(new[node] for node in old)
        return replace(self, **changes)

    def stand_in_note(self) -> str:
        """What must stand beside a count of parameters; empty if no size was made up."""
        return f"with stand-in {listed(self.stand_ins, most=3)}" if self.stand_ins else ""

    def strings(self) -> dict[str, str]:
        """As a stored file holds them."""
        strings: dict[str, str] = {}
        for key, (name, kind, word) in _STORED.items():
            value = getattr(self, name)
            if value is None or value is False:
                continue
            if kind == "family":
                strings |= {key + member: text for member, text in value.items()}
            elif kind in ("words", "nodes"):
                strings[key] = " ".join(map(str, value))
            else:
                strings[key] = word or str(value)
        return strings | {key: text for key, text in self.other.items() if key not in strings}


class _Stored(NamedTuple):
    """How a field is stored. A true `flag` is `word`; a `family` has a key for each member."""

    field: str
    kind: Literal["text", "number", "count", "flag", "words", "node", "nodes", "family"]
    word: str = ""


# By stored key, in the order of writing. A new field needs an entry here.
_STORED = {
    "cut:": _Stored("cuts", "family"),
    "parameters": _Stored("all_parameters", "flag", "all"),
    "legacy_hook": _Stored("legacy_hook", "text"),
    "records": _Stored("records", "words"),
    "error": _Stored("error", "text"),
    "overwritten_at": _Stored("overwritten_at", "text"),
    "cotangent": _Stored("cotangent", "text"),
    "loss_scale": _Stored("loss_scale", "number"),
    "overflow": _Stored("scaler_overflow", "flag", "scaler"),
    "batch_norm": _Stored("untrained_batch_norm", "flag", "untrained"),
    "saliency:": _Stored("saliency", "family"),
    "non_finite_forward": _Stored("non_finite_forward", "nodes"),
    "error_at": _Stored("error_at", "node"),
    "non_finite_from": _Stored("non_finite_from", "nodes"),
    "zero_parameters": _Stored("zero_parameters", "nodes"),
    "labels": _Stored("verbatim_labels", "flag", "verbatim"),
    "settings": _Stored("printed_settings", "flag", "printed"),
    "in_objects": _Stored("in_objects", "nodes"),
    "idle_ops": _Stored("idle_ops", "count"),
    "overwritten_by": _Stored("overwritten_by", "node"),
    "carried_into": _Stored("carried_into", "node"),
    "carried_by": _Stored("carried_by", "text"),
    "steps": _Stored("recorded", "flag", "one"),
    "non_finite_cause": _Stored("non_finite_cause", "text"),
    "adds_number": _Stored("adds_number", "node"),
    "number_from": _Stored("number_from", "text"),
    "loss": _Stored("diverged", "flag", "diverged"),
    "unordered": _Stored("unordered", "nodes"),
    "mixes_samples": _Stored("mixes_samples", "nodes"),
    "token_loss": _Stored("token_loss", "node"),
    "target_offset": _Stored("target_offset", "count"),
    "padding_share": _Stored("padding_share", "number"),
    "leaks_target": _Stored("leaks_target", "nodes"),
    "odd_target": _Stored("odd_target", "text"),
    "odd_target_at": _Stored("odd_target_at", "node"),
    "stand_ins": _Stored("stand_ins", "words"),
}
_NUMBER = re.compile("0|[1-9][0-9]{0,11}")
_FLOAT = re.compile(r"[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?")


def _parsed(stored: _Stored, text: str, node_count: int) -> Any:
    """The field's value, or None if no value would be stored as `text`."""
    if stored.kind in ("text", "family"):
        return text
    if stored.kind == "flag":
        return text == stored.word or None
    if stored.kind == "number":
        return float(text) if _FLOAT.fullmatch(text) and str(float(text)) == text else None
    words = tuple(text.split(" ")) if text else ()
    if stored.kind == "words":
        return words
    if stored.kind == "count":
        return int(text) if _NUMBER.fullmatch(text) else None
    if not all(_NUMBER.fullmatch(word) and int(word) < node_count for word in words):
        return None
    if stored.kind == "nodes":
        return tuple(map(int, words))
    return int(text) if len(words) == 1 else None
