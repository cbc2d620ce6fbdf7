"""A forward that calls a model twice, or two models, is balanced, and trains as in one process."""

import copy

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.pipeline.channels.base import Channel
from tests.pool import Ranks, on_pool

zoo = pytest.importorskip("tests.zoo")
peft = pytest.importorskip("peft")

TWO = Ranks("torchrun", 2, stages=2)


def scores(model, ids):
    logits = model(input_ids=ids).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))


def preference_loss(margin):
    return -nn.functional.logsigmoid(0.1 * margin).mean()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = zoo.llama(tie_word_embeddings=True)

    def forward(self, chosen, rejected):
        return preference_loss(scores(self.policy, chosen) - scores(self.policy, rejected))


class WithReference(nn.Module):
    """Four calls, of which the first two are of the model that is defined last."""

    def __init__(self):
        super().__init__()
        self.policy = zoo.llama()
        self.reference = zoo.gpt2().requires_grad_(False)

    def forward(self, chosen, rejected):
        with torch.no_grad():
            before = scores(self.reference, chosen) - scores(self.reference, rejected)
        return preference_loss(scores(self.policy, chosen) - scores(self.policy, rejected) - before)


class WithAdapters(nn.Module):
    def __init__(self):
        super().__init__()
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        self.policy = peft.get_peft_model(zoo.llama(), config)

    def forward(self, chosen, rejected):
        with torch.no_grad(), self.policy.disable_adapter():
            before = scores(self.policy, chosen)
        return preference_loss(scores(self.policy, chosen) - before)


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = zoo.gemma3().requires_grad_(False)
        self.student = zoo.llama()

    def forward(self, chosen, rejected):
        with torch.no_grad():
            taught = self.teacher(input_ids=chosen).logits
        learnt = self.student(input_ids=chosen).logits
        return -(taught.softmax(-1) * learnt.log_softmax(-1)).sum(-1).mean()


class Imitating(Distilling):
    """The student's first stage needs what the teacher's last has made."""

    def forward(self, chosen, rejected):
        with torch.no_grad():
            taught = self.teacher(input_ids=chosen, output_hidden_states=True).hidden_states[-1]
        return self.student(inputs_embeds=taught, labels=rejected).loss


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(6)]
        self.encoder = nn.Sequential(nn.Embedding(zoo.WORDS, 2), nn.Linear(2, 16), *layers)

    def forward(self, chosen, rejected):
        return (self.encoder(chosen) - self.encoder(rejected)).square().mean()


LAPS = {Twice: 2, WithReference: 4, WithAdapters: 2, Distilling: 2, Imitating: 2, Siamese: 2}
KINDS = {kind.__name__: kind for kind in LAPS}


def pairs(seed):
    chosen, rejected = (zoo.tokens(2 * seed + n, 4, 7)["input_ids"] for n in range(2))
    return {"chosen": chosen, "rejected": rejected}


def assert_trains_as_in_one_process(job, plain, pipe):
    trainer = hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), 0.1))
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for step in range(3):
        batches = [pairs(10 * step + replica) for replica in range(job.replicas)]
        loss = trainer.step(batches[job.replica]).loss
        optimizer.zero_grad()
        expected = sum(plain(**batch) for batch in batches) / job.replicas
        expected.backward()
        optimizer.step()
        assert loss == pytest.approx(expected.item(), rel=1e-4)
    found = pipe.state_dict()
    for name, weight in plain.state_dict().items():
        torch.testing.assert_close(found[name], weight, rtol=1e-4, atol=2e-6, msg=name)


def largest_share(pipe):
    held = set(pipe.parameters())
    shares = []
    for model in pipe.model.children():
        sizes = {weight: weight.numel() for weight in model.parameters()}
        shares.append(sum(sizes[weight] for weight in held & sizes.keys()) / sum(sizes.values()))
    return max(shares)


@on_pool(TWO)
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("sample", [True, False], ids=["sample", "first batch"])
def test_each_model_is_divided_over_both_ranks(job, name, sample):
    plain = KINDS[name]()
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), sample=pairs(0) if sample else None)
    assert_trains_as_in_one_process(job, plain, pipe)
    assert (pipe.schedule, pipe.num_stages) == ("interleaved", 2 * LAPS[KINDS[name]])
    assert largest_share(pipe) <= 0.65
    adapters = [name for name, _ in pipe.named_parameters() if "lora_" in name]
    assert len(adapters) <= sum("lora_" in name for name, _ in plain.named_parameters()) * 0.75


