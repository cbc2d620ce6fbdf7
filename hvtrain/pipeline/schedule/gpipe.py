"""All forward passes, and then all backward passes."""

from hvtrain.pipeline.schedule.actions import Action, Schedule, alternate


def train(own: list[int], workers: int, microbatches: int) -> list[Action]:
    return alternate(own, workers, microbatches, warm_up=microbatches)


SCHEDULE = Schedule("gpipe", train)
