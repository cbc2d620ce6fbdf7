"""What an executor is asked to do in one pass, and how that pass can fail."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hvtrain.comm.progress import Position
from hvtrain.pipeline.batches import Microbatch
from hvtrain.trace.observer import Observer


class Precision(Protocol):
    def autocast(self, device_type: str) -> AbstractContextManager[Any]: ...

    def cast_inputs(self, tree: Any) -> Any: ...

    def cast_outputs(self, tree: Any) -> Any: ...


class AsGiven:
    def autocast(self, device_type: str) -> AbstractContextManager[Any]:
        return nullcontext()

    def cast_inputs(self, tree: Any) -> Any:
        return tree

    def cast_outputs(self, tree: Any) -> Any:
        return tree


class GradientSink(Protocol):
    def last_backward_begins(self, stage: int, lent: Iterable[Tensor]) -> None: ...

    def last_backward_ends(self, stage: int) -> None: ...

    def start_remaining(self) -> None: ...

    def finish(self) -> None: ...


@dataclass
class Plan:
    # The schedule runs once for each round. Micro-batches are numbered through all rounds.
    rounds: list[list[Microbatch]]
    # Called on the last stage with (micro-batch number, output, target). In training it returns
    # the scalar to differentiate, and recomputation calls it a second time.
    conclude: Callable[[int, Any, Any], Tensor | None]
    training: bool = False
    step: int = 0
    seed: int = 0
    precision: Precision = field(default_factory=AsGiven)
    observer: Observer = field(default_factory=Observer)
    gradients: GradientSink | None = None
    abandoned: bool = False  # compute nothing, and only finish the protocol


class Failure(NamedTuple):
    """An exception that ended this rank's part in a pass."""

    error: Exception
    position: Position


class PeerAbortedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("Another rank gave this pass up; its log has the cause.")
