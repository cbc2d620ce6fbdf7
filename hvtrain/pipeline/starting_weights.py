"""Checksums of the weights that were read from somewhere, and not drawn at random."""

from collections.abc import Collection, Mapping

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
        matrices = {name: p for name, p in self._parameters().items() if p.dim() > 1}
        self.pretrained = {
            name: _checksum(matrix)
            for name, matrix in matrices.items()
            if getattr(matrix, "_is_hf_initialized", False)
        }
        # What was loaded into a plain model cannot be told from what was drawn. But both are the
        # same in every launch that has drawn the same numbers.
        self.random_state = batch_checksum(torch.get_rng_state())
        self.seeded: dict[str, int] = {}
        if not self.pretrained and _was_seeded_before():
            self.seeded = {name: _checksum(matrix) for name, matrix in matrices.items()}
        self.loaded: dict[str, int] = {}

    def note_load(self, missing: Collection[str], samples: Mapping[Tensor, Tensor]) -> None:
        """`samples` stand for the parameters of which this rank has only a slice."""
        left_out = set(missing)
        for name, parameter in self._parameters().items():
            if name not in left_out:
                self.loaded[name] = _checksum(samples.get(parameter, parameter))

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


def is_chosen(seed: int) -> bool:
    """Unless it is given one, PyTorch draws a far larger seed."""
    return seed < 2**32


def _was_seeded_before() -> bool:
    """Whether the program has set a seed and then drawn numbers, as building a model does."""
    seed = torch.initial_seed()
    unused = torch.Generator().manual_seed(seed).get_state()
    return is_chosen(seed) and not torch.equal(torch.get_rng_state(), unused)


def sample_of(weight: Tensor) -> Tensor:
    """A copy of some of its middle row, on its device."""
    rows = torch.atleast_2d(weight.detach())
    return rows[len(rows) // 2].flatten()[:_SAMPLE].clone()


def _checksum(weight: Tensor) -> int:
    """In bfloat16, so that a model is the same one whether it is loaded so or in float32."""
    return batch_checksum(sample_of(weight).to("cpu", torch.bfloat16))
