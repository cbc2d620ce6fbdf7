"""A loss that changes with the way in which the batch is cut into micro-batches."""

from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.evidence import Evidence
from hvtrain.faults.report import Report, make_report

_UNEVEN = (
    "If it is a mean over tokens, and some are padding, return (sum, count) from loss_fn, or leave "
    "loss_fn out to use the model's own loss. "
)
_INTERACTING = (
    "If examples are compared with each other, as in a contrastive loss, have the model return one "
    "row for each, compare them in loss_fn, and pass whole_batch_loss=True; or use microbatches=1."
)


class SplitDependentLoss(Finding):
    kinds = ("loss-depends-on-split",)
    _has_looked = False

    def diagnose(self, evidence: Evidence, summaries: list[Numbers]) -> Report | None:
        if self._has_looked or evidence.own_loop:
            return None
        self._has_looked = True
        for rank, found in enumerate(evidence.mesh.world.gather(evidence.losses_by_cut())):
            if found is not None:
                (many, fine), (few, coarse) = found["losses"]
                return make_report(
                    "loss-depends-on-split",
                    f"without dropout, the loss is {fine:.6g} when the batch is cut into {many} "
                    f"micro-batches, and {coarse:.6g} for {few}. So the gradient is not that of "
                    "the whole batch.",
                    _UNEVEN * found["is_mean"] + _INTERACTING,
                    step=evidence.step,
                    ranks=[rank],
                    phase="forward",
                    evidence={"microbatches": [many, few], "losses": [fine, coarse]},
                )
        return None


CHECK = SplitDependentLoss
