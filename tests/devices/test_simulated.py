import pytest
import torch

from hvtrain import InputError
from hvtrain.devices import choose
from hvtrain.devices.checker import checking
from hvtrain.devices.simulated import SimulatedDevice
from hvtrain.devices.streams import SimulatedEvent, StreamRaceError


@pytest.fixture
def device():
    return SimulatedDevice(0)


def start_copy(device, tensor):
    stream = device.new_stream(for_copies=True)
    stream.wait_event(device.current_stream().record_event())
    with device.use(stream):
        return device.copy_from(tensor, device), stream


def test_a_copy_read_early_is_poison_and_right_after_the_wait(device):
    source = torch.ones(3)
    copy, stream = start_copy(device, source)
    assert copy.isnan().all()
    device.current_stream().wait_event(stream.record_event())
    assert copy.tolist() == [1, 1, 1]


def test_a_source_overwritten_early_gives_the_wrong_value(device):
    source = torch.ones(3)
    copy, stream = start_copy(device, source)
    source.fill_(7)
    stream.synchronize()
    assert copy.tolist() == [7, 7, 7]


@pytest.mark.parametrize("recorded", [False, True])
def test_a_source_freed_early_survives_only_with_record_stream(device, recorded):
    source = torch.ones(3)
    copy, stream = start_copy(device, source)
    if recorded:
        device.record_stream(source, stream)
    del source
    stream.synchronize()
    assert copy.isfinite().all() == recorded


def test_the_checker_names_both_accesses_and_the_missing_wait(device):
    side = device.new_stream()
    with checking():
        tensor = device.place(torch.ones(3)).mul_(2)
        with device.use(side), pytest.raises(StreamRaceError) as caught:
            tensor.sum()
        assert "mul_ writes it on stream 'cpu:0 default', then sum reads" in str(caught.value)
        assert "'cpu:0 compute 1' must wait for an event of 'cpu:0 default'" in str(caught.value)
        side.wait_event(device.current_stream().record_event())
        with device.use(side):
            tensor.sum()
        with pytest.raises(StreamRaceError, match=r"sum reads .* then zero_ writes"):
            tensor.zero_()


def test_the_checker_sees_memory_reused_while_another_stream_reads_it(device):
    with checking():
        kept = device.place(torch.ones(3))
        start_copy(device, kept * 2)
        with pytest.raises(StreamRaceError, match="record_stream"):
            kept * 3


def test_waiting_on_the_host_orders_everything_before_it(device):
    side = device.new_stream()
    with checking() as checker:
        tensor = device.place(torch.ones(3)).mul_(2)
        assert tensor.sum().item() == 6
        with device.use(side):
            tensor.zero_()
    assert checker.host_reads == ["cpu:0"]


def test_an_operation_may_not_mix_devices(device):
    here, there = device.place(torch.ones(3)), SimulatedDevice(1).place(torch.ones(3))
    with checking():
        torch._foreach_mul_([here, there], 2)
        with pytest.raises(StreamRaceError, match="cpu:0 and cpu:1"):
            here + there


def test_an_event_must_be_recorded_before_it_is_waited_for(device):
    with pytest.raises(StreamRaceError, match="never recorded"):
        device.current_stream().wait_event(SimulatedEvent())


def test_a_copy_between_devices_holds_up_both_current_streams(device):
    other = SimulatedDevice(1)
    other.current_stream().spend(5)
    device.current_stream().spend(1)
    other.copy_from(torch.ones(1), device)
    assert device.current_stream().time == other.current_stream().time


@pytest.mark.parametrize(
    ("gpus", "count", "rank", "ranks", "expected"),
    [
        (8, None, 1, 2, [4, 5, 6, 7]),
        (8, 2, 1, 2, [4, 5]),
        (2, 4, 0, 1, [0, 0, 1, 1]),
        (2, None, 3, 4, [1]),
    ],
)
def test_each_rank_gets_its_share_of_the_gpus(monkeypatch, gpus, count, rank, ranks, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert choose.default_devices(count, rank, ranks) == [f"cuda:{index}" for index in expected]


@pytest.mark.parametrize("names", ["cpu", [], ["gpu0"], ["cpu", "cuda:0"], ["cuda:99"]])
def test_bad_device_lists_are_refused(names):
    with pytest.raises(InputError, match="devices"):
        choose.make_workers(names)
