"""The choice of a transport between ranks. tests/gpu/test_nccl.py has those that need cards."""

import pytest

import hvtrain
from tests.pool import Ranks, on_pool
from tests.toys import LanguageModel, assert_trains_like_one_device, mlp, text_loss_sum


@pytest.mark.parametrize("transport", ["host", "mpi"])
@on_pool(Ranks("mpi", 3, stages=3))
def test_a_chosen_transport_trains_like_one_device(job, transport, monkeypatch):
    monkeypatch.setenv("HVTRAIN_TRANSPORT", transport)
    assert_trains_like_one_device(LanguageModel(), text_loss_sum, {"schedule": "zbv"}, steps=2)


@pytest.mark.parametrize("transport", ["nccl", "tcp", "mpi"])
@on_pool(Ranks("torchrun", 2, stages=2))
def test_a_transport_that_is_not_there_is_refused(job, transport, monkeypatch):
    monkeypatch.setenv("HVTRAIN_TRANSPORT", transport)
    with pytest.raises(hvtrain.InputError, match="HVTRAIN_TRANSPORT"):
        hvtrain.Pipeline(mlp(), devices=["cpu"])
