"""Every key of a fine-tune, and how a config and its flags become them. No torch here."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hvtrain.config.runtime import Execution
from hvtrain.config.schema import (
    Beta,
    Count,
    GradNorm,
    Location,
    Mounts,
    Natural,
    NonNegative,
    Positive,
    Probability,
    nearest_key,
)
from hvtrain.errors import InputError

MAX_LENGTH = 2**21  # tokens

# By task, without and with LoRA.
_LEARNING_RATES = {
    ("sft", False): 2e-5,
    ("sft", True): 2e-4,
    ("dpo", False): 1e-6,
    ("dpo", True): 1e-5,
}
# What other trainers call some keys.
_KEY_OF_FOREIGN_NAME = {
    "model": "pretrained_model",
    "model_name": "pretrained_model",
    "model_name_or_path": "pretrained_model",
    "base_model": "pretrained_model",
    "dataset": "train_file",
    "dataset_name": "train_file",
    "validation_file": "val_file",
    "eval_file": "val_file",
    "max_seq_length": "max_length",
    "sequence_len": "max_length",
    "per_device_train_batch_size": "batch_size",
    "train_batch_size": "batch_size",
    "gradient_accumulation_steps": "pipeline_microbatches",
    "activation_checkpointing": "gradient_checkpointing",
    "num_train_epochs": "epochs",
    "max_steps": "num_train_steps",
    "eval_steps": "valid_steps",
    "save_steps": "save_every",
    "lr": "learning_rate",
    "max_grad_norm": "grad_norm",
    "lora_r": "lora_rank",
    "target_modules": "lora_targets",
    "beta": "dpo_beta",
    "bf16": "opt_level",
    "fp16": "opt_level",
    "stages": "pipeline_stages",
    "tp_size": "tensor_parallel",
}


def _pairs_as_mapping(value: Any) -> Any:
    """As a flag, they are words such as prompt=question."""
    if isinstance(value, list):
        return {name: own for name, _, own in (str(word).partition("=") for word in value)}
    return value


Column = Literal[
    "text", "messages", "prompt", "completion", "chosen", "rejected", "system", "tools"
]
OwnColumns = Annotated[
    dict[Column, str], BeforeValidator(_pairs_as_mapping), Field(default_factory=dict)
]


class FinetuneRuntime(Execution):
    """A resumed run may change any of these."""

    tensor_parallel: Annotated[Count, Field(le=1024)] = 1
    gradient_checkpointing: bool = False
    shard_optimizer: bool = False
    offload_optimizer: bool = False
    trust_remote_code: bool = False
    valid_steps: Count = 500
    samples: Annotated[Natural, Field(le=256)] = 2
    sample_length: Annotated[Count, Field(le=MAX_LENGTH)] = 48


class FinetuneOptions(FinetuneRuntime):
    """A plan needs only the model, so no other path is required here."""

    pretrained_model: Annotated[Location, Field(min_length=1)]
    train_file: Location | None = None
    val_file: Location | None = None
    output_dir: Location | None = None
    task: Literal["sft", "dpo"] | None = None  # None until the columns of train_file are known
    columns: OwnColumns
    use_chat_template: bool | None = None  # for plain prompts; by default, if the model has one
    val_fraction: Annotated[Probability, Field(lt=1)] = 0.0

    max_length: Annotated[Count, Field(ge=2, le=MAX_LENGTH)] = 1024
    batch_size: Annotated[Count, Field(le=2**20)] = 16
    num_train_steps: Count | None = None
    epochs: Count | None = None
    learning_rate: Positive | None = None
    warmup_steps: Natural = 0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: NonNegative = 0.0
    grad_norm: GradNorm = 1.0
    seed: Natural = 42
    opt_level: Literal["O0", "O1", "O2", "bf16"] | None = None

    lora_rank: Annotated[Count, Field(le=4096)] | None = None
    lora_alpha: Positive | None = None
    lora_dropout: Annotated[Probability, Field(lt=1)] = 0.0
    lora_targets: Annotated[list[str], Field(min_length=1)] | None = None
    load_in_4bit: bool = False
    dpo_beta: Positive = 0.1

    @model_validator(mode="after")
    def _adapters_exist(self) -> Self:
        for key in ("load_in_4bit", "lora_alpha", "lora_dropout", "lora_targets"):
            if getattr(self, key) and self.lora_rank is None:
                raise ValueError(f"{key} is for LoRA, so add a lora_rank such as 16, or remove it")
        return self

    @model_validator(mode="after")
    def _weights_can_be_divided(self) -> Self:
        if self.load_in_4bit and self.tensor_parallel > 1:
            raise ValueError("tensor_parallel cannot divide 4-bit weights, so use pipeline_stages")
        return self

    @model_validator(mode="after")
    def _one_source_is_held_out(self) -> Self:
        if self.val_file is not None and self.val_fraction:
            raise ValueError("give val_file or val_fraction, and not both")
        return self

    @model_validator(mode="after")
    def _rate_spares_the_model(self) -> Self:
        # AdamW moves each weight by about the rate. What is left may well give finite losses.
        if self.learning_rate is not None and self.learning_rate >= 1:
            raise ValueError(
                f"learning_rate is {self.learning_rate:g}, which would wipe out the model in one "
                "update. Usual rates are from 1e-6 to 1e-3; check the exponent's minus sign"
            )
        return self

    def require(self, *keys: str) -> None:
        for key in keys:
            if not getattr(self, key):
                raise InputError(f"A fine-tune needs {key}. Add it to the config, or as --{key}.")

    @property
    def ranks_of_a_replica(self) -> int:
        return self.pipeline_stages * self.tensor_parallel

    @property
    def peak_learning_rate(self) -> float:
        default = _LEARNING_RATES[self.task or "sft", self.lora_rank is not None]
        return self.learning_rate or default

    def precision(self, *, has_bfloat16: bool) -> str:
        """The Trainer's `opt_level`, on GPUs that compute in bfloat16 or on anything else."""
        if self.opt_level is not None:
            return self.opt_level
        if has_bfloat16:
            return "bf16"
        return "O0"


def is_finetune(keys: Collection[str]) -> bool:
    """Also where the key of the model is misspelt or missing, so that the message is about that."""
    if "pretrained_model" in keys:
        return True
    if "model_config" in keys:  # which UNITER needs
        return False
    return any(nearest_key(key, ["pretrained_model", "train_file"]) for key in keys)


def parse_options(
    in_file: Mapping[str, Any],
    flags: Mapping[str, Any],
    origin: object,
    mounts: Mounts | None = None,
) -> FinetuneOptions:
    """`origin` names the file in messages."""
    known = FinetuneOptions.known_keys()
    values = {**in_file, **flags}
    for key in values:
        if key in known:
            continue
        meant = _KEY_OF_FOREIGN_NAME.get(key) or nearest_key(key, known, cutoff=0.7)
        if key in flags:
            problem = f"--{key} is not a flag of a fine-tune."
            meant = meant and f"--{meant}"
        else:
            problem = f"{origin}: {key!r:.80} is not a key of a fine-tune."
        if meant:
            raise InputError(f"{problem} Did you mean {meant}?")
        raise InputError(f"{problem} Remove it; docs/finetune.md lists the keys.")
    return FinetuneOptions.parse(values, origin, flags, mounts)
