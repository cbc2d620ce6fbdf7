"""A source: examples, the rule that batches them, and what is learned or measured on them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.uniter.config.architecture import Architecture
from hvtrain.uniter.data.batch import Example, Microbatch
from hvtrain.uniter.data.examples import Concatenation
from hvtrain.uniter.data.sampler import WHOLE, Batching, Cut

Target = dict[str, Any]


class Draw(NamedTuple):
    """All that determines a batch, whichever process loads it."""

    keys: np.ndarray
    seed: Sequence[int]


class Objective(ABC):
    """`losses`, `measure` and `predict` see the head's output for one micro-batch."""

    loss_is_a_sum = False  # otherwise a batch's loss is the mean over its units

    def pack(self, batches: Sequence[Sequence[Example]], cut: Cut = WHOLE) -> list[Microbatch]:
        """Micro-batches whose losses add up to those of the batches, however they are cut."""
        examples = [example for batch in batches for example in batch]
        weights = []
        for batch in batches:
            units = [self.units(example) for example in batch]
            weight = 1.0
            if not self.loss_is_a_sum:
                weight /= max(sum(units), 1)
            weights += [np.full(count, weight, np.float32) for count in units]
        microbatches = []
        for piece in cut.slices([example.positions for example in examples], len(batches)):
            microbatch = self.collate(examples[piece])
            microbatch.target["weights"] = np.concatenate(weights[piece])
            microbatch.target["ids"] = [example.id for example in examples[piece]]
            microbatches.append(microbatch)
        return microbatches

    def loss(self, output: Any, target: Target) -> Tensor:
        return (self.losses(output, target) * target["weights"]).sum()

    def units(self, example: Example) -> int:
        """How many losses the example has, such as one for each masked word."""
        return 1

    @abstractmethod
    def collate(self, examples: Sequence[Example]) -> Microbatch: ...

    @abstractmethod
    def losses(self, output: Any, target: Target) -> Tensor:
        """One for each unit."""

    @abstractmethod
    def measure(self, output: Any, target: Target) -> dict[str, Tensor | int]:
        """Sums, which are reported divided by the one named `count`."""

    def predict(self, output: Any, target: Target) -> Iterable[Tensor] | None:
        """A vector on the CPU for each example, where the task has result files."""
        return None


@dataclass(frozen=True)
class Source:
    name: str
    examples: Concatenation
    objective: Objective
    batching: Batching
    share: float = 1.0  # how often training draws it, relative to the other sources

    def epoch(self, seed: Sequence[int]) -> list[Draw]:
        rng = np.random.default_rng(seed)
        keys, lengths = self.examples.epoch(rng)
        batches = self.batching(lengths, rng)
        return [Draw(keys[batch], [*seed, n]) for n, batch in enumerate(batches, start=1)]

    def load(self, draw: Draw) -> list[Example]:
        rng = np.random.default_rng(draw.seed)
        return [self.examples.load(key, rng) for key in draw.keys.tolist()]

    def assemble(
        self, draws: Sequence[Draw], sizes: Architecture, cut: Cut = WHOLE
    ) -> list[Microbatch]:
        try:
            microbatches = self.objective.pack([self.load(draw) for draw in draws], cut)
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"A record in {self.examples} does not have the fields of this task "
                f"({error!r}). Check the path and --task."
            ) from error
        for microbatch in microbatches:
            self._require_fit(microbatch.inputs, sizes)
        return microbatches

    def _require_fit(self, inputs: dict[str, Any], sizes: Architecture) -> None:
        # On a GPU, an index out of range is a device assert that names nothing.
        tokens = inputs["input_ids"]
        longest = inputs["position_ids"].max() + 1
        if not 0 <= tokens.min() <= tokens.max() < sizes.vocab_size:
            raise InputError(
                f"{self.examples} has token ids from {tokens.min()} to {tokens.max()}, but the "
                f"model has {sizes.vocab_size}. Set vocab_size in model_config to the tokenizer's."
            )
        if longest > sizes.max_position_embeddings:
            raise InputError(
                f"{self.examples} has a text of {longest} tokens, but max_position_embeddings is "
                f"{sizes.max_position_embeddings}. Shorten it or, to train, lower max_txt_len."
            )
        if (width := inputs["img_feat"].shape[1]) != sizes.img_dim:
            raise InputError(
                f"The images of {self.examples} have {width} features a region, but the model "
                f'takes {sizes.img_dim}. Put "img_dim": {width} in the model_config file.'
            )
