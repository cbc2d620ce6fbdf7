"""The V-shaped zero-bubble schedule (ZB-V; Qi et al., 2024).

A micro-batch goes down through the workers and comes back up, so each has one stage on the way
down and one on the way up. With equal stages, only the start of a step leaves a worker idle.
"""

from collections import Counter

from hvtrain.pipeline.schedule.actions import Action, Kind, Schedule


def worker_of(stage: int, workers: int) -> int:
    """The V begins and ends on the last worker, where users expect the last stage."""
    return workers - 1 - stage if stage < workers else stage - workers


def train(own: list[int], workers: int, microbatches: int) -> list[Action]:
    down = own[0]
    # Planned for a full pipeline, then trimmed: leaving actions out cannot add a deadlock.
    planned, below = max(microbatches, 2 * workers - 1), workers - down
    f_down, i_down, w_down, f_up, i_up, w_up = (
        (Kind(letter), stage) for stage in own for letter in "FIW"
    )
    order = [f_down] * (2 * below - 1) + [f_up, f_down] * down + [f_up, i_up, w_up] * below
    order += [f_down, i_down, w_down, f_up, i_up, w_up] * (planned - workers)
    order += [i_down, i_up] * down + [i_down, w_down] * below + [w_up] * down + [w_down] * down
    done: Counter[tuple[Kind, int]] = Counter()
    actions = []
    for work in order:
        actions.append(Action(*work, done[work]))
        done[work] += 1
    return [action for action in actions if action.microbatch < microbatches]


SCHEDULE = Schedule("zbv", train, stages_per_worker=2, worker_of=worker_of)
