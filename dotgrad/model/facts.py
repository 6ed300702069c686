"""What is known about a graph as a whole, and how stored files hold that as strings.

>>> Facts(all_parameters=True, cuts={"net.py:9": "detach()"}, non_finite_from=(3, 5)).strings()
{'cut:net.py:9': 'detach()', 'parameters': 'all', 'non_finite_from': '3 5'}
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

from dotgrad.base.wording import listed

NodeId = int


def _flag(key: str, word: str) -> Any:
    """A field that is stored as `word` under `key` if it is true."""
    return field(default=False, metadata={"key": key, "word": word})


@dataclass(slots=True)
class Facts:
    """A field is stored under its name, unless it gives another key.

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
        padding_share: The share of them that is padding, if that is large.
        leaks_target: As `mixes_samples`, for a prediction that depends on its own target.
        odd_target: A target outside 0 to 1, which the binary loss `odd_target_at` takes.
        verbatim_labels: The nodes are labelled freely, not with the names of ops.
        printed_settings: The nodes' attributes come from a printed model.
        results: By module, the shape that a table gives for it, if its last layer has another.
        unordered: The ops for which the file does not show the order of the operands.
        in_objects: The outputs that were found inside an object of the user's own class.
        idle_ops: How many ops of a whole-model export were left out, as they reached no output.
        uses_transforms: The model calls `vmap` or another transform of `torch.func`.
        stand_ins: The arguments of the model that `export` made up, each as `name=value`.
        other: Stored strings that this version cannot interpret. They are written back unchanged.
    """

    cuts: dict[str, str] = field(default_factory=dict, metadata={"key": "cut:"})
    all_parameters: bool = _flag("parameters", "all")
    legacy_hook: str | None = None
    records: tuple[str, ...] | None = None
    error: str | None = None
    overwritten_at: str | None = None
    cotangent: str | None = None
    loss_scale: float | None = None
    scaler_overflow: bool = _flag("overflow", "scaler")
    untrained_batch_norm: bool = _flag("batch_norm", "untrained")
    saliency: dict[str, str] = field(default_factory=dict, metadata={"key": "saliency:"})
    non_finite_forward: tuple[NodeId, ...] | None = None
    error_at: NodeId | None = None
    non_finite_from: tuple[NodeId, ...] | None = None
    zero_parameters: tuple[NodeId, ...] | None = None
    verbatim_labels: bool = _flag("labels", "verbatim")
    printed_settings: bool = _flag("settings", "printed")
    in_objects: tuple[NodeId, ...] | None = None
    idle_ops: int | None = None
    overwritten_by: NodeId | None = None
    carried_into: NodeId | None = None
    carried_by: str | None = None
    recorded: bool = _flag("steps", "one")
    non_finite_cause: str | None = None
    adds_number: NodeId | None = None
    number_from: str | None = None
    diverged: bool = _flag("loss", "diverged")
    unordered: tuple[NodeId, ...] | None = None
    mixes_samples: tuple[NodeId, ...] | None = None
    token_loss: NodeId | None = None
    target_offset: int | None = None
    padding_share: float | None = None
    leaks_target: tuple[NodeId, ...] | None = None
    odd_target: str | None = None
    odd_target_at: NodeId | None = None
    uses_transforms: bool = _flag("transforms", "used")
    stand_ins: tuple[str, ...] | None = None
    results: dict[str, str] = field(default_factory=dict, metadata={"key": "result:"})
    other: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_strings(cls, strings: Mapping[str, str], node_count: int) -> Facts:
        """The reverse of `strings`, for a graph of `node_count` nodes. Any strings will do."""
        facts = cls()
        for key, text in strings.items():
            prefix, colon, name = key.partition(":")
            stored = _BY_KEY.get(prefix + colon)
            if stored and colon:
                getattr(facts, stored.name)[name] = text
            elif stored and (value := _parsed(stored, text, node_count)) is not None:
                setattr(facts, stored.name, value)
            else:
                facts.other[key] = text
        return facts

    def strings(self) -> dict[str, str]:
        """The facts as a stored file holds them. A dictionary has a key for each of its items."""
        strings: dict[str, str] = {}
        for key, stored in _BY_KEY.items():
            value = getattr(self, stored.name)
            if isinstance(value, dict):
                strings |= {key + name: text for name, text in value.items()}
            elif value is not None and value is not False:
                strings[key] = _text(stored, value)
        return strings | {key: text for key, text in self.other.items() if key not in strings}

    def renumbered(self, new: Sequence[int]) -> Facts:
        """The same facts for a graph in which node `i` has become `new[i]`."""
        changes: dict[str, Any] = {
            stored.name: tuple(new[node] for node in old) if isinstance(old, tuple) else new[old]
            for stored in _BY_KEY.values()
            if "NodeId" in str(stored.type) and (old := getattr(self, stored.name)) is not None
        }
        return replace(self, **changes)

    def stand_in_note(self) -> str:
        """The words that must follow a count of parameters; empty if no size was made up."""
        return f"with stand-in {listed(self.stand_ins, most=3)}" if self.stand_ins else ""


_BY_KEY = {x.metadata.get("key", x.name): x for x in fields(Facts) if x.name != "other"}

# By a field's annotation: what reads its text, given the ids that the graph has.
_PARSERS: dict[object, Callable[[str, range], Any]] = {
    "bool": lambda text, ids: True,
    "str | None": lambda text, ids: text,
    "int | None": lambda text, ids: int(text),
    "float | None": lambda text, ids: float(text),
    "tuple[str, ...] | None": lambda text, ids: tuple(text.split(" ")) if text else (),
    "NodeId | None": lambda text, ids: ids.index(int(text)),
    "tuple[NodeId, ...] | None": lambda text, ids: tuple(map(ids.index, map(int, text.split()))),
}


def _text(stored: Field[Any], value: object) -> str:
    words = value if isinstance(value, tuple) else [stored.metadata.get("word", value)]
    return " ".join(map(str, words))


def _parsed(stored: Field[Any], text: str, node_count: int) -> Any:
    """The value that is stored as exactly this text, or None if there is no such value."""
    with suppress(ValueError):
        value = _PARSERS[stored.type](text, range(node_count))
        if _text(stored, value) == text:
            return value
    return None
