"""Cuts a log into records, one for each call of a hook, and groups those into training steps."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from dotgrad.model.node import Gradient, Shape
from dotgrad.readers.modules import PrintedModule, modules_in
from dotgrad.readers.printed_values import NO_GRADIENT, norm_at, value_at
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
class HookRecord:
    """`tensors` has the keys `grad_input` and `grad_output`, or `input` and `output`."""

    name: str | None = None
    class_name: str | None = None
    module: PrintedModule | None = None
    has_header: bool = False
    tensors: dict[str, Gradient] = field(default_factory=dict)
    positions: list[int] = field(default_factory=list)

    def tensor(self, key: str) -> Gradient:
        return self.tensors.get(key, NO_GRADIENT)

    def shape(self, key: str) -> Shape | None:
        return self.tensor(key).shape

    @property
    def is_backward(self) -> bool:
        return "grad_input" in self.tensors or "grad_output" in self.tensors

    def identify(self, word: str | None) -> None:
        """Take a word as the module's class if it is capitalised, and otherwise as its name."""
        if word and word[0].isupper() and "." not in word:
            self.class_name = self.class_name or word
        elif word:
            self.name = word


class HookLog:
    """`passes` holds the records. A new pass starts wherever the text shows a new step."""

    def __init__(self, source: Source) -> None:
        self.passes: list[list[HookRecord]] = [[]]
        self._record = HookRecord()
        self._step: list[str] = []
        self._text = source.joined
        self._modules = list(modules_in(self._text))[::-1]
        done = 0
        for self._line, start in zip(source.lines, source.offsets, strict=False):
            if start >= done:
                done = self._read(self._line.text, start)
            if done > start:
                source.understood.add(self._line.position)
        self._next_record()

    def _read(self, line: str, start: int) -> int:
        """Take in one line. Returns where its data ends, which may be some lines on, or 0."""
        stop = start + len(line)
        if (step := _STEP.findall(line)) and step != self._step:
            self._step = step
            self._next_record()
            self.passes.append([])
        printed = self._record.module
        if module := self._module_on(start, stop):
            record = self._next_record(always=printed is not None)
            record.module, record.class_name = module, module.class_name
            self._take_name(self._text[start : module.start])
            return max(module.end, self._read_fields(module.end, stop))
        if header := _HEADER.fullmatch(line):
            # A printout of another class is the whole model, from the start of the script.
            is_model = printed is not None and header["class"] not in (None, printed.class_name)
            self._next_record(always=self._record.has_header or is_model).has_header = True
            self._record.identify(header["class"] or header["name"])
        elif naming := _NAMING.fullmatch(line):
            self._next_record().identify(naming[1])
        elif not _TYPE_NOTE.match(line):
            return self._read_fields(start, stop)
        return stop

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
            key, new = f"{'grad_' if found['grad'] else ''}{found['side'].lower()}put", value[0]
            is_first_tensor = not (found["index"] or "").strip("0")
            is_other_pass = self._record.is_backward != bool(found["grad"])
            if is_first_tensor and (is_other_pass or _overlaps(self._record.tensor(key), new)):
                self._next_record()
            if not end:
                self._take_name(self._text[start : found.start()], opens_record=True)
            if is_first_tensor:
                old = self._record.tensor(key)
                self._record.positions.append(self._line.position)
                self._record.tensors[key] = Gradient(
                    old.norm if new.norm is None else new.norm,
                    old.shape if new.shape is None else new.shape,
                    old.finite and new.finite,
                )
            end = value[1]
        return end

    def _module_on(self, start: int, stop: int) -> PrintedModule | None:
        while self._modules and self._modules[-1].start < start:
            self._modules.pop()
        if not self._modules or (module := self._modules[-1]).start >= stop:
            return None
        is_alone = (module.start, module.end) == (start, stop)
        return module if is_alone or module.children or module.is_torch_layer else None

    def _take_name(self, before: str, *, opens_record: bool = False) -> None:
        """`fc1 | grad_input norm: …` names its module on every line."""
        before = _STEP.sub("", before)
        named = _NAMING.match(before.strip()) or _LEADING_NAME.fullmatch(before)
        if named is None or named[1].lower() in ("module", "layer"):
            return
        record = self._record
        is_model = opens_record and bool(
            record.module and record.module.children and not record.name
        )
        if is_model or named[1] not in (record.name, record.class_name):
            record = self._next_record(always=is_model)
        record.identify(named[1])
        if named.lastindex == 2:
            record.class_name = named[2]

    def _next_record(self, *, always: bool = False) -> HookRecord:
        """Start a new record if the present one has tensors, and return the one to fill."""
        record = self._record
        if record.tensors:
            if self.passes[-1] and self.passes[-1][-1].is_backward and not record.is_backward:
                self.passes.append([])
            self.passes[-1].append(record)
        if record.tensors or always:
            self._record = HookRecord()
        return self._record


def _overlaps(old: Gradient, new: Gradient) -> bool:
    """Whether both give a norm or both a shape, and so belong to different calls of the hook."""
    has_norm = [gradient.norm is not None or not gradient.finite for gradient in (old, new)]
    return all(has_norm) or None not in (old.shape, new.shape)


def split_steps(records: list[HookRecord]) -> tuple[list[list[HookRecord]], bool]:
    """Backward records that repeat are several steps, or one deep stack of equal modules.

    Returns the steps, and whether the only one might be several after all.
    """
    period = _period([_identity(record) for record in records])
    if not records or 2 * period > len(records):
        return [records], False
    made, taken = records[period].shape("grad_output"), records[period - 1].shape("grad_input")
    if records[0].name is None and (made is None or taken is None or made[1:] == taken[1:]):
        return [records], True
    return [records[start : start + period] for start in range(0, len(records), period)], False


def _identity(record: HookRecord) -> Hashable:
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
