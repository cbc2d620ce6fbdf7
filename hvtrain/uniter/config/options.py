"""Every key of a training config, with the original's spelling and its default for each task."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hvtrain.config.runtime import Execution, Schedule
from hvtrain.config.schema import (
    Beta,
    Count,
    GradNorm,
    Integer,
    Location,
    Natural,
    NonNegative,
    Positive,
    Probability,
    Real,
    Settings,
    require_apex,
)

Optim = Literal["adam", "adamax", "adamw"]
Locations = Annotated[list[Location], Field(default_factory=list)]


class Runtime(Execution):
    """Where and how a run executes. A resumed run may change any of these."""

    pipeline_executor: Literal["in-process", "process"] = "in-process"
    pipeline_schedule: Schedule = "1f1b"
    n_workers: Annotated[Natural, Field(le=256)] = 4
    pin_mem: bool = False
    join_batches: bool = True
    compile: bool = False

    @model_validator(mode="after")
    def _modules_can_be_probed(self) -> Self:
        if self.compile and self.trace == "module":
            raise ValueError("compile fuses the modules that trace=module would probe; drop one")
        return self


class Options(Runtime):
    """The keys that all tasks share. Inference uses them too, so no path is required here."""

    training_needs: ClassVar[tuple[str, ...]] = ()

    task: str
    architecture: Location = Field("", alias="model_config")
    checkpoint: Location | None = None
    output_dir: Annotated[Location, BeforeValidator(lambda value: value or "")] = ""

    compressed_db: bool = False
    max_txt_len: Annotated[Integer, Field(ge=-1)] = 60
    conf_th: Real = 0.2
    max_bb: Count = 100
    min_bb: Natural = 10
    num_bb: Count = 36

    train_batch_size: Count = 4096
    val_batch_size: Count = 4096
    gradient_accumulation_steps: Annotated[Count, Field(le=2**16)] = 16
    keep_effective_batch: bool = False
    learning_rate: Positive = 3e-5
    num_train_steps: Count = 100_000
    warmup_steps: Natural = 4000
    valid_steps: Count = 1000
    optim: Optim = "adam"
    fused_optimizer: bool = False
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    weight_decay: NonNegative = 0.0
    grad_norm: GradNorm = 0.25
    dropout: Probability = 0.1
    seed: Natural = 42
    fp16: bool = False
    opt_level: Literal["O0", "O1", "O2", "O3", "bf16"] | None = None

    @model_validator(mode="after")
    def _apex_can_update(self) -> Self:
        if not self.fused_optimizer:
            return self
        if self.optim == "adamax":
            raise ValueError("apex has no Adamax, so fused_optimizer needs optim adam or adamw")
        if self.pipeline_stages > 1 and self.pipeline_executor == "in-process":
            raise ValueError(
                "apex updates the weights of one GPU only, so with several stages fused_optimizer "
                "needs pipeline_executor process"
            )
        require_apex("fused_optimizer", "FusedAdam")
        return self

    @property
    def precision(self) -> str:
        if self.opt_level:
            return self.opt_level
        return "O2" if self.fp16 else "O0"


class ManyDatabases(Options):
    training_needs: ClassVar[tuple[str, ...]] = (
        "train_txt_dbs",
        "train_img_dbs",
        "val_txt_db",
        "val_img_db",
    )

    train_txt_dbs: Locations
    train_img_dbs: Locations
    val_txt_db: Location = ""
    val_img_db: Location = ""

    @model_validator(mode="after")
    def _databases_pair_up(self) -> Self:
        if len(self.train_txt_dbs) != len(self.train_img_dbs):
            raise ValueError("train_txt_dbs and train_img_dbs must be lists of the same length")
        return self

    @property
    def training_databases(self) -> list[tuple[str, str]]:
        return list(zip(self.train_txt_dbs, self.train_img_dbs, strict=True))


class OneDatabase(Options):
    training_needs = ("train_txt_db", "train_img_db", "val_txt_db", "val_img_db")

    train_txt_db: Location = ""
    train_img_db: Location = ""
    val_txt_db: Location = ""
    val_img_db: Location = ""


class WithTestSplit(Options):
    val_txt_db: Location = ""
    val_img_db: Location = ""
    test_txt_db: Location | None = None
    test_img_db: Location | None = None

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if bool(self.test_txt_db) != bool(self.test_img_db):
            raise ValueError("give both test_txt_db and test_img_db, or neither")
        return self

    @property
    def splits(self) -> dict[str, tuple[str, str]]:
        splits = {"val": (self.val_txt_db, self.val_img_db)}
        if self.test_txt_db and self.test_img_db:
            splits["test"] = (self.test_txt_db, self.test_img_db)
        return splits


class VqaOptions(ManyDatabases):
    ans2label: Location | None = None
    lr_mul: Positive = 10.0
    grad_norm: GradNorm = 2.0


class VeOptions(OneDatabase, WithTestSplit):
    pass


class Nlvr2Options(OneDatabase, WithTestSplit):
    model: Literal["paired", "triplet", "paired-attn"] = "paired"
    use_img_type: bool = False


class ItmOptions(ManyDatabases, WithTestSplit):
    train_batch_size: Count = 128
    weight_decay: NonNegative = 0.01
    negative_size: Count = 1
    inf_minibatch_size: Count = 400
    full_val: bool = False
    margin: NonNegative = 0.2


class HardNegativeOptions(ItmOptions):
    train_batch_size: Annotated[Count, Field(le=2**16)] = 32
    negative_size: Count = 511
    hard_neg_size: Count = 31
    inf_minibatch_size: Count = 512

    @model_validator(mode="after")
    def _enough_candidates(self) -> Self:
        if self.hard_neg_size > self.negative_size:
            raise ValueError("hard_neg_size cannot be more than negative_size")
        return self


class ReOptions(OneDatabase):
    train_batch_size: Count = 128
    val_batch_size: Count = 256
    num_train_steps: Count = 32_000
    seed: Natural = 24
    lr_mul: Positive = 1.0
    mlp: Annotated[Count, Field(le=2)] = 1
    train_loss: Literal["cls", "rank"] = "cls"
    margin: NonNegative = 0.2
    hard_ratio: Probability = 0.3


class VcrOptions(ManyDatabases):
    lr_mul: Positive = 10.0
    grad_norm: GradNorm = 2.0
    # The checkpoint's own shapes say which it is, so either value loads either kind.
    checkpoint_from: Literal["pretrain", "vcr_pretrain"] = "pretrain"


class PretrainingData(Settings):
    name: Annotated[str, Field(min_length=1)]
    db: Annotated[list[Location], Field(min_length=1)]
    img: list[Location]
    tasks: Annotated[list[Literal["mlm", "mrfr", "mrc", "mrckl", "itm"]], Field(min_length=1)]
    mix_ratio: list[NonNegative] | None = None

    @model_validator(mode="after")
    def _lists_pair_up(self) -> Self:
        if len(self.db) != len(self.img):
            raise ValueError("db and img must be lists of the same length")
        if self.mix_ratio is not None and len(self.mix_ratio) != len(self.tasks):
            raise ValueError("mix_ratio must have one number for each of the tasks")
        return self


class PretrainOptions(Options):
    training_needs = ("train_datasets", "val_datasets")

    train_datasets: list[PretrainingData] = Field(default_factory=list)
    val_datasets: list[PretrainingData] = Field(default_factory=list)
    mrm_prob: Probability = 0.15
    itm_neg_prob: Probability = 0.5
    itm_ot_lambda: NonNegative = 0.0
    warmup_steps: Natural = 10_000
    optim: Optim = "adamw"
    weight_decay: NonNegative = 0.01
    grad_norm: GradNorm = 2.0

    @model_validator(mode="after")
    def _loaders_are_distinct_and_drawn(self) -> Self:
        for datasets in (self.train_datasets, self.val_datasets):
            names = [f"{task}_{data.name}" for data in datasets for task in data.tasks]
            if len(set(names)) < len(names):
                raise ValueError("each dataset needs its own name, and each of its tasks once")
        if self.train_datasets and not any(any(d.mix_ratio or [1]) for d in self.train_datasets):
            raise ValueError("at least one mix_ratio in train_datasets must be above 0")
        return self


class VcrPretrainOptions(PretrainOptions):
    @model_validator(mode="after")
    def _has_no_matching_task(self) -> Self:
        if any("itm" in data.tasks for data in self.train_datasets + self.val_datasets):
            raise ValueError("pre-training on VCR has no itm task; remove it from tasks")
        return self


OPTIONS_OF_TASK: dict[str, type[Options]] = {
    "vqa": VqaOptions,
    "ve": VeOptions,
    "nlvr2": Nlvr2Options,
    "itm": ItmOptions,
    "itm_hard_negatives": HardNegativeOptions,
    "re": ReOptions,
    "vcr": VcrOptions,
    "pretrain": PretrainOptions,
    "pretrain_vcr": VcrPretrainOptions,
}
