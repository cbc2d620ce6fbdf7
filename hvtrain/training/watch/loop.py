"""`watch`: hook into the user's model, `backward()` and optimizer, and judge each step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvtrain.amp.optimizers import scaling_of
from hvtrain.comm.job import Job, current_job
from hvtrain.devices.memory import UnorderedAccessError
from hvtrain.devices.patching import intercepted
from hvtrain.errors import TrainingFault
from hvtrain.trace import watchdog
from hvtrain.trace.error_faults import local_report
from hvtrain.trace.report import Report
from hvtrain.trace.weight_checks import confirm_nonfinite, nonfinite_report
from hvtrain.training.fault_log import FaultLog
from hvtrain.training.watch.arguments import require_watchable, unwrap
from hvtrain.training.watch.backwards import Backwards
from hvtrain.training.watch.copies import Copies
from hvtrain.training.watch.evidence import Evidence, Scale, Watched
from hvtrain.training.watch.hooks import Hook
from hvtrain.training.watch.judge import Judge
from hvtrain.training.watch.milestones import Milestones
from hvtrain.training.watch.passes import Passes
from hvtrain.training.watch.probes import Stages, unobserved
from hvtrain.training.watch.reports import for_own_loop
from hvtrain.training.watch.streams import StreamChecks
from hvtrain.training.watch.waits import Waits
from hvtrain.training.watch.weights import Weights


@contextmanager
def watch(
    model: nn.Module,
    optimizer: Optimizer,
    output_dir: str | PathLike[str] | None = None,
    timeout: float = 600,
    *,
    compare_replicas: bool = True,
    check_streams: bool | None = None,
) -> Iterator[None]:
    """Around a whole training loop, on every rank: raise `TrainingFault` where one is born.

    It changes no result. docs/watch.md explains the arguments.
    """
    require_watchable(model, optimizer, timeout)
    job, folder = current_job(), None if output_dir is None else Path(output_dir)
    with watchdog.guard(job, timeout, folder):
        loop = _Loop(job, model, optimizer, folder, compare_replicas, check_streams)
        try:
            with loop.attached():
                yield
                loop.judge(None)
        except UnorderedAccessError as error:
            loop.raise_alone(local_report(job, error), error)


class _Loop:
    def __init__(
        self,
        job: Job,
        model: nn.Module,
        optimizer: Optimizer,
        folder: Path | None,
        compare_replicas: bool,
        check_streams: bool | None,
    ) -> None:
        self._job, self._optimizer, self._folder = job, optimizer, folder
        self._progress = job._progress
        self._hooked, model = unwrap(model)
        stages = Stages(model)
        self._passes = passes = Passes(model, stages)
        weights = Weights(
            model, optimizer, stages, tuple(range(job.size)) if compare_replicas else ()
        )
        copies = Copies(stages, lambda: self._progress.position)
        self._watched = Watched(
            job, model, stages, weights, passes, Backwards(model, passes), copies
        )
        self._judge, self._faults = Judge(self._watched), FaultLog(job, folder)
        self._waits, self._streams = Waits(self._progress), StreamChecks(check_streams)
        self._milestones = Milestones(self._progress, stages, self._streams)
        self._step = 1
        self._judging = False  # a replay calls the model and `backward` too
        self._judged = False  # whether the gradients in hand have been
        self._reducing = False
        self._grad_scaler: Any = None
        if compare_replicas:
            shapes = {item.name: list(item.tensor.shape) for item in weights.parameters()}
            job._require_agreement(shapes)

    @contextmanager
    def attached(self) -> Iterator[None]:
        model, optimizer = self._hooked, self._optimizer
        with ExitStack() as stack:
            attach = stack.enter_context
            enter, leave, save = map(Hook, (self._enter, self._leave, self._before_saving))
            attach(model.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            attach(model.register_forward_hook(leave, always_call=True))
            attach(self._watched.model.register_state_dict_pre_hook(save))
            attach(optimizer.register_step_pre_hook(self._before_step))
            attach(optimizer.register_step_post_hook(self._after_step))
            attach(intercepted(torch.autograd, "backward", self._backward))
            attach(intercepted(torch.amp.GradScaler, "step", self._scaler_step))
            if scaling := scaling_of(optimizer):
                scaling.on_skip.append(self._amp_skip)
                stack.callback(scaling.on_skip.remove, self._amp_skip)
            attach(self._watched.copies.attached())
            attach(self._waits.marked())
            attach(self._milestones.followed())
            if any(device.torch_device.type == "cuda" for device in self._watched.stages.devices):
                attach(self._streams.attached())
            stack.callback(self._passes.clear)
            self._begin_step()
            yield

    def judge(self, scale: Scale | None) -> None:
        """The step's verdict; with no `scale`, the last one. Every rank calls this."""
        watched, self._judging = self._watched, True
        try:
            self._milestones.await_all(self._waits.on_devices())
            self._progress.at("verdict")
            evidence = Evidence(watched, self._step, scale)
            if scale is not None:
                self._faults.history.record(
                    self._step, evidence.loss, evidence.scale, evidence.norms
                )
            if report := self._judge.examine(evidence):
                raise TrainingFault(self._faults.file(report, self._batches()))
        finally:
            self._judging, self._reducing = False, False
            watched.passes.clear()
            watched.backwards.clear()
        self._judged = True
        self._progress.at("update")

    def raise_alone(self, report: Report, cause: Exception | None) -> NoReturn:
        """For a fault that this rank met between verdicts. The watchdog tells the others."""
        report = for_own_loop(report)
        if watchdog._watchdog is None:
            watchdog.announce(report, self._folder)
        else:
            report = watchdog._watchdog.fail(report, cut_off=False)
        raise TrainingFault(report) from cause

    def _batches(self) -> list[Any]:
        with unobserved():
            return [
                (record.call(record.inputs()[0]), record.targets) for record in self._passes.kept
            ]

    def _begin_step(self) -> None:
        self._progress.step = self._step
        self._progress.at("input")

    def _end_step(self) -> None:
        if self._judged:
            self._judged = False
            self._step += 1
            self._begin_step()
            self._streams.between_steps()

    @torch._disable_dynamo
    def _enter(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._judging:
            self._passes.begin(args, kwargs)
            if not _inside_backward():
                self._progress.at("forward", None, self._passes.count)

    @torch._disable_dynamo
    def _leave(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if not self._judging:
            self._passes.end(output)
            if output is not None and not _inside_backward():  # None follows an exception
                self._milestones.pass_issued()

    def _backward(
        self,
        backward: Callable[..., None],
        tensors: Any,
        grad_tensors: Any = None,
        *a: Any,
        **k: Any,
    ) -> None:
        losses = _as_list(tensors)
        run = partial(backward, losses, grad_tensors, *a, **k)
        if self._judging or _inside_backward():
            return run()
        seeds = [None] * len(losses) if grad_tensors is None else _as_list(grad_tensors)

        def run_marked() -> None:
            with self._waits.in_backward(losses):
                run()
            self._milestones.pass_issued()

        self._progress.at("backward", None, max(0, self._passes.count - 1))
        scale = float(self._scale().value) if self._judge.doubts_overflow else None
        self._watched.backwards.run(run_marked, losses, seeds, scale)
        return self._progress.at("after backward")

    def _scale(self) -> Scale:
        if scaling := scaling_of(self._optimizer):
            return Scale(scaling.latest_scale, scaling.dynamic)
        if self._grad_scaler is not None and self._grad_scaler._scale is not None:
            return Scale(self._grad_scaler._scale, dynamic=True)
        return Scale()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        # Horovod's step reduces and then calls its parent's, so this hook runs on either side.
        if getattr(optimizer, "_should_synchronize", False) and not self._reducing:
            self._reducing = not self._judged
            return None
        if self._judged:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self.judge(self._scale())

        def judged_closure() -> Any:
            loss = closure()
            self.judge(self._scale())
            return loss

        if len(args) > 1:
            return (args[0], judged_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": judged_closure}

    def _after_step(self, *_: Any) -> None:
        self._end_step()

    def _scaler_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """After an overflow, a GradScaler never calls the optimizer."""
        if optimizer is self._optimizer and scaler.is_enabled():
            self._grad_scaler = scaler
            self.judge(self._scale())
        result = step(scaler, optimizer, *args, **kwargs)
        if optimizer is self._optimizer:
            self._end_step()
        return result

    def _amp_skip(self) -> None:
        self.judge(self._scale()._replace(overflowed=True))
        self._end_step()

    def _before_saving(self, *_: Any) -> None:
        """An update is otherwise checked by the next verdict, when a checkpoint may hold it."""
        if self._step == 1:
            return
        with unobserved():
            weights = self._watched.weights
            found = confirm_nonfinite(weights.without_masks(weights.parameters()))
        if report := nonfinite_report(self._step - 1, [[]] * self._job.rank + [found]):
            self.raise_alone(report, None)


def _inside_backward() -> bool:
    return torch._C._current_autograd_node() is not None


def _as_list(value: Any) -> list[Any]:
    is_one = isinstance(value, Tensor | torch.autograd.graph.GradientEdge)
    return [value] if is_one else list(value)
