"""The losses, gradient norms and updates are those of TRL's trainers, from the same rows."""

import pytest
import torch

from tests.finetune.runs import load, train_and_record, weights_of
from tests.finetune.tiny import make_tokenizer, options_for, rows_of, write_rows

STEPS = 3
SHARED = {"learning_rate": 1e-3, "weight_decay": 0.1, "warmup_steps": 0, "seed": 7}


def tune_with_trl(model, form, lora_rank, folder):
    """Each batch is all the rows, so their order does not matter."""
    import datasets
    import peft
    import trl

    rows = rows_of(form)
    settings = SHARED | {
        "output_dir": folder,
        "max_steps": STEPS,
        "per_device_train_batch_size": len(rows),
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
    }
    network = load(model)
    if lora_rank:
        torch.manual_seed(SHARED["seed"])
        lora = peft.LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
        network = peft.get_peft_model(network, lora)
    parts = {
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": make_tokenizer(),
    }
    if form == "preferences":
        trainer = trl.DPOTrainer(network, args=trl.DPOConfig(**settings), **parts)
    else:
        config = trl.SFTConfig(assistant_only_loss=form == "chats", **settings)
        trainer = trl.SFTTrainer(network, args=config, **parts)
    trainer.train()
    if lora_rank:
        network = network.merge_and_unload()
    history = trainer.state.log_history[:STEPS]
    return [(step["loss"], step["grad_norm"]) for step in history], weights_of(network)


@pytest.mark.parametrize(
    ("form", "lora_rank", "stages", "checkpoints"),
    [
        ("texts", None, 1, False),
        ("completions", None, 1, False),
        ("chats", None, 2, False),
        ("chats", 4, 2, False),
        ("preferences", None, 1, False),
        ("preferences", None, 2, False),
        ("preferences", 4, 2, False),
        ("preferences", 4, 2, True),
    ],
)
def test_two_ranks_train_as_trl_does(form, lora_rank, stages, checkpoints, model, pool, tmp_path):
    rows = rows_of(form)
    options = options_for(
        model,
        write_rows(tmp_path / "data.jsonl", rows),
        output_dir=tmp_path / "run",
        batch_size=len(rows),
        num_train_steps=STEPS,
        lora_rank=lora_rank,
        pipeline_stages=stages,
        use_chat_template=False,  # TRL joins a plain prompt to its completion
        gradient_checkpointing=checkpoints,
        samples=0,
        **SHARED,
    )
    steps = pool("mpi", 2).run(train_and_record, options, stages=stages)[0]
    expected_steps, expected = tune_with_trl(model, form, lora_rank, tmp_path / "trl")

    torch.testing.assert_close(steps, expected_steps, rtol=1e-4, atol=0)
    update = expected - weights_of(load(model))
    error = weights_of(load(tmp_path / "run/model")) - expected
    assert error.norm() < 1e-3 * update.norm()
