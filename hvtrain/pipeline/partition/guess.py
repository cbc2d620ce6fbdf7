"""The order in which a transformers model uses its weights, from a run on made-up inputs.

With one rank per stage the split must be known before the first batch, and the order in which
modules are defined is often not the one in which they run.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.comm.group import Group
from hvtrain.devices.base import Device
from hvtrain.pipeline.partition.profile import Profile, profile_model, same_weights
from hvtrain.pipeline.unmodified.relocation import DEVICE
from hvtrain.weights.levels import OptLevel
from hvtrain.weights.slots import tensor_names_of

_USUAL_IMAGE_SIZE = 224
_SOUND_SAMPLES = 4000
_profiles: WeakKeyDictionary[nn.Module, Profile | None] = WeakKeyDictionary()
_inherited: WeakKeyDictionary[nn.Module, Profile | None] = WeakKeyDictionary()


def guess_profile(model: nn.Module, device: Device, world: Group) -> Profile | None:
    """Every rank calls this. None if the model runs on none of the inputs."""
    if _dummy_inputs(model) is None and not hasattr(model, "main_input_name"):
        return None
    # Rank 0 guesses for all, so that all take the same split.
    return world.from_first(lambda: _first_that_runs(model, device))


def inherited_or(model: nn.Module, find: Callable[[], Profile | None]) -> Profile | None:
    if model in _inherited:
        _profiles[model] = _inherited.pop(model)
    else:
        _profiles[model] = find()
    return _profiles[model]


def inherit_profile(skeleton: nn.Module, model: nn.Module) -> None:
    """The model was loaded by the skeleton's split, so it must be split by the same profile."""
    if skeleton in _profiles:
        _inherited[model] = _profiles.pop(skeleton)


class _OffMeta(TorchFunctionMode):
    """A model makes its dummy inputs where its first weight is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == DEVICE:
            return torch.device("cpu")
        return func(*args, **(kwargs or {}))


def _dummy_inputs(model: Any) -> Any:
    with suppress(Exception), _OffMeta():
        return model.dummy_inputs
    return None


def _first_that_runs(model: nn.Module, device: Device) -> Profile | None:
    for inputs in made_up_inputs(model):
        with suppress(Exception):  # the real pass will meet a real error, and say where it arose
            twin = same_weights(model)
            if twin is model:
                return None
            twin.eval()  # so that it drops no layer
            profile = profile_model(twin, inputs, device, OptLevel(), values_matter=False)
            for name in _for_other_modalities(model):
                profile["used"].setdefault(name, [0])
            return profile
    return None


def made_up_inputs(model: Any) -> Iterator[Any]:
    """Most models' `dummy_inputs` are token ids alone, whatever the model takes."""
    config = getattr(model, "config", None)
    tokens = torch.tensor([[3, 4, 5, 6, 7, 8, 9, _end_of_text(config)]] * 2)
    decoder = {}
    if getattr(config, "is_encoder_decoder", False):
        decoder = {"decoder_input_ids": tokens}
    main = getattr(model, "main_input_name", None)
    if main == "pixel_values":
        yield {main: _image(config)} | decoder
    if main == "input_values":
        yield {main: torch.zeros(2, _SOUND_SAMPLES)} | decoder
    if main == "input_features" and (frames := getattr(config, "max_source_positions", None)):
        # Whisper's encoder always takes 30 seconds, which is far more work than its decoder has.
        words = tokens[:1, :1].repeat(1, getattr(config, "max_target_positions", 32) // 4)
        sound = torch.zeros(1, getattr(config, "num_mel_bins", 80), 2 * frames)
        yield {main: sound} | dict.fromkeys(decoder, words)
    if (given := _dummy_inputs(model)) is not None:
        yield given
    if main == "input_ids":
        text = {main: tokens, "attention_mask": torch.ones_like(tokens)}
        yield text | decoder
        yield text | {"labels": tokens}
        yield {key: torch.stack([rows, rows], 1) for key, rows in text.items()}  # two choices each
        yield text | {"pixel_values": _image(config)} | decoder


def _end_of_text(config: Any) -> int:
    """A classifier may look for it."""
    token = getattr(config, "eos_token_id", None)
    if isinstance(token, int):
        return token
    return 2


def _image(config: Any) -> Tensor:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", None) or _USUAL_IMAGE_SIZE
    if isinstance(size, list | tuple):
        height, width = size[-2:]
    else:
        height = width = size
    return torch.zeros(2, getattr(vision, "num_channels", 3), height, width)


def _for_other_modalities(model: Any) -> list[str]:
    """The weights beside a language model, such as a vision tower's. They run before it."""
    modalities = getattr(model, "input_modalities", "text")
    if isinstance(modalities, str) or len(modalities) < 2 or "text" not in modalities:
        return []
    try:
        embeddings = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return []
    around = [m for m in model.modules() if embeddings in m.modules() and m is not embeddings]
    submodels = [module for module in around if hasattr(type(module), "dummy_inputs")]
    if len(submodels) < 2:
        return []
    language = submodels[-1]
    # The nearest that has more than the language model and its head.
    parent = next((m for m in reversed(submodels) if _holds_other_models(m, language)), language)
    beside = {*parent.parameters(), *parent.buffers()}
    beside -= {*language.parameters(), *language.buffers()}
    return [name for tensor, name in tensor_names_of(model).items() if tensor in beside]


def _holds_other_models(module: nn.Module, language: nn.Module) -> bool:
    others = (child for child in module.children() if language not in child.modules())
    return module is not language and any(list(child.children()) for child in others)
