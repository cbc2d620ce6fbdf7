"""What one rank knows of one step. `Trainer` and `watch` fill it in, and the checks read it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.comm.mesh import Mesh
from hvtrain.devices.base import Device
from hvtrain.devices.stopwatch import Work
from hvtrain.faults.status import Flag, Row, StepStatus
from hvtrain.report import Report
from hvtrain.trace.readout import Readout
from hvtrain.weights.weight import Weight

# What a replay found on one rank, as JSON. Its keys are at least:
#   losses, gradients: the origins of the non-finite values that reached those
#   mismatches:        the transfers that changed again
Replayed = dict[str, Any]


class Contribution(NamedTuple):
    """This rank's part in a step, before any reduction: sums over examples, without loss scale."""

    loss: float = 0.0
    examples: float = 0.0  # or tokens; only the rank that computes the loss knows
    gradient: float = 0.0  # its norm


class Size(NamedTuple):
    """The size of something that a step computed, by which two runs of it can be compared."""

    order: list[int]  # causes come first
    place: dict[str, Any]
    size: float


class Repeated(NamedTuple):
    """What another run of the step gave on this rank."""

    share: Contribution
    marks: list[Size]
    has_drawn: bool  # from a generator that could not be set back to the start of the step


class ScaledNorms(NamedTuple):
    """Of this rank's gradients, with the loss scale still in them."""

    after_backward: float
    before_unscaling: float
    scale: float


class Record:
    """As it stands, that of no step: just the weights, before a save or at the end."""

    own_loop = False  # whether the step was the user's own, under `watch`
    closing = True
    status: StepStatus  # once the ranks have agreed

    def __init__(
        self,
        mesh: Mesh,
        step: int,
        weights: Sequence[Weight],
        without_masks: Callable[[list[Weight]], list[Weight]],
    ) -> None:
        self.mesh = mesh
        self.step = step
        self.readout = Readout()
        self.weights = weights  # before this step's update
        self.buffers: Sequence[Weight] = ()  # after its forward passes
        self.gradients: Sequence[Weight] = ()  # only where hvtrain did not reduce them itself
        self.without_masks = without_masks  # leaves out the tensors that are meant to hold -inf
        self.used: set[int] = set()  # the numbers of the parameters that got a gradient
        self.mismatches: list[dict[str, Any]] = []  # changed transfers, each with its "order"
        self.shared_buffers: Sequence[Weight] = ()  # those that replicas should agree on
        self.learners: Sequence[Weight] = ()
        self.devices: Sequence[Device] = ()
        self.weight_norm: float | None = None
        self.seconds: dict[Work, float] = {}  # of this rank's own work since the step before
        self.memory = 0  # bytes, on its fullest device

    def take_stock(self) -> None:
        """Called once the readout has been fetched."""
        (progress := self.mesh.progress).count_time()
        self.seconds = {(phase, None): spent for phase, spent in progress.seconds.items()}
        progress.seconds.clear()
        self.memory = max((device.memory_in_use() for device in self.devices), default=0)

    def rate(self) -> float | None:
        """That of the first parameter. A tensor is not read, for it may be on a device."""
        rate = next((item.group.get("lr") for item in self.learners if item.group), None)
        if isinstance(rate, int | float):
            return float(rate)
        return None

    def row(self) -> Row:
        """Called once the readout has been fetched."""
        return Row(self.step, Flag.CLOSING)

    def replay(self, *, unscaled: bool = False) -> Replayed:
        """Repeat the step serially, following every operation. All ranks call this together."""
        raise NotImplementedError

    def twice(self) -> tuple[float, float]:
        """A figure of this rank's for the step, and for a second run of it. All ranks call this."""
        return 0.0, 0.0

    def explain(self, symptom: str, replays: list[Replayed], *, scaled: bool) -> Report | None:
        """For non-finite "losses" or "gradients" whose origin the replay did not find."""
        raise NotImplementedError

    def find_race(self) -> Report | None:
        """Both accesses of a race, where a checker can look for them. All ranks call this."""
        return None

    # The rest is for findings, which ask for it only of a step.

    def share(self) -> Contribution:
        raise NotImplementedError

    def marks(self) -> list[Size]:
        """Of its transfers, and of each parameter's own gradient. It waits for the devices."""
        raise NotImplementedError

    def repeat(self) -> Repeated | None:
        """Run the step again, if that can be done, and leave no mark. All ranks call this."""
        return None

    def scaled_norms(self) -> ScaledNorms | None:
        """Only where the user's own code runs between the backward pass and the unscaling."""
        return None

    def gradient_of(self, learner: Weight) -> tuple[Tensor | None, float]:
        """The reduced one, and what it is multiplied by on its way to the optimizer."""
        raise NotImplementedError

    def got_gradient(self, learner: Weight) -> bool:
        """On any rank."""
        raise NotImplementedError

    def batch_tensors(self) -> list[Tensor]:
        raise NotImplementedError

    def randomness(self) -> bytes:
        """The generators' state, if the model drew from one that hvtrain did not seed."""
        return b""
