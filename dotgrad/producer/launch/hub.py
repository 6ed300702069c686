"""A transformers model by its name on the Hugging Face Hub, or by its folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from dotgrad.base.errors import DotgradError
from dotgrad.producer.launch.arguments import Maker, no_such
from dotgrad.producer.launch.target import Target

# By the name of an error's class, or by words in its message. The first that applies is given.
_ADVICE = {
    "GatedRepoError": "is gated; accept its terms on huggingface.co, then run `hf auth login`",
    "RevisionNotFoundError": "has no such revision on the Hub",
    "RepositoryNotFoundError": "is not on the Hub; check the name, or run `hf auth login`",
    "HFValidationError": "is no folder, and no name such as hf:openai/whisper-tiny",
    "LocalEntryNotFoundError": (
        "cannot be fetched; check the name and the network, run `hf auth login` if it is gated, "
        "or give a folder, as in hf:./FOLDER"
    ),
    "trust_remote_code": "needs its own code; download and read that, then export its file",
    "does not recognize": "is new to this transformers; run `pip install --upgrade transformers`",
    "model_type": "has no config.json of a transformers model",
}


def maker(target: Target, with_weights: bool) -> tuple[str, Maker]:
    """The name of the model's class, and a function that builds it."""
    try:
        transformers = import_module("transformers")
    except ImportError as error:
        cause = f"this needs transformers ({error}); run `pip install transformers`"
        raise DotgradError(cause, file=target.place) from None
    source = str(Path(name).expanduser()) if (name := target.hub_name or "")[:1] == "~" else name
    options = {"revision": target.revision or "main", "trust_remote_code": False}
    with _explained(target):
        stated = transformers.AutoConfig.from_pretrained(source, **options)
        # A config may name a kernel on the Hub, which is code too.
        stated._attn_implementation = stated._experts_implementation = None
        names = [target.name] if target.name else [*(stated.architectures or []), "AutoModel"]
        kind = next(filter(None, (getattr(transformers, name, None) for name in names)), None)
    make = getattr(kind, "_from_config", None) or getattr(kind, "from_config", None)
    if kind is None or make is None:
        raise DotgradError(no_such(names[0], transformers, "the models of transformers"))

    def build(config: Any = stated) -> Any:
        if with_weights:
            with _explained(target):
                return kind.from_pretrained(source, config=config, **options)
        # In training, some models skip layers at random.
        return make(config).eval()

    return kind.__name__, build


@contextmanager
def _explained(target: Target) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        text = f"{[type(one).__name__ for one in causes]} {error}"
        advice = next((one for sign, one in _ADVICE.items() if sign in text), None)
        raise DotgradError(advice or str(error).strip(), file=target.place) from error
