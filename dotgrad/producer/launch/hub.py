"""Builds a transformers model from its name on the Hugging Face Hub, or from its folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import torch

from dotgrad.base.errors import DotgradError
from dotgrad.producer.launch.arguments import Factory, no_such, parameters, required
from dotgrad.producer.launch.inputs import from_specs
from dotgrad.producer.launch.operands import flat
from dotgrad.producer.launch.target import Target
from dotgrad.producer.launch.user_code import silenced
from dotgrad.producer.tensors import tensors_in

# By the name of an error's class, or by words in its message. The first that applies is given.
_ADVICE = {
    "GatedRepoError": "is gated; accept its terms on huggingface.co, then run `hf auth login`",
    "RevisionNotFoundError": "has no such revision on the Hub",
    "RepositoryNotFoundError": "is not on the Hub; check the name, or run `hf auth login`",
    "HFValidationError": "is neither a folder nor a name such as hf:openai/whisper-tiny",
    "LocalEntryNotFoundError": (
        "cannot be fetched; check the name and the network, run `hf auth login` if it is gated, "
        "or give a folder, as in hf:./FOLDER"
    ),
    "trust_remote_code": "needs its own code; download and read that, then export its file",
    "does not recognize": "is too new for transformers; run `pip install --upgrade transformers`",
    "model_type": "has no config.json of a transformers model",
}


def factory(target: Target, with_weights: bool) -> tuple[str, Factory]:
    """The name of the model's class, and a function that builds it."""
    try:
        transformers = import_module("transformers")
    except ImportError as error:
        cause = f"this needs transformers ({error}); run `pip install transformers`"
        raise DotgradError(cause, file=target.place) from None
    source = os.path.expanduser(str(target.hub_name))  # noqa: PTH111 (`Path` would drop a `./`)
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
    """Replace an error of transformers or the Hub by a message that says what to do."""
    try:
        yield
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        text = f"{[type(one).__name__ for one in causes]} {error}"
        advice = next((one for sign, one in _ADVICE.items() if sign in text), None)
        raise DotgradError(advice or str(error).strip(), file=target.place) from error


def image_inputs(model: Any, device: torch.device) -> dict[str, str]:
    """Texts for `--input` that put an image into the text, if the model takes one there.

    Such a model also runs on text alone, so no failure would lead the search to these.
    """
    token = getattr(getattr(model, "config", None), "image_token_id", None)
    if token is None or not hasattr(model, "get_image_features"):
        return {}
    # The images are a batch, or a batch of one or several tiles each.
    for tiles in ("", "1,", "5,"):
        with suppress(Exception), silenced(), torch.no_grad(), torch.random.fork_rng([]):
            specs = _image_specs(model, tiles)
            features = model.get_image_features(**from_specs(specs, model, device, {}).kwargs)
            # The text must have one image token for each vector that the image becomes.
            vectors = tensors_in([getattr(features, "pooler_output", features)])
            shape = 2, sum(one.shape[:-1].numel() for one in vectors) // 2
            if "mm_token_type_ids" in parameters(model.forward):
                specs["mm_token_type_ids"] = f"py:torch.full({shape}, 1)"
            return {"input_ids": f"py:torch.full({shape}, {token})", **specs}
    return {}


def _image_specs(model: Any, tiles: str) -> dict[str, str]:
    vision = model.config.vision_config
    if "image_grid_thw" in parameters(model.get_image_features):  # Flattened patches, 4 by 4.
        width = 3 * vision.temporal_patch_size * vision.patch_size**2
        grids = "py:torch.tensor([[1, 4, 4]] * 2)"
        return {"pixel_values": f"32,{width}", "image_grid_thw": grids}
    side = max(flat([vision.image_size]))
    specs = {"pixel_values": f"2,{tiles}3,{side},{side}"}
    if "image_sizes" in required(model.get_image_features):
        specs["image_sizes"] = f"py:torch.full((2, 2), {side})"
    return specs
