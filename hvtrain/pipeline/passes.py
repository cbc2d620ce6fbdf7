"""What a pipeline is asked to do in one pass over some micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hvtrain.devices.stopwatch import Stopwatch
from hvtrain.optim.buckets import GradientBuckets
from hvtrain.optim.levels import OptLevel
from hvtrain.pipeline.batches import Microbatch
from hvtrain.trace.observer import Observer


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
    gradients: GradientBuckets | None = None  # to sum over the replicas
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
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
