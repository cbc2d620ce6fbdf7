"""What a task supplies to the one training loop and the one inference loop."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from hvtrain.errors import InputError
from hvtrain.uniter.config.architecture import load_architecture
from hvtrain.uniter.config.inference import Inference
from hvtrain.uniter.config.options import Options
from hvtrain.uniter.data.batch import Example, Microbatch
from hvtrain.uniter.data.corpus import Databases, Shard
from hvtrain.uniter.data.examples import Concatenation, Examples
from hvtrain.uniter.data.image_db import RegionRule
from hvtrain.uniter.data.sampler import TokenBuckets
from hvtrain.uniter.data.source import Objective, Source
from hvtrain.uniter.model.network import Backbone, Head, UniterModel
from hvtrain.uniter.model.weights import load_weights, read_weights

OptionsT = TypeVar("OptionsT", bound=Options)
Scorer = Callable[[list[Microbatch]], Tensor]

INFERENCE_TOKENS = 8192
_WORD_TABLE = "uniter.embeddings.word_embeddings.weight"
_TYPE_TABLE = "uniter.embeddings.token_type_embeddings.weight"


@dataclass(frozen=True)
class Outcome:
    """A pass over one source, as rank 0 sees it."""

    source: Source
    examples: int
    means: dict[str, float]  # empty where there are no labels
    by_replica: list[dict[str, np.ndarray]]

    @cached_property
    def predictions(self) -> dict[str, np.ndarray]:
        return {key: value for shard in self.by_replica for key, value in shard.items()}


class Task(ABC, Generic[OptionsT]):
    # Rows that the task adds to the pre-trained tables, and the type that new types start from.
    extra_words: ClassVar[int] = 0
    token_types: ClassVar[int] = 2
    new_types_copy: ClassVar[int] = 0

    batch_unit: ClassVar[str] = "tokens and regions"
    validates_by_epoch: ClassVar[bool] = False
    checkpoint_prefix: ClassVar[str] = "model_step"
    saves_final_copy: ClassVar[bool] = False
    selects: ClassVar[bool] = False  # whether it trains on what `select` makes of its batches

    def __init__(self, options: OptionsT, shard: Shard) -> None:
        self.options = options
        self.architecture = given = load_architecture(options.architecture)
        self.sizes = given.model_copy(
            update={
                "vocab_size": given.vocab_size + self.extra_words,
                "type_vocab_size": max(given.type_vocab_size, self.token_types),
            }
        )
        rule = RegionRule(
            options.conf_th, options.max_bb, options.min_bb, options.num_bb, options.compressed_db
        )
        self.databases = Databases(rule, shard)

    # The model

    @abstractmethod
    def head(self, backbone: Backbone) -> Head: ...

    @property
    def head_multiplier(self) -> float:
        return float(getattr(self.options, "lr_mul", 1.0))

    def build_model(self, for_training: bool = True) -> UniterModel:
        """The same initial weights on every rank."""
        self._require_room()
        checkpoint = self.options.checkpoint
        weights = {}
        if checkpoint:
            weights = self.read_checkpoint(checkpoint, for_training)
        torch.manual_seed(self.options.seed)
        backbone = Backbone(self.sizes, self.options.dropout)
        model = UniterModel(backbone, self.head(backbone))
        for layer in backbone.layers:
            layer.compiled = self.options.compile
        given = self.architecture
        if checkpoint:
            ungrown = {_WORD_TABLE: given.vocab_size, _TYPE_TABLE: given.type_vocab_size}
            missing = load_weights(model, weights, checkpoint, ungrown)
            if missing and not for_training:
                raise InputError(
                    f"The checkpoint {checkpoint} lacks {missing[0]}, so it was not trained for "
                    f"the {self.options.task} task. Give a fine-tuned one, or correct --task."
                )
        if len(weights.get(_TYPE_TABLE, ())) < self.sizes.type_vocab_size:
            types = backbone.embeddings.token_type_embeddings.weight.detach()
            types[given.type_vocab_size :] = types[self.new_types_copy].clone()
        return model

    def read_checkpoint(self, location: str, for_training: bool) -> dict[str, Tensor]:
        return read_weights(location)

    def _require_room(self) -> None:
        sizes = self.sizes
        per_layer = 4 * sizes.hidden_size + 2 * sizes.intermediate_size
        parameters = sizes.hidden_size * (sizes.vocab_size + sizes.num_hidden_layers * per_layer)
        if 4 * parameters > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise InputError(
                f"{self.options.architecture} describes {parameters:,} parameters, more than "
                "this machine's memory holds. Check its sizes."
            )

    # Training

    @abstractmethod
    def training_sources(self) -> list[Source]: ...

    @property
    def accumulation(self) -> tuple[int, float]:
        """The batches in an update, and the weight of each one's loss."""
        return self.options.gradient_accumulation_steps, 1.0

    def select(self, microbatches: list[Microbatch], score: Scorer) -> list[list[Example]]:
        """The batches to train on, for a task that first looks at the model's scores."""
        raise NotImplementedError

    def write_run_files(self, ckpt_dir: Path) -> None:
        """Files that inference needs beside the weights."""

    # Validation

    @abstractmethod
    def validation_sources(self) -> list[Source]: ...

    def final_sources(self) -> list[Source]:
        """Evaluated once, after the last validation."""
        return []

    def scalars(self, outcome: Outcome) -> dict[str, float]:
        prefix = f"{outcome.source.name}_" if outcome.source.name else ""
        return {f"valid/{prefix}{name}": value for name, value in outcome.means.items()}

    def headline(self, outcome: Outcome, scalars: dict[str, float]) -> str:
        if "acc" in outcome.means:
            return f"score: {100 * outcome.means['acc']:.2f}"
        if "loss" in outcome.means:
            return f"loss: {outcome.means['loss']:.4f}"
        return "no labels"

    def write_results(self, outcome: Outcome, folder: Path, step: int) -> None:
        """A validation's predictions."""

    # Inference

    def inference_sources(self, inference: Inference) -> list[Source]:
        raise InputError(f"The {self.options.task} task has no inference.")

    def write_inference(self, outcome: Outcome, inference: Inference) -> Path:
        """Write the original's result files, and return the main one."""
        raise InputError(f"The {self.options.task} task has no inference.")

    # For the subclasses

    def bucketed_training(
        self, parts: Sequence[Examples], objective: Objective, name: str = "", share: float = 1.0
    ) -> Source:
        batching = TokenBuckets(self.options.train_batch_size, "train_batch_size", drop_last=True)
        return Source(name, Concatenation(parts), objective, batching, share)

    def bucketed_validation(
        self, parts: Sequence[Examples], objective: Objective, name: str = ""
    ) -> Source:
        batching = TokenBuckets(self.options.val_batch_size, "val_batch_size")
        return Source(name, Concatenation(parts), objective, batching)

    def bucketed_inference(
        self, examples: Examples, objective: Objective, inference: Inference
    ) -> Source:
        batching = TokenBuckets(inference.request.batch_size or INFERENCE_TOKENS, "--batch_size")
        return Source("", Concatenation([examples]), objective, batching)
