"""`pipe.generate` gives the tokens, and the logits, of the same model in one process."""

import copy
import random

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.comm.group import Group
from tests.pool import Ranks, on_pool

zoo = pytest.importorskip("tests.zoo")
architectures = pytest.importorskip("tests.architectures")

TWO = Ranks("mpi", 2, stages=2)
THREE = Ranks("mpi", 3, stages=3)
WAYS = {"greedy": {}, "sampled": {"do_sample": True}, "beams": {"num_beams": 3}}
IN_FULL = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}


def prompts(length=9, seed=0):
    """Padded on the left, and longer than the small models' sliding windows."""
    ids = torch.randint(3, 40, (2, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def plainly(model, inputs, tokens=5, **options):
    torch.manual_seed(1)
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    return model.eval().generate(**inputs, **IN_FULL, **lengths, **options)


def assert_generates(pipe, inputs, expected, tokens=5, **options):
    torch.manual_seed(1)
    lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    found = pipe.generate(inputs, **IN_FULL, **lengths, **options)
    assert found.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-5)


def split(model):
    return hvtrain.Pipeline(copy.deepcopy(model))


@on_pool(TWO, THREE)
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "mixtral", "t5", "bart"])
def test_greedy_sampled_and_beams(job, name):
    plain = getattr(zoo, name)()
    pipe = split(plain)
    for options in WAYS.values():
        assert_generates(pipe, prompts(), plainly(plain, prompts(), **options), **options)


@on_pool(TWO)
@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_other_caches(job, options):
    plain = zoo.llama()
    assert_generates(split(plain), prompts(), plainly(plain, prompts(), **options), **options)


@on_pool(TWO)
def test_a_picture_in_the_prompt(job):
    plain = zoo.llava()
    inputs = {key: value for key, value in zoo.illustrated(0).items() if key != "labels"}
    assert_generates(split(plain), inputs, plainly(plain, inputs))


def sweep():
    cases = [case for case in architectures.all_cases() if case[0] in ("CausalLM", "Seq2SeqLM")]
    sample = random.Random(0).sample(sorted(cases), 2)
    return [
        pytest.param(*case, marks=[] if case in sample else [pytest.mark.exhaustive])
        for case in cases
    ]


@on_pool(Ranks("torchrun", 2, stages=2), Ranks("torchrun", 3, stages=3, exhaustive=True))
@pytest.mark.parametrize(("head", "model_type"), sweep())
def test_an_architecture_generates_as_in_one_process(job, head, model_type):
    try:
        plain = architectures.small_model(head, model_type)
        expected = {"greedy": plainly(plain, prompts(), 3)}
    except Exception as error:
        pytest.skip(f"there is no small plain run to compare with: {error!r:.200}")
    for way in ("sampled", "beams"):
        try:
            expected[way] = plainly(plain, prompts(), 3, **WAYS[way])
        except Exception:  # some models have no beams
            continue
    pipe = split(plain)
    for way, result in expected.items():
        assert_generates(pipe, prompts(), result, 3, **WAYS[way])


@on_pool(TWO)
@pytest.mark.parametrize(("name", "cut"), [("llama", "model.layers.2"), ("t5", "decoder.block.1")])
def test_the_bytes_for_each_token_do_not_grow_with_the_length(job, name, cut, monkeypatch):
    pipe = hvtrain.Pipeline(getattr(zoo, name)(), split=[cut])
    sent = [0]  # for each token
    broadcast = Group.broadcast

    def counted(group, tensors, root):
        sent[-1] += sum(tensor.nbytes for tensor in tensors)
        broadcast(group, tensors, root)

    def next_token(input_ids, scores):
        sent.append(0)
        return scores

    monkeypatch.setattr(Group, "broadcast", counted)
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "pad_token_id": 0}
    pipe.generate(prompts(), logits_processor=[next_token], **options)
    later = sent[12:24]  # every length has two digits by then
    assert len(set(later)) == 1, sent
    assert later[0] > 0


@on_pool(TWO)
def test_a_token_takes_as_many_messages_whatever_the_layers(job, monkeypatch):
    broadcast = Group.broadcast

    def messages(layers):
        config = zoo.transformers.LlamaConfig(**zoo.DECODER | {"num_hidden_layers": layers})
        pipe = hvtrain.Pipeline(zoo.transformers.LlamaForCausalLM(config))
        sent = []
        monkeypatch.setattr(Group, "broadcast", lambda *args: sent.append(broadcast(*args)))
        pipe.generate(prompts(), max_new_tokens=2, min_new_tokens=2, pad_token_id=0)
        return len(sent)

    assert messages(6) == messages(10)


