"""What one rank knows of one step. A loop fills a `Record` in, and the checks read it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.comm.mesh import Mesh
from hvtrain.comm.progress import Progress
from hvtrain.control.exceptions import Failure
from hvtrain.devices.base import Device
from hvtrain.devices.stopwatch import Work
from hvtrain.faults.status import Row, StepStatus
from hvtrain.trace.origins import Origin
from hvtrain.trace.readout import Readout
from hvtrain.weights.weight import Weight


class Contribution(NamedTuple):
    """This rank's part in a step, before any reduction: sums over examples, without loss scale."""

    loss: float = 0.0
    examples: float = 0.0  # or tokens; only the rank that computes the loss knows
    gradient: float = 0.0  # its norm


class Size(NamedTuple):
    """The size of something that a step computed, by which two runs of it can be compared."""

    order: list[int]  # causes come first
    place: dict[str, Any]
    value: float


class Fingerprint(NamedTuple):
    """Of something that all the tensor ranks of a stage compute alike."""

    order: list[int]  # causes come first
    place: dict[str, Any]  # its "tensor" is None for a loss
    value: int


class ScaledNorms(NamedTuple):
    """Of this rank's gradients, with the loss scale still in them."""

    after_backward: float
    before_unscaling: float
    scale: float


class LastUpdate(NamedTuple):
    """What this rank did in an update that hvtrain did not make."""

    is_in_ddp: bool
    synced: bool | None  # whether DDP's last forward pass armed a reduction; None if it had none
    settings: dict[str, Any]  # the optimizer's and the loss scale, under the names a report uses


class Rerun(NamedTuple):
    """What another run of the step gave on this rank. It is JSON, so that ranks can share it."""

    contribution: Contribution | None = None  # None unless the whole step was repeated
    sizes: Sequence[Size] = ()
    has_loss: bool = False  # whether the loss was computed again, and not only the gradients
    has_drawn: bool = False  # from a generator that could not be set back to the start of the step
    fingerprints: Sequence[Fingerprint] = ()

    # A rerun that follows the operations gives these instead:
    origins: Sequence[Origin] = ()  # of the non-finite values in the losses, or in the gradients
    sent: Mapping[str, Origin] = {}  # of those that went to another stage
    examples: Sequence[str] = ()  # those of the batch that are not finite
    mismatches: Sequence[dict[str, Any]] = ()  # the transfers that changed again
    links: Sequence[list[str]] | None = ()  # over which transfers were repeated; None for all

    # And these, for a value whose origin it does not find:
    sighting: dict[str, Any] | None = None  # where the step itself first showed one, with "order"
    outside: dict[str, Any] | None = None  # the finite outputs that later code made one from
    error: str | None = None  # that the pipeline raised
    gap: str | None = None  # why the calls that were run again are not the whole step
    is_chained: bool = False  # whether a gradient passed through code between two calls
    is_oversized: bool = False  # whether this rank's gradients are finite, and only too large
    spoilt_gradient: str | None = None  # a parameter whose gradient is not finite now
    spoilt_here: str | None = None  # the first whose gradient was not, before any reduction


class RecordSource:
    """What a loop does for its record on request. As it stands, it has no step to run again."""

    def complete(self, record: "Record") -> None:
        """Fill in what had to wait for the readout, which has just been fetched."""

    def rerun(self, *, follow: str | None = None, unscaled: bool = False) -> Rerun:
        """Run the step again, waiting for every transfer. All ranks call this together.

        It leaves no mark, unless it is to `follow` each operation and say what spoilt the
        "forward" or the "backward" pass. That may cost the step's gradients. `unscaled` then
        takes the loss scale out.
        """
        return Rerun()

    def find_race(self) -> dict[str, Any] | None:
        """The failure of a rerun under the race checker, where the step did not run under it."""
        return None

    def sizes(self) -> list[Size]:
        """Of the step's transfers, and of each parameter's own gradient. It waits for devices."""
        return []

    def batches(self) -> list[Any]:
        """Each micro-batch's inputs and target, to be saved beside a report."""
        return []

    def context(self) -> dict[str, Any] | None:
        """What a report's page needs in order to draw the step."""
        return None


@dataclass
class Record:
    """Of a step, of an evaluation, or of the weights alone. What a loop lacks, it leaves empty."""

    mesh: Mesh
    step: int
    # It must not refer back to the record, or a step's tensors would outlive the step.
    source: RecordSource = field(default_factory=RecordSource)
    readout: Readout = field(default_factory=Readout)

    # The circumstances.
    meeting: str = "the step's status"  # the watchdog's name for the allgather
    closing: bool = False  # no step: only the weights are checked, before a save or at the end
    may_skip_steps: bool = False  # whether a rank can leave a step out, or end, on its own
    undoes_overflow: bool = False  # whether the buffers are put back if a gradient is not finite
    last_update: LastUpdate | None = None  # None if hvtrain made it, alike on all ranks

    # The tensors, which a check may probe.
    devices: Sequence[Device] = ()
    weights: Sequence[Weight] = ()  # before this step's update
    frozen: Sequence[str] = ()  # the shared weights that may be frozen on this rank alone
    buffers: Sequence[Weight] = ()  # after its forward passes
    shared_buffers: Sequence[Weight] = ()  # those that replicas should agree on
    without_masks: Callable[[list[Weight]], list[Weight]] = list  # masks are meant to hold -inf
    gradients: Sequence[Weight] = ()  # only where hvtrain did not reduce them itself
    learners: Sequence[Weight] = ()
    reduced: Mapping[int, Tensor] = field(default_factory=dict)  # each learner's gradient
    gradient_factor: float = 1.0  # by which those are multiplied on their way to the optimizer
    used: Collection[int] = ()  # the numbers of the parameters that got a gradient on this rank
    first_batch: Any = None  # any tree of tensors
    randomness: bytes = b""  # the states of the generators drawn from, unless hvtrain seeded them

    # Known once the readout has been fetched.
    row: Row = Row(0)  # noqa: RUF009  # this rank's, in the status
    failure: Failure | None = None
    mismatches: Sequence[dict[str, Any]] = ()  # changed transfers, each with its "order"
    fingerprints: Sequence[Fingerprint] = ()  # only where there are several tensor ranks
    contribution: Contribution = Contribution()  # noqa: RUF009
    scaled_norms: ScaledNorms | None = None  # only if user code runs before the unscaling
    seconds: dict[Work, float] = field(default_factory=dict)  # of own work since the step before

    # Added by the judge and its checks.
    status: StepStatus = field(init=False, repr=False)
    ruled_out: Collection[str] = ()  # what advice must not offer
    memory: int = 0  # bytes, on this rank's fullest device
    weight_norm: float | None = None

    def rate(self) -> float | None:
        """That of the first parameter. A tensor is not read, for it may be on a device."""
        rate = next((item.group.get("lr") for item in self.learners if item.group), None)
        if isinstance(rate, int | float):
            return float(rate)
        return None


def take_seconds(progress: Progress) -> dict[Work, float]:
    """What the host has spent in each phase since the last call."""
    progress.count_time()
    seconds: dict[Work, float] = {(phase, None): spent for phase, spent in progress.seconds.items()}
    progress.seconds.clear()
    return seconds
