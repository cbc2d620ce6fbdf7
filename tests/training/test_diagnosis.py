"""Numerical and transfer faults in one process. test_campaign.py has those across ranks."""

import gc
import json
import sys
import tracemalloc

import pytest
import torch
from torch import nn

from hvtrain.devices.simulated import SimulatedDevice
from hvtrain.devices.streams import SimulatedEvent, SimulatedStream
from hvtrain.devices.worker import Link
from tests.faults import (
    assert_fault,
    break_backward,
    break_forward,
    fault_of,
    numbered_batch,
    unchecked,
)
from tests.launch import launch, on_ranks
from tests.toys import (
    WIDTH,
    LanguageModel,
    Oracle,
    Unmodified,
    assert_identical,
    make_trainer,
    mlp,
    text_batch,
    text_loss,
    vector_batch,
)


def test_a_bad_input_is_named_and_kept_and_the_model_is_not_blamed(tmp_path):
    trainer = make_trainer(mlp(), output_dir=tmp_path)
    trainer.step(*vector_batch(0))
    inputs, target = vector_batch(1)
    inputs[5, 3] = torch.nan
    report = fault_of(trainer.step, {"input": inputs}, target)
    assert_fault(report, "bad-input", step=2, ranks=[0], microbatch=2, module=None, fatal=True)
    assert "inputs['input'] holds nan" in report["message"]
    saved = (tmp_path / "faults" / "step-00000002-bad-input.json").read_text()
    assert json.loads(saved, parse_constant=pytest.fail) == report
    batch = torch.load(tmp_path / "faults" / report["evidence"]["batch"]["0"], weights_only=True)
    assert batch["tensors"]["microbatch 2: inputs['input']"][1, 3].isnan()
    assert [entry["step"] for entry in report["evidence"]["history"]["0"]] == [1, 2]


def test_a_bad_target_is_bad_input_too():
    inputs, target = vector_batch(0)
    target[0, 0] = -torch.inf
    assert fault_of(make_trainer(mlp()).step, inputs, target)["evidence"]["input"] == "target"


@pytest.mark.parametrize("trace", ["off", "stage", "module"])
@pytest.mark.parametrize("kind", [LanguageModel, Unmodified])
def test_a_nan_is_traced_past_masks_and_nested_outputs_to_its_birth(kind, trace):
    model, prefix = kind(dropout=0.1), "inner." * (kind is Unmodified)
    break_forward(model.get_submodule(f"{prefix}blocks.1.mlp.0"), microbatch=1)
    pipeline = {"devices": ["cpu"] * 3, "split": [f"{prefix}blocks.1", f"{prefix}blocks.3"]}
    trainer = make_trainer(model, text_loss, pipeline | {"microbatches": 3}, trace=trace)
    report = fault_of(trainer.step, *text_batch(0))
    assert_fault(report, "nonfinite-forward", stage=1, microbatch=1, phase="forward")
    assert report["module"] == f"{prefix}blocks.1.mlp.0"
    assert report["evidence"]["origin"]["inputs"][0]["max"] <= -1


def test_a_wholly_masked_row_is_blamed_on_the_softmax_and_not_on_the_mask():
    model = LanguageModel()
    model.embed.register_forward_hook(
        lambda _, __, out: out.extras.mask.fill_(-torch.inf) is None or None
    )
    report = fault_of(make_trainer(model, text_loss).step, *text_batch(0))
    assert_fault(report, "nonfinite-forward", module="blocks.0")
    assert "all masked" in report["advice"]


def test_a_float16_overflow_in_the_forward_pass_is_no_matter_for_the_loss_scale():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    nn.init.constant_(model[2].weight, 60000)
    inputs, target = vector_batch(0)
    report = fault_of(make_trainer(model, opt_level="O2").step, inputs * 100, target)
    assert_fault(report, "nonfinite-forward", module="2", stage=1, step=1)
    assert "loss scaling cannot cure" in report["advice"]


@pytest.mark.parametrize(("level", "step"), [("O0", 1), ("O2", 3)])
@pytest.mark.parametrize("pipeline", [{}, {"recompute": True}, {"schedule": "zero-bubble"}])
def test_a_nan_in_the_backward_pass_is_named_within_a_few_steps(pipeline, level, step):
    model = mlp()
    break_backward(model[2][0], microbatch=1)
    trainer = make_trainer(model, pipeline=pipeline, opt_level=level)
    report = fault_of(trainer.fit, [numbered_batch(0, 3)], 50)
    assert_fault(report, "nonfinite-backward", module="2.0", stage=1, microbatch=1, step=step)
    assert "SqrtBackward" in report["message"]


