"""A source: examples, the rule that batches them, and what is learned or measured on them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.uniter.config.architecture import Architecture
from hvtrain.uniter.data.batch import Example, Microbatch
from hvtrain.uniter.data.examples import Concatenation
from hvtrain.uniter.data.sampler import Batching

Target = dict[str, Any]


class Objective(ABC):
    """`loss`, `measure` and `predict` see the head's output for one micro-batch."""

    loss_is_a_sum = False  # otherwise a mean over the micro-batch's units

    @abstractmethod
    def collate(self, examples: Sequence[Example]) -> Microbatch: ...

    @abstractmethod
    def loss(self, output: Any, target: Target) -> Tensor: ...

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

    def epoch(self, rng: np.random.Generator) -> list[np.ndarray]:
        """The keys of each batch."""
        keys, lengths = self.examples.epoch(rng)
        return [keys[positions] for positions in self.batching(lengths, rng)]

    def assemble(
        self, keys: np.ndarray, rng: np.random.Generator, pieces: int, sizes: Architecture
    ) -> list[Microbatch]:
        """One batch, as at most `pieces` micro-batches. Its content does not depend on the cut."""
        microbatches = []
        try:
            for piece in np.array_split(keys, min(pieces, len(keys))):
                examples = [self.examples.load(key, rng) for key in piece.tolist()]
                microbatch = self.objective.collate(examples)
                microbatch.target["ids"] = [example.id for example in examples]
                microbatches.append(microbatch)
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
        tokens, longest = inputs["input_ids"], inputs["position_ids"].max() + 1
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
