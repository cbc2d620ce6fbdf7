import json
from itertools import pairwise

import pytest
import torch

from hvtrain.cli.plan.dry_run import largest_microbatches
from hvtrain.cli.plan.forecast import make_forecast
from hvtrain.cli.plan.picture import draw
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.pipeline.schedule.timeline import simulate
from hvtrain.uniter.commands.runner import build_pipeline
from tests.cli.in_process import hvtrain_command
from tests.launch import ROOT
from tests.uniter.small_data import ARCHITECTURE, VARIANTS, dump, options_of, task_of, write_all


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("plan") / "données [bold]"
    write_all(root)
    return root


def plan(data, *flags):
    return hvtrain_command("plan", "--config", data / "vqa.json", *flags)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_split_is_the_one_that_training_takes(data, schedule):
    flags = {"pipeline_stages": 2, "pipeline_schedule": schedule}
    task = task_of(data, "vqa", **flags)
    pipe = build_pipeline(task.build_model(), task.options)
    stages = make_forecast(task.options).stages
    assert [stage.first_module for stage in stages[1:]] == pipe.split
    assert sum(stage.parameters for stage in stages) == sum(p.numel() for p in pipe.parameters())


@pytest.mark.parametrize("level", ["O0", "bf16", "O2"])
def test_activations_are_the_bytes_that_a_real_forward_pass_saves(data, level):
    task = task_of(data, "vqa", opt_level=level, gradient_accumulation_steps=1)
    [(_, inputs)] = largest_microbatches(task)
    model, saved = task.build_model(), set()
    if level == "O2":
        model.half()
        inputs |= {name: inputs[name].half() for name in ("img_feat", "img_pos_feat")}
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.add(tensor.untyped_storage()), lambda _: None
    )
    with hooks, torch.autocast("cpu", torch.bfloat16, enabled=level == "bf16"):
        model(**inputs)
    real = sum(s.nbytes() for s in saved - {p.untyped_storage() for p in model.parameters()})
    [stage] = make_forecast(task.options).stages
    assert stage.activation_bytes == pytest.approx(real, rel=0.02)
    assert stage.state_bytes == stage.parameters * (20 if level == "O2" else 16)


def test_memory_and_bubble_follow_the_schedule(data):
    def forecast(**flags):
        layout = {"pipeline_split": ["uniter.encoder.layer.1"], "pipeline_microbatches": 8}
        return make_forecast(options_of(data, "vqa", **layout, **flags))

    gpipe, plain = forecast(pipeline_schedule="gpipe"), forecast()
    kept = [[stage.activation_bytes for stage in own.stages] for own in (gpipe, plain)]
    assert kept[0] == [4 * kept[1][0], 8 * kept[1][1]]
    assert forecast(pipeline_recompute=True).stages[0].activation_bytes < 0.6 * kept[1][0]
    # Under GPipe, the micro-batches after the first each add the slowest stage's time.
    slowest = max(stage.share_of_work for stage in gpipe.stages)
    assert gpipe.timeline.bubble == pytest.approx(1 - 8 / (2 * (1 + 7 * slowest)))


def test_a_better_split_is_offered_and_keeps_its_promise(data):
    lopsided = make_forecast(options_of(data, "vqa", pipeline_split=["uniter.encoder.layer.0"]))
    taken = make_forecast(options_of(data, "vqa", pipeline_split=lopsided.better.split))
    assert taken.timeline.bubble == lopsided.better.bubble < lopsided.timeline.bubble
    assert taken.better is None


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(name, marks=[] if name in ("itm-hard", "pretrain") else pytest.mark.exhaustive)
        for name in VARIANTS
    ],
)
def test_every_task_is_planned_from_its_data(data, variant):
    forecast = make_forecast(options_of(data, variant, pipeline_stages=2))
    assert forecast.without_data is None
    assert all(stage.activation_bytes > 0 for stage in forecast.stages)


def test_a_model_of_terabytes_needs_no_memory(data, tmp_path):
    huge = ARCHITECTURE | {"hidden_size": 2**16, "intermediate_size": 2**16, "num_hidden_layers": 4}
    ran = plan(data, "--model_config", dump(tmp_path / "huge.json", huge), "--pipeline_stages", 2)
    assert ran.code == 0
    counts = [int(row.split()[3].replace(",", "")) for row in ran.out.splitlines()[3:5]]
    assert sum(counts) > 4 * 6 * 2**32
    assert "?" not in ran.out


def test_without_databases_it_says_what_is_left_out(data):
    ran = plan(data, "--train_txt_dbs", "absent.db", "--pipeline_stages", 2)
    assert ran.code == 0
    assert "Activations are left out" in ran.out
    assert "absent.db" in ran.out
    assert "Expected bubble" in ran.out


def test_the_picture_shows_each_action_in_its_place():
    *rows, _ = draw(simulate(SCHEDULES["1f1b"].build(2, 2, 3)))
    assert [row.split()[-1][::4] for row in rows] == ["01..aa2bb.cc", ".0aa1bb2cc.."]


def test_a_long_picture_keeps_its_start_and_end():
    lines = list(draw(simulate(SCHEDULES["1f1b"].build(2, 2, 500))))
    assert len(lines) == 6
    assert lines[0].split()[-1].startswith("01..aa")
    assert lines[3].endswith("ii.jj")


def test_the_timeline_is_a_trace_with_every_action(data, tmp_path):
    path = tmp_path / "plan.json"
    for _ in range(2):  # it may replace its own file
        ran = plan(data, "--pipeline_stages", 2, "--pipeline_microbatches", 4, "--timeline", path)
        assert ran.code == 0
    events = json.loads(path.read_text())["traceEvents"]
    assert "cost model" in events[0]["args"]["name"]
    for thread in (1, 2):
        own = [event for event in events if event["ph"] == "X" and event["tid"] == thread]
        assert {e["name"] for e in own} == {
            f"{p}ward {n}" for p in ("for", "back") for n in range(4)
        }
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(own))


def test_the_timeline_never_replaces_another_file(data):
    before = (data / "vqa.json").read_bytes()
    ran = plan(data, "--timeline", data / "vqa.json")
    assert (ran.code, (data / "vqa.json").read_bytes()) == (2, before)
    assert "--timeline" in ran.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pipeline_stages", 9], "too few for 9 stages"),
        (["--pipeline_split", "uniter.encoder.layr.1"], "'uniter.encoder.layer.1'"),
        (["--pipeline_microbatches", 10**9], "limit of 250,000"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(data, flags, message):
    ran = plan(data, *flags)
    assert ran.code == 2
    assert message in ran.err


@pytest.mark.exhaustive
def test_the_base_model_has_its_published_size():
    ran = hvtrain_command("plan", "--config", ROOT / "examples/configs/itm-base.json")
    heads = 3 * (768 + 1)
    assert f"{109_898_752 + heads:,}" in ran.out


def test_a_number_of_gpus_is_refused_rather_than_ignored(data):
    ran = plan(data, "--gpus", 4)
    assert ran.code == 2
    assert "For UNITER, give --pipeline_stages" in ran.err
