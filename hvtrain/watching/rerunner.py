"""Run a step's passes again on this rank, serially, and leave no mark."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hvtrain.comm.mesh import Mesh
from hvtrain.control.exceptions import describe_failure
from hvtrain.devices.cuda_checker import CudaRaceChecker
from hvtrain.devices.memory import UnorderedAccessError
from hvtrain.internals import gradient_hooks
from hvtrain.trace.observer import Observer
from hvtrain.trace.origins import Origin, OriginTracker
from hvtrain.tree import flatten
from hvtrain.watching.blame import Outcome, could_be_a_mask
from hvtrain.watching.copies import Copies
from hvtrain.watching.passes import KeptCall, Passes
from hvtrain.watching.probes import Stages, unobserved
from hvtrain.watching.shards import gradients_set_aside, sharded_modules
from hvtrain.weights.saved import Saved
from hvtrain.weights.slots import all_slots, substituted


class Rerunner:
    running: ClassVar[bool] = False  # no block may keep what a rerun calls
    _open: ClassVar[list["Rerunner"]] = []  # one for each `watch` block

    def __init__(
        self, mesh: Mesh, model: nn.Module, stages: Stages, passes: Passes, copies: Copies
    ) -> None:
        self.model = model
        self.sharded = bool(sharded_modules(model))
        self._mesh = mesh
        self._stages = stages
        self._passes = passes
        self._copies = copies
        self._born: list[Origin | None] = []  # of the gradients of the pass in hand
        self.error: str | None = None  # that cut the latest rerun short
        self.has_drawn = False  # whether it used a generator that could not be set back

    @contextmanager
    def offered(self) -> Iterator[None]:
        """To the other blocks, since one model's NaN may first show in another's loss."""
        self._open.append(self)
        try:
            yield
        finally:
            self._open.remove(self)

    def trace(self, *, backward: bool, scale: float = 1) -> list[Outcome]:
        """All ranks call this together. The loss `scale` is taken out of the gradients."""
        outcomes = []
        calls = self._chosen()
        self.error = None
        self._copies.serialise = True
        try:
            with self._stand_ins(lambda weight: self._born.append(tracker.origin_of(weight.grad))):
                tracker = OriginTracker(self.model, self._mesh.progress, Observer())
                with tracker.tracking():
                    for call in calls:
                        outcomes.append(self._trace_pass(call, tracker, backward, scale))
        except Exception as error:  # it must not hide the fault
            self.error = f"{type(error).__name__}: {error}"
        finally:
            self._copies.serialise = False
        for origin in (origin for outcome in outcomes for origin in _origins(outcome)):
            origin["stage"] = self._stages.of_module(origin.get("name") or origin["module"])
        return outcomes

    def trace_others(self, *, backward: bool) -> list[Outcome]:
        outcomes = []
        for other in (other for other in self._open if other.model is not self.model):
            for outcome in other.trace(backward=backward):
                outcomes.append(outcome)
                for origin in _origins(outcome):
                    origin["model"] = type(other.model).__name__
        return outcomes

    def find_race(self) -> dict[str, Any] | None:
        """Both accesses of a race between CUDA streams, which need not strike again to be seen."""
        if self.sharded or not any(parameter.is_cuda for parameter in self.model.parameters()):
            return None  # simulated streams are checked as they run, and FSDP's not at all
        try:
            with self._stand_ins(lambda _: None), CudaRaceChecker().running():
                for call in self._chosen():
                    _backward(self._forward(call, call.inputs()[0]), call.gradients)
        except UnorderedAccessError as error:
            return describe_failure(error, self._mesh.progress.position)
        except Exception:  # the fault is reported without its accesses
            return None
        return None

    def _chosen(self) -> list[KeptCall]:
        kept = self._passes.kept
        wanted = {call.number for call in kept if call.reached or call.spoilt_output()}
        if self.sharded:  # each pass gathers weights, so all ranks must run the same ones
            offers = self._mesh.world.gather([list(wanted), [call.number for call in kept]])
            wanted = {number for numbers, _ in offers for number in numbers}
            wanted = wanted.intersection(*(held for _, held in offers))
        return [call for call in kept if call.number in wanted]

    def _forward(self, call: KeptCall, inputs: list[Tensor]) -> list[Tensor]:
        self._mesh.progress.at("replay", None, call.microbatch)
        args, kwargs = call.arguments(inputs)
        with call.surroundings():
            return flatten(self.model.get_submodule(call.part)(*args, **kwargs))[0]

    def _trace_pass(
        self, call: KeptCall, tracker: OriginTracker, backward: bool, scale: float
    ) -> Outcome:
        with unobserved(), torch.enable_grad():
            inputs, names = call.inputs()
        names += ["the loss's target"] * len(call.targets)
        tracker.entered(call.microbatch, inputs + call.targets, lambda: names)
        for index in call.computed:
            inputs[index].register_hook(lambda grad: self._born.append(tracker.origin_of(grad)))
            if origin := tracker.origin_of(inputs[index]):
                origin["receiver"] = call.part
        outputs = self._forward(call, inputs)
        used = [outputs[number] for number, _ in call.gradients] or outputs
        output, target = (
            min(filter(None, map(tracker.origin_of, tensors)), key=could_be_a_mask, default=None)
            for tensors in (used, call.targets)
        )
        vanished = output is None and call.spoilt_output()
        bad = [tracker.origin_of(gradient) is not None for _, gradient in call.gradients]
        self._born = []
        if call.unscaled:
            scale = 1
        if backward:
            # Zeros for what came in spoilt, because FSDP's other ranks need this pass too.
            pairs = zip(call.gradients, bad, strict=True)
            _backward(
                outputs, [(n, torch.zeros_like(g) if b else g / scale) for (n, g), b in pairs]
            )
        born = []
        if not all(bad):
            born = [origin for origin in self._born if origin]
        got_bad = any(bad) and scale == 1  # otherwise it may only have overflowed
        return Outcome(call, output, target, vanished, got_bad, born, _ranges(used))

    @contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        """On what the model and its hooks keep in Python, such as counters and generators."""
        with unobserved():
            saved = Saved.take([self.model], self._stages.devices)
        try:
            yield
        finally:
            with unobserved():
                self.has_drawn = saved.has_drawn()
                saved.restore()

    @contextmanager
    def _stand_ins(self, on_gradient: Callable[[Any], None]) -> Iterator[None]:
        """New leaves for the weights, on which Horovod and DDP have no hooks, and old buffers."""
        model = self.model
        saved = self._passes.buffers
        twins = {id(b): saved.get(name, b).clone() for name, b in model.named_buffers()}
        with ExitStack() as stack, torch.enable_grad():
            Rerunner.running = True
            stack.callback(setattr, Rerunner, "running", False)
            if self.sharded:  # FSDP puts its own tensors in the weights' places
                stack.enter_context(gradients_set_aside(model, on_gradient))
            else:
                stack.enter_context(self._leaving_no_mark())
                twins |= {id(p): _stand_in(p, on_gradient) for p in model.parameters()}
            slots = [slot for slot in all_slots([model]) if id(slot.tensor) in twins]
            with substituted(slots, [twins[id(slot.tensor)] for slot in slots]):
                yield


def _stand_in(parameter: Tensor, on_gradient: Callable[[Tensor], None]) -> Tensor:
    twin = nn.Parameter(parameter.detach(), parameter.requires_grad)
    if parameter.requires_grad:
        twin.register_post_accumulate_grad_hook(on_gradient)
        for hook in gradient_hooks(parameter):
            twin.register_hook(hook)
    return twin


def _backward(outputs: list[Tensor], gradients: list[tuple[int, Tensor]]) -> None:
    """A GAN's loop may have frozen the weights since the pass."""
    if pairs := [(outputs[n], gradient) for n, gradient in gradients if outputs[n].requires_grad]:
        torch.autograd.backward([output for output, _ in pairs], [seed for _, seed in pairs])


def _origins(outcome: Outcome) -> Iterator[Origin]:
    return filter(None, (outcome.output, outcome.target, *outcome.gradients))


def _ranges(tensors: list[Tensor]) -> list[list[float]]:
    with unobserved():
        floats = [t for t in tensors if t.is_floating_point() and t.numel() and not t.is_sparse]
        return [[limit.item() for limit in torch.aminmax(tensor)] for tensor in floats[:4]]
