"""Gives each box its role, as far as its neighbours determine it.

Since torchviz 0.0.2 a parameter is two boxes, and any other consumers are painted between them:

    AccumulateGrad  TBackward0  TBackward0  cell.weight (8, 8)

That is one leaf, followed by two ops that it certainly pulled.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from dotgrad.readers.listing.boxes import ACCUMULATOR, ListedBox

# What torch calls the tensors that an op keeps for its backward pass.
_SAVED_NAME = re.compile(
    r"(?:self|other|input|weight|bias|result|mat|vec|batch|tensor|tensors|running_mean|running_var"
    r"|query|key|value|output|logsumexp|attn_mask|attn_bias|philox_seed|philox_offset|index|indices"
    r"|target|total_weight|mask|condition|exponent|buffer|grad_output|grid|hx|cx|noise|min|max)"
    r"_?[0-9]?(?:\[[0-9]+\])?"
)


class Token(NamedTuple):
    """What the search consumes in one step.

    Attributes:
        role: A `result` is an output or the base of one. A `pulled` op consumes the leaf before
            it. `saved` stands for all the tensors that `show_saved` paints behind one op.
        box: For a leaf of two boxes, its AccumulateGrad.
        tensor: The box with the name and shape of a leaf or a result.
        saved: The tensor boxes of a `saved` token.
        leaves: Those of them that are parameters, as (AccumulateGrad, tensor).
    """

    role: Literal["op", "pulled", "leaf", "result", "saved"]
    box: int
    tensor: int | None = None
    saved: tuple[int, ...] = ()
    leaves: tuple[tuple[int, int], ...] = ()


def tokenise(boxes: list[ListedBox]) -> list[Token]:
    if all(box.op != ACCUMULATOR for box in boxes) and not (boxes[0].op is None and boxes[1:]):
        return [Token("op", i) if box.op else Token("leaf", i, i) for i, box in enumerate(boxes)]
    shows_saved = _shows_saved(boxes)
    tensor_of = _pair_accumulators(boxes, shows_saved)
    accumulator_of = {tensor: accumulator for accumulator, tensor in tensor_of.items()}
    tokens: list[Token] = []
    pulled_until = 0
    for index, box in enumerate(boxes):
        if box.op == ACCUMULATOR:
            if tensor_of.get(index, len(boxes)) > index:
                tokens.append(Token("leaf", index, tensor_of.get(index)))
                pulled_until = tensor_of.get(index, 0)
        elif box.op:
            tokens.append(Token("pulled" if index < pulled_until else "op", index))
        elif index in accumulator_of:
            if accumulator_of[index] > index:
                _add_saved(tokens, boxes, index, ((accumulator_of[index], index),))
        elif shows_saved and index and _has_saved_name(box):
            _add_saved(tokens, boxes, index, ())
        else:
            tokens.append(Token("result", index, index))
    return tokens


def _has_saved_name(box: ListedBox) -> bool:
    return _SAVED_NAME.fullmatch(box.name or "") is not None


def _shows_saved(boxes: list[ListedBox]) -> bool:
    """Whether a tensor has the name of a saved one, and belongs to no AccumulateGrad."""
    claimed = False
    for box in boxes[1:]:
        if box.op is None and not claimed and _has_saved_name(box):
            return True
        claimed = box.op == ACCUMULATOR or (claimed and box.op is not None)
    return False


def _pair_accumulators(boxes: list[ListedBox], shows_saved: bool) -> dict[int, int]:
    """The tensor of each AccumulateGrad. It follows, unless an op saved it and so came first."""
    tensor_of = {}
    accumulator = None
    unclaimed: list[int] = []
    for index, box in enumerate(boxes):
        if box.op == ACCUMULATOR:
            after = boxes[index + 1] if index + 1 < len(boxes) else box
            # The base of an output has no name, and no AccumulateGrad of its own.
            adjoins = unclaimed[-1:] == [index - 1] and (boxes[index - 1].name or not after.name)
            if unclaimed and (after.op or _has_saved_name(after) or adjoins):
                tensor_of[index] = unclaimed.pop()
            else:
                accumulator = index
        elif box.op is None and accumulator is not None:
            tensor_of[accumulator], accumulator = index, None
        elif box.op is None and shows_saved and index and not _has_saved_name(box):
            unclaimed.append(index)
    return tensor_of


def _add_saved(
    tokens: list[Token], boxes: list[ListedBox], index: int, leaves: tuple[tuple[int, int], ...]
) -> None:
    """Add a saved tensor. An op's are in alphabetical order, so an earlier name starts a token."""
    last = tokens[-1]
    if last.role == "saved" and last.saved[-1] == index - 1 and len(last.saved) < 64:
        names = [(boxes[at].name or "").partition("[")[0] for at in (index - 1, index)]
        renamed = leaves or not _has_saved_name(boxes[index - 1])
        if renamed or names[0] < names[1] or "[" in (boxes[index].name or ""):
            tokens[-1] = last._replace(saved=(*last.saved, index), leaves=last.leaves + leaves)
            return
    tokens.append(Token("saved", index, saved=(index,), leaves=leaves))
