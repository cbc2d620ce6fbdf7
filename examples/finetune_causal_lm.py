"""Fine-tune any causal language model on the paragraphs of a text file, one rank per stage.

    horovodrun -np 4 python examples/finetune_causal_lm.py book.txt --stages 2 --output_dir runs/b

No rank loads more than its own stage. It needs `pip install "hvtrain[pretrained]"`, and for
`--lora` also `pip install peft`.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
import transformers

import hvtrain


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file, with an example on each line")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--stages", type=int, default=1, help="ranks that hold one replica")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters of this rank")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch_size", type=int, default=8, help="of all replicas together")
    parser.add_argument("--length", type=int, default=256, help="longer lines are cut short")
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    parser.add_argument("--opt_level", default="O0", choices=["O0", "O1", "O2", "bf16"])
    parser.add_argument("--restart_epoch", action="store_true", help="if the text has changed")
    arguments = parser.parse_args()
    if (
        min(arguments.batch_size, arguments.length, 1 if arguments.lora is None else arguments.lora)
        < 1
    ):
        parser.error("--batch_size, --length and --lora must be 1 or more")
    return arguments


def read_lines(path: Path) -> list[str]:
    try:
        return [line for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise hvtrain.InputError(f"Cannot read {path} ({error}). Name a UTF-8 file.") from None


def with_adapters(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, config)


def fine_tune(arguments: argparse.Namespace) -> None:
    job, lines = hvtrain.init(stages=arguments.stages), read_lines(arguments.text)
    transformers.logging.disable_progress_bar()  # every rank would draw its own
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def collate(texts: list[str]) -> transformers.BatchEncoding:
        sizes = {"padding": True, "truncation": True, "max_length": arguments.length}
        batch = tokenizer(texts, return_tensors="pt", **sizes)
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    torch.manual_seed(0)  # for the order of the lines, dropout and new adapters
    loader = job.loader(lines, arguments.batch_size, shuffle=True, collate_fn=collate)

    pipe = hvtrain.Pipeline.from_pretrained(
        transformers.AutoModelForCausalLM,
        arguments.model,
        model_options={"dtype": torch.float32},
        prepare=arguments.lora and partial(with_adapters, rank=arguments.lora),
    )
    trainable = [parameter for parameter in pipe.parameters() if parameter.requires_grad]
    trainer = hvtrain.Trainer(
        pipe,
        torch.optim.AdamW([{"params": trainable}], lr=arguments.learning_rate),
        opt_level=arguments.opt_level,
        grad_norm=1.0,
        output_dir=arguments.output_dir,
        save_every=500,
        shard_optimizer=True,
    )

    def log(result: hvtrain.StepResult) -> None:
        if job.rank == 0 and not result.skipped:
            print(f"step {result.step}: loss {result.loss:.3f}\n", end="", flush=True)

    if arguments.restart_epoch:
        trainer.resume()  # which accepts a checkpoint of other data
    trainer.fit(loader, on_step=log, epochs=arguments.epochs, restart_epoch=arguments.restart_epoch)
    pipe.save_pretrained(arguments.output_dir / "model")
    if job.rank == 0:
        tokenizer.save_pretrained(arguments.output_dir / "model")


if __name__ == "__main__":
    try:
        fine_tune(parse_arguments())
    except hvtrain.InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
