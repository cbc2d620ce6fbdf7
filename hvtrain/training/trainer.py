"""The public face of training: steps, the loop, evaluation and checkpoints."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from hvtrain.checkpoint.contents import Checkpointer
from hvtrain.checkpoint.data_position import DataPosition
from hvtrain.checkpoint.identity import Identity
from hvtrain.checkpoint.reader import Checkpoint
from hvtrain.checkpoint.run_folder import RunFolder
from hvtrain.control.guard import guard
from hvtrain.control.liveness import DEFAULT_TIMEOUT
from hvtrain.data.plain import require_divided
from hvtrain.errors import InputError, require_choice, require_count, shared
from hvtrain.faults.log import FaultLog
from hvtrain.optim.offload import require_offloadable
from hvtrain.optim.scaler import LossScaler
from hvtrain.optim.scaling import LossScaling
from hvtrain.optim.several import Optimizers, Schedulers, as_list
from hvtrain.pipeline.batches import Microbatches
from hvtrain.pipeline.pipeline import Pipeline
from hvtrain.pipeline.proof.prover import Prover
from hvtrain.randomness import randomness_kept
from hvtrain.training.arguments import (
    check_numbers,
    check_parts,
    check_state,
    check_whole_batch_loss,
)
from hvtrain.training.batch import Loaded
from hvtrain.training.display import Scalars
from hvtrain.training.evaluation import (
    Evaluation,
    EvaluationSetting,
    InterruptedEvaluationError,
    MeanLoss,
    MetricsFunction,
    Predictions,
    Totals,
)
from hvtrain.training.limits import Limits
from hvtrain.training.loop import Loop
from hvtrain.training.losses import LossFunction
from hvtrain.training.model_state import ModelState
from hvtrain.training.optimizer_trial import require_shardable
from hvtrain.training.recovery import Recovery
from hvtrain.training.resuming import Resuming
from hvtrain.training.saving import Saving
from hvtrain.training.step import StepOptions, Stepper, StepResult
from hvtrain.training.stopping import Stopping
from hvtrain.tree import map_tensors
from hvtrain.weights.levels import find_level

log = logging.getLogger("hvtrain")


class Trainer:
    """Trains a pipeline. Every rank makes one, and calls its methods in the same order.

    Args:
        pipe: The model, as a `Pipeline`.
        optimizer: Over `pipe.parameters()`; a list of them; or None to evaluate only.
        loss_fn: From `(output, target)` to a mean, to `(sum, count)`, or to a dict with a "loss".
            By default, the model's own loss, weighted by its labelled tokens.
        opt_level: "O0" to "O3", as in apex, or "bf16".
        grad_norm: The limit on the gradient's norm over all stages, after the allreduce.
        scheduler: One or a list, stepped after every step.
        accumulate: Batches in an update.
        seed: For dropout and other randomness in the model. By default, rank 0's seed of PyTorch's.
        save_every: Steps between checkpoints. The end of `fit` and SIGTERM save in any case.
        trace: "stage", "off" or "module": how much is checked in every step.
        on_fault: "raise", or "skip" to drop a batch that gives a non-finite loss or gradient.
        output_dir: For checkpoints and fault reports.
        timeout: Seconds without progress that make a hang. By default 600, and then a hang in
            which no rank waits for another is only reported.
        loss_scale: A number or "dynamic", in place of the opt level's.
        max_skips: How many batches `on_fault="skip"` may drop in a run.
        keep_checkpoints: How many of the newest stay in `output_dir`.
        shard_optimizer: Whether each replica keeps only its share of the optimizer's state.
        offload_optimizer: Whether master weights and the optimizer's state live on the host.
        whole_batch_loss: Whether `loss_fn` gets a replica's joined outputs, once in a step. With
            "all", it gets those of all replicas.
        state: More objects to save and resume, by name, such as an EMA.
        tensorboard: A folder for TensorBoard's scalars.
        on_finding: From a kind of finding to "ignore", "warn" (the default) or "raise".
    """

    def __init__(
        self,
        pipe: Pipeline,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        loss_fn: LossFunction | None = None,
        opt_level: str = "O0",
        grad_norm: float | None = None,
        scheduler: Any = None,
        accumulate: int = 1,
        seed: int | None = None,
        save_every: int | None = None,
        trace: str = "stage",
        on_fault: str = "raise",
        output_dir: str | PathLike[str] | None = None,
        timeout: float | None = None,
        *,
        loss_scale: float | str | None = None,
        max_skips: int = 10,
        keep_checkpoints: int = 3,
        shard_optimizer: bool = False,
        offload_optimizer: bool = False,
        whole_batch_loss: bool | Literal["all"] = False,
        state: Mapping[str, Any] | None = None,
        tensorboard: str | PathLike[str] | None = None,
        on_finding: Mapping[str, str] | None = None,
    ) -> None:
        optimizers = Optimizers(as_list(optimizer))
        self._schedulers = Schedulers()
        self.pipe = pipe
        self.optimizer = optimizer
        self.scheduler = scheduler
        check_parts(pipe, optimizers, loss_fn, self._schedulers)
        self._timeout_given = timeout is not None
        if timeout is None:
            timeout = DEFAULT_TIMEOUT
        check_numbers(grad_norm, timeout, save_every, output_dir)
        if state is None:
            state = {}
        check_state(state)
        for each in optimizers:
            if shard_optimizer:
                require_shardable(each, pipe.split_model.layout.distinct_workers()[0].device)
            if offload_optimizer:
                require_offloadable(each)
        check_whole_batch_loss(whole_batch_loss, loss_fn)
        level = find_level(opt_level).for_weights_of(pipe.model).for_buffers_of(pipe.model)
        require_choice("trace", trace, ("off", "stage", "module"))
        require_choice("on_fault", on_fault, ("raise", "skip"))
        require_count("accumulate", accumulate)
        if seed is not None:
            require_count("seed", seed, minimum=0)
        require_count("max_skips", max_skips)
        require_count("keep_checkpoints", keep_checkpoints)
        scaler = LossScaler(level.loss_scale if loss_scale is None else loss_scale)
        skips = max_skips if on_fault == "skip" else 0
        scale = "dynamic" if scaler.dynamic else scaler.scale

        self._model = model = pipe.split_model
        self._mesh = mesh = model.mesh
        self._accumulate = accumulate
        self._loss_fn = loss_fn
        self._timeout = timeout
        self._output_dir = Path(output_dir) if output_dir else None
        self._faults = FaultLog(mesh, self._output_dir, on_finding)
        self._data = DataPosition(mesh)
        self._pending: list[tuple[Any, Any]] = []
        self._state = ModelState(model, optimizers)
        folder = None
        agreed: list[Any] = [opt_level, scale, grad_norm, accumulate, save_every, trace, skips]
        agreed += [shard_optimizer, whole_batch_loss, tensorboard is None, self._faults.on_finding]
        agreed += [offload_optimizer, pipe.batching.prove, pipe.batching.is_chosen]
        with self._guarded("set-up"):
            description = model.description(pipe.microbatches)
            mesh.world.require_agreement(description | {"Trainer's options": str(agreed)})
            if self._output_dir is not None:
                folder = RunFolder(mesh, self._output_dir, keep_checkpoints)
                folder.open()
                if optimizers:
                    folder.require_shared()
            self._identity = Identity(model, seed)
            self._scalars = None if tensorboard is None else Scalars(mesh, Path(tensorboard))
            self._state.set_up(level, sharded=shard_optimizer, offloaded=offload_optimizer)
        layout = [pipe.num_stages, pipe.microbatches, pipe.schedule, mesh.replicas]
        recovery = Recovery(self._faults, skips, layout)
        scaling = LossScaling(scale)
        options = StepOptions(loss_fn, whole_batch_loss, grad_norm, seed, trace)
        prover = Prover(model, pipe.batching)
        stepper = Stepper(
            self._state, options, scaling, recovery, self._faults, prover, self._identity.torch_seed
        )
        self._stepper = stepper
        self._evaluation_prover = Prover(model, pipe.batching)
        self._evaluations = 0
        checkpointer = Checkpointer(
            model, optimizers, self._schedulers, state, self._data, stepper, self._identity
        )
        self._saving = Saving(checkpointer, stepper, folder, save_every)
        self._stopping = Stopping(checkpointer, stepper, self._saving)
        self._loop = Loop(
            mesh, self._data, stepper, self._saving, self._stopping, checkpointer.calls, accumulate
        )
        self._resuming = Resuming(checkpointer, self._identity, self._data, stepper)
        if level.uses_float16 and pipe.devices[0].type == "cpu" and mesh.rank == 0:
            log.warning("float16 is slow on a CPU; opt_level 'bf16' or 'O0' is faster there")

    @property
    def scheduler(self) -> Any:
        """As given. It may be replaced."""
        return self._scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._schedulers[:] = as_list(scheduler)

    @property
    def steps_done(self) -> int:
        """Skipped steps count too."""
        return self._stepper.steps_done

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The reports so far of faults that did not stop training."""
        return list(self._faults.findings)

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
        batches = [*self._pending, (inputs, target)]
        self._pending = []
        self._resuming.cancel()
        with self._guarded("input"):
            result = self._update(batches)
            if result is None:
                raise shared(InputError("The batch is empty on every rank."))
            self._stopping.after_step()
            self._saving.after_step()
            self._stopping.note_weights()
        return result

    def fit(
        self,
        loader: Iterable[Any],
        steps: int | None = None,
        on_step: Callable[[StepResult], None] | None = None,
        *,
        epochs: int | None = None,
        progress: bool = True,
        restart_epoch: bool = False,
    ) -> None:
        """Train, from the newest checkpoint if there is one and no step is done yet.

        Args:
            loader: From `job.loader`; or anything that yields this replica's dicts or
                `(inputs, target)` pairs, anew for each epoch.
            steps: How many are to be done in all.
            on_step: Called with each step's result.
            epochs: How many are to be done in all. With `steps` too, the first limit holds.
            progress: Whether rank 0 shows a progress bar, if it has a terminal.
            restart_epoch: Whether to begin a checkpoint's epoch again if the loader cannot go on
                from its position. That is refused otherwise.
        """
        limits = Limits(steps, epochs)
        self._state.require_optimizer()
        with self._guarded("loading"):
            require_divided(loader, self._mesh)
            if not self._resuming.reaches(loader, limits, self._resume):
                self._loop.pass_over(loader, limits)
                return
            self._loop.run(
                loader,
                limits,
                self._update,
                on_step,
                progress=progress,
                restart_epoch=restart_epoch,
            )
        if self._scalars is not None:
            self._scalars.flush()

    def stop(self) -> None:
        """From `on_step` on any rank: all save, if there is an `output_dir`, and `fit` returns."""
        self._stopping.stop()

    def evaluate(
        self, loader: Iterable[Any], metrics_fn: MetricsFunction | None = None
    ) -> dict[str, float]:
        """The sums of some metrics over all batches and replicas.

        Args:
            loader: Yields this replica's dicts or `(inputs, target)` pairs.
            metrics_fn: From a batch's `(output, target)` to a dict of sums. Without it, the result
                is `{"loss": ...}`: the mean over all labelled tokens of the model's own loss, or
                of `loss_fn` if the Trainer has one.
        """
        with self._guarded("evaluation"):
            setting = self._evaluation_setting()
            if metrics_fn is None:
                sums = self._run(MeanLoss(setting, self._loss_fn), loader)
            else:
                sums = self._run(Totals(setting, metrics_fn), loader)
            if self._mesh.replicas > 1 and self._state.optimizers and self.steps_done:
                self._stepper.verify(weights=False)
            return sums

    def predict(self, loader: Iterable[Any], fn: Callable[[Any, Any], Any]) -> list[Any]:
        """A result for each batch of every replica, on every rank, with its tensors on the CPU.

        Args:
            loader: Yields this replica's dicts or `(inputs, target)` pairs.
            fn: From a batch's `(output, target)` to what is to be kept of it.
        """
        with self._guarded("evaluation"):
            return self._run(Predictions(self._evaluation_setting(), fn), loader)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a checkpoint to the folder `path`, replacing one that is there."""
        with self._guarded("saving"):
            self._saving.save(Path(path).absolute())

    def load(self, path: str | PathLike[str]) -> None:
        """Go on from a checkpoint, or from the newest in an output folder, under any split."""
        with self._guarded("loading a checkpoint"):
            self._saving.load(Path(path).absolute())
        self._state.forget_placement()
        self._data.forget_beginning()
        self._resuming.cancel()
        self._pending = []

    def resume(self) -> bool:
        """Go on from the newest intact checkpoint in `output_dir`; say whether there was one."""
        resumed = self._resume(check=None)
        if resumed:
            self._data.forget_beginning()
            self._resuming.cancel()
        return resumed

    def _resume(self, check: Callable[[Checkpoint], None] | None) -> bool:
        with self._guarded("loading a checkpoint"):
            resumed = self._saving.resume(check)
        self._state.forget_placement()
        return resumed

    def _evaluation_setting(self) -> EvaluationSetting:
        self._evaluations += 1
        must_stop = None
        if not self._pending and self._stopping.may_interrupt():  # no checkpoint holds them
            must_stop = self._stopping.is_short_of_time
        prover = self._evaluation_prover
        seed = self._stepper.seed
        return EvaluationSetting(
            self._model, prover, self._evaluations, self.steps_done, seed, must_stop
        )

    def _run(self, evaluation: Evaluation, loader: Iterable[Any]) -> Any:
        if evaluation.counts_examples:
            require_divided(loader, self._mesh)
        try:
            with randomness_kept():  # or the training data would depend on when this is called
                return evaluation.run(loader, self._faults)
        except InterruptedEvaluationError:
            self._stopping.interrupt()

    def _guarded(self, phase: str) -> AbstractContextManager[None]:
        self._mesh.progress.at(phase)
        return guard(self._mesh, self._timeout, self._output_dir, given=self._timeout_given)

    def _update(self, loaded: Loaded) -> StepResult | None:
        progress = self._mesh.progress
        stepper = self._stepper
        progress.step = self.steps_done + 1
        self._saving.before_step()
        self._stopping.before_step()
        with self._model.race_checked():
            result = stepper.step(loaded, self._stopping.is_asked())
        if result is not None:
            self._schedulers.step()
            if self._scalars is not None:
                self._scalars.write(result, stepper.measured)
        progress.at("between steps")
        return result


def _private_copy(inputs: Any, target: Any) -> tuple[Any, Any]:
    """The caller may refill its tensors before the update that uses them."""
    if isinstance(inputs, Microbatches):
        pairs = map_tensors(torch.clone, inputs.pairs)
        return Microbatches(pairs, inputs.weights, inputs.loss_id), target
    return map_tensors(torch.clone, (inputs, target))
