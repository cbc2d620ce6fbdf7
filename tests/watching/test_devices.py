"""A model placed by hand on simulated devices, with the user's own copies and streams."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvtrain
from hvtrain.devices.checker import RaceChecker
from tests.by_hand import simulate
from tests.toys import assert_identical, mlp, sgd
from tests.watching.loops import Apply, assert_report, fault_in, root_of_zero, train


class Split(nn.Module):
    def __init__(self, cross=lambda hidden: hidden.to("cpu:1")):
        super().__init__()
        self.first, self.second, self.cross = mlp(2).to("cpu:0"), mlp(2, seed=1).to("cpu:1"), cross

    def forward(self, x):
        return self.second(self.cross(self.first(x.to("cpu:0"))))


@pytest.fixture
def devices():
    with simulate(2) as devices:
        yield devices


def test_a_healthy_split_model_trains_as_on_one_device_with_one_read_each(devices, monkeypatch):
    plain, model = nn.Sequential(mlp(2), mlp(2, seed=1)), Split()
    train(plain, sgd(plain.parameters()), steps=5, count=3)
    optimizer = sgd(model.parameters())
    with hvtrain.watch(model, optimizer), monkeypatch.context() as patch:
        for conversion in ("item", "tolist", "__bool__", "__int__", "__float__"):
            patch.setattr(torch.Tensor, conversion, None)
        train(model, optimizer, steps=5, count=3)
        assert sorted(RaceChecker.active.host_reads) == ["cpu:0"] * 5 + ["cpu:1"] * 5
    assert_identical(dict(enumerate(model.parameters())), dict(enumerate(plain.parameters())))


def test_the_stage_of_a_faulty_module_is_named(devices):
    model = Split()
    model.second[0].append(Apply(root_of_zero))
    assert_report(fault_in(model), "nonfinite-backward", stage=1, module="second.0.2")


def flip_one_bit(tensor, _):
    tensor.view(torch.int32)[1, 1] ^= 1


DAMAGE = {
    "zeros": lambda tensor, _: tensor.zero_(),
    "noise": lambda tensor, _: tensor.normal_(),
    "one bit": flip_one_bit,
    "stale": lambda tensor, previous: tensor.copy_(previous),
}


def break_link(device, damage, times=10**6):
    """What reaches `device` from the other one is damaged, from the second copy on."""
    upload, seen = device.upload, []

    def faulty(tensor):
        copy = upload(tensor)
        if tensor.grad_fn is not None or torch._C._current_autograd_node() is not None:
            seen.append(copy.clone())
            if 1 < len(seen) <= 1 + times:
                damage(copy, seen[-2])
        return copy

    device.upload = faulty


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("target", "phase"), [(1, "forward"), (0, "backward")])
def test_a_broken_link_is_named(devices, damage, target, phase):
    model = Split()
    break_link(devices[target], DAMAGE[damage])
    report = fault_in(model, count=3)
    assert_report(report, "transfer-corrupt", step=1, microbatch=1, phase=phase, stage=target)
    evidence = report["evidence"]
    assert evidence["edge"] == [1 - target, target]
    assert evidence["sent"] != evidence["received"]
    assert f"{__file__}:" in evidence["tensor"]
    assert "IOMMU" in report["advice"]


def test_a_copy_that_is_intact_when_serialised_is_a_race(devices):
    model = Split()
    break_link(devices[1], DAMAGE["stale"], times=1)
    assert_report(fault_in(model), "stream-race", step=2, phase="forward")


def test_a_late_device_error_names_the_last_pass_that_finished(devices):
    model, launches = Split(), []
    model.second.register_forward_hook(lambda *_: launches.append(None))
    stream = devices[1].current_stream()
    record_event = stream.record_event

    def time_out():
        raise torch.AcceleratorError("CUDA error: the launch timed out and was terminated")

    def record_on_a_failing_device():
        event = record_event()
        if len(launches) >= 5:
            event.synchronize = time_out
        return event

    stream.record_event = record_on_a_failing_device
    report = fault_in(model, count=3)
    assert_report(report, "device-error", step=2, stage=1, microbatch=1, phase="forward")
    assert report["evidence"]["finished"] == {"phase": "forward", "stage": 0, "microbatch": 1}


def side_stream_crossing(devices, omit):
    """The right way to copy on a stream of one's own, less the precaution named `omit`."""
    source, target = devices
    main, side = source.current_stream(), source.new_stream()

    def cross(hidden):
        with torch.no_grad():
            doubled = hidden * 2
            if omit != "wait":
                side.wait_event(main.record_event())
            with source.use(side):
                copy = doubled.to("cpu:1")
            if omit == "wait before overwriting":
                doubled.zero_()
            if omit != "record_stream":
                source.record_stream(doubled, side)
            del doubled
            on_host = (hidden * 3).to("cpu", non_blocking=True)
            if omit != "synchronize":
                main.synchronize()
            assert on_host.sum().isfinite()
        return hidden.to(target.name) + copy

    return cross


@pytest.mark.parametrize(
    ("omit", "accesses", "remedy"),
    [
        (None, None, None),
        ("wait", ["mul writes", "copy_ reads"], "must wait for an event of 'cpu:0 default'"),
        ("wait before overwriting", ["copy_ reads", "zero_ writes"], "must wait"),
        ("record_stream", ["copy_ reads", "after it was freed"], "record_stream"),
        ("synchronize", ["to the host writes", "sum reads"], "'host' must wait"),
    ],
)
def test_a_race_on_the_users_streams_gives_both_accesses(devices, tmp_path, omit, accesses, remedy):
    model = Split(side_stream_crossing(devices, omit))
    optimizer = sgd(model.parameters())
    expected = pytest.raises(hvtrain.TrainingFault) if omit else nullcontext()
    with expected as caught, hvtrain.watch(model, optimizer, tmp_path):
        train(model, optimizer, loss_fn=functional.mse_loss)
    assert len(list(tmp_path.glob("faults/*.json"))) == bool(omit)
    if omit:
        evidence = caught.value.report["evidence"]
        assert_report(caught.value.report, "stream-race", step=1, phase="forward", microbatch=0)
        assert all(map(str.__contains__, evidence["accesses"], accesses)), evidence["accesses"]
        assert remedy in evidence["missing_wait"]
