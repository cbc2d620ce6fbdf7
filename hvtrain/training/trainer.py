"""The public face of training: steps, the loop, evaluation and checkpoints."""

import logging
import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from hvtrain.checkpoint.contents import Checkpointer
from hvtrain.checkpoint.data_position import DataPosition
from hvtrain.checkpoint.run_folder import RunFolder, find_checkpoint
from hvtrain.comm.progress import Position
from hvtrain.errors import InputError, require_choice, require_count, shared
from hvtrain.faults.exceptions import Failure, is_device_error
from hvtrain.faults.log import FaultLog
from hvtrain.faults.watchdog import guard
from hvtrain.optim.levels import find_level
from hvtrain.optim.scaler import LossScaler
from hvtrain.optim.scaling import LossScaling
from hvtrain.pipeline.batches import Microbatches
from hvtrain.pipeline.pipeline import Pipeline
from hvtrain.training.batch import Loaded
from hvtrain.training.evaluation import Evaluation, MetricsFunction
from hvtrain.training.losses import LossFunction
from hvtrain.training.model_state import ModelState
from hvtrain.training.recovery import Recovery
from hvtrain.training.step import StepOptions, Stepper, StepResult
from hvtrain.tree import map_tensors

log = logging.getLogger("hvtrain")


class Trainer:
    """Trains a pipeline. Every rank makes one, and calls its methods in the same order.

    Args:
        pipe: The model, as a `Pipeline`.
        optimizer: Over `pipe.parameters()`; None to evaluate only.
        loss_fn: From `(output, target)` to a mean, or to `(sum, count)`.
        opt_level: "O0" to "O3", as in apex, or "bf16".
        grad_norm: The limit on the gradient's norm over all stages, after the allreduce.
        scheduler: Stepped after every step.
        accumulate: Batches in an update.
        seed: For dropout and other randomness in the model.
        save_every: Steps between checkpoints; needs `output_dir`.
        trace: "stage", "off" or "module": how much is checked in every step.
        on_fault: "raise", or "skip" to drop a batch that gives a non-finite loss or gradient.
        output_dir: For checkpoints and fault reports.
        timeout: Seconds without progress that make a hang.
        loss_scale: A number or "dynamic", in place of the opt level's.
        max_skips: How many batches `on_fault="skip"` may drop in a run.
        keep_checkpoints: How many of the newest stay in `output_dir`.
    """

    def __init__(
        self,
        pipe: Pipeline,
        optimizer: torch.optim.Optimizer | None,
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
        keep_checkpoints: int = 3,
    ) -> None:
        _check_parts(pipe, optimizer, loss_fn, scheduler)
        _check_numbers(grad_norm, timeout, save_every, output_dir)
        level = find_level(opt_level)
        require_choice("trace", trace, ("off", "stage", "module"))
        require_choice("on_fault", on_fault, ("raise", "skip"))
        require_count("accumulate", accumulate)
        require_count("seed", seed, minimum=0)
        require_count("max_skips", max_skips)
        require_count("keep_checkpoints", keep_checkpoints)
        scaler = LossScaler(level.loss_scale if loss_scale is None else loss_scale)
        skips = max_skips if on_fault == "skip" else 0
        scale = "dynamic" if scaler.dynamic else scaler.scale

        self.pipe, self.optimizer, self.scheduler = pipe, optimizer, scheduler
        self._model = model = pipe.split_model
        self._mesh = mesh = model.mesh
        self._accumulate, self._seed, self._save_every = accumulate, seed, save_every
        self._timeout, self._output_dir = timeout, Path(output_dir) if output_dir else None
        self._pending: list[tuple[Any, Any]] = []
        self._saved_step: int | None = None
        self._state, self._folder = ModelState(model, optimizer), None
        shared_options = (opt_level, scale, grad_norm, accumulate, save_every, trace, skips)
        with self._guarded("set-up"):
            description = model.description(pipe.microbatches)
            mesh.world.require_agreement(description | {"Trainer's options": str(shared_options)})
            if self._output_dir is not None:
                self._folder = RunFolder(mesh, self._output_dir, keep_checkpoints)
                self._folder.open()
            self._state.set_up(level)
        self._faults, self._data = FaultLog(mesh, self._output_dir), DataPosition()
        layout = [pipe.num_stages, pipe.microbatches, pipe.schedule, mesh.replicas]
        recovery, scaling = Recovery(self._faults, skips, layout), LossScaling(scale)
        options = StepOptions(loss_fn, grad_norm, seed, trace)
        self._stepper = Stepper(self._state, options, scaling, recovery, self._faults)
        self._checkpointer = Checkpointer(model, optimizer, scheduler, self._data, self._stepper)
        if self._folder is not None and optimizer is not None and save_every:
            self._checkpointer.require_encodable()
        if level.uses_float16 and pipe.devices[0].type == "cpu" and mesh.rank == 0:
            log.warning("float16 is slow on a CPU; opt_level 'bf16' or 'O0' is faster there")

    @property
    def steps_done(self) -> int:
        """Skipped steps count too."""
        return self._stepper.steps_done

    def step(self, inputs: Any, target: Any = None) -> StepResult:
        """Train on this replica's batch. With `accumulate=N`, every Nth call does the work.

        Args:
            inputs: A tensor, the model's arguments as a tuple or a dict, or `Microbatches`.
            target: What `loss_fn` gets beside the output.
        """
        self._state.require_optimizer()
        if len(self._pending) + 1 < self._accumulate:
            self._pending.append(_private_copy(inputs, target))
            scale = self._stepper.scaling.scalers[0].scale
            return StepResult(self.steps_done, None, None, scale, False)
        batches, self._pending = [*self._pending, (inputs, target)], []
        with self._guarded("input"):
            result = self._update(batches)
            if result is None:
                raise shared(InputError("The batch is empty on every rank."))
            self._after_step()
        return result

    def fit(
        self,
        loader: Iterable[Any],
        steps: int,
        on_step: Callable[[StepResult], None] | None = None,
    ) -> None:
        """Train, from the newest checkpoint if there is one and no step is done yet.

        Args:
            loader: Yields this replica's `(inputs, target)` pairs, and starts again for each epoch.
            steps: How many are to be done in all.
            on_step: Called with each step's result.
        """
        require_count("steps", steps, minimum=0)
        self._state.require_optimizer()
        if self.steps_done == 0:
            self.resume()
        if self.steps_done == steps:
            self._data.belongs_to(loader)
        with self._guarded("loading"):
            empty_epochs = 0
            while self.steps_done < steps:
                result = self._update(self._load(loader))
                if result is not None:
                    empty_epochs = 0
                    if on_step is not None:
                        self._mesh.progress.at("on_step")
                        on_step(result)
                    self._after_step()
                    continue
                self._data.next_epoch()
                if (empty_epochs := empty_epochs + 1) > 1:
                    raise shared(InputError(_NO_DATA.format(epoch=self._data.epoch - 1)))
            if self._save_every:
                self._save_to_folder(must_succeed=True)
            else:
                self._verify()

    def evaluate(self, loader: Iterable[Any], metrics_fn: MetricsFunction) -> dict[str, float]:
        """The sums of some metrics over all batches and replicas.

        Args:
            loader: Yields this replica's `(inputs, target)` pairs.
            metrics_fn: From `(output, target)` to a dict of sums.
        """
        with self._guarded("evaluation"):
            evaluation = Evaluation(self._model, metrics_fn, self.steps_done, self._seed)
            return evaluation.run(loader, self.pipe.microbatches, self._faults)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a checkpoint to the folder `path`, replacing one that is there."""
        with self._guarded("saving"):
            self._verify()
            self._checkpointer.save(Path(path).absolute())

    def load(self, path: str | PathLike[str]) -> None:
        """Go on from a checkpoint, or from the newest in an output folder, under any split."""
        with self._guarded("loading a checkpoint"):
            found = self._mesh.world.from_first(lambda: str(find_checkpoint(Path(path).absolute())))
            self._checkpointer.load(Path(found))
        self._state.forget_placement()
        self._pending, self._saved_step = [], None

    def resume(self) -> bool:
        """Go on from the newest intact checkpoint in `output_dir`; say whether there was one."""
        with self._guarded("loading a checkpoint"):
            resumed = self._folder is not None and self._folder.resume(self._checkpointer)
        self._state.forget_placement()
        self._saved_step = self.steps_done if resumed else self._saved_step
        return resumed

    def _guarded(self, phase: str) -> AbstractContextManager[None]:
        self._mesh.progress.at(phase)
        return guard(self._mesh, self._timeout, self._output_dir)

    def _load(self, loader: Iterable[Any]) -> Loaded:
        progress = self._mesh.progress
        progress.step = self.steps_done + 1
        progress.at("loading")
        try:
            return self._data.take(loader, self._accumulate)
        except Exception as error:
            if progress.waiting_in is not None or is_device_error(error):
                raise
            return Failure(error, Position("loading"))

    def _update(self, loaded: Loaded) -> StepResult | None:
        progress = self._mesh.progress
        progress.step = self.steps_done + 1
        wants_stop = self._folder is not None and self._folder.wants_stop()
        with self._model.race_checked():
            result = self._stepper.step(loaded, self.pipe.microbatches, wants_stop)
        if result is not None and self.scheduler is not None:
            with warnings.catch_warnings():  # the first step may have been skipped
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.scheduler.step()
        progress.at("between steps")
        return result

    def _after_step(self) -> None:
        if self._stepper.stop_requested and self._folder is not None:
            self._save_to_folder(must_succeed=True)
            self._folder.clear_stop()
            if self._mesh.rank == 0:
                log.warning("stopped on request after step %d, and saved", self.steps_done)
            raise SystemExit(0)
        if self._save_every and self.steps_done % self._save_every == 0:
            self._save_to_folder(must_succeed=False)

    def _save_to_folder(self, *, must_succeed: bool) -> None:
        if self._folder is None or self._saved_step == self.steps_done:
            return
        self._mesh.progress.at("saving")
        self._verify()
        try:
            self._folder.save(self._checkpointer, self.steps_done)
            self._saved_step = self.steps_done
        except OSError as error:
            if must_succeed:
                raise
            if self._mesh.rank == 0:
                log.warning(
                    "could not save step %d; older checkpoints stay: %s", self.steps_done, error
                )

    def _verify(self) -> None:
        with self._model.race_checked():
            self._stepper.verify()


_NO_DATA = (
    "The loader yielded no batch on any rank in epoch {epoch}. Check the data set's size against "
    "the batch size; a generator serves one epoch only, so pass an iterable that starts again."
)


def _private_copy(inputs: Any, target: Any) -> tuple[Any, Any]:
    """The caller may refill its tensors before the update that uses them."""
    if isinstance(inputs, Microbatches):
        pairs = map_tensors(torch.clone, inputs.pairs)
        return Microbatches(pairs, inputs.weights, inputs.loss_id), target
    return map_tensors(torch.clone, (inputs, target))


def _check_parts(pipe: Any, optimizer: Any, loss_fn: Any, scheduler: Any) -> None:
    if not isinstance(pipe, Pipeline):
        raise InputError("Trainer needs a Pipeline first. Wrap the model: hvtrain.Pipeline(model).")
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer must be a torch optimizer, not a {type(optimizer).__name__}.")
    wrapped = isinstance(pipe.model, torch.nn.parallel.DistributedDataParallel)
    if wrapped or hasattr(optimizer, "skip_synchronize"):
        raise InputError(
            "Trainer reduces the gradients itself. Drop hvd.DistributedOptimizer and "
            "DistributedDataParallel, or keep your own loop and use hvtrain.watch."
        )
    own = set(pipe.model.parameters())
    for tensor in (t for group in getattr(optimizer, "param_groups", ()) for t in group["params"]):
        if tensor not in own:
            raise InputError(
                f"The optimizer holds a tensor of shape {list(tensor.shape)} that is not a "
                "parameter of the pipeline's model, so its gradient would not be reduced. Make it "
                "part of the model, and build a new optimizer from pipe.parameters()."
            )
    if not callable(loss_fn):
        raise InputError("loss_fn must be a function of (output, target).")
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise InputError("ReduceLROnPlateau needs a metric. Step it yourself, in fit's on_step.")


def _check_numbers(grad_norm: Any, timeout: Any, save_every: Any, output_dir: Any) -> None:
    if grad_norm is not None and not (isinstance(grad_norm, int | float) and grad_norm > 0):
        raise InputError(f"grad_norm={grad_norm!r} must be above 0, or None for no clipping.")
    if not (isinstance(timeout, int | float) and 1 <= timeout <= math.inf):
        raise InputError(f"timeout={timeout!r} must be a number of seconds, 1 or more.")
    if save_every is not None:
        require_count("save_every", save_every)
        if not output_dir:
            raise InputError("save_every needs an output_dir to save to.")
