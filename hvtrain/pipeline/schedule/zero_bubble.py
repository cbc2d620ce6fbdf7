"""1F1B with stage `s` putting off its weight gradients by `s` micro-batches (ZB-H1)."""

from hvtrain.pipeline.schedule import one_f_one_b
from hvtrain.pipeline.schedule.actions import Action, Kind, Schedule


def train(own: list[int], workers: int, microbatches: int) -> list[Action]:
    [stage] = own
    actions = []
    weights = [Action(Kind.WEIGHT_GRADIENT, stage, number) for number in range(microbatches)]
    for action in one_f_one_b.train(own, workers, microbatches):
        if action.kind is Kind.FORWARD:
            actions.append(action)
            continue
        actions.append(action._replace(kind=Kind.INPUT_GRADIENT))
        if action.microbatch >= stage:
            actions.append(weights[action.microbatch - stage])
    return actions + weights[max(0, microbatches - stage) :]


SCHEDULE = Schedule("zero-bubble", train)