@on_pool(Ranks("torchrun", 4, stages=2), Ranks("mpi", 3, stages=3))
@pytest.mark.parametrize(("name", "recompute"), [("Twice", False), ("Distilling", True)])
def test_with_replicas_more_ranks_and_recomputation(job, name, recompute):
    plain = KINDS[name]()
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), recompute=recompute)
    assert_trains_as_in_one_process(job, plain, pipe)
    assert pipe.num_stages == 2 * job.stages


@pytest.mark.parametrize("name", ["Twice", "WithAdapters"])
def test_within_one_rank_under_the_interleaved_schedule(name):
    plain = KINDS[name]()
    options = {"schedule": "interleaved", "sample": pairs(0)}
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), ["cpu", "cpu"], **options)
    assert_trains_as_in_one_process(hvtrain.init(), plain, pipe)
    assert pipe.split[1] == "policy"


def test_a_switch_that_forward_turns_back_is_left_so():
    class Switching(Siamese):
        def forward(self, chosen, rejected):
            for layer in self.encoder[2:]:
                layer[0].is_off = True
            try:
                before = self.encoder(chosen)
            finally:
                for layer in self.encoder[2:]:
                    layer[0].is_off = False
            return (self.encoder(chosen) - before).square().mean()

    def switched(layer, args, output):
        layer.latest = output.detach()  # so that later stages cannot pass over it
        return args[0] if layer.is_off else output

    plain = Switching()
    for layer in plain.encoder[2:]:
        layer[0].is_off = False
        layer[0].register_forward_hook(switched)
    options = {"schedule": "interleaved", "sample": pairs(0)}
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), ["cpu", "cpu"], **options)
    assert_trains_as_in_one_process(hvtrain.init(), plain, pipe)
    assert not any(layer[0].is_off for layer in pipe.model.encoder[2:])


@on_pool(TWO)
def test_a_named_split_holds_for_every_lap_and_can_be_given_back(job):
    cut = "policy.model.layers.1"
    pipe = hvtrain.Pipeline(Twice(), split=[cut], sample=pairs(0))
    assert pipe.split == [cut, "policy", cut]
    assert hvtrain.Pipeline(Twice(), split=pipe.split, sample=pairs(0)).split == pipe.split
    with pytest.raises(hvtrain.InputError, match="sample="):
        hvtrain.Pipeline(Twice(), split=pipe.split)


@on_pool(TWO)
def test_an_evaluation_or_a_call_may_come_first(job):
    plain = WithReference()
    expected = pytest.approx(plain(**pairs(0)).item(), rel=1e-4)
    trainer = hvtrain.Trainer(hvtrain.Pipeline(copy.deepcopy(plain)), None)
    assert trainer.evaluate([pairs(0)])["loss"] == expected
    loss = hvtrain.Pipeline(copy.deepcopy(plain))(pairs(0))
    assert job.rank == 0 or loss.item() == expected


@on_pool(TWO)
@pytest.mark.parametrize("sample", [True, False], ids=["sample", "first batch"])
def test_the_teachers_logits_stay_on_the_last_rank(job, sample, monkeypatch):
    pipe = hvtrain.Pipeline(Distilling(), sample=pairs(0) if sample else None)
    trainer = hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), 0.1))
    trainer.step(pairs(0))
    widths = set()
    send = Channel.send

    def noted(channel, crossing, tensors, *rest):
        widths.update(tensor.size(-1) for tensor in tensors if tensor.dim())
        send(channel, crossing, tensors, *rest)

    monkeypatch.setattr(Channel, "send", noted)
    trainer.step(pairs(1))
    assert 16 in widths
    assert zoo.WORDS not in widths


@on_pool(TWO)
def test_a_schedule_of_one_lap_says_what_it_costs(job, monkeypatch):
    said = []
    monkeypatch.setattr("hvtrain.pipeline.split_model.log.warning", lambda *args: said.append(args))
    hvtrain.Pipeline(Twice(), schedule="1f1b", sample=pairs(0))
    assert job.rank or "needs a copy" in said[0][0]


def test_a_margin_that_is_only_rounding_does_not_fail_the_proof():
    class Margins(nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = zoo.llama()
            self.reference = zoo.llama().requires_grad_(False)

        def forward(self, chosen, rejected):
            with torch.no_grad():  # a kernel's rounding may depend on the size of the batch
                before = scores(self.reference, chosen) * (1 + 2e-7 * (len(chosen) < 4))
            margins = scores(self.policy, chosen) - before
            return {"loss": preference_loss(margins), "margins": margins.detach()}

    pipe = hvtrain.Pipeline(Margins(), microbatches=2)
    trainer = hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), 0.1))
    result = trainer.step(pairs(0))
    decided = trainer._stepper._prover.state_dict()
    assert not (decided["exceptions"] or decided["in_one_piece"] or decided["joins_outputs"])
    assert result.loss == pytest.approx(0.6931, abs=1e-3)
