"""Run a step's passes again on this rank, serially, and leave no mark."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.comm.progress import Progress
from hvtrain.devices.cuda_checker import CudaRaceChecker
from hvtrain.devices.memory import UnorderedAccessError
from hvtrain.faults.evidence import Findings
from hvtrain.faults.exceptions import describe_failure
from hvtrain.internals import gradient_hooks, tensor_tables
from hvtrain.trace.observer import Observer
from hvtrain.trace.origins import Origin, OriginTracker
from hvtrain.trace.readout import Readout
from hvtrain.tree import flatten
from hvtrain.watching.copies import Copies
from hvtrain.watching.passes import Pass, Passes
from hvtrain.watching.probes import unobserved


class Replay:
    def __init__(
        self, model: nn.Module, passes: Passes, copies: Copies, progress: Progress
    ) -> None:
        self._model, self._passes, self._copies, self._progress = model, passes, copies, progress

    def trace(self, bad_losses: list[int | None]) -> Findings:
        """The origins of non-finite values. `bad_losses` are micro-batches."""
        finding: Findings = {"losses": [], "gradients": [], "outside": [], "error": None}
        self._copies.serialise = True
        try:
            with self._stand_ins() as weights:
                tracker = OriginTracker(self._model, self._progress, Observer())
                with tracker.tracking():
                    for record in self._reached():
                        self._trace_pass(record, tracker, finding, record.microbatch in bad_losses)
                found = (tracker.origin_of(w.grad) for w in weights if w.grad is not None)
                finding["gradients"] += [origin for origin in found if origin]
        except Exception as error:  # it must not hide the fault
            finding["error"] = f"{type(error).__name__}: {error}"
        finally:
            self._copies.serialise = False
        with unobserved():
            self._copies.read(readout := Readout())
            readout.fetch()
        return finding | {"mismatches": self._copies.mismatches(), "links": self._copies.links()}

    def find_race(self) -> dict[str, Any] | None:
        """Both accesses of a race between CUDA streams, which need not strike again to be seen."""
        if not any(parameter.is_cuda for parameter in self._model.parameters()):
            return None  # simulated streams are checked as they run
        try:
            with self._stand_ins(), CudaRaceChecker().running():
                for record in self._reached():
                    _backward(record, self._forward(record, record.inputs()[0]))
        except UnorderedAccessError as error:
            return describe_failure(error, self._progress.position)
        except Exception:  # the fault is reported without its accesses
            return None
        return None

    def _reached(self) -> Iterator[Pass]:
        for record in list(self._passes.kept):
            if record.reached:
                self._progress.at("replay", None, record.microbatch)
                yield record

    def _forward(self, record: Pass, inputs: list[Tensor]) -> list[Tensor]:
        args, kwargs = record.call(inputs)
        with record.surroundings():
            return flatten(self._model(*args, **kwargs))[0]

    def _trace_pass(
        self, record: Pass, tracker: OriginTracker, finding: Findings, bad_loss: bool
    ) -> None:
        with unobserved(), torch.enable_grad():
            inputs, names = record.inputs()
        names += ["the loss's target"] * len(record.targets)
        tracker.entered(record.microbatch, inputs + record.targets, lambda: names)
        outputs = self._forward(record, inputs)
        used = [outputs[number] for number, _ in record.gradients] or outputs
        causes = [origin for t in used + record.targets if (origin := tracker.origin_of(t))]
        outside = {"microbatch": record.microbatch, "ranges": _ranges(used)}
        if not causes and record.spoilt_output():
            return  # it did not recur
        if bad_loss and causes:
            finding["losses"].append(min(causes, key=_could_be_a_mask))
        elif bad_loss:
            finding["outside"].append(outside | {"phase": "forward"})
        elif not any(tracker.origin_of(gradient) for _, gradient in record.gradients):
            _backward(record, outputs)
        elif causes := [origin for origin in causes if not _could_be_a_mask(origin)]:
            finding["gradients"].append(causes[0])
        else:
            finding["outside"].append(outside | {"phase": "backward", "unscaled": record.unscaled})

    @contextmanager
    def _stand_ins(self) -> Iterator[list[Tensor]]:
        """New leaves for the weights, on which Horovod and DDP have no hooks, and old buffers."""
        model, saved = self._model, self._passes.buffers
        weights = {id(parameter): _stand_in(parameter) for parameter in model.parameters()}
        buffers = {id(b): saved.get(name, b).clone() for name, b in model.named_buffers()}
        with ExitStack() as stack, torch.enable_grad():
            for module in model.modules():
                for table, twins in zip(tensor_tables(module), (weights, buffers), strict=True):
                    for key, tensor in list(table.items()):
                        if tensor is not None:
                            stack.callback(table.__setitem__, key, tensor)
                            table[key] = twins[id(tensor)]
            yield list(weights.values())


def _stand_in(parameter: Tensor) -> Tensor:
    twin = nn.Parameter(parameter.detach(), parameter.requires_grad)
    for hook in gradient_hooks(parameter) if parameter.requires_grad else ():
        twin.register_hook(hook)
    return twin


def _backward(record: Pass, outputs: list[Tensor]) -> None:
    if record.gradients:
        numbers, gradients = zip(*record.gradients, strict=True)
        torch.autograd.backward([outputs[number] for number in numbers], gradients)


def _could_be_a_mask(origin: Origin) -> bool:
    return origin["value"] == "-inf"


def _ranges(tensors: list[Tensor]) -> list[list[float]]:
    with unobserved():
        floats = [t for t in tensors if t.is_floating_point() and t.numel() and not t.is_sparse]
        return [[limit.item() for limit in torch.aminmax(tensor)] for tensor in floats[:4]]
