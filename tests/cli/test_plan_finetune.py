"""`hvtrain plan` for a fine-tune. tests/gpu/test_plan.py compares its memory with a GPU's."""

import json
import re
import resource
import shlex

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from hvtrain.cli.main import main
from hvtrain.cli.plan.finetune import rehearsal, wording
from hvtrain.cli.plan.finetune.layouts import Cards, Estimate, Skeleton
from hvtrain.config.flags import parse_flags
from hvtrain.finetune.assembly import build_pipeline
from hvtrain.finetune.options import FinetuneOptions, parse_options
from tests.cli.in_process import hvtrain_command
from tests.finetune.tiny import rows_of, save_model, write_rows
from tests.launch import launch, on_ranks
from tests.pool import Ranks, on_pool

GIB = 2**30
HUGE = ["--batch_size", 2**20, "--pipeline_microbatches", 2**20]
LLAMA_1B = {
    **{"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192},
    **{"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 8},
    **{"vocab_size": 128256, "max_position_embeddings": 4096},
}
LLAMA_70B = LLAMA_1B | {
    **{"hidden_size": 8192, "intermediate_size": 28672},
    **{"num_hidden_layers": 80, "num_attention_heads": 64},
}


def only_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    model = only_config(folder / "my model", LLAMA_1B)
    (folder / "job.json").write_text(json.dumps({"pretrained_model": str(model), "batch_size": 8}))
    return folder / "job.json"


def plan(config, gpus, memory, *flags):
    return hvtrain_command(
        "plan", "--config", config, "--gpus", gpus, "--gpu_memory", memory, *flags
    )


def line_after(start, text):
    return re.search(f"^{start}(.*)", text, re.MULTILINE)[1]


def totals_in(text):
    return [float(total) for total in re.findall(r"^ +\d+ .* ([\d.]+) GiB$", text, re.MULTILINE)]


@pytest.mark.parametrize("length", [32, 1024])
def test_what_fits_one_gpu_is_replicated(config, length):
    ran = plan(config, 2, 80, "--max_length", length)
    assert ran.code == 0
    assert "Layout: 2 replica(s) of 1 stage(s)" in ran.out
    assert line_after("Flags to add: ", ran.out) == "none"
    assert "Expected bubble: 0.0%" in ran.out


def test_smaller_gpus_get_stages_and_a_command_that_parses(config, tmp_path):
    ran = plan(config, 2, 14, "--max_length", 512, "--timeline", tmp_path / "timeline.json")
    assert (ran.code, len(totals_in(ran.out))) == (0, 2)
    assert max(totals_in(ran.out)) <= 0.9 * 14
    command = shlex.split(line_after("On one host: ", ran.out))
    start = f"torchrun --nproc_per_node 2 -m hvtrain train --config {config}".split()
    assert command[: len(start)] == start
    flags = parse_flags(command[len(start) :])
    options = parse_options(json.loads(config.read_text()), flags, config)
    assert (options.pipeline_stages, options.max_length) == (2, 512)
    assert json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]


def test_each_remedy_makes_it_fit(config):
    given = ["--offload_optimizer", "false", "--max_length", 2048]
    ran = plan(config, 1, 21, *given)
    assert ran.code == 1
    assert totals_in(ran.out)[0] > 0.9 * 21
    remedies = [line.split() for line in ran.out.partition("makes it fit:\n")[2].splitlines()]
    expected = ["--offload_optimizer", "--gpus", "--gpu_memory", "--lora_rank"]
    assert [remedy[0] for remedy in remedies] == expected
    for remedy in remedies:
        assert plan(config, 1, 21, *given, *remedy).code == 0, remedy


def test_shorter_examples_and_four_bits_are_offered_where_they_are_enough(config):
    pytest.importorskip("bitsandbytes")
    keys = ["--lora_rank", 8, "--batch_size", 1, "--gradient_checkpointing", "false"]
    [total] = totals_in(plan(config, 1, 80, *keys).out)
    memory = (total - 0.3) / 0.9
    ran = plan(config, 1, memory, *keys)
    assert ran.code == 1
    assert "  --load_in_4bit\n" in ran.out
    length = int(line_after("  --max_length ", ran.out))
    assert plan(config, 1, memory, *keys, "--max_length", length).code == 0
    assert plan(config, 1, memory, *keys, "--max_length", 2 * length).code == 1


def test_long_examples_get_gradient_checkpointing(config):
    keys = ["--lora_rank", 8, "--batch_size", 1, "--max_length", 4096]
    [total] = totals_in(plan(config, 1, 80, *keys).out)
    ran = plan(config, 1, 0.9 * total, *keys)
    assert line_after("Flags to add: ", ran.out) == "--gradient_checkpointing"
    assert totals_in(ran.out)[0] < 0.8 * total


def test_the_task_comes_from_the_data_if_that_is_here(config, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", rows_of("preferences"))
    ran = plan(config, 2, 80, "--train_file", pairs, "--pipeline_stages", 2)
    assert "DPO of" in ran.out
    assert "in 2 laps" in ran.out
    ran = plan(config, 1, 80, "--train_file", tmp_path / "elsewhere.jsonl", "--max_length", 9999)
    assert "taken to be SFT" in ran.out
    assert "each of 4,096 tokens" in ran.out  # which is all that the model takes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpus", 3, "--gpu_memory", 80, "--pipeline_stages", 2], "must be a multiple of that"),
        (["--gpus", 1, "--gpu_memory", "nan"], "must be the GiB of one GPU"),
        (["--gpus", 1, "--gpu_memory", 80 * GIB], "must be the GiB of one GPU"),
        (["--gpus", 1], "--gpus 8 --gpu_memory 80"),
        (["--gpus", 2, "--gpu_memory", 80, "--pipeline_split", "layers.99"], "no module"),
        (["--gpus", 1, "--gpu_memory", 80, *HUGE], "Lower batch_size"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(config, flags, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    ran = hvtrain_command("plan", "--config", config, *flags)
    assert ran.code == 2
    assert message in ran.err


def test_blocks_that_are_passed_over_cost_what_they_would(tmp_path, monkeypatch):
    def costs():
        options = FinetuneOptions(
            pretrained_model=str(only_config(tmp_path, LLAMA_1B)), lora_rank=8
        )
        calls = Skeleton(options).calls(2, 64)
        figures = [(sum(notes.kept_sizes), notes.backward.operations) for _, notes in calls]
        return figures, len({id(notes) for _, notes in calls})

    quick, rehearsed = costs()
    monkeypatch.setattr(rehearsal, "_kind_of", id)
    whole, blocks = costs()
    assert quick == whole
    assert blocks - rehearsed == 6  # the first has no gradient for its input, so two have run


def test_a_rehearsal_keeps_the_bytes_that_a_real_forward_pass_saves(tmp_path):
    folder = save_model(tmp_path, words=400)
    options = FinetuneOptions(pretrained_model=str(folder), opt_level="O0")
    calls = Skeleton(options).calls(4, 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    saved = set()

    def note(tensor):
        if tensor.is_floating_point():
            saved.add(tensor.untyped_storage())
        return tensor

    ids = torch.ones(4, 64, dtype=torch.long)
    mask = torch.arange(64).expand(4, 64) < 63
    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), hooks:
        model(ids, attention_mask=mask, labels=ids, use_cache=False)
    saved -= {weight.untyped_storage() for weight in model.parameters()}
    kept = sum(sum(notes.kept_sizes) for _, notes in calls)
    assert kept == pytest.approx(sum(storage.nbytes() for storage in saved), rel=0.02)


@on_pool(Ranks("torchrun", 4, stages=2))
@pytest.mark.parametrize("keys", [{"task": "sft"}, {"task": "dpo", "lora_rank": 4}], ids=str)
def test_the_split_is_the_one_that_training_takes(job, keys, tmp_path):
    if job.rank == 0:
        save_model(tmp_path, words=400)
    job.barrier()
    usual = {"pretrained_model": str(tmp_path), "pipeline_stages": 2, "max_length": 64}
    options = FinetuneOptions(**usual | keys, opt_level="O0")
    estimate = Estimate(Skeleton(options), options, Cards(4, 80 * GIB), is_rough=False)
    pipe = build_pipeline(options, job, "O0")
    assert pipe.split == estimate.plan.partition.split
    assert (pipe.schedule, pipe.microbatches) == (estimate.layout.schedule.name, 4)
    assert estimate.microbatches == 4
    assert estimate.usages[job.stage].weights == sum(weight.nbytes for weight in pipe.parameters())


def plan_and_weigh(*_):
    with pytest.raises(SystemExit):
        main()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < 2 * GIB


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "answer"),
    [
        (["--gpus", 64, "--gpu_memory", 80], "It fits"),
        (["--gpus", 8, "--gpu_memory", 80, "--lora_rank", 16, "--task", "dpo"], "It fits"),
        (["--gpus", 2, "--gpu_memory", 64], "--lora_rank 16 --load_in_4bit"),
    ],
)
def test_a_model_of_70_billion_weights_is_planned_in_2_gib(flags, answer, tmp_path):
    words = ["plan", "--pretrained_model", only_config(tmp_path, LLAMA_70B), *flags]
    assert answer in launch("alone", 1, *on_ranks(plan_and_weigh, *words)).output


def test_the_plan_says_what_tensor_ranks_leave_whole(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = {"model_type": "olmo2", "num_hidden_layers": 2, "vocab_size": 8192, **sizes}
    options = FinetuneOptions(
        pretrained_model=str(only_config(tmp_path, config)), task="sft", max_length=16
    )
    whole, divided = (
        Estimate(Skeleton(own), own, Cards(2, GIB))
        for own in (options, options.model_copy(update={"tensor_parallel": 2}))
    )
    text = "\n".join(wording.describe(divided))
    assert "1 replica(s) of 1 stage(s) on 2 tensor ranks each" in text
    assert "These stay whole: model.layers.*.self_attn.q_proj" in text
    assert 0.5 < divided.usages[0].weights / whole.usages[0].weights < 0.55
