"""The one training loop, for every task."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

import hvtrain
from hvtrain.monitoring.monitor import Monitor, monitoring
from hvtrain.uniter.commands import runner
from hvtrain.uniter.commands.preflight import (
    RunData,
    describe_data,
    describe_update,
    device_memory,
    open_data,
)
from hvtrain.uniter.commands.ranks import join_job
from hvtrain.uniter.commands.run_folder import RunFolder
from hvtrain.uniter.config.options import Options
from hvtrain.uniter.data.corpus import Shard
from hvtrain.uniter.data.loader import UpdateLoader
from hvtrain.uniter.data.source import Source, Target
from hvtrain.uniter.model.weights import write_weights
from hvtrain.uniter.optim import build_optimizer, build_scheduler, learning_rate
from hvtrain.uniter.tasks.base import Task
from hvtrain.uniter.tasks.registry import make_task

logger = logging.getLogger(__name__)


def train(options: Options) -> None:
    job = join_job(options)
    folder = RunFolder(Path(options.output_dir))
    # Each `together` makes a refusal on one rank end all, so none waits in a later collective.
    with job.mesh.world.together():
        task = make_task(options, Shard(job.replica, job.replicas))
        if job.rank == 0:
            folder.require_usable(task)
        is_finished = job.rank == 0 and folder.record()["finished"]
    if any(job.gather(is_finished)):  # only rank 0 has looked
        logger.info("the run in %s has already finished; nothing to do", folder.path)
        return
    memory = device_memory(job)
    with job.mesh.world.together():
        data = open_data(task, memory)
        model = task.build_model()
    pipe = runner.build_pipeline(model, options)
    if pipe.devices[0].type == "cpu":
        runner.keep_freed_memory()
    with job.mesh.world.together():
        if job.rank == 0:
            layout = {"engine": job.engine, "replicas": job.replicas, "stages": pipe.num_stages}
            folder.start(task, layout)
    with monitoring(job, folder.log, options.num_train_steps) as monitor:
        logger.info("training %s in %s, engine %s", options.task, options.precision, job.engine)
        for line in describe_update(task, job.replicas) + describe_data(task, data):
            logger.info("%s", line)
        with closing(data.loader.assembler):
            _Run(job, task, data, pipe, folder, monitor).fit()


def build_trainer(
    pipe: "hvtrain.Pipeline", task: Task[Any], loader: UpdateLoader, output_dir: Path | None = None
) -> "hvtrain.Trainer":
    options = task.options

    def loss(output: Any, target: Target) -> Tensor:
        return loader.sources[target["source"]].objective.loss(output, target)

    save_every = None
    if output_dir:
        save_every = options.save_every or options.valid_steps
    optimizer = build_optimizer(pipe.named_parameters(), options, task.head_multiplier)
    return hvtrain.Trainer(
        pipe,
        optimizer,
        loss,
        opt_level=options.precision,
        grad_norm=None if options.grad_norm == -1 else options.grad_norm,
        scheduler=build_scheduler(optimizer, options),
        seed=options.seed,
        save_every=save_every,
        trace=options.trace,
        on_fault=options.on_fault,
        output_dir=output_dir,
        timeout=options.chosen_timeout,
    )


class _Run:
    """Every rank runs all of this. Only rank 0 has a monitor, and only it writes."""

    def __init__(
        self,
        job: "hvtrain.Job",
        task: Task[Any],
        data: RunData,
        pipe: "hvtrain.Pipeline",
        folder: RunFolder,
        monitor: Monitor | None,
    ) -> None:
        self._job = job
        self._task = task
        self._data = data
        self._pipe = pipe
        self._folder = folder
        self._monitor = monitor
        self._last_step: int = task.options.num_train_steps
        self._trainer = build_trainer(pipe, task, data.loader, folder.path)
        self._validated_step = 0
        if task.selects:
            data.loader.select = partial(task.select, score=partial(runner.score, job, pipe))

    def fit(self) -> None:
        self._trainer.fit(self._data.loader, self._last_step, self._after_step, progress=False)
        if self._validated_step != self._last_step:  # also after a resume at the last step
            self._validate_and_save(self._last_step)
        self._evaluate(self._data.final, self._last_step)
        with self._job.mesh.world.together():
            if self._monitor:
                self._folder.finish()
        logger.info("finished; the weights are in %s", self._folder.ckpt)

    def _after_step(self, result: "hvtrain.StepResult") -> None:
        step = result.step
        loader = self._data.loader
        options = self._task.options
        if self._monitor:
            source = loader.sources[loader.source_of(step - 1)].name
            # The original reports the loss of one accumulation step, not their sum.
            loss = math.nan if result.loss is None else result.loss
            loss /= loader.shape.batches * loader.shape.weight
            examples = loader.examples_served * self._job.replicas
            self._monitor.step(result, source, loss, learning_rate(step, options), examples)
        if self._period(step) > self._period(step - 1):
            self._validate_and_save(step)

    def _period(self, step: int) -> int:
        """How many epochs, or intervals of valid_steps, are complete after this step."""
        if self._task.validates_by_epoch:
            return step * self._data.loader.shape.batches // self._data.epoch_batches[0]
        return int(step // self._task.options.valid_steps)

    def _validate_and_save(self, step: int) -> None:
        self._validated_step = step
        scalars = self._evaluate(self._data.validation, step)
        weights = self._pipe.state_dict()  # every rank, since each sends its own stages
        with self._job.mesh.world.together():
            if self._monitor:
                for label in self._labels(step, scalars):
                    name = f"{self._task.checkpoint_prefix}_{label}.pt"
                    write_weights(self._folder.ckpt / name, weights)

    def _labels(self, step: int, scalars: dict[str, float]) -> list[object]:
        labels: list[object] = []
        if not self._task.validates_by_epoch:
            labels.append(step)
        else:
            if self._period(step) > self._period(step - 1):
                labels.append(self._period(step))
            if scalars["valid/acc"] > self._folder.best_before(step, "valid/acc"):
                labels.append("best")
        if step == self._last_step and self._task.saves_final_copy:
            labels.append(f"{step}_final")
        return labels

    def _evaluate(self, sources: Sequence[Source], step: int) -> dict[str, float]:
        scalars: dict[str, float] = {}
        options = self._task.options
        assembler = self._data.loader.assembler
        for source in sources:
            logger.info("validating %s at step %d", source.name or source.examples, step)
            started = time.monotonic()
            outcome = runner.evaluate(self._job, self._trainer, options, assembler, source)
            seconds = time.monotonic() - started
            with self._job.mesh.world.together():
                if self._monitor:
                    outcome.means["ex_per_s"] = outcome.examples / seconds
                    own = self._task.scalars(outcome)
                    headline = self._task.headline(outcome, own)
                    logger.info("validation finished in %d seconds, %s", seconds, headline)
                    self._monitor.scalars(step, own)
                    self._task.write_results(outcome, self._folder.results, step)
                    self._folder.add_validation(step, own)
                    scalars |= own
        return scalars
