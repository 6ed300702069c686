"""What the user asked of an export, and what had to be guessed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from dotgrad.base.wording import listed
from dotgrad.producer.launch.arguments import Arguments
from dotgrad.producer.launch.target import Target
from dotgrad.producer.measure.backward import GradientReceiver


@dataclass(frozen=True)
class Request:
    """The options of `export`.

    Attributes:
        command: Spells the user's own command, with a name for each target and further options.
        inputs: The texts of `--input`.
        args: The texts of `--arg`.
        device: None leaves it to the model's size.
        loss: The text of `--loss`.
        keep: Is handed the gradients of the inputs.
        is_pair: Another model gets the same options, so some may not be meant for this one.
    """

    command: Callable[[Mapping[Target, str], Sequence[str]], str]
    inputs: Sequence[str] = ()
    args: Sequence[str] = ()
    device: str | None = None
    order: int = 1
    evaluate: bool = False
    grads: bool = False
    loss: str | None = None
    keep: GradientReceiver | None = None
    time: bool = False
    values: bool = False
    is_pair: bool = False

    @property
    def measures(self) -> bool:
        return self.grads or self.values or self.time


@dataclass
class Guessed:
    """What was guessed for one export, as the texts that the user could have given.

    Attributes:
        origins: Where the repository states an argument. The others are stand-ins.
        defaults: The arguments that were left at their literal defaults.
        specs: All inputs, with those that the user gave.
        example: The file's own inputs, if it was run on those.
        unknown: The user's options that the model has no use for.
    """

    name: str
    args: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)
    specs: dict[str, str] = field(default_factory=dict)
    example: Arguments | None = None
    unknown: set[str] = field(default_factory=set)

    def stand_ins(self) -> dict[str, str]:
        return {key: text for key, text in self.args.items() if key not in self.origins}

    def options(self) -> list[tuple[str, str]]:
        args = [("--arg", f"{key}={text}") for key, text in self.args.items()]
        return args + [("--input", f"{key}={text}") for key, text in self.inputs.items()]

    def differences(self, other: Guessed) -> list[str]:
        """What two exports got in different forms, though it was guessed for one of them."""
        ours, theirs = self.defaults | self.args, other.defaults | other.args
        shared = [key for key in self.args | other.args if key in ours and key in theirs]
        is_guessed = bool(self.inputs or other.inputs)
        is_alike = sorted(self.specs.values()) == sorted(other.specs.values())
        return [key for key in shared if ours[key] != theirs[key]] + ["inputs"] * (
            is_guessed and not is_alike
        )

    def explanation(self) -> list[str]:
        """A line for each way in which values were guessed."""
        ways: dict[str, list[str]] = {}
        for key, place in self.origins.items():
            ways.setdefault(f"taken from {place}", []).append(key)
        ways["no value was found, so a small stand-in is used"] = [*self.stand_ins()]
        ways["shapes were tried until the model ran"] = [*self.inputs]
        return [f"{listed(keys, most=6)}: {way}" for way, keys in ways.items() if keys]
