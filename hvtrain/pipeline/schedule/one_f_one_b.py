"""A backward pass as soon as one can run, which bounds the activations that a stage holds."""

from hvtrain.pipeline.schedule.actions import Action, Schedule, alternate


def train(own: list[int], workers: int, microbatches: int) -> list[Action]:
    return alternate(own, workers, microbatches, warm_up=workers - own[0] - 1)


SCHEDULE = Schedule("1f1b", train)
