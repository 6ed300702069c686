"""The moves that retrace the depth-first walk behind a listing.

Each op in a listing is either the next step of the walk or was *pulled*: painted early, as another
consumer of the node just visited. Which it is shows only much later:

    Add  BN  Conv  Relu  Conv  Add  ...  conv1.weight  bn1.weight  bn1.bias  BN  down.weight
                         ^ pulled by the Relu; it is visited unseen after the second BN ^

To decide at once would double the candidates at every op. So this is a shift-reduce parser that
pushes every op as if it were a step, and may call it pulled when the walk comes back to it and its
inputs fail to appear. Pulled ops wait in a pool until some op takes them as an input. Ambiguity
then lasts for about one block, so a beam of the cheapest parses is enough.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from dotgrad.readers.listing.costs import Costs
from dotgrad.readers.listing.tensors import Inputs, NodeOutput
from dotgrad.readers.listing.tokens import Token

_SHARED_LEAF = 2.4
_KEEPS_ANOTHER = 0.05
_OLDER_GROUP = 0.25
_GROUPS_TRIED = 10
_PULLS_JUDGED = 8
_LEFT_OVER = 7.0
STRAY = 9.0

Stage = Literal["tentative", "fresh", "busy", "closed"]


class Event(NamedTuple):
    """One decision of a parse.

    An `input`, a `puller` or a saved `leaf` becomes an input of `target`, in `slot`. A `saved` or
    `kept` tensor was saved by it. A `finished` node has all its inputs; a `stray` one has no place.
    """

    kind: Literal["input", "puller", "leaf", "saved", "kept", "finished", "stray"]
    source: int
    target: int = -1
    slot: int = 0
    cost: float = 0.0
    value: NodeOutput | None = None


class _PulledOps(NamedTuple):
    """Tokens `start` to `stop` were pulled by `value`, and will be visited in that order."""

    value: NodeOutput
    start: int
    stop: int


class StackFrame(NamedTuple):
    """A node that the walk has entered and not left.

    Attributes:
        stage: A `tentative` op may yet prove pulled. A `fresh` one is a step, still without
            inputs of its own, so it may yet prove to have pulled the ops above it. A `busy` one
            has inputs, and a `closed` one can take no more.
        below: The frame under this one, as an index into the parser's table.
        paid: How much of the next input's cost has been charged in advance.
        for_parameter: Whether its result is to be a weight or a bias.
        beside: If it lies in the second operand of a sum, the first.
    """

    box: int
    token: int
    below: int
    stage: Stage
    inputs: Inputs = Inputs()
    was_pulled: bool = False
    pulls: tuple[int, int] | None = None
    paid: float = 0.0
    for_parameter: bool = False
    beside: NodeOutput | None = None

    @property
    def may_pull(self) -> bool:
        """Whether the next op is pushed without deciding if this one pulled it."""
        return self.stage in ("tentative", "fresh") and not self.was_pulled


class ParseState(NamedTuple):
    """`carried` is a finished node on its way to the op that takes it."""

    top: StackFrame
    pool: tuple[_PulledOps, ...] = ()
    carried: NodeOutput | None = None


class Move(NamedTuple):
    """`state` is None after the last move. `consumes` says whether it took a token."""

    cost: float
    state: ParseState | None
    events: tuple[Event, ...] = ()
    consumes: bool = False


class Grammar:
    """The grammar of one listing."""

    def __init__(self, tokens: list[Token], costs: Costs) -> None:
        self.tokens, self.costs = tokens, costs
        self.start = ParseState(StackFrame(costs.outputs, -1, -1, "busy"))
        self._frames: list[StackFrame] = []
        self._frame_ids: dict[StackFrame, int] = {}
        self._has_results = any(token.role == "result" for token in tokens)
        self._leaves = {token.box for token in tokens if token.role == "leaf"}

    def moves(self, state: ParseState, position: int) -> Iterator[Move]:
        """What can happen next, when the tokens before `position` are taken."""
        token = self.tokens[position] if position < len(self.tokens) else None
        if state.carried is not None:
            arrives = token is not None and state.carried.box == token.box
            yield from self._deliver(state, state.carried, arrives)
            return
        if token is not None:
            yield Move(STRAY, state, (Event("stray", token.box),), True)
            yield from self._consume(state, token, position)
            if token.role == "pulled":
                return
        yield from self._visit_pulled(state)
        if state.top.below >= 0:
            yield from self._leave(state, self.costs.outputs if token is None else token.box)
        elif token is None:
            yield Move(_LEFT_OVER * sum(group.stop - group.start for group in state.pool), None)

    def _consume(self, state: ParseState, token: Token, position: int) -> Iterator[Move]:
        top, pool, _ = state
        at_root = top.below < 0
        if token.role == "saved":
            if top.token == position - 1 or (
                top.stage == "fresh" and top.was_pulled and not top.pulls
            ):
                yield self._take_saved(state, token)
            return
        if token.tensor == token.box and self.costs.labels[top.box]:
            yield from self._keep(state, token)
        if token.role == "leaf":
            if top.stage != "closed" and not (at_root and self._has_results):
                value = self.costs.tensors.leaf(token.box, token.tensor)
                yield Move(
                    0, ParseState(top, pool, value), (Event("finished", token.box, value=value),)
                )
            return
        yield from self._pull_by_leaf(state, token, position)
        if token.role == "pulled":
            return
        yield from self._pull_at_once(state, position)
        if token.role == "result":
            fits = at_root or top.may_pull
        else:
            fits = not (at_root and self._has_results)
        if fits and (pushed := self._push(top, position)):
            yield Move(pushed[0], ParseState(pushed[1], pool), (), True)

    def _push(self, top: StackFrame, position: int) -> tuple[float, StackFrame] | None:
        """A frame for the op at `position` on top of `top`, if there is room.

        What it will cost is charged now where possible. A wrong parse would otherwise stay
        cheap until the walk comes back, and push the right one out of the beam.
        """
        box = self.tokens[position].box
        advance = self.costs.advance_for(top.box, top.inputs, top.was_pulled, box)
        if advance is None or top.stage == "closed":
            return None
        cost, for_parameter = (0.0, False) if top.may_pull else advance
        below = top._replace(paid=cost)
        index = self._frame_ids.setdefault(below, len(self._frames))
        if index == len(self._frames):
            self._frames.append(below)
        for_parameter = for_parameter or top.for_parameter
        if for_parameter:
            cost += self.costs.on_parameters(box)
        stage: Stage = "tentative" if top.may_pull else "fresh"
        return cost, StackFrame(
            box, position, index, stage, for_parameter=for_parameter, beside=self._beside(top)
        )

    def _beside(self, top: StackFrame) -> NodeOutput | None:
        first = top.inputs.flow
        if first is None or first.parameter is not None:
            return top.beside
        return first if self.costs.labels[top.box] == "Add" else None

    def _deliver(self, state: ParseState, value: NodeOutput, consumes: bool) -> Iterator[Move]:
        """Give a finished node to the op on top, or find that this op was only pulled."""
        top, pool, _ = state
        is_result = self.costs.labels[top.box] == "" and top.below >= 0
        if not (is_result and top.stage == "tentative"):
            for cost, slot, inputs in self.costs.placements(
                top.box, top.inputs, value, top.was_pulled
            ):
                cost += self.costs.priors.step_cost(top.box) if top.stage == "tentative" else 0
                after = top._replace(stage="busy", inputs=inputs, paid=0.0)
                event = Event("input", value.box, top.box, slot, cost)
                yield Move(max(0.0, cost - top.paid), ParseState(after, pool), (event,), consumes)
        if top.stage == "tentative":
            stop = top.pulls[1] if top.pulls else top.token + 1
            below = self._frames[top.below]._replace(pulls=(top.token, stop))
            cost = self._pull_cost(top.token, top.token + 1 if top.pulls else None)
            yield Move(cost, ParseState(below, pool, value))

    def _pull_by_leaf(self, state: ParseState, token: Token, position: int) -> Iterator[Move]:
        """Take the op after a leaf as another consumer of that leaf."""
        if token.role == "result" or (token.role == "op" and self._has_results) or not position:
            return
        pool, before = state.pool, self.tokens[position - 1]
        if before.role == "leaf":
            group = _PulledOps(
                self.costs.tensors.leaf(before.box, before.tensor), position, position + 1
            )
            cost = _SHARED_LEAF
        elif pool and pool[-1].stop == position and pool[-1].value.box in self._leaves:
            group, pool = pool[-1]._replace(stop=position + 1), pool[:-1]
            cost = self._pull_cost(position, position - 1)
        else:
            return
        yield Move(
            0 if token.role == "pulled" else cost, ParseState(state.top, (*pool, group)), (), True
        )

    def _pull_at_once(self, state: ParseState, position: int) -> Iterator[Move]:
        """Let a pulled op pull the next one now, since it may have no inputs left to visit."""
        top = state.top
        if top.was_pulled and top.stage == "fresh":
            cost = self._pull_cost(position, position - 1 if top.pulls else None)
            pulls = (top.pulls[0] if top.pulls else position, position + 1)
            yield Move(cost, ParseState(top._replace(pulls=pulls), state.pool), (), True)

    def _pull_cost(self, position: int, neighbour: int | None) -> float:
        beside = None if neighbour is None else self.tokens[neighbour].box
        return self.costs.priors.pull_cost(self.tokens[position].box, beside)

    def _visit_pulled(self, state: ParseState) -> Iterator[Move]:
        """Step to an op that is painted already. The one that was pulled last is most likely."""
        top, pool, _ = state
        if top.below < 0 and self._has_results:
            return
        for age, (value, start, stop) in enumerate(pool[: -_GROUPS_TRIED - 1 : -1]):
            box = self.tokens[start].box
            pushed = self._push(top, start)
            reserved = self.costs.reserve(box, Inputs(), value)
            if pushed is None or reserved is None:
                continue
            at = len(pool) - 1 - age
            rest = self._group(value, start + 1, stop)
            frame = pushed[1]._replace(stage="fresh", inputs=reserved[2], was_pulled=True)
            branch_cost = self.costs.priors.branch_cost(value, frame.beside)
            yield Move(
                pushed[0] + reserved[0] + branch_cost + _OLDER_GROUP * min(age, 1 + age / 8),
                ParseState(frame, pool[:at] + rest + pool[at + 1 :]),
                (Event("puller", value.box, box, reserved[1], reserved[0]),),
            )

    def _group(self, value: NodeOutput, start: int, stop: int) -> tuple[_PulledOps, ...]:
        while start < stop and self.tokens[start].role == "result":
            start += 1
        return (_PulledOps(value, start, stop),) if start < stop else ()

    def _leave(self, state: ParseState, next_box: int) -> Iterator[Move]:
        top, pool, _ = state
        token = self.tokens[top.token]
        start, stop = top.pulls or (0, 0)
        results = [pulled.box for pulled in self.tokens[start:stop] if pulled.role == "result"]
        events = [Event("puller", top.box, result) for result in results]
        forks = stop - start > len(results)
        cost, value = self.costs.finish(top.box, top.inputs, top.was_pulled, forks)
        cost += self.costs.frozen_layer_cost(top.box, top.inputs, next_box)
        if top.for_parameter and value.parameter is not None:
            cost -= self.costs.on_parameters(top.box)
        if token.role == "result" and top.stage == "tentative":
            cost += STRAY
        events.append(Event("finished", top.box, cost=cost, value=value))
        pool += self._group(value, start, stop)
        # Charge unusual pulls now. Otherwise they would look cheap for a whole block.
        for pulled in self.tokens[start : min(stop, start + _PULLS_JUDGED)]:
            cost += self.costs.priors.edge_cost(value, pulled.box, pulled=True)
        yield Move(cost, ParseState(self._frames[top.below], pool, value), tuple(events))

    def _take_saved(self, state: ParseState, token: Token) -> Move:
        """Saved tensors are painted right behind their op, and the parameters among them."""
        top, cost = state.top, 0.0
        inputs = top.inputs
        events = [Event("saved", tensor, top.box) for tensor in token.saved]
        for accumulator, tensor in token.leaves:
            reserved = self.costs.reserve(
                top.box, inputs, self.costs.tensors.leaf(accumulator, tensor)
            )
            extra, slot, inputs = reserved or (STRAY, len(events), inputs)
            events.append(Event("leaf", accumulator, top.box, slot, extra))
            cost += extra
        after = top._replace(stage="fresh", inputs=inputs)
        return Move(cost, ParseState(after, state.pool), tuple(events), True)

    def _keep(self, state: ParseState, token: Token) -> Iterator[Move]:
        """A Python function's saved tensors are painted, without names, as the walk leaves it."""
        top = state.top
        cost = self.costs.saved_tensor_cost(top.box, token.box)
        if cost is not None and top.stage != "tentative":
            cost += _KEEPS_ANOTHER * (top.stage == "closed")
            after = ParseState(top._replace(stage="closed"), state.pool)
            yield Move(cost, after, (Event("kept", token.box, top.box),), True)
