"""The loss of one batch under several cuts, in evaluation mode and without gradients."""

from typing import Any

import torch

from hvtrain.pipeline.batches import Microbatch, Microbatches, cut
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.unmodified.python_state import preserved_attributes, reachable_state
from hvtrain.trace.observer import Observer
from hvtrain.trace.readout import Readout
from hvtrain.training.batch import Batch
from hvtrain.training.losses import Losses, Weighting

# Relative differences that mean nothing. A loss that is weighted by its count is right but for
# small terms, such as a router's.
_IN_FLOAT32, _IN_HALF, _WHEN_COUNTED = 1e-4, 5e-3, 2e-2


def losses_by_cut(
    model: SplitModel, batch: Batch, weighting: Weighting, *, were_means: bool
) -> dict[str, Any] | None:
    """None unless they differ. Every rank calls this, and the last stages get the answer."""
    if any(model.mesh.world.gather(reachable_state(weighting.loss_fn) != weighting.loss_state)):
        return None  # the step has changed what loss_fn keeps, and so would a trial
    inputs, target = batch.pairs[0] if batch.pairs else (Microbatches([]), None)
    pieces = len(batch.microbatches) // max(1, len(batch.pairs))
    is_ours = not (isinstance(inputs, Microbatches) or weighting.whole_batch)  # the cut, that is
    counts = dict.fromkeys((pieces, pieces // 2, pieces * 3 // 4))  # two may agree by chance
    cuts = [cut(inputs, target, n) for n in counts] if is_ours and pieces > 1 else []
    found = [_loss(model, parts, weighting, seed=0) for parts in cuts]
    if len(found) == 3:
        nearer = min((1, 2), key=lambda index: abs(found[index][0] - found[0][0]))
        del cuts[nearer], found[nearer]
    limit, is_mean = _WHEN_COUNTED, bool(found) and found[0][1]
    if is_mean:
        is_half = model.precision.autocast_dtype or next(model.model.parameters()).itemsize == 2
        limit = _IN_HALF if is_half else _IN_FLOAT32

    def differ(first: float, second: float) -> bool:
        return abs(first - second) > limit * max(abs(first), abs(second))

    # Without a graph, a model's own loss may be counted otherwise than it was in the step.
    differs = bool(found) and is_mean == were_means and differ(found[0][0], found[1][0])
    if not any(model.mesh.world.gather(differs)) or not cuts:
        return None
    noise = abs(found[0][0] - _loss(model, cuts[0], weighting, seed=1)[0])
    is_random = not noise < abs(found[0][0] - found[1][0]) / 100
    losses = [[len(parts), loss] for parts, (loss, _) in zip(cuts, found, strict=True)]
    return {"losses": losses, "is_mean": is_mean} if differs and not is_random else None


def _loss(
    model: SplitModel, parts: list[Microbatch], weighting: Weighting, seed: int
) -> tuple[float, bool]:
    """NaN where it is unknown or has failed; and whether the loss function gave a mean."""
    losses, readout = Losses(weighting, parts, Observer()), Readout()
    with preserved_attributes(model.roots()), torch.compiler.set_stance("force_eager"):
        for module in (module for root in model.roots() for module in root.modules()):
            module.training = False  # not by eval(), in which a model may merge its weights
        failure = model.run(Pass([parts], losses.compute, model.precision, (seed, 0, 0)))
    if last := model.layout.workers.get(model.layout.stages - 1):
        losses.defer(readout, last.device)
    readout.fetch()
    total, count = losses.totals()
    return total / count if count and not failure else float("nan"), losses.are_means
