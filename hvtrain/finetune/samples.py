"""What the model says to a few prompts, as it is being trained."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import hvtrain
from hvtrain.errors import InputError
from hvtrain.finetune.data.examples import Examples, Item
from hvtrain.finetune.model import most_positions, read_model_config
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.finetune.preflight import padding_id, shortened

logger = logging.getLogger(__name__)

_START_OF_A_TEXT = 16  # tokens


class Samples:
    """Every rank makes one, and calls `show`."""

    def __init__(self, examples: Examples, tokenizer: Any, options: FinetuneOptions) -> None:
        self._tokenizer = tokenizer
        count = min(options.samples, len(examples))
        self._prompts = [_prompt_of(examples[index]) for index in range(count)]
        longest = max(map(len, self._prompts), default=0)
        room = most_positions(read_model_config(options)) - longest
        self._length = min(options.sample_length, room)

    def show(self, pipe: "hvtrain.Pipeline") -> None:
        if not self._prompts:
            return
        pad_id = padding_id(self._tokenizer)
        masks = [torch.ones_like(prompt) for prompt in self._prompts]
        inputs = {
            "input_ids": _padded_on_the_left(self._prompts, pad_id),
            "attention_mask": _padded_on_the_left(masks, 0),
        }
        try:
            tokens = pipe.generate(
                inputs, max_new_tokens=self._length, do_sample=False, pad_token_id=pad_id
            )
        except InputError as error:  # on every rank, as all have the same model and prompts
            logger.warning("training goes on without samples. %s", error)
            self._prompts = []
            return
        answers = tokens[:, inputs["input_ids"].shape[1] :]
        for prompt, answer in zip(self._prompts, answers, strict=True):
            logger.info("sample: %r -> %r", shortened(self._decode(prompt)), self._decode(answer))

    def _decode(self, tokens: Tensor) -> str:
        return self._tokenizer.decode(tokens.tolist(), skip_special_tokens=True)


def _prompt_of(item: Item) -> Tensor:
    ids, is_label = item[0]
    length = is_label.tolist().index(True)
    if length == 1:  # plain text, which has no prompt
        length = min(len(ids) // 2, _START_OF_A_TEXT)
    return ids[:length]


def _padded_on_the_left(rows: list[Tensor], value: int) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")
