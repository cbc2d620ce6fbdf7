"""The training loop."""

import warnings
from collections.abc import Callable, Iterable
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from hvtrain.amp.levels import find_level
from hvtrain.errors import InputError, require_choice
from hvtrain.pipeline.batches import as_pair
from hvtrain.pipeline.pipeline import Pipeline
from hvtrain.pipeline.plan import Failure
from hvtrain.training.attempt import Batch
from hvtrain.training.evaluation import Evaluation, MetricsFunction
from hvtrain.training.fault_log import FaultLog
from hvtrain.training.losses import LossFunction
from hvtrain.training.model_state import ModelState
from hvtrain.training.update import Options, StepResult, Updater


class Trainer:
    """Trains a pipeline on every replica. docs/training.md explains the arguments."""

    def __init__(
        self,
        pipe: Pipeline,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFunction,
        opt_level: str = "O0",
        grad_norm: float | None = None,
        scheduler: Any = None,
        accumulate: int = 1,
        seed: int = 0,
        save_every: int | None = None,
        trace: str = "stage",
        on_fault: str = "raise",
        output_dir: str | PathLike[str] | None = None,
        timeout: float = 600,
        *,
        loss_scale: float | str | None = None,
        max_skips: int = 10,
    ) -> None:
        level = find_level(opt_level)
        require_choice("trace", trace, ("off", "stage", "module"))
        require_choice("on_fault", on_fault, ("raise", "skip"))
        loss_scale = level.loss_scale if loss_scale is None else loss_scale
        self.pipe, self.optimizer, self.scheduler = pipe, optimizer, scheduler
        self._job = pipe._job
        self._accumulate, self._seed = accumulate, seed
        self._job._require_agreement(pipe._description())
        self._state = ModelState(pipe, optimizer, level)
        self._faults = FaultLog(self._job, None if output_dir is None else Path(output_dir))
        skips = max_skips if on_fault == "skip" else 0
        options = Options(loss_fn, level, loss_scale, grad_norm, seed, trace, skips)
        self._updater = Updater(self._state, options, self._faults)
        self._pending: list[Batch] = []

    @property
    def steps_done(self) -> int:
        return self._updater.steps_done

    def step(self, inputs: Any, target: Any = None) -> StepResult:
        self._pending.append((inputs, target))
        if len(self._pending) < self._accumulate:
            return StepResult(self.steps_done, None, None, 1.0, False)
        batches, self._pending = self._pending, []
        result = self._update(batches, None)
        assert result
        return result

    def fit(
        self,
        loader: Iterable[Any],
        steps: int,
        on_step: Callable[[StepResult], None] | None = None,
    ) -> None:
        epoch = 0
        while self.steps_done < steps:
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)
            items, began = iter(loader), self.steps_done
            while self.steps_done < steps:
                result = self._update([as_pair(i) for i in islice(items, self._accumulate)], None)
                if result is None:
                    break
                if on_step:
                    on_step(result)
            if began == self.steps_done:
                raise InputError("The loader yielded no batch on any rank.")
            epoch += 1
        self._updater.verify()

    def evaluate(self, loader: Iterable[Any], metrics_fn: MetricsFunction) -> dict[str, float]:
        evaluation = Evaluation(self.pipe, metrics_fn, self.steps_done, self._seed)
        return evaluation.run(loader, self._faults)

    def _update(self, batches: list[Batch], failure: Failure | None) -> StepResult | None:
        with self.pipe._checked():
            result = self._updater.update(batches, failure, False)
        if result is not None and self.scheduler is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.scheduler.step()
        return result
