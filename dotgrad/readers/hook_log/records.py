"""Cuts a log into records, one for each call of a hook, and those into training steps."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from dotgrad.model.node import Gradient, Shape
from dotgrad.readers.hook_log.values import norm_at, value_at
from dotgrad.readers.modules.printout import ModuleMatch, PrintedModule, is_torch_layer, modules_in
from dotgrad.readers.source import Source

FIELD = re.compile(
    r"\b(?P<grad>grad(?:ient)?[_ ]?)?(?P<side>in|out)(?:puts?)?(?:\[(?P<index>\d+)\])?"
    r"(?:[ _.](?P<aspect>size|shape|norm)s?(?:\(\))?)?(?: ?[:=]\s{0,20}| {1,20})",
    re.IGNORECASE,
)
_HEADER = re.compile(
    r"Inside (?P<class>[\w.]+) (?:backward|forward)|\W*(?:full[_ ])?(?:back|for)ward[_ ]"
    r"(?:pre[_ ])?hook(?:(?: (?:of|for|on|in)|:) (?P<name>[\w.]+))?\W*",
    re.IGNORECASE,
)
_NAMING = re.compile(r"(?:module|layer)?[ _]?(?:name)?(?<=[er]) ?[:=] ?([\w.]+)", re.IGNORECASE)
_LEADING_NAME = re.compile(r"\W{0,9}([\w.]+)(?: \((\w+)\))?\W{1,9}")
_STEP = re.compile(r"\b(?:epoch|step|iter(?:ation)?|batch)\W{1,3}\d+", re.IGNORECASE)
_TYPE_NOTE = re.compile(r"Inside class:|(?:grad_)?(?:in|out)put(?:\[\d+\])?: +<(?:class|type) ")


@dataclass
class Record:
    """`tensors` has the keys `grad_input` and `grad_output`, or `input` and `output`."""

    name: str | None = None
    class_name: str | None = None
    module: PrintedModule | None = None
    headed: bool = False
    tensors: dict[str, Gradient] = field(default_factory=dict)
    positions: list[int] = field(default_factory=list)

    def shape(self, key: str) -> Shape | None:
        return self.tensors.get(key, Gradient()).shape

    @property
    def is_backward(self) -> bool:
        return "grad_input" in self.tensors or "grad_output" in self.tensors


class Log:
    """The records of a log, in passes: a new one starts wherever the text shows a new step."""

    def __init__(self, source: Source) -> None:
        self.passes: list[list[Record]] = [[]]
        self._record = Record()
        self._step: list[str] = []
        self._text = source.joined
        self._modules = modules_in(self._text)
        self._next_module = next(self._modules, None)
        start = done = 0
        for self._line in source.lines:
            if start >= done:
                done = self._read(self._line.text, start)
            if done > start:
                source.understood.add(self._line.position)
            start += len(self._line.text) + 1
        self._close()

    def _read(self, line: str, start: int) -> int:
        """Take in one line. Returns where its data ends, which may be some lines on, or 0."""
        stop = start + len(line)
        if (step := _STEP.findall(line)) and step != self._step:
            self._step = step
            if self._record.tensors:
                self._close()
            self.passes.append([])
        end = 0
        if found := self._module_on(start, stop):
            self._begin(self._record.module is not None)
            self._record.module, self._record.class_name = found.module, found.module.class_name
            self._take_name(self._text[start : found.start])
            start = end = found.end
        elif header := _HEADER.fullmatch(line):
            printed = self._record.module
            # A printout of another class is the whole model, from the start of the script.
            is_model = printed is not None and header["class"] not in (None, printed.class_name)
            self._begin(self._record.headed or is_model)
            self._record.headed = True
            self._identify(header["class"] or header["name"])
            return stop
        elif naming := _NAMING.fullmatch(line):
            self._begin(False)
            self._identify(naming[1])
            return stop
        elif _TYPE_NOTE.match(line):
            return stop
        return max(end, self._read_fields(start, stop))

    def _read_fields(self, start: int, stop: int) -> int:
        end = 0
        for found in FIELD.finditer(self._text, start, stop + 1):
            aspect = found["aspect"] and found["aspect"].lower()
            if found["grad"] and aspect == "norm":
                value = norm_at(self._text, found.end(), self._line.number)
            else:
                value = value_at(self._text, found.end(), aspect)
            if value is None:
                continue
            key = f"{'grad_' if found['grad'] else ''}{found['side'].lower()}put"
            is_first = not (found["index"] or "").strip("0")
            if is_first:
                self._close_if_complete(key, value[0])
            if not end:
                self._take_name(self._text[start : found.start()], opens_record=True)
            if is_first:
                self._store(key, value[0])
            end = value[1]
        return end

    def _close_if_complete(self, key: str, new: Gradient) -> None:
        """A field that the record has already, or one of the other pass, starts the next record."""
        record = self._record
        old = record.tensors.get(key, Gradient())
        is_other_pass = record.tensors and record.is_backward != key.startswith("grad")
        if is_other_pass or _repeats(old, new):
            self._close()

    def _store(self, key: str, new: Gradient) -> None:
        old = self._record.tensors.get(key, Gradient())
        self._record.positions.append(self._line.position)
        self._record.tensors[key] = Gradient(
            old.norm if new.norm is None else new.norm,
            old.shape if new.shape is None else new.shape,
            old.finite and new.finite,
        )

    def _module_on(self, start: int, stop: int) -> ModuleMatch | None:
        while self._next_module and self._next_module.start < start:
            self._next_module = next(self._modules, None)
        found = self._next_module
        if found is None or found.start >= stop:
            return None
        alone = found.start == start and found.end == stop
        return found if alone or found.module.children or is_torch_layer(found.module) else None

    def _take_name(self, before: str, *, opens_record: bool = False) -> None:
        """`fc1 | grad_input norm: …` names its module on every line."""
        before = _STEP.sub("", before)
        named = _NAMING.match(before.strip()) or _LEADING_NAME.fullmatch(before)
        if named is None or named[1].lower() in ("module", "layer"):
            return
        module = self._record.module
        is_model = opens_record and module is not None and bool(module.children)
        self._begin(is_model and self._record.name is None, unless=named[1])
        self._identify(named[1])
        if named.lastindex == 2:
            self._record.class_name = named[2]

    def _identify(self, word: str | None) -> None:
        if word and word[0].isupper() and "." not in word:
            self._record.class_name = self._record.class_name or word
        elif word:
            self._record.name = word

    def _begin(self, always: bool, unless: str | None = None) -> None:
        """Start a new record if this one has tensors, `unless` that is its own name."""
        record = self._record
        is_same = unless is not None and unless in (record.name, record.class_name)
        if always or (record.tensors and not is_same):
            self._close()

    def _close(self) -> None:
        record, self._record = self._record, Record()
        if record.tensors:
            if self.passes[-1] and self.passes[-1][-1].is_backward and not record.is_backward:
                self.passes.append([])
            self.passes[-1].append(record)


def _repeats(old: Gradient, new: Gradient) -> bool:
    """Whether `new` repeats a field of `old`, and so belongs to another call of the hook."""
    has_norm = [gradient.norm is not None or not gradient.finite for gradient in (old, new)]
    return all(has_norm) or None not in (old.shape, new.shape)


def split_steps(records: list[Record]) -> Iterator[tuple[list[Record], bool]]:
    """Backward records that repeat are several steps, or one deep stack of like modules.

    Yields each step, and whether it might be several after all.
    """
    period = _period([_identity(record) for record in records])
    if 2 * period > len(records):
        yield records, False
    elif records[0].name is None and _could_feed(records[period], records[period - 1]):
        yield records, True
    else:
        for start in range(0, len(records), period):
            yield records[start : start + period], False


def _could_feed(earlier: Record, later: Record) -> bool:
    made, taken = earlier.shape("grad_output"), later.shape("grad_input")
    return made is None or taken is None or made[1:] == taken[1:]


def _identity(record: Record) -> Hashable:
    """The last batch of an epoch may be smaller, so the first dimension does not count."""
    shapes = [(record.shape(key) or ())[1:] for key in ("grad_input", "grad_output")]
    return record.name, record.class_name, record.module and record.module.arguments, *shapes


def _period(items: Sequence[Hashable]) -> int:
    """The length of the shortest unit that the items repeat, from the KMP failure function.

    >>> _period("abcabca"), _period("abcd")
    (3, 4)
    """
    borders = [0]
    for item in items[1:]:
        border = borders[-1]
        while border and item != items[border]:
            border = borders[border - 1]
        borders.append(border + (item == items[border]))
    return len(items) - borders[-1]
