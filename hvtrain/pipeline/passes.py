"""What a pipeline is asked to do in one pass over some micro-batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from hvtrain.devices.stopwatch import Stopwatch
from hvtrain.pipeline.batches import Microbatch
from hvtrain.trace.observer import Observer
from hvtrain.weights.levels import OptLevel


class Reduction(Protocol):
    """Sums the gradients over their copies. The pipeline only tells it when they are complete."""

    def arm(self, stage: int, lent: Iterable[Tensor]) -> None:
        """Before the stage's last backward pass. Other stages will add to those that are `lent`."""

    def reduce(self, stage: int) -> None:
        """After the stage's last backward pass."""

    def finish(self) -> None:
        """Once the rank's transfers have finished, even if the pass has failed."""


@dataclass
class Pass:
    """One run of the schedule over these micro-batches: forward, and in training backward too."""

    # The schedule runs once for each round. Micro-batches are numbered through all rounds.
    rounds: list[list[Microbatch]]
    # Called on the last stage with (micro-batch number, output, target). In training it returns
    # the scalar to differentiate, and recomputation calls it a second time.
    compute_loss: Callable[[int, Any, Any], Tensor | None]
    precision: OptLevel
    seed: tuple[int, int, int]  # the run's, the step and the replica
    observer: Observer = field(default_factory=Observer)
    training: bool = False
    gradients: Reduction | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    defers_logits: bool = False  # if only the model's own loss is wanted of it; see `logits/`
    abandoned: bool = False  # compute nothing, and only finish the protocol

    def __post_init__(self) -> None:
        self.microbatches = [microbatch for batch in self.rounds for microbatch in batch]
        self.step = self.seed[1]

    def loss(self, microbatch: int, output: Any, target: Any) -> Tensor | None:
        if not self.training:
            return self.compute_loss(microbatch, self.precision.cast_outputs(output), target)
        output, widening = self.precision.for_loss(output)
        with widening:
            return self.compute_loss(microbatch, output, target)
