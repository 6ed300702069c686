"""What the user asked of an export, and what had to be guessed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from dotgrad.base.wording import listed
from dotgrad.producer.launch.inputs import ForwardArguments
from dotgrad.producer.launch.target import Target
from dotgrad.producer.measure.backward import GradientReceiver


@dataclass(frozen=True)
class Request:
    """The options of `export`, as they were typed.

    Attributes:
        command: Gives the user's own command, with a name for each target and further options.
        device: None lets the model's size decide.
        keep: Is given the gradients of the inputs.
        is_pair: Another model gets the same options, so some may not be meant for this one.
    """

    command: Callable[[Mapping[Target, str], Sequence[tuple[str, str]]], str]
    args: Sequence[str]
    inputs: Sequence[str]
    device: str | None
    order: int
    evaluate: bool
    loss: str | None
    grads: bool
    values: bool
    time: bool
    keep: GradientReceiver | None = None
    is_pair: bool = False


@dataclass
class Guessed:
    """What was guessed for one export, as texts that `--arg` and `--input` would take.

    Attributes:
        origins: Where the repository states an argument. The other arguments are stand-ins.
        defaults: The arguments that were left at their defaults, if those are literals.
        all_inputs: `inputs`, and those that the user gave.
        example: The file's `example_inputs`, if the model was run on those.
        unknown: The keys that the user gave, but that this model does not take.
    """

    name: str
    args: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    all_inputs: dict[str, str] = field(default_factory=dict)
    example: ForwardArguments | None = None
    unknown: set[str] = field(default_factory=set)

    def stand_ins(self) -> dict[str, str]:
        return {key: text for key, text in self.args.items() if key not in self.origins}

    def options(self) -> list[tuple[str, str]]:
        args = [("--arg", f"{key}={text}") for key, text in self.args.items()]
        return args + [("--input", f"{key}={text}") for key, text in self.inputs.items()]

    def differences(self, other: Guessed) -> list[str]:
        """What differs between two exports, among the values that were guessed for either."""
        ours, theirs = self.defaults | self.args, other.defaults | other.args
        shared = [key for key in self.args | other.args if key in ours and key in theirs]
        keys = [key for key in shared if ours[key] != theirs[key]]
        inputs_differ = sorted(self.all_inputs.values()) != sorted(other.all_inputs.values())
        return [*keys, "inputs"] if inputs_differ and (self.inputs or other.inputs) else keys

    def explanation(self) -> list[str]:
        """A line for each way in which values were guessed."""
        ways: dict[str, list[str]] = {}
        for key, place in self.origins.items():
            ways.setdefault(f"taken from {place}", []).append(key)
        ways["no value was found, so a small stand-in is used"] = [*self.stand_ins()]
        ways["shapes were tried until the model ran"] = [*self.inputs]
        return [f"{listed(keys, most=6)}: {way}" for way, keys in ways.items() if keys]
