"""`watch`: hook into the user's model, `backward()` and optimizer, and judge each step."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvtrain.amp.optimizers import scaling_of
from hvtrain.comm.mesh import Mesh
from hvtrain.control.exceptions import local_report
from hvtrain.control.guard import fail_alone, guard, start_watchdog
from hvtrain.control.liveness import DEFAULT_TIMEOUT
from hvtrain.devices.memory import UnorderedAccessError
from hvtrain.devices.patching import intercepted
from hvtrain.faults.checks.nonfinite_values import NonfiniteValues
from hvtrain.faults.checks.nonfinite_weights import nonfinite_report
from hvtrain.faults.judge import Judge
from hvtrain.faults.log import FaultLog
from hvtrain.faults.record import LastUpdate
from hvtrain.faults.status import Flag
from hvtrain.internals import current_node, scale_of
from hvtrain.job import current_job
from hvtrain.runs import begin_run, newest_run
from hvtrain.trace.weights import confirm_nonfinite
from hvtrain.watching.arguments import require_watchable, unwrap, unwrap_optimizer
from hvtrain.watching.calls import Calls
from hvtrain.watching.hooks import Hook
from hvtrain.watching.milestones import Milestones
from hvtrain.watching.probes import unobserved
from hvtrain.watching.recorder import Recorder, Scale, settings_of
from hvtrain.watching.rerunner import Rerunner
from hvtrain.watching.streams import StreamChecks
from hvtrain.watching.waits import Waits

log = logging.getLogger("hvtrain")

# What advice must not offer, since only the Trainer has it.
_NO_USE_HERE = (
    "on_fault='skip'",
    "trace='module'",
    "HVTRAIN_CHECK_STREAMS=1",
    "checkpoints",
    "loss_fn",
)


@contextmanager
def watch(
    model: nn.Module,
    optimizer: Optimizer,
    output_dir: str | PathLike[str] | None = None,
    timeout: float | None = None,
    *,
    compare_replicas: bool = True,
    check_streams: bool | None = None,
    on_finding: Mapping[str, str] | None = None,
) -> Iterator["Watch"]:
    """Around a whole training loop, on every rank: raise `TrainingFault` where one is born.

    It changes no result.

    Args:
        model: The module that the loop calls, whole or in parts. It may have been through DDP,
            fully_shard, torch.compile or accelerate's prepare.
        optimizer: The one that updates it.
        output_dir: For fault reports.
        timeout: Seconds without progress that make a hang. By default 600, and then a hang in
            which no rank waits for another is only reported.
        compare_replicas: Whether all ranks' weights must stay equal.
        check_streams: Whether CUDA streams run under the race checker, which is slow. By default
            they do for a few steps, once the loop is seen to switch streams.
        on_finding: From a kind of finding to "ignore", "warn" (the default) or "raise".
    """
    if timeout is None:
        limit = DEFAULT_TIMEOUT
    else:
        limit = timeout
    require_watchable(model, optimizer, limit)
    optimizer = unwrap_optimizer(optimizer)
    mesh = current_job().mesh
    folder = None
    if output_dir is not None:
        folder = Path(output_dir)
    faults = FaultLog(mesh, folder, on_finding)
    faults.ruled_out = list(_NO_USE_HERE)
    if check_streams:
        faults.ruled_out.append("check_streams=True")
    if not compare_replicas:  # an ensemble may well share its batches
        faults.on_finding.setdefault("duplicate-data", "ignore")
    with guard(mesh, limit, folder, given=timeout is not None):
        mesh.world.require_agreement({"on_finding": sorted(faults.on_finding.items())})
        ranks = start_watchdog(mesh).identities
        if folder is not None and mesh.rank == 0 and newest_run(folder).processes != ranks:
            begin_run(folder, ranks)  # so that `hvtrain report` leads with this run
        loop = _Loop(mesh, model, optimizer, faults, compare_replicas, check_streams)
        if compare_replicas:
            mesh.world.require_agreement(loop.shapes)
        try:
            with loop.attached():
                yield Watch(faults)
                loop.judge(None)
        except UnorderedAccessError as error:
            raise fail_alone(local_report(mesh, error), folder) from error


class Watch:
    """What `with watch(...) as w` gives."""

    def __init__(self, faults: FaultLog) -> None:
        self._faults = faults

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The reports so far of faults that did not stop training."""
        return list(self._faults.findings)