def test_a_nan_made_by_the_loss_function_says_so():
    trainer = make_trainer(mlp(), lambda output, _: (output - 2).log().mean())
    assert_fault(fault_of(trainer.step, *vector_batch(0)), "nonfinite-forward", module="loss_fn")


def test_a_nan_made_by_the_optimizer_never_reaches_a_checkpoint(tmp_path):
    def build():
        model = LanguageModel()  # most of its position embeddings get a zero gradient
        adam = lambda parameters: torch.optim.Adam(parameters, eps=0)  # noqa: E731
        return make_trainer(model, text_loss, optimizer=adam, output_dir=tmp_path, save_every=every)

    for every in (1, 100):  # noqa: B007
        report = fault_of(build().fit, [text_batch(0, examples=60)], 5)
        assert_fault(report, "nonfinite-update", step=1, stage=0, module="embed.positions.weight")
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_buffer_that_turns_infinite_is_named_and_one_that_always_was_is_not():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    model[0].register_buffer("mask", torch.full((2,), -torch.inf))
    trainer = make_trainer(model)
    trainer.step(*vector_batch(0))
    model[1].register_forward_hook(lambda m, *_: m.running_var.data.mul_(torch.inf) is None or None)
    report = fault_of(trainer.step, *vector_batch(0))
    assert_fault(report, "nonfinite-update", module="1.running_var", step=2, stage=1)
    assert model[1].running_var.isfinite().all()


def corrupt(kind, copy, earlier):
    if kind == "zeros":
        copy.zero_()
    elif kind == "noise":
        copy.add_(1e-3)
    elif kind == "bit":
        copy.view(torch.int32)[0, 0] ^= 1
    else:
        copy.copy_(earlier)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["zeros", "noise", "bit", "stale"])
def test_a_broken_link_is_named_and_can_be_bypassed(kind, phase):
    edge = [1, 2] if phase == "forward" else [2, 1]
    copy_from, delivered = SimulatedDevice.copy_from, []

    def broken(device, tensor, source):
        copy = copy_from(device, tensor, source)
        if [source.name, device.name] == [f"cpu:{index}" for index in edge]:
            device.current_stream().synchronize()
            delivered.append(copy.clone())
            if len(delivered) % 4 == 3:
                corrupt(kind, copy, delivered[-2])
        return copy

    pipeline = {"devices": ["cpu"] * 4, "microbatches": 4}
    with unchecked() as patch:
        patch.setattr(SimulatedDevice, "copy_from", broken)
        report = fault_of(make_trainer(mlp(), pipeline=pipeline).step, *vector_batch(0))
        assert_fault(report, "transfer-corrupt", microbatch=2, phase=phase, stage=edge[1])
        evidence = report["evidence"]
        assert evidence["edge"] == edge
        assert evidence["sent"] != evidence["received"]
        assert evidence["tensor"] == "the gradient of " * (phase == "backward") + "output"
        assert all(word in report["advice"] for word in ("IOMMU", "ACS", "through_host=[(1, 2)]"))
        bypassed = make_trainer(mlp(), pipeline=pipeline | {"through_host": [(1, 2)]})
        loss, _ = Oracle(mlp()).step(vector_batch(0))
        assert bypassed.step(*vector_batch(0)).loss == pytest.approx(loss)


def test_a_consumer_that_reads_early_is_a_race_and_the_checker_shows_the_missing_wait(monkeypatch):
    monkeypatch.setattr(Link, "receive", lambda _, in_flight: in_flight.tensors)
    report = fault_of(make_trainer(mlp()).step, *vector_batch(0))
    assert_fault(report, "stream-race", stage=1, microbatch=0)
    assert report["evidence"]["accesses"][0].startswith("copy writes it on stream 'cpu:0 copy")
    assert "'cpu:1 compute 1' must wait" in report["evidence"]["missing_wait"]
    with unchecked():
        report = fault_of(make_trainer(mlp()).step, *vector_batch(0))
    assert_fault(report, "stream-race", stage=1, microbatch=0)
    assert report["evidence"]["edge"] == [0, 1]


@pytest.mark.parametrize(("trace", "module"), [("stage", None), ("module", "1.0")])
def test_a_nan_that_does_not_recur_is_not_blamed_on_the_arithmetic(trace, module):
    model, calls = mlp(), iter([1, torch.nan] + [1] * 9)
    model[1][0].register_forward_hook(lambda _, __, output: output * next(calls))
    report = fault_of(make_trainer(model, trace=trace).step, *vector_batch(0))
    assert_fault(report, "unrepeatable-result", stage=0, microbatch=1, module=module)


