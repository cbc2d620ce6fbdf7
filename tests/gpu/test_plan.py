"""`hvtrain plan` foresees the split of a fine-tune, and the memory that PyTorch reserves for it."""

import gc
import random

import pytest
import torch

import hvtrain
from tests.gpu.cards import needs_two_cards
from tests.gpu.fused_attention import fused_attention
from tests.pool import Ranks, on_pool

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.gpu

TOLERANCE = 0.15
MODELS = {
    "llama": {
        **{"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 6},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 8192},
    },
    "gpt2": {"n_embd": 384, "n_layer": 6, "n_head": 6, "vocab_size": 16000},
    "qwen3": {
        **{"hidden_size": 256, "intermediate_size": 1536, "num_hidden_layers": 6, "head_dim": 64},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 32000},
        "tie_word_embeddings": True,
    },
}


def full_batch(options, examples, seed):
    """All rows but the first lack one token, so that the model needs its padding mask."""
    from hvtrain.finetune.data.examples import collate

    generator = torch.Generator().manual_seed(seed)

    def sequence(length):
        return torch.randint(1000, (length,), generator=generator), torch.ones(length, dtype=bool)

    sequences = 2 if options.task == "dpo" else 1
    lengths = [options.max_length - (number > 0) for number in range(examples)]
    return collate([[sequence(length) for _ in range(sequences)] for length in lengths], pad_id=0)


def emptied_caches():
    """What each card still has reserved."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return [torch.cuda.memory_reserved(card) for card in range(torch.cuda.device_count())]


def compare(job, folder, name, **keys):
    from hvtrain.cli.plan.finetune.layouts import Cards, Estimate, Skeleton
    from hvtrain.finetune.assembly import build_pipeline, build_trainer
    from hvtrain.finetune.options import FinetuneOptions

    if job.rank == 0:
        config = transformers.AutoConfig.for_model(name, **MODELS[name])
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    job.barrier()
    paths = {"pretrained_model": str(folder / name), "output_dir": str(folder / "run")}
    usual = {"task": "sft", "max_length": 256, "batch_size": 4, "opt_level": "bf16"}
    options = FinetuneOptions(**paths | usual | keys)
    job = hvtrain.init(options.pipeline_stages, tensor_parallel=options.tensor_parallel)
    cards = Cards(job.size, torch.cuda.get_device_properties(0).total_memory)
    estimate = Estimate(Skeleton(options), options, cards, is_rough=False)

    before = emptied_caches()
    with fused_attention():
        pipe = build_pipeline(options, job, options.opt_level)
        trainer = build_trainer(pipe, options, options.opt_level, 10)
        for step in range(2):
            examples = options.batch_size // job.replicas
            trainer.step(full_batch(options, examples, 10 * step + job.replica))
        trainer.save(folder / "saved")
    [card] = pipe.devices
    reserved = torch.cuda.memory_reserved(card) - before[card.index]
    # The plan is for the fullest of a stage's tensor ranks.
    peers = job.mesh.select(replica=job.replica, stage=job.stage)
    reserved = max(own for rank, own in enumerate(job.gather(reserved)) if rank in peers)

    assert pipe.split == estimate.plan.partition.split
    assert pipe.schedule == estimate.layout.schedule.name
    planned = estimate.usages[job.stage].total
    figures = f"planned {planned >> 20} MiB, reserved {reserved >> 20} MiB"
    print(f"{name} {keys}, rank {job.rank}: {figures}")
    for error in job.gather(abs(planned / reserved - 1)):
        assert error <= TOLERANCE, figures


@needs_two_cards
@on_pool(Ranks("torchrun", 2))
def test_two_stages(job, tmp_path):
    compare(job, tmp_path, "llama", pipeline_stages=2, max_length=64)


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora_rank", [None, 16])
@pytest.mark.parametrize("name", MODELS)
def test_one_gpu(name, lora_rank, tmp_path):
    compare(hvtrain.init(), tmp_path, name, lora_rank=lora_rank)


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora_rank", [None, 16])
@pytest.mark.parametrize("name", MODELS)
@needs_two_cards
@on_pool(Ranks("torchrun", 2))
def test_a_pipeline(job, name, lora_rank, tmp_path):
    compare(job, tmp_path, name, lora_rank=lora_rank, pipeline_stages=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"shard_optimizer": True},
        {"offload_optimizer": True},
        {"tensor_parallel": 2},
        {"tensor_parallel": 2, "lora_rank": 16},
        {"gradient_checkpointing": True, "lora_rank": 16, "batch_size": 16},
        {"pipeline_stages": 2, "gradient_checkpointing": True, "batch_size": 16},
        {
            "pipeline_stages": 2,
            "gradient_checkpointing": True,
            "task": "dpo",
            "lora_rank": 16,
            "max_length": 128,
        },
        {"pipeline_stages": 2, "pipeline_recompute": True},
        {"pipeline_stages": 2, "pipeline_schedule": "gpipe", "opt_level": "O0"},
        {"pipeline_stages": 2, "task": "dpo", "lora_rank": 16, "max_length": 128},
        {"pipeline_stages": 2, "task": "dpo", "max_length": 128},
    ],
    ids=str,
)
@needs_two_cards
@on_pool(Ranks("torchrun", 2))
def test_the_other_keys(job, keys, tmp_path):
    compare(job, tmp_path, "llama", **keys)


def test_the_allocator_is_modelled_exactly():
    from hvtrain.cli.plan.finetune.allocator import Allocator

    draw = random.Random(0)
    allocator = Allocator()
    live = []
    with torch.cuda.stream(torch.cuda.Stream()):
        before = emptied_caches()[torch.cuda.current_device()]
        for _ in range(300):
            if len(live) > 12:
                allocator.release(live.pop(draw.randrange(len(live)))[0])
            size = int(2 ** draw.uniform(20.1, 25))
            live.append((allocator.allocate(size), torch.empty(size, dtype=bool, device="cuda")))
    assert torch.cuda.memory_reserved() - before == allocator.reserved
