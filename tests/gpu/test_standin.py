"""The stand-in itself: the other tests are only as strict as it is."""

import pytest
import torch

from tests.cuda import standin
from tests.cuda.races import take_races
from tests.gpu.cards import needs_the_stand_in

pytestmark = [pytest.mark.gpu, needs_the_stand_in]


@pytest.mark.parametrize("waits", [True, False])
def test_reading_another_streams_result_needs_a_wait(waits):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = torch.ones(4, device="cuda")
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert result.sum().item() == 4
    torch.cuda.synchronize()
    assert bool(take_races()) != waits


@pytest.mark.parametrize("records", [True, False])
def test_freeing_what_another_stream_reads_needs_record_stream(records):
    side = torch.cuda.Stream()
    tensor = torch.ones(12345, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.sum()
    if records:
        tensor.record_stream(side)
    del tensor
    torch.zeros(12345, device="cuda")
    torch.cuda.synchronize()
    assert bool(take_races()) != records


def test_pytorchs_own_checks_of_devices_run():
    # Kept alive: with PyTorch's trace hooks on, freeing a tensor wipes a pending exception.
    first, second = torch.ones(2, device="cuda:0"), torch.ones(2, device="cuda:1")
    with pytest.raises(RuntimeError, match="same device"):
        first + second


def test_a_card_draws_from_its_own_generator_alone():
    host = torch.get_rng_state()
    torch.cuda.manual_seed(5)
    first = torch.rand(4, device="cuda")
    second = torch.rand(4, device="cuda")
    torch.cuda.manual_seed(5)
    assert torch.rand(4, device="cuda").equal(first)
    assert not second.equal(first)
    assert torch.get_rng_state().equal(host)


def test_a_size_that_depends_on_values_is_right_and_counts_as_a_read():
    values = torch.arange(6, device="cuda")
    with standin.counting_reads() as reads:
        chosen = values[values > 3]
    assert chosen.tolist() == [4, 5]
    assert reads == {__file__: 1}
