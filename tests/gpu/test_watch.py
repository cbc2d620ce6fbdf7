"""`watch` and `amp` on real devices and streams."""

import math
from contextlib import nullcontext
from itertools import count

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain import amp
from tests.cuda import standin
from tests.cuda.races import take_races
from tests.gpu.cards import needs_two_cards, own_card
from tests.pool import Ranks, on_pool
from tests.toys import mlp, vector_batch

pytestmark = pytest.mark.gpu


class Split(nn.Module):
    def __init__(self, between=lambda hidden: hidden):
        super().__init__()
        torch.manual_seed(0)
        self.last = f"cuda:{min(1, torch.cuda.device_count() - 1)}"
        self.first, self.second = nn.Linear(64, 64).to("cuda:0"), nn.Linear(64, 1).to(self.last)
        self.between = between

    def forward(self, x):
        return self.second(self.between(self.first(x)).to(self.last))


def train(model, watched=True, opt_level="O0", **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    amp.initialize(model, optimizer, opt_level=opt_level)
    with hvtrain.watch(model, optimizer, **options) if watched else nullcontext():
        for _ in range(8):
            optimizer.zero_grad()
            loss = model(torch.randn(16, 64, device="cuda:0")).square().mean()
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()
    return list(model.parameters())


def on_a_side_stream(waits):
    side = torch.cuda.Stream("cuda:0")

    def between(hidden):
        main = torch.cuda.current_stream("cuda:0")
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = hidden.tanh()
        hidden.record_stream(side)
        result.record_stream(main)
        if waits:
            main.wait_stream(side)
        return result

    return between


@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2"])
def test_no_bit_changes(opt_level):
    assert all(map(torch.equal, train(Split(), True, opt_level), train(Split(), False, opt_level)))


def test_a_nan_is_traced_to_its_operation():
    with pytest.raises(hvtrain.TrainingFault, match=r"nonfinite-forward.* in log"):
        train(Split(torch.log))


@pytest.mark.parametrize("check_streams", [None, True])
def test_a_missing_wait_is_named_and_a_present_one_is_not(check_streams):
    train(Split(on_a_side_stream(waits=True)), check_streams=check_streams)
    assert not take_races()
    with pytest.raises(hvtrain.TrainingFault, match=r"stream-race.*tanh writes"):
        train(Split(on_a_side_stream(waits=False)), check_streams=check_streams)
    assert take_races() or not standin.IS_IN_USE  # it has seen the race too


def test_polling_counts_as_waiting():
    side = torch.cuda.Stream("cuda:0")

    def between(hidden):
        torch.cuda.current_stream("cuda:0").synchronize()
        with torch.cuda.stream(side), torch.no_grad():
            scale = hidden.abs().mean()
            event = side.record_event()
        while not event.query():
            pass
        hidden = hidden / scale
        torch.cuda.current_stream("cuda:0").synchronize()
        with torch.cuda.stream(side), torch.no_grad():
            shift = hidden.mean()
        while not side.query():
            pass
        hidden = hidden - shift
        for tensor in (scale, shift):
            tensor.record_stream(torch.cuda.current_stream("cuda:0"))
        return hidden

    checked = train(Split(between), check_streams=True)
    assert all(map(torch.equal, checked, train(Split(between), watched=False)))


def test_a_nan_that_does_not_recur_is_traced_to_the_race_behind_it():
    racing, calls = on_a_side_stream(waits=False), count()

    def between(hidden):
        # The stand-in's races spoil no value, so this plays the one that strikes.
        return racing(hidden) * (math.nan if next(calls) == 2 else 1)

    with pytest.raises(hvtrain.TrainingFault, match=r"stream-race.*tanh writes"):
        train(Split(between), check_streams=False)
    take_races()


def test_a_model_without_a_device_is_refused():
    model = mlp().to("meta")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with (
        pytest.raises(hvtrain.InputError, match="Move the model to a CPU or CUDA"),
        hvtrain.watch(model, optimizer),
    ):
        pass


@needs_two_cards
def test_transformers_data_parallel_is_refused(tmp_path):
    from transformers import TrainingArguments

    from hvtrain.integrations.transformers import WatchCallback

    with pytest.raises(hvtrain.InputError, match="Start it with torchrun"):
        WatchCallback().on_train_begin(TrainingArguments(tmp_path), None, None)


@on_pool(Ranks("torchrun", 2), Ranks("gloo", 2))
def test_replicas_on_cards_raise_no_alarm_until_one_is_edited(job):
    [card] = own_card(job)["devices"]
    model = mlp().to(card)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if job.engine == "horovod":
        import horovod.torch as hvd

        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    else:
        model = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(hvtrain.TrainingFault) as caught, hvtrain.watch(model, optimizer):
        for step in range(1, 9):
            inputs, target = (tensor.to(card) for tensor in vector_batch(2 * step + job.rank))
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), target).backward()
            optimizer.step()
            if (step, job.rank) == (4, 1):
                next(model.parameters()).data += 1
    assert caught.value.report["kind"] == "replica-divergence"
    assert step == 5
