import itertools

import pytest

from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.pipeline.schedule.actions import Action, Kind
from hvtrain.pipeline.schedule.lowering import PASSES, Op, lower, with_whole_forwards
from hvtrain.pipeline.schedule.timeline import ScheduleError, prerequisites, simulate, validate

EXPECTS = (Op.EXPECT_ACTIVATIONS, Op.EXPECT_GRADIENTS)


def every_size(name, training):
    schedule = SCHEDULES[name]
    multiples = (1, 2, 3) if schedule.takes_any_multiple else (schedule.stages_per_worker,)
    for workers, count, each in itertools.product(range(1, 7), range(14), multiples):
        stages = workers * each
        actions = schedule.build(workers, stages, count, training=training)
        yield workers, stages, count, validate(actions, stages, count)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", SCHEDULES)
def test_every_size_is_complete_and_free_of_deadlock(name, training):
    for workers, stages, count, timeline in every_size(name, training):
        passes = (3 if name in ("zero-bubble", "zbv") else 2) if training else 1
        assert len(timeline.spans) == passes * stages * count
        assert SCHEDULES[name].worker_of(stages - 1, workers) == workers - 1


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_send_is_met_at_once_by_its_receive_and_sums_follow_the_last_gradient(name):
    for _, stages, count, timeline in every_size(name, training=True):
        program = lower(timeline.spans, stages, {0}, reduces=True)
        places = {instruction: index for index, instruction in enumerate(program)}
        assert len(places) == len(program)
        sends = [step for step in program if step.op is Op.SEND]
        assert len(sends) == 2 * (stages - 1) * count
        for send in sends:
            expect = program[places[send] + 1]
            stage = send.stage + (1 if send.phase == "forward" else -1)
            assert (expect.op in EXPECTS, *expect[1:]) == (True, send.phase, stage, send.microbatch)
            receive = expect._replace(op=Op(expect.op.replace("expect", "receive")))
            assert places[receive] > places[expect]
        for stage in range(stages if count else 0):
            own = [s.op for s in program if s.stage == stage and s.op not in (Op.SEND, *EXPECTS)]
            assert (own[-3], own[-2] in PASSES, own[-1]) == (Op.ARM_REDUCTION, True, Op.REDUCE)
            assert (own.count(Op.REDUCE), own.count(Op.RECOMPUTE)) == (1, count * (stage == 0))


@pytest.mark.parametrize(
    ("name", "stages", "makespan", "held"),
    [
        ("gpipe", 4, 3 * (8 + 3), [8, 8, 8, 8]),
        ("1f1b", 4, 3 * (8 + 3), [4, 3, 2, 1]),
        ("zero-bubble", 4, 3 * 8 + 3, [4, 4, 4, 4]),
        ("interleaved", 8, 3 * (2 * 8 + 3), None),
        ("zbv", 8, 3 * 2 * 8 + 3, None),
    ],
)
def test_the_cost_model_gives_the_published_bubbles(name, stages, makespan, held):
    timeline = simulate(SCHEDULES[name].build(4, stages, 8))
    assert timeline.makespan == makespan
    assert timeline.bubble == pytest.approx(1 - 3 * 8 * stages / 4 / makespan)
    assert held is None or [timeline.peak_activations()[s] for s in range(4)] == held


def test_a_worker_of_the_v_holds_no_more_than_the_first_stage_of_1f1b():
    change = {Kind.FORWARD: 1, Kind.INPUT_GRADIENT: 0, Kind.WEIGHT_GRADIENT: -1}
    for actions in SCHEDULES["zbv"].build(4, 8, 20):
        assert max(itertools.accumulate(change[action.kind] for action in actions)) <= 8


def test_the_validator_finds_gaps_strays_and_deadlocks():
    first, second = SCHEDULES["1f1b"].build(2, 2, 2)
    with pytest.raises(ScheduleError, match="stage 1 must do B once"):
        validate([first, second[:-1]], 2, 2)
    with pytest.raises(ScheduleError, match="does not belong to worker 1"):
        validate([first + second[:1], second[1:]], 2, 2)
    eager = [Action(kind, 0, index) for index in (0, 1) for kind in (Kind.FORWARD, Kind.BACKWARD)]
    with pytest.raises(ScheduleError, match=r"deadlock: .*B0@0 waits for B0@1"):
        validate([eager, SCHEDULES["gpipe"].build(2, 2, 2)[1]], 2, 2)


@pytest.mark.parametrize(("name", "training"), [("gpipe", True), ("1f1b", True), ("1f1b", False)])
def test_whole_forward_passes_can_be_issued_at_once(name, training):
    for stages, count in itertools.product(range(1, 6), range(8)):
        schedule = SCHEDULES[name].build(stages, stages, count, training=training)
        order = [span.action for span in with_whole_forwards(simulate(schedule))]
        for stage, actions in enumerate(schedule):
            assert [action for action in order if action.stage == stage] == actions
        for index, action in enumerate(order):
            assert set(prerequisites(action, stages)) <= set(order[:index])
            if action.kind is Kind.FORWARD and action.stage:
                assert order[index - 1] == action._replace(stage=action.stage - 1)
