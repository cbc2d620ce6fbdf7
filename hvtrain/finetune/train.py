"""`hvtrain train` for a fine-tune."""

import logging
import math
from functools import partial
from typing import Any

from torch import Tensor

import hvtrain
from hvtrain.devices.choose import gpus_have_bfloat16
from hvtrain.finetune.assembly import build_pipeline, build_trainer, join_job
from hvtrain.finetune.data.examples import collate, from_first_rank
from hvtrain.finetune.data.rows import with_task
from hvtrain.finetune.model import (
    build_skeleton,
    describe_model,
    quieten_libraries,
    require_weights,
)
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.finetune.preference import margins_of
from hvtrain.finetune.preflight import (
    Files,
    describe_training,
    open_tokenizer,
    padding_id,
    read_files,
    total_steps,
)
from hvtrain.finetune.run_folder import RunFolder
from hvtrain.finetune.samples import Samples
from hvtrain.monitoring.monitor import Monitor, monitoring

logger = logging.getLogger(__name__)


def train(options: FinetuneOptions) -> None:
    job = join_job(options)
    world = job.mesh.world
    quieten_libraries()
    precision = options.precision(has_bfloat16=all(job.gather(gpus_have_bfloat16())))
    # Only rank 0 reads the data. Each `from_first` and `together` makes its refusal every rank's.
    task = world.from_first(lambda: with_task(options).task)
    options = options.model_copy(update={"task": task})
    folder = RunFolder(options)
    with world.together():
        tokenizer = open_tokenizer(options)
    files, description = _read_on_first_rank(job, options, tokenizer, folder, precision)
    if world.from_first(lambda: folder.record()["finished"] and folder.model.exists()):
        logger.info("the run has already finished; its model is in %s", folder.model)
        return
    layout = {"engine": job.engine, "replicas": job.replicas, "stages": options.pipeline_stages}
    world.from_first(lambda: folder.start(files.digests(), layout))
    steps = total_steps(options, len(files.divide(options)[0]))
    with monitoring(job, folder.log, steps) as monitor:
        for line in description:
            logger.info("%s", line)
        logger.info(
            "training in %s on %d replica(s) of %d stage(s), engine %s",
            *(precision, job.replicas, options.pipeline_stages, job.engine),
        )
        pipe = build_pipeline(options, job, precision)
        trainer = build_trainer(pipe, options, precision, steps)
        _Run(job, options, files, tokenizer, trainer, folder, monitor).fit(steps)
        _export(job, options, pipe, tokenizer, folder)


def _read_on_first_rank(
    job: "hvtrain.Job", options: FinetuneOptions, tokenizer: Any, folder: RunFolder, precision: str
) -> tuple[Files, list[str]]:
    """Every rank gets the examples. Only rank 0 gets the lines that describe the run."""
    world = job.mesh.world
    train = None
    val = None
    description = []
    with world.together():
        if job.rank == 0:
            folder.require_usable({})  # what is quick to refuse comes before a long file
            description.append(describe_model(build_skeleton(options, precision), options))
            require_weights(options)
            files, lines = read_files(options, tokenizer)
            description += [*lines, *describe_training(options, files)]
            folder.require_usable(files.digests())
            train = files.train
            val = files.val
    train = from_first_rank(train, world)
    assert train is not None
    return Files(train, from_first_rank(val, world)), description


def _export(
    job: "hvtrain.Job",
    options: FinetuneOptions,
    pipe: "hvtrain.Pipeline",
    tokenizer: Any,
    folder: RunFolder,
) -> None:
    has_adapters = options.lora_rank is not None
    part = None
    if options.task == "dpo":
        part = "policy"
    if has_adapters:
        pipe.save_pretrained(folder.adapter, part=part)
    pipe.save_pretrained(folder.model, part=part, merge=has_adapters)
    with job.mesh.world.together():
        if job.rank == 0:
            tokenizer.save_pretrained(folder.model)
            if has_adapters:
                tokenizer.save_pretrained(folder.adapter)
            folder.finish()
    logger.info("finished; the model is in %s", folder.model)


class _Run:
    """Every rank runs all of this. Only rank 0 has a monitor, and only it writes the record."""

    def __init__(
        self,
        job: "hvtrain.Job",
        options: FinetuneOptions,
        files: Files,
        tokenizer: Any,
        trainer: "hvtrain.Trainer",
        folder: RunFolder,
        monitor: Monitor | None,
    ) -> None:
        self._job = job
        self._options = options
        self._trainer = trainer
        self._folder = folder
        self._monitor = monitor
        training, held_out = files.divide(options)
        padded = partial(collate, pad_id=padding_id(tokenizer))
        self._loader = job.loader(training, options.batch_size, shuffle=True, collate_fn=padded)
        self._held_out = None
        if held_out is not None:
            size = options.batch_size
            if options.task == "dpo":  # its metrics need whole logits, so one pair at a time
                size = min(size, job.replicas * trainer.pipe.microbatches)
            self._held_out = job.loader(held_out, size, collate_fn=padded)
        self._samples = Samples(held_out or training, tokenizer, options)
        self._evaluated_step = 0
        self._examples_seen = 0

    def fit(self, steps: int) -> None:
        if not self._job.mesh.world.from_first(self._folder.has_trained):
            self._evaluate(0)  # for the later figures to be compared with
        if self._monitor:
            self._monitor.start_clock()
        self._trainer.fit(self._loader, steps, self._after_step, progress=False)
        if self._evaluated_step != steps:  # also after a resume at the last step
            self._evaluate(steps)

    def _after_step(self, result: "hvtrain.StepResult") -> None:
        if self._monitor:
            self._examples_seen += self._options.batch_size
            loss = math.nan if result.loss is None else result.loss
            scheduler = self._trainer.scheduler  # which has moved on to the next step
            rate = scheduler.base_lrs[0] * scheduler.lr_lambdas[0](result.step - 1)
            self._monitor.step(result, "", loss, rate, self._examples_seen)
        if result.step % self._options.valid_steps == 0:
            self._evaluate(result.step)

    def _evaluate(self, step: int) -> None:
        self._evaluated_step = step
        if self._held_out is not None:
            means = self._measure(self._held_out)
            self._job.mesh.world.from_first(lambda: self._report(step, means))
        self._samples.show(self._trainer.pipe)

    def _measure(self, loader: Any) -> dict[str, float]:
        if self._options.task == "sft":
            return self._trainer.evaluate(loader)
        sums = self._trainer.evaluate(
            loader, partial(_sums_over_pairs, beta=self._options.dpo_beta)
        )
        pairs = sums.pop("pairs")
        return {name: total / pairs for name, total in sums.items()}

    def _report(self, step: int, means: dict[str, float]) -> None:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in means.items())
        logger.info("step %d: held-out %s", step, figures)
        scalars = {f"valid/{name}": value for name, value in means.items()}
        assert self._monitor is not None
        self._monitor.scalars(step, scalars)
        self._folder.add_validation(step, scalars)


def _sums_over_pairs(output: dict[str, Tensor], _: Any, beta: float) -> dict[str, Tensor | int]:
    margins = margins_of(output, beta)
    return {
        "loss": output["loss"] * len(margins),
        "accuracy": (margins > 0).sum(),
        "margin": margins.sum(),
        "pairs": len(margins),
    }
