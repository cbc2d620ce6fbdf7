"""Checksums of the weights that were read from somewhere, and not drawn at random."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from hvtrain.bits import has_storage
from hvtrain.trace.checksum import batch_checksum

_SAMPLE = 256  # elements


class StartingWeights:
    """By name, for the parameters that this rank holds."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # Vectors are left out, because many are all ones or zeros in any model.
        self.pretrained = {
            name: _checksum(parameter)
            for name, parameter in self._parameters().items()
            if parameter.dim() > 1 and getattr(parameter, "_is_hf_initialized", False)
        }
        self.loaded: dict[str, int] = {}

    def note_load(self, missing: Collection[str]) -> None:
        left_out = set(missing)
        for name, parameter in self._parameters().items():
            if name not in left_out:
                self.loaded[name] = _checksum(parameter)

    def _parameters(self) -> dict[str, Tensor]:
        return {
            name: parameter
            for name, parameter in self._model.named_parameters()
            if not nn.parameter.is_lazy(parameter)
            and has_storage(parameter)
            and not parameter.is_meta
            and parameter.is_floating_point()
            and parameter.numel()
        }


def sample_of(weight: Tensor) -> Tensor:
    """A copy of some of its middle row, on its device."""
    rows = torch.atleast_2d(weight.detach())
    return rows[len(rows) // 2].flatten()[:_SAMPLE].clone()


def _checksum(weight: Tensor) -> int:
    """In bfloat16, so that a model is the same one whether it is loaded so or in float32."""
    return batch_checksum(sample_of(weight).to("cpu", torch.bfloat16))