def test_an_error_inside_the_replay_does_not_hide_the_fault():
    model, calls = mlp(), iter([torch.nan] * 4)
    model[1][0].register_forward_hook(lambda _, __, output: output * next(calls))
    report = fault_of(make_trainer(model).step, *vector_batch(0))
    assert_fault(report, "nonfinite-forward", stage=0, microbatch=0)
    assert "StopIteration" in report["evidence"]["replay_error"]


def test_a_dropped_batch_and_its_replay_leave_no_mark_until_the_limit(tmp_path):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), *mlp(1))
    trainer = make_trainer(model, on_fault="skip", max_skips=2, output_dir=tmp_path)
    inputs, target = vector_batch(0)
    trainer.step(inputs, target)
    momentum = [state["momentum_buffer"].clone() for state in trainer.optimizer.state.values()]
    weights, randomness = trainer.pipe.state_dict(), torch.get_rng_state()
    assert [trainer.step(inputs / 0, target).skipped for _ in range(2)] == [True, True]
    assert_identical(trainer.pipe.state_dict(), weights)
    assert torch.equal(torch.get_rng_state(), randomness)
    for state, before in zip(trainer.optimizer.state.values(), momentum, strict=True):
        assert torch.equal(state["momentum_buffer"], before)
    assert not trainer.step(inputs, target).skipped
    assert "the limit" in fault_of(trainer.step, inputs / 0, target)["message"]
    reports = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("faults/*.json"))]
    assert [(r["step"], r["fatal"]) for r in reports] == [(2, False), (3, False), (5, True)]


def test_a_late_device_error_names_the_last_work_that_finished_and_is_not_retried():
    model, calls = mlp(), []
    model[2][0].register_forward_hook(lambda *_: calls.append(None))
    record, synchronize = SimulatedStream.record_event, SimulatedEvent.synchronize

    def record_doomed(stream):
        event = record(stream)
        event.doomed = len(calls) > 2  # from stage 1's third forward pass on
        return event

    def fail_late(event):
        if event.doomed:
            raise torch.AcceleratorError("CUDA error: the launch timed out and was terminated")
        synchronize(event)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimulatedStream, "record_event", record_doomed)
        patch.setattr(SimulatedEvent, "synchronize", fail_late)
        trainer = make_trainer(model, pipeline={"schedule": "gpipe"})
        report = fault_of(trainer.step, *vector_batch(0))
    assert_fault(report, "device-error", stage=1, microbatch=2, phase="forward")
    assert report["evidence"]["finished"] == {"phase": "forward", "stage": 0, "microbatch": 3}
    assert len(calls) == 4


def healthy_run(level, trace, steps):
    model = LanguageModel(blocks=1, tied=True, dropout=0.1)
    trainer = make_trainer(model, text_loss, {"microbatches": 2}, opt_level=level, trace=trace)
    results = []
    with unchecked() as patch:
        patch.setattr("hvtrain.optim.scaler.GROWTH_INTERVAL", 5)  # so that it overflows routinely
        trainer.fit(
            [text_batch(seed, 3, 2 + seed % 5) for seed in range(50)], steps, results.append
        )
    return results, trainer.pipe.state_dict()


@pytest.mark.parametrize("steps", [100, pytest.param(2000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("level", ["O0", "bf16", "O2"])
def test_healthy_steps_raise_no_alarm_and_tracing_changes_no_bit(level, steps):
    results, weights = healthy_run(level, "off", steps)
    assert any(result.skipped for result in results) == (level == "O2")
    for trace in ("stage", "module"):
        traced_results, traced_weights = healthy_run(level, trace, steps)
        assert repr(traced_results) == repr(results)
        assert_identical(traced_weights, weights)


@pytest.mark.parametrize(
    "steps", [(500, 1000), pytest.param((1000, 10000), marks=pytest.mark.exhaustive)]
)
def test_the_tracers_memory_does_not_grow(steps):
    # In a new process: what other tests' threads allocate would be counted too.
    launch("alone", 1, *on_ranks(compare_memory_after, *steps), timeout=600)


def compare_memory_after(*steps):
    trainer = make_trainer(mlp(2), pipeline={"microbatches": 2})
    loader, sizes, tensors = [vector_batch(0)] * 100, [], []
    with unchecked():
        tracemalloc.start()
        try:
            for count in steps:
                trainer.fit(loader, int(count))
                sys._clear_type_cache()  # the attribute names that it holds vary by kilobytes
                gc.collect()
                tensors.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert tensors[0] == tensors[1], tensors
    assert sizes[1] - sizes[0] < 8192, sizes
