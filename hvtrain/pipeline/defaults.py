"""What hvtrain chooses from the model and the cards' memory, where the user has not.

All of it goes by sizes alone, so every rank and every launch comes to the same choice.
"""

import math
from collections import Counter

from torch import nn

from hvtrain.comm.mesh import Mesh
from hvtrain.pipeline.padding.plans import sizes_of
from hvtrain.pipeline.partition.assign import cost_of
from hvtrain.pipeline.partition.balance import memory_bytes
from hvtrain.pipeline.partition.layout import Layout

USABLE = 0.9  # of a card; the libraries' buffers and fragmentation take the rest
_FOR_STATE = 0.8  # of that, at most, so that some is left for activations
# Dividing a backward pass costs some Python for each weight, which only large ones make up for.
_LARGE_MATRIX = 2**16  # elements
FEWEST_TOKENS = 1024  # in a micro-batch; with fewer, a card waits for its launches
_ENOUGH_TOKENS = 8192  # more make a card no quicker, and the bubble larger


def count_microbatches(tokens: int, usual: int, most_tokens: float) -> int:
    """For a batch of so many tokens. Whole multiples, which keep a pipeline's rounds full."""
    return usual * max(math.ceil(tokens / most_tokens / usual), 1)


class Defaults:
    """Every rank makes one. `card_bytes` stands for the devices' own memory, in a plan."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, layout: Layout, card_bytes: float | None = None
    ) -> None:
        self._model = model
        self._layout = layout
        self._weights = cost_of(list(model.parameters()))
        # Without sharding or offloading, of which only a Trainer will know.
        state = memory_bytes(self._weights, 0) + self._weights.master_bytes
        self._state = state / layout.stages / mesh.tensor_ranks
        stages_on = Counter(worker.device for worker in layout.workers.values())
        least = min(
            (card_bytes or device.total_memory() or 0) / count
            for device, count in stages_on.items()
        )
        if mesh.own_replica.size > 1:
            least = min(mesh.world.gather(least))
        self._memory = USABLE * least or math.inf  # for one stage

    @property
    def memory_for_state(self) -> float:
        """What one stage's weights, gradients and optimizer may take, while they are whole."""
        return _FOR_STATE * self._memory * self._layout.grid.tensor_ranks

    def suits_zero_bubble(self) -> bool:
        """It fills the bubble with weight gradients, and so later stages keep more activations."""
        if self._layout.grid.stages == 1:
            return False  # within one rank it would cut `forward`, which limits the model
        if self._layout.recomputed or 2 * self._state > self._memory:
            return False
        trained = (weight.numel() for weight in self._model.parameters() if weight.requires_grad)
        put_off = sum(size for size in trained if size >= _LARGE_MATRIX)
        return put_off > 0.9 * self._weights.parameters

    def most_tokens(self) -> float:
        """In a micro-batch of a transformers model."""
        # Such a layer keeps about two numbers a token for each row of its matrices. The first
        # stage holds a micro-batch for every stage, which is as much as one for the whole model.
        for_each_token = 2 * self._weights.weight_bytes / sizes_of(self._model).width
        fitting = (self._memory - self._state) / max(for_each_token, 1)
        if self._layout.worker_count > 1:
            fitting = min(fitting, _ENOUGH_TOKENS)
        return max(fitting, FEWEST_TOKENS)
