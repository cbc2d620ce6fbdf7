"""What one rank knows of one step. `Trainer` and `watch` fill it in, and the checks read it."""

from collections.abc import Callable, Sequence
from typing import Any

from hvtrain.comm.mesh import Mesh
from hvtrain.faults.report import Report
from hvtrain.faults.status import Flag, Row, StepStatus
from hvtrain.trace.readout import Readout
from hvtrain.trace.weights import Checked

# What a replay found on one rank, as JSON. Its keys are at least:
#   losses, gradients: the origins of the non-finite values that reached those
#   mismatches:        the transfers that changed again
Findings = dict[str, Any]


class Evidence:
    """As it stands, that of no step: just the weights, before a save or at the end."""

    own_loop = False  # whether the step was the user's own, under `watch`
    closing = True
    status: StepStatus  # once the ranks have agreed

    def __init__(
        self,
        mesh: Mesh,
        step: int,
        weights: Sequence[Checked],
        without_masks: Callable[[list[Checked]], list[Checked]],
    ) -> None:
        self.mesh, self.step, self.readout = mesh, step, Readout()
        self.weights = weights  # before this step's update
        self.buffers: Sequence[Checked] = ()  # after its forward passes
        self.gradients: Sequence[Checked] = ()  # only where hvtrain did not reduce them itself
        self.without_masks = without_masks  # leaves out the tensors that are meant to hold -inf
        self.used: set[int] = set()  # the numbers of the parameters that got a gradient
        self.mismatches: list[dict[str, Any]] = []  # changed transfers, each with its "order"

    def row(self) -> Row:
        """Called once the readout has been fetched."""
        return Row(self.step, Flag.CLOSING)

    def replay(self, *, unscaled: bool = False) -> Findings:
        """Repeat the step serially, following every operation. All ranks call this together."""
        raise NotImplementedError

    def explain(self, symptom: str, findings: list[Findings], *, scaled: bool) -> Report | None:
        """For non-finite "losses" or "gradients" whose origin the replay did not find."""
        raise NotImplementedError

    def find_race(self) -> Report | None:
        """Both accesses of a race, where a checker can look for them. All ranks call this."""
        return None
