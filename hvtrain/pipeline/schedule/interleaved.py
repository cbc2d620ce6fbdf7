"""1F1B with several small stages a worker, which divides the bubble by their number."""

import math

from hvtrain.pipeline.schedule.actions import Action, Schedule, alternate


def train(own: list[int], workers: int, microbatches: int) -> list[Action]:
    # Planned for whole rounds, then trimmed: leaving actions out cannot add a deadlock.
    padded = math.ceil(microbatches / workers) * workers
    warm_up = 2 * (workers - own[0] - 1) + (len(own) - 1) * workers
    actions = alternate(own, workers, padded, warm_up)
    return [action for action in actions if action.microbatch < microbatches]


SCHEDULE = Schedule("interleaved", train, stages_per_worker=2, takes_any_multiple=True)
