import itertools

import pytest

from hvtrain.pipeline.schedules import FORWARD_ONLY, SCHEDULES, Action, Kind, build_schedule
from hvtrain.pipeline.timeline import ScheduleError, issue_order, prerequisites, simulate, validate


def chunks_of(name):
    return (1, 2, 3) if name in ("interleaved", FORWARD_ONLY) else (1,)


@pytest.mark.parametrize("name", [*SCHEDULES, FORWARD_ONLY])
def test_every_size_is_complete_and_free_of_deadlock(name):
    for workers, count, chunks in itertools.product(range(1, 7), range(14), chunks_of(name)):
        stages = workers * chunks
        timeline = validate(build_schedule(name, workers, stages, count), stages, count)
        passes = {"zero-bubble": 3, FORWARD_ONLY: 1}.get(name, 2)
        assert len(timeline.spans) == passes * stages * count


@pytest.mark.parametrize(
    ("name", "stages", "makespan", "held"),
    [
        ("gpipe", 4, 3 * (8 + 3), [8, 8, 8, 8]),
        ("1f1b", 4, 3 * (8 + 3), [4, 3, 2, 1]),
        ("zero-bubble", 4, 3 * 8 + 3, [4, 4, 4, 4]),
        ("interleaved", 8, 3 * (2 * 8 + 3), None),
    ],
)
def test_the_cost_model_gives_the_published_bubbles(name, stages, makespan, held):
    timeline = simulate(build_schedule(name, 4, stages, 8))
    assert timeline.makespan == makespan
    assert timeline.bubble == pytest.approx(1 - 3 * 8 * stages / 4 / makespan)
    assert held is None or [timeline.peak_activations()[s] for s in range(4)] == held


def test_the_validator_finds_gaps_strays_and_deadlocks():
    first, second = build_schedule("1f1b", 2, 2, 2)
    with pytest.raises(ScheduleError, match="stage 1 must do B once"):
        validate([first, second[:-1]], 2, 2)
    with pytest.raises(ScheduleError, match="does not belong to worker 0"):
        validate([first + second, []], 2, 2)
    eager = [Action(kind, 0, index) for index in (0, 1) for kind in (Kind.FORWARD, Kind.BACKWARD)]
    with pytest.raises(ScheduleError, match=r"deadlock: .*B0@0 waits for B0@1"):
        validate([eager, build_schedule("gpipe", 2, 2, 2)[1]], 2, 2)


@pytest.mark.parametrize("name", ["gpipe", "1f1b", FORWARD_ONLY])
def test_whole_forward_passes_can_be_issued_at_once(name):
    for stages, count in itertools.product(range(1, 6), range(8)):
        order = issue_order(name, stages, stages, count, whole_forwards=True)
        for stage, actions in enumerate(build_schedule(name, stages, stages, count)):
            assert [action for action in order if action.stage == stage] == actions
        for index, action in enumerate(order):
            assert set(prerequisites(action, stages)) <= set(order[:index])
            if action.kind is Kind.FORWARD and action.stage:
                assert order[index - 1] == action._replace(stage=action.stage - 1)