class _Loop:
    def __init__(
        self,
        mesh: Mesh,
        model: nn.Module,
        optimizer: Optimizer,
        faults: FaultLog,
        compare_replicas: bool,
        check_streams: bool | None,
    ) -> None:
        self._mesh = mesh
        self._optimizer = optimizer
        self._faults = faults
        self._progress = mesh.progress
        is_in_ddp = any(isinstance(module, DistributedDataParallel) for module in model.modules())
        self._last_update = LastUpdate(is_in_ddp, synced=None, settings={})
        hooked, model = unwrap(model)
        self._calls = Calls(hooked, model, self._enter, self._leave)
        self._model = model
        replicas = mesh.world if compare_replicas else mesh.alone
        self._recorder = recorder = Recorder(mesh, model, optimizer, replicas)
        self._passes = recorder.passes
        self._judge = Judge(faults, findings=True)
        if check_streams is None and recorder.rerunner.sharded:
            check_streams = False  # the streams that it switches to are FSDP's, not the user's
        self._waits = Waits(self._progress)
        self._streams = StreamChecks(check_streams)
        self._milestones = Milestones(self._progress, recorder.stages, self._streams)
        self._step = 1
        self._judged = False  # whether the gradients in hand have been
        self._reducing = False
        self._grad_scaler: Any = None
        self.shapes = {}
        for name, parameter in model.named_parameters():
            self.shapes[name] = str(list(parameter.shape))
            if not parameter.requires_grad:
                self.shapes[name] += " frozen"

    @contextmanager
    def attached(self) -> Iterator[None]:
        optimizer = self._optimizer
        with ExitStack() as stack:
            attach = stack.enter_context
            attach(self._calls.attached())
            attach(self._recorder.rerunner.offered())
            attach(self._model.register_state_dict_pre_hook(Hook(self._before_saving)))
            attach(optimizer.register_step_pre_hook(self._before_step))
            attach(optimizer.register_step_post_hook(self._end_step))
            attach(intercepted(torch.autograd, "backward", self._backward))
            attach(intercepted(torch.amp.GradScaler, "step", self._scaler_step))
            attach(intercepted(torch.amp.GradScaler, "unscale_", self._scaler_unscale))
            if scaling := scaling_of(optimizer):
                note_unscaling = self._recorder.backwards.note_unscaling
                scaling.on_unscale.append(note_unscaling)
                stack.callback(scaling.on_unscale.remove, note_unscaling)
                scaling.on_skip.append(self._amp_skip)
                stack.callback(scaling.on_skip.remove, self._amp_skip)
            attach(self._recorder.copies.attached())
            attach(self._recorder.own_gradients.attached())
            attach(closing(self._judge))
            attach(self._waits.marked())
            attach(self._milestones.followed())
            if any(device.torch_device.type == "cuda" for device in self._recorder.stages.devices):
                attach(self._streams.attached())
            stack.callback(self._passes.clear)
            self._begin_step()
            yield

    def judge(self, scale: Scale | None) -> None:
        """Check the step; with no `scale`, the last one. Every rank calls this."""
        recorder = self._recorder
        try:
            self._milestones.await_all(self._waits.on_devices())
            self._progress.at("verdict")
            with unobserved():
                record = recorder.record(self._step, scale, self._last_update)
                status = self._judge.agree(record)
            if scale is not None:
                self._faults.history.record(record, recorder.loss, recorder.scale, recorder.norms)
            self._judge.conclude(record)
            if self._mesh.size > 1:
                self._last_update = self._last_update._replace(
                    synced=self._waits.ddp_synced,
                    settings=settings_of(self._optimizer, recorder.scale),
                )
            if Flag.NONFINITE_GRADIENT in status.flags and self._mesh.rank == 0:
                log.info("step %d: gradient overflow at loss scale %g", self._step, recorder.scale)
        finally:
            self._reducing = False
            self._waits.ddp_synced = None
            recorder.clear()
        self._judged = True
        self._progress.at("update")

    def _begin_step(self) -> None:
        self._progress.step = self._step
        self._progress.at("input")

    def _end_step(self, *_: Any) -> None:
        if self._judged:
            self._judged = False
            self._step += 1
            self._begin_step()
            self._streams.between_steps()
            self._calls.between_steps()

    def _enter(self, part: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._passes.begin(part, args, kwargs)
        self._progress.at("forward", None, self._passes.microbatch(part))

    def _leave(self, output: Any) -> None:
        self._passes.end(output)
        if output is not None:  # None follows an exception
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
        if Rerunner.running or current_node() is not None:
            return run()
        if grad_tensors is None:
            seeds = [None] * len(losses)
        else:
            seeds = _as_list(grad_tensors)

        def run_marked() -> None:
            with self._waits.in_backward(losses):
                run()
            self._milestones.pass_issued()

        self._progress.at("backward", None, max(0, self._passes.count - 1))
        scale = None
        if self._judge.find(NonfiniteValues).doubts_overflow():  # a rerun may follow, at scale 1
            scale = float(self._scale().value)
        self._recorder.backwards.run(run_marked, losses, seeds, scale)
        self._progress.at("after backward")
        return None

    def _scale(self) -> Scale:
        if scaling := scaling_of(self._optimizer):
            return Scale(scaling.latest_scale, scaling.dynamic)
        if self._grad_scaler is not None and (scale := scale_of(self._grad_scaler)) is not None:
            return Scale(scale, dynamic=True)
        return Scale()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        # Horovod's step reduces and then calls its parent's, so this hook runs on either side.
        if getattr(optimizer, "_should_synchronize", False) and not self._reducing:
            self._reducing = not self._judged
            return None
        if self._judged:
            return None
        if len(args) > 1:
            closure = args[1]
        else:
            closure = kwargs.get("closure")
        if not callable(closure):
            return self.judge(self._scale())

        def judged_closure() -> Any:
            loss = closure()
            self.judge(self._scale())
            return loss

        if len(args) > 1:
            return (args[0], judged_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": judged_closure}

    def _scaler_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """After an overflow, a GradScaler never calls the optimizer."""
        if optimizer is self._optimizer and scaler.is_enabled():
            self._grad_scaler = scaler
            self._recorder.backwards.note_unscaling()
            self.judge(self._scale())
        result = step(scaler, optimizer, *args, **kwargs)
        if optimizer is self._optimizer:
            self._end_step()
        return result

    def _scaler_unscale(self, unscale: Callable[..., None], scaler: Any, optimizer: Any) -> None:
        if scaler.is_enabled():
            self._recorder.backwards.note_unscaling()
        unscale(scaler, optimizer)

    def _amp_skip(self) -> None:
        self.judge(self._scale()._replace(overflowed=True))
        self._end_step()

    def _before_saving(self, *_: Any) -> None:
        """An update is otherwise checked by the next verdict, when a checkpoint may hold it."""
        if self._step == 1:
            return
        with unobserved():
            inventory = self._recorder.inventory
            inventory.refresh()
            found = confirm_nonfinite(inventory.without_masks(inventory.checked))
        by_rank: list[list[Any]] = [[]] * self._mesh.rank + [found]
        if report := nonfinite_report(self._step - 1, by_rank, self._faults.ruled_out):
            raise fail_alone(report, self._faults.output_dir)


def _as_list(value: Any) -> list[Any]:
    is_one = isinstance(value, Tensor | torch.autograd.graph.GradientEdge)
    if is_one:
        return [value]
    return list(value)
