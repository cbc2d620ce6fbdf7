"""Load with transformers' own code, so that no rank reads more than its stages need."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.devices.patching import intercepted
from hvtrain.errors import InputError
from hvtrain.pipeline.partition.guess import inherit_profile
from hvtrain.pipeline.sources import Sources
from hvtrain.weights.quantised import layers_in_4bit, loading_onto_meta, register_scales
from hvtrain.weights.slots import tensors_of


class Needs(NamedTuple):
    """What this rank's stages will do with a model."""

    unneeded: set[Tensor]  # its tensors that only other ranks hold
    device: torch.device


def load_model(
    loader: Callable[..., nn.Module],
    prepare: Callable[[nn.Module], nn.Module],
    needs_of: Callable[[nn.Module], Needs],
) -> nn.Module:
    """For one rank per stage. Weights that only other ranks need stay on the meta device."""
    from transformers import modeling_utils

    if not (find_spec("accelerate") and hasattr(modeling_utils, "accelerate_dispatch")):
        raise InputError(
            "Loading one stage a rank needs transformers 5 and accelerate: "
            "pip install 'hvtrain[pretrained]'"
        )
    with quiet(), torch.random.fork_rng([]), loading_onto_meta():
        skeleton = loader(device_map={"": "meta"})
        # A folder of adapters renames the base model's weights after they have been loaded.
        names = {
            spelling: tensor
            for name, tensor in skeleton.named_parameters(remove_duplicate=False)
            for spelling in (name, name.replace(".base_layer", ""))
        }
        with Sources(names.values()) as sources:
            prepared = prepare(skeleton)
            register_scales(prepared)
        needs = needs_of(prepared)
    own = set(tensors_of([prepared])) - needs.unneeded
    wanted = own | sources.of(own) | sources.read
    place: Any = "cpu"
    if layers_in_4bit(prepared):  # a card quantises far faster, and the word "cpu" means offloading
        place = needs.device
    places = {"": place} | {name: "meta" for name, tensor in names.items() if tensor not in wanted}
    # Accelerate's hooks would take the CPU for a place to offload to.
    with intercepted(modeling_utils, "accelerate_dispatch", lambda *_: None), loading_onto_meta():
        model = loader(device_map=places)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        model = prepare(model)
    inherit_profile(prepared, model)
    return model


@contextmanager
def quiet() -> Iterator[None]:
    """transformers takes a model with weights on the meta device for a mistake."""
    level = (logger := logging.getLogger("transformers")).level
    with warnings.catch_warnings(action="ignore"):
        try:
            logger.setLevel(logging.ERROR)
            yield
        finally:
            logger.setLevel(level)
