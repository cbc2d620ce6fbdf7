"""The CUDA race checker's logic, on CPU tensors, with the callbacks that CUDA would fire."""

from contextlib import nullcontext

import pytest
import torch
from torch.cuda import _gpu_trace as trace

from hvtrain.devices.cuda_checker import CudaRaceChecker
from hvtrain.devices.memory import UnorderedAccessError
from hvtrain.watching import streams

MAIN, SIDE, EVENT = 0, 0x10, 0x99


class Pretending(CudaRaceChecker):
    """Takes float32 tensors to be on a GPU, and others on the host."""

    current = MAIN

    def handle_of(self, tensor):
        return self.current if tensor.dtype == torch.float32 else None


@pytest.fixture
def gpu():
    checker = Pretending()
    with checker.running():
        yield checker
    assert not trace.EventRecordCallbacks.callback_list


def wait(stream, other):
    trace.EventRecordCallbacks.fire_callbacks(EVENT, other)
    trace.EventWaitCallbacks.fire_callbacks(EVENT, stream)


def raises_unless(safe, text):
    return nullcontext() if safe else pytest.raises(UnorderedAccessError, match=text)


@pytest.mark.parametrize("safe", [False, True])
def test_a_consumer_must_wait_for_its_producer(gpu, safe):
    made = torch.ones(3) * 2
    if safe:
        wait(SIDE, MAIN)
    gpu.current = SIDE
    with raises_unless(
        safe, "mul writes it on stream 'default', then sum reads it on stream '0x10'"
    ):
        made.sum()


@pytest.mark.parametrize("safe", [False, True])
def test_memory_that_another_stream_reads_must_not_be_reused(gpu, safe):
    made = torch.ones(3)
    wait(SIDE, MAIN)
    gpu.current = SIDE
    made.sum()
    gpu.current = MAIN
    if safe:
        wait(MAIN, SIDE)
    del made
    with raises_unless(safe, "record_stream"):
        torch.ones(3)


@pytest.mark.parametrize("safe", [False, True])
def test_the_host_must_wait_for_a_copy_to_it(gpu, safe):
    on_host = torch.ones(3).double()
    if safe:
        trace.StreamSynchronizationCallbacks.fire_callbacks(MAIN)
    with raises_unless(safe, "'host' must wait"):
        on_host.sum()


def test_checking_starts_when_the_loop_switches_streams_and_ends_by_itself(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: None)
    checks, checked = streams.StreamChecks(always=None), []
    with checks.attached():
        for step in range(7):
            checked.append(bool(trace.EventWaitCallbacks.callback_list))
            if step >= 1:
                torch.cuda.set_stream(SIDE)
            checks.between_steps()
    assert checked == [False, False, True, True, True, False, False]
