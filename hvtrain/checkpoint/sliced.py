"""Tensors that go with a tensor rank's slices. A checkpoint holds them whole."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hvtrain.checkpoint.tensors import Deferred, made
from hvtrain.errors import InputError
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.tree import flatten


def joined(model: SplitModel, weight: Tensor, own: Tensor | Deferred) -> Tensor | Deferred:
    """`own` has the shape of this rank's `weight`. The tensor ranks make the result together."""
    slices = model.slices
    if weight not in slices.cuts:
        return own
    return Deferred(slices.whole_shape(weight), own.dtype, lambda: slices.joined(weight, made(own)))


def weights_behind(model: SplitModel, state: Mapping[Any, Any]) -> dict[Any, Tensor]:
    """For each entry that is named and shaped like a slice, as an EMA's are, that slice."""
    cuts = model.slices.cuts
    named = model.model.named_parameters(remove_duplicate=False)
    sliced = {name: weight for name, weight in named if weight in cuts}
    found: dict[Any, Tensor] = {}
    for key, value in state.items():
        name = str(key)
        while name and name not in sliced:
            name = name.partition(".")[2]
        if name and isinstance(value, Tensor) and value.shape == sliced[name].shape:
            found[key] = sliced[name]
    return found


def with_whole_tensors(model: SplitModel, name: str, state: Any) -> Any:
    """The state of the user's object `name`."""
    if not model.slices.cuts:
        return state
    wholes = {}
    rest = state
    if isinstance(state, Mapping):
        weights = weights_behind(model, state)
        wholes = {key: joined(model, weight, state[key]) for key, weight in weights.items()}
        rest = {key: value for key, value in state.items() if key not in wholes}
    whole_shapes = {
        t.shape for t in model.model.state_dict(keep_vars=True).values() if _is_whole(model, t)
    }
    slice_shapes = {weight.shape for weight in model.slices.cuts} - whole_shapes
    if any(tensor.shape in slice_shapes and tensor.dim() > 1 for tensor in flatten(rest)[0]):
        raise InputError(
            f"state[{name!r}] seems to hold slices of weights, which cannot be joined for a "
            "checkpoint. Have its state_dict() give them under the model's own names, as "
            "torch.optim.swa_utils.AveragedModel's does."
        )
    if not wholes:
        return state
    return {**state, **wholes}


def _is_whole(model: SplitModel, entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry not in model.slices.cuts
