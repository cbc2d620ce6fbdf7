"""Fine-tune pretrained DistilGPT2, with no change to its code, on a text file.

    horovodrun -np 2 python examples/finetune_gpt2.py book.txt --output_dir runs/book

Each rank splits the model over two of its GPUs, or over two simulated devices if it has none.
The last tenth of the text is held out. It needs `pip install transformers`.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils.logging import disable_progress_bar

import hvtrain

MODEL = "distilbert/distilgpt2"
CONTEXT = 1024
HELD_OUT = 0.1


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 or UTF-16 file")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--batch_size", type=positive, default=8, help="for each rank")
    parser.add_argument("--length", type=positive, default=128, help="tokens in an example")
    parser.add_argument("--stages", type=positive, default=2)
    parser.add_argument("--opt_level", default="O0", choices=["O0", "O1", "O2", "bf16"])
    arguments = parser.parse_args()
    if arguments.length > CONTEXT:
        parser.error(f"--length can be at most {CONTEXT}, the model's context")
    return arguments


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        return path.read_text(encoding)
    except (OSError, UnicodeDecodeError) as error:
        raise hvtrain.InputError(f"Cannot read {path} ({error}). Name a UTF-8 file.") from None


def collate(windows: list[Tensor]) -> tuple[dict, Tensor]:
    tokens = torch.stack(windows)
    return {"input_ids": tokens[:, :-1], "use_cache": False}, tokens[:, 1:]


def next_token_loss(output: CausalLMOutput, target: Tensor) -> Tensor:
    return functional.cross_entropy(output.logits.flatten(0, 1), target.flatten())


def loss_totals(output: CausalLMOutput, target: Tensor) -> dict:
    return {"loss": next_token_loss(output, target) * target.numel(), "tokens": target.numel()}


def fine_tune(arguments: argparse.Namespace) -> None:
    job = hvtrain.init()
    disable_progress_bar()  # every rank would draw its own
    text, length = read_text(arguments.text), arguments.length
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) <= 2 * length:
        raise hvtrain.InputError(
            f"{arguments.text} has {len(tokens)} tokens, and needs over {2 * length}. "
            "Use a longer text, or lower --length."
        )
    windows = tokens.unfold(0, length + 1, length)
    training, held_out = windows.tensor_split([-math.ceil(HELD_OUT * len(windows))])
    sampler = DistributedSampler(training, job.replicas, job.replica)
    loader = DataLoader(training, arguments.batch_size, sampler=sampler, collate_fn=collate)
    share = held_out[job.replica :: job.replicas]
    validation = DataLoader(share, arguments.batch_size, collate_fn=collate)

    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    pipe = hvtrain.Pipeline(model, stages=arguments.stages)
    trainer = hvtrain.Trainer(
        pipe,
        torch.optim.AdamW(pipe.parameters(), lr=5e-5),
        next_token_loss,
        opt_level=arguments.opt_level,
        grad_norm=1.0,
        output_dir=arguments.output_dir,
    )

    def say(line: str) -> None:
        if job.rank == 0:
            print(f"{line}\n", end="", flush=True)  # in one write: mpirun prefixes each

    def validate(when: str) -> None:
        totals = trainer.evaluate(validation, loss_totals)
        say(f"held-out perplexity {when}: {math.exp(totals['loss'] / totals['tokens']):.2f}")

    validate("of the pretrained model")
    say(f"{job.replicas} replica(s) of {pipe}")
    trainer.fit(loader, arguments.steps, on_step=lambda r: say(f"step {r.step}: loss {r.loss:.3f}"))
    validate(f"after step {trainer.steps_done}")

    pipe.save_pretrained(arguments.output_dir / "model")
    if job.rank == 0:
        tokenizer.save_pretrained(arguments.output_dir / "model")
        say(f"from_pretrained loads the result from {arguments.output_dir / 'model'}")


if __name__ == "__main__":
    try:
        fine_tune(parse_arguments())
    except hvtrain.InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