@on_pool(Ranks("torchrun", 4, stages=2))
def test_it_uses_the_trained_weights_and_leaves_the_training_alone(job):
    def trained(samples):
        model = zoo.gpt2()
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.1
        pipe = hvtrain.Pipeline(model)
        trainer = hvtrain.Trainer(pipe, torch.optim.SGD(pipe.parameters(), 0.1))
        losses = []
        for step in range(3):
            losses.append(trainer.step(zoo.tokens(10 * step + job.replica)).loss)
            before = torch.get_rng_state()
            if samples and job.replica == 0:  # the other replica need not wait or take part
                pipe.generate(prompts(), do_sample=True, max_new_tokens=3, pad_token_id=0)
            assert torch.equal(before, torch.get_rng_state())
            assert all(module.training for module in model.modules())
        return pipe, losses

    pipe, losses = trained(samples=True)
    assert losses == trained(samples=False)[1]
    plain = zoo.gpt2()
    plain.load_state_dict(pipe.state_dict())
    inputs = prompts(seed=job.replica)
    tokens = 3 + job.replica  # the replicas stop at different lengths
    assert_generates(pipe, inputs, plainly(plain, inputs, tokens), tokens)


@on_pool(TWO)
def test_samples_differ_from_call_to_call_and_repeat_after_a_seed(job):
    pipe = split(zoo.llama())

    def sample():
        return pipe.generate(prompts()["input_ids"], do_sample=True, max_new_tokens=6).tolist()

    torch.manual_seed(job.rank)  # the first rank's counts
    first, second = sample(), sample()
    torch.manual_seed(job.rank)
    assert first != second
    assert [sample(), sample()] == [first, second]
    assert job.gather(first) == [first, first]


@pytest.mark.parametrize("devices", [["cpu"], ["cpu", "cpu"]])
def test_within_one_rank(devices):
    plain = zoo.llama()
    pipe = hvtrain.Pipeline(copy.deepcopy(plain), devices)
    for options in WAYS.values():
        assert_generates(pipe, prompts(), plainly(plain, prompts(), **options), **options)
    assert pipe.training


@on_pool(TWO)
def test_a_model_with_adapters(job):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    plain = peft.get_peft_model(zoo.llama(), config)
    assert_generates(split(plain), prompts(), plainly(plain, prompts()))


@on_pool(TWO)
def test_state_that_layers_share_in_python_reaches_the_next_rank(job):
    def sharing(model):
        shared = {}
        first, *_, last = model.model.layers
        first.mlp.register_forward_hook(lambda _, __, output: shared.update(early=output))
        last.mlp.register_forward_hook(lambda _, __, output: output.add_(9 * shared.pop("early")))
        return model

    expected = plainly(sharing(zoo.llama()), prompts())
    assert_generates(hvtrain.Pipeline(sharing(zoo.llama())), prompts(), expected)


@on_pool(THREE)
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_one_ranks_error_is_raised_on_all_and_the_job_goes_on(job, rank):
    plain = zoo.llama()
    pipe = split(plain)

    def fail(*_):
        if job.rank == rank:
            raise torch.OutOfMemoryError("no room")

    with pipe.model.model.layers[1].register_forward_hook(fail):
        with pytest.raises(torch.OutOfMemoryError, match="no room") as caught:
            pipe.generate(prompts(), max_new_tokens=3)
        assert job.rank == rank or f"Rank {rank} failed" in str(caught.value)
    assert_generates(pipe, prompts(), plainly(plain, prompts()))


def doubled(x):
    return x * 2


@on_pool(TWO)
def test_what_would_be_wrong_is_refused_on_every_rank(job):
    pipe = split(zoo.llama())
    layer = pipe.model.model.layers[0].mlp
    options = {"max_new_tokens": 3, "pad_token_id": 0}
    with pytest.raises(hvtrain.InputError, match="the same input_ids"):
        pipe.generate(prompts(seed=job.rank), **options)
    with pytest.raises(hvtrain.InputError, match="token ids or a mapping"):
        pipe.generate("Once upon a time")
    with pytest.raises(hvtrain.InputError, match=r"pipe\.generate"):
        pipe.model.generate(**prompts())
    with pytest.raises(ValueError, match="max_new_token"):
        pipe.generate(prompts(), max_new_token=3)
    with pytest.raises(hvtrain.InputError, match="generated different tokens"):
        pipe.generate(prompts(), logits_processor=[lambda _, s: s.roll(job.rank, 1)], **options)
    script = torch.jit.script(doubled)
    for hook in (lambda _, __, x: x * (2 + job.rank), lambda _, __, x: script(x)):
        refused = pytest.raises(hvtrain.InputError, match="cannot generate across ranks")
        with layer.register_forward_hook(hook), refused:
            pipe.generate(prompts(), **options)


def test_a_model_that_cannot_generate_is_refused():
    with pytest.raises(hvtrain.InputError, match="no generate method"):
        hvtrain.Pipeline(nn.Linear(2, 2)).generate(torch.ones(1, 2))
