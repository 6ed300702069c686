"""What to try in place of inputs that failed, the likeliest first."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product, zip_longest
from typing import NamedTuple

import torch

from dotgrad.producer.launch.arguments import MissingFieldError
from dotgrad.producer.launch.guessing.search import with_value
from dotgrad.producer.launch.guessing.trial import Trial
from dotgrad.producer.launch.user_code import failing_lines
from dotgrad.producer.tensors import is_parameter

BATCH = 2  # BatchNorm refuses to train on one sample.
STEPS = 16
SIDES = {1: (128,), 2: (224, 32, 28), 3: (32,)}

_USUAL_SIZES = (28, 32, 48, 64, 96, 112, 128, 224, 256, 299, 384, 512, 1024)
_RANKS = ((STEPS,), (STEPS, STEPS), (3, 128), (3, 32, 32), (3, STEPS, 32, 32), ())
_MOST_ELEMENTS = 2**25
_ABOUT_DTYPE = re.compile(r"(?i)type|long|float|bool|integer|ind[ie]")
_ABOUT_RANK = re.compile(r"(?i)unpack|\bdims?\b|dimensions\b|\d-?D\b|out of range|indices|matrix")


class Spec(NamedTuple):
    """A tensor by its shape and dtype (by default the model's), or else any text of `--input`."""

    shape: tuple[int, ...] = ()
    dtype: str = ""
    text: str = ""

    def __str__(self) -> str:
        return self.text or (",".join(map(str, self.shape)) or "()") + f":{self.dtype}".rstrip(":")


Guess = tuple[tuple[str, Spec], ...]
NONE = Spec(text="none")
_LENGTHS = Spec(text=f"py:torch.tensor({[STEPS] * BATCH})")
_OTHER_VALUES = (NONE, _LENGTHS, Spec(text="py:2"), Spec(text="false"))


def changes(
    guess: Guess,
    model: object,
    trial: Trial,
    message: str,
    pairs: list[tuple[int, int]],
    sizes: Iterable[int],
) -> Iterator[Guess]:
    """Guesses that differ from one that failed with `message`, mostly in a single input.

    Args:
        pairs: Each size that the failure found, with the one that it wanted.
        sizes: The sizes that the model keeps as settings.
    """
    tensors = {key: spec for key, spec in guess if not spec.text}
    # A later input is the likelier to be wrong, as less was known about it.
    suspects = [key for key in reversed(tensors) if key in trial.suspects] or [*tensors]

    def each(
        change: Callable[[Spec], Iterable[Spec]], keys: list[str] = suspects
    ) -> Iterator[Guess]:
        for turn in zip_longest(*(change(tensors[key]) for key in keys)):
            for key, new in zip(keys, turn, strict=True):
                if new and is_sensible(new.shape):
                    yield with_value(guess, key, new)

    seen = [tuple(one.shape) for one in trial.call.tensors if not is_parameter(one)]
    seen += [spec.shape for spec in tensors.values()]
    for numbers in re.findall(r"[(\[](\d+(?:, \d+)+)", message):
        seen.append(tuple(map(int, numbers.split(","))))
    wanted = [size for _, size in pairs[:1]]
    ranks = partial(_other_ranks, wanted=wanted, call=trial.call.name, seen=seen)
    later = [key for key in suspects if key != guess[0][0]]
    for key, batch in product(later, (BATCH, STEPS, "")):
        if hasattr(model, f"init_{key}"):  # As `init_hidden` makes a recurrent model's state.
            yield with_value(guess, key, Spec(text=f"py:model.init_{key}({batch})"))
    if _ABOUT_DTYPE.search(message) or trial.call.name.startswith("embedding"):
        yield from each(_other_dtypes)
    if re.search("too small|can't be greater", message):  # A photo, or a second of audio.
        yield from each(lambda spec: _resized(spec, [224 if len(spec.shape) > 3 else 16000]))
    if not any(map(is_parameter, trial.call.tensors)):  # A mask or a state can often be left out.
        yield from each(lambda _: [NONE], later)
    if (_ABOUT_RANK.search(message) and "broadcast" not in message) or not pairs:
        yield from each(ranks)
    for found, size in pairs[:8]:
        yield from each(partial(_replaced, found=found, wanted=size))
        yield tuple((key, [*_replaced(spec, found, size), spec][0]) for key, spec in guess)
    # Without a context, a model may use another tensor in its place, which has another width.
    contexts = product([key for key, spec in guess if spec == NONE], wanted)
    yield from (with_value(guess, key, Spec((BATCH, STEPS, size))) for key, size in contexts)
    for found, size in pairs[:3]:
        yield from each(partial(_scaled, found=found, wanted=size))
    yield from each(ranks)
    yield from each(lambda _: _OTHER_VALUES, later)
    yield from each(partial(_resized, sizes=[*sizes, *_USUAL_SIZES]))
    yield from each(_other_dtypes)
    yield from each(ranks, [key for key in tensors if key not in suspects])


def with_more_inputs(
    guess: Guess, trial: Trial, error: BaseException | None, optional: Sequence[str]
) -> Iterator[Guess]:
    """Guesses that split an input into the parts that were read of it, or add an `optional` one."""
    if isinstance(error, MissingFieldError):
        yield (*guess, (error.args[0], Spec((BATCH,))))
    lines = failing_lines(error) if error else ""
    index = trial.call.args if trial.call.name == "__getitem__" else ()
    fields = [one for one in index if type(one) is str]
    if isinstance(error, AttributeError) and isinstance(error.obj, torch.Tensor):
        fields = [str(error.name)]
    elif count := re.search(r"unpack \(expected (\d)", str(error)):
        fields = [] if re.search("shape|size", lines) else [*map(str, range(int(count[1])))]
    for key, spec in guess:
        if fields and key in trial.suspects:
            parts = [(f"{key}.{field}", spec) for field in fields]
            yield (*(one for one in guess if one[0] != key), *parts)
    is_missed = "None" in str(error) or (isinstance(error, AssertionError) and "None" in lines)
    # A decoder calls its `decoder_input_ids` just `input_ids`.
    words = set(re.findall(r"\w+", f"{error} {lines if is_missed else ''}"))
    endings = tuple(word for word in words if "_" in word.strip("_"))
    for name in optional:
        if name not in dict(guess) and (name in words or name.endswith(endings)):
            yield from ((*guess, (name, Spec((BATCH, STEPS), dtype))) for dtype in ("int64", ""))


def smaller(guess: Guess) -> Iterator[Guess]:
    for side in (64, 32):
        yield tuple(
            (key, next(_resized(spec, [side])) if len(spec.shape) > 2 else spec)
            for key, spec in guess
        )


def _other_dtypes(spec: Spec) -> Iterator[Spec]:
    if len(spec.shape) > 1:  # The size of a last axis was meant for features.
        yield Spec((BATCH, STEPS), "int64")
    dtypes = ("int64", "", "bool") if len(spec.shape) < 4 else ("", "bool")
    yield from (spec._replace(dtype=dtype) for dtype in dtypes)


def _other_ranks(
    spec: Spec, wanted: list[int], call: str, seen: list[tuple[int, ...]]
) -> Iterator[Spec]:
    shapes = [(BATCH, *rest) for rest in _RANKS]
    for size in wanted:
        sides = SIDES[int(call[-2])] if re.fullmatch(r"conv.*[123]d", call) else ()
        fitted = [(BATCH, size, *[side] * int(call[-2])) for side in sides]
        shapes[:0] = fitted or [(BATCH, size), (BATCH, STEPS, size)]
    shape = spec.shape
    shapes += [*seen, (*shape[:1], STEPS, *shape[1:]), (*shape, STEPS), (*shape, *shape[-1:])]
    shapes += [(*shape[:1], *shape[2:]), shape[1:], (*shape[:1], 1, *shape[1:]), (*shape, 1)]
    return (spec._replace(shape=one) for one in shapes)


def _axes(shape: tuple[int, ...]) -> list[list[int]]:
    """The axes that may change together: those of one size, such as height and width, or one."""
    axes = range(1, len(shape))
    alike = [[axis for axis in axes if shape[axis] == size] for size in shape[:0:-1]]
    return [group for group in alike if len(group) > 1][:1] + [[axis] for axis in reversed(axes)]


def _with(spec: Spec, axes: list[int], size: int) -> Spec:
    shape = (size if axis in axes else old for axis, old in enumerate(spec.shape))
    return spec._replace(shape=tuple(shape))


def _replaced(spec: Spec, found: int, wanted: int) -> Iterator[Spec]:
    """`spec` with the size that was wanted, on the axes that have the size that was found."""
    groups = [axes for axes in _axes(spec.shape) if spec.shape[axes[0]] == found]
    # Two axes of one size are height and width only in an image.
    groups.sort(key=lambda axes: len(axes) > 1 and len(spec.shape) < 4)
    return (_with(spec, axes, wanted) for axes in groups)


def _scaled(spec: Spec, found: int, wanted: int) -> Iterator[Spec]:
    """Resize the input to fit a size that grows with it, as after a flatten or a stride."""
    for axes in _axes(spec.shape):
        old = spec.shape[axes[0]]
        size = old * (wanted / found) ** (1 / len(axes))
        usual = min(_USUAL_SIZES, key=lambda one: abs(one - size))
        if len(axes) == 1 and found < 2 * old + 256:  # Something may have been joined to it.
            yield _with(spec, axes, old + wanted - found)
        if abs(usual - size) < size / 6:
            yield _with(spec, axes, usual)
        yield _with(spec, axes, round(size))
    if spec.shape[:1] == (found,):
        yield _with(spec, [0], wanted)


def _resized(spec: Spec, sizes: list[int]) -> Iterator[Spec]:
    groups = _axes(spec.shape)
    groups = groups[:1] if len(spec.shape) > 3 else groups
    return (_with(spec, axes, size) for size in sizes for axes in groups)


def is_sensible(shape: tuple[int, ...]) -> bool:
    return min(shape, default=1) > 0 and len(shape) <= 5 and math.prod(shape) <= _MOST_ELEMENTS
