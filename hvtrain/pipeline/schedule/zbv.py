"""The V-shaped zero-bubble schedule (ZB-V; Qi et al., 2024).

A micro-batch goes down through the workers and comes back up, so each has one stage on the way
down and one on the way up. With equal stages, only the start of a step leaves a worker idle.
"""

from collections import Counter

from hvtrain.pipeline.schedule.actions import Action, Kind, Schedule


def worker_of(stage: int, workers: int) -> int:
    """The V begins and ends on the last worker, where users expect the last stage."""
    if stage < workers:
        return workers - 1 - stage
    return stage - workers


def train(own: list[int], workers: int, microbatches: int) -> list[Action]:
    down, up = own
    below = workers - down  # the workers from this one to the turn of the V
    # Planned for a full pipeline, then trimmed: leaving actions out cannot add a deadlock.
    planned = max(microbatches, 2 * workers - 1)
    f_down = (Kind.FORWARD, down)
    i_down = (Kind.INPUT_GRADIENT, down)
    w_down = (Kind.WEIGHT_GRADIENT, down)
    f_up = (Kind.FORWARD, up)
    i_up = (Kind.INPUT_GRADIENT, up)
    w_up = (Kind.WEIGHT_GRADIENT, up)

    # The pipeline fills.
    order = [f_down] * (2 * below - 1)
    order += [f_up, f_down] * down
    order += [f_up, i_up, w_up] * below
    # It is full.
    order += [f_down, i_down, w_down, f_up, i_up, w_up] * (planned - workers)
    # It drains, and the weight gradients that were put off come last.
    order += [i_down, i_up] * down
    order += [i_down, w_down] * below
    order += [w_up] * down
    order += [w_down] * down

    done: Counter[tuple[Kind, int]] = Counter()
    actions = []
    for kind, stage in order:
        actions.append(Action(kind, stage, done[kind, stage]))
        done[kind, stage] += 1
    return [action for action in actions if action.microbatch < microbatches]


SCHEDULE = Schedule("zbv", train, stages_per_worker=2, worker_of=worker_of)
