"""Trainable parameters that do not learn, and why.

All are sampled now and then. One that looks dead is measured in every step, and counts as dead only
in the steps in which its module runs, so that a rare expert or another task's head raises no alarm.
"""

import math
import weakref
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.bits import as_flat, as_words
from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.record import Record
from hvtrain.internals import no_function_modes
from hvtrain.report import Hint, Report, advise, make_report
from hvtrain.trace.weights import measure_norms
from hvtrain.weights.weight import Weight

PERIOD = 11  # steps; a prime, so that it meets each of several tasks that take turns
PATIENCE = 66  # steps
_NOTHING = 1e-8  # a gradient's largest element; this is Adam's usual epsilon
_CAUSES: dict[str, tuple[Any, ...]] = {  # what the parameters do, and then the advice
    "none": (
        "get no gradient, although their modules run",
        "Look for detach(), no_grad, an output that the loss does not use, or torch.utils."
        "checkpoint on inputs that need no gradient: pass use_reentrant=False. If they are not "
        "meant to learn, freeze them.",
    ),
    "zero": (
        "get a gradient that is exactly zero",
        "Look for dead units, a factor or a mask of zero, and underflow in float16.",
    ),
    "tiny": (
        f"get a gradient that has been shrunk to under {_NOTHING:g}",
        "Look for clipping by a huge norm, a loss scale that is taken out twice, and saturated "
        "activations.",
    ),
    "rounded": (
        "get gradients but never change, because they are stored in {dtype}, which rounds each "
        "update away",
        "Keep the weights in float32: call model.float() before training.",
        Hint(
            "Autocast, as in opt_level='bf16', still computes in half precision.",
            about="opt_level='bf16'",
        ),
    ),
    "absent": (
        "get gradients but never change, because no optimizer holds them",
        "Build the optimizer after the model's last change, or freeze them.",
    ),
}


class _Hook:
    """A forward pre-hook that looks out for something."""

    seen = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets one that does nothing."""
        return getattr, (nullcontext(), "__exit__")

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling():
            with no_function_modes():
                self.seen |= self.look(module, [a for a in args if isinstance(a, Tensor)])

    def look(self, module: nn.Module, inputs: list[Tensor]) -> bool:
        raise NotImplementedError


class _Ran(_Hook):
    def look(self, module: nn.Module, inputs: list[Tensor]) -> bool:
        return module.training and all(tensor.numel() for tensor in inputs)


class _SideBySide(_Hook):
    """Whether two members of a list get the same inputs, as experts do and layers do not."""

    def __init__(self, members: nn.Module) -> None:
        self._latest: nn.Module | None = None
        self._inputs: list[weakref.ref[Tensor]] = []
        self.handles = [
            member.register_forward_pre_hook(self)
            for member in members.children()
            if list(member.parameters()) and not isinstance(member, torch.jit.ScriptModule)
        ]

    def look(self, module: nn.Module, inputs: list[Tensor]) -> bool:
        is_same = [id(earlier()) for earlier in self._inputs] == [id(tensor) for tensor in inputs]
        is_another = module is not self._latest
        self._latest = module
        self._inputs = [weakref.ref(tensor) for tensor in inputs]
        return bool(inputs) and is_same and is_another


@dataclass
class _Suspect:
    rate: float  # when it was first seen dead
    ran: _Ran = field(default_factory=_Ran)
    hook: Any = None
    steps: int = 0


class StalledParameter(Finding):
    kinds = ("parameter-stalled",)
    fields = "?"

    def __init__(self) -> None:
        self._suspects: dict[str, _Suspect] = {}
        self._still: dict[str, tuple[int, int, float]] = {}  # bits, since which sample, and rate
        self._revivals: Counter[str] = Counter()
        self._stalled: dict[str, list[Any]] = {}  # its cause, stage and dtype, until reported
        self._reported: set[str] = set()
        self._learning: set[nn.Module] = set()  # those that held a live weight at the last sample
        self._lists: dict[nn.Module, _SideBySide] = {}  # that hold a suspect
        self._idle: set[str] = set()  # the parameters of experts that no example is sent to
        self._steps = 0

    def probe(self, record: Record) -> None:
        self._is_sample = (self._steps + 1) % PERIOD == 0
        if self._is_sample or self._suspects:
            own = record.learners
        else:
            own = ()
        self._chosen = [item for item in own if self._is_sample or item.name in self._suspects]
        gradients = []
        self._bits = {}
        for item in self._chosen:
            gradient = record.reduced.get(item.number)
            if gradient is not None:
                gradients.append(item._replace(tensor=gradient))
            if self._is_sample and (item.group is None or item.updated.itemsize == 2):
                bits = as_words(as_flat(item.updated), 8).sum()
                self._bits[item.name] = record.readout.add(item.device, [bits])
        self._largest = measure_norms(gradients, record.readout, math.inf)

    def summarise(self, record: Record) -> Numbers:
        return (bool(self._stalled),)

    def diagnose(self, record: Record, summaries: list[Numbers]) -> Report | None:
        report = None
        if (True,) in summaries:
            report = self._report(record)
        self._steps += 1
        largest = {item.name: size * record.gradient_factor for item, size in self._largest()}
        dead = {item.name for item in self._chosen if largest.get(item.name, 0) < _NOTHING}
        dead_layers = {i.module for i in self._chosen if i.name in dead and not _is_bias(i)}
        if self._is_sample:
            self._learning = {m for i in self._chosen if i.name not in dead for m in i.path}
        for item in self._chosen:
            if item.name in self._reported:
                continue
            if item.number not in record.used and not record.status.was_used(item.number):
                self._follow_gradient(item, None)
            elif item.name not in dead:
                self._acquit(item.name)
                self._idle.discard(item.name)
                self._follow_weight(item)
            elif self._may_be_zero(item, dead_layers):
                self._acquit(item.name)
            else:
                self._follow_gradient(item, largest.get(item.name, 0.0))
        if not self._suspects:
            self._leave_lists()
        return report

    def close(self) -> None:
        for name in list(self._suspects):
            self._acquit(name)
        self._leave_lists()

    def _may_be_zero(self, item: Weight, dead_layers: set[nn.Module]) -> bool:
        # A bias before a norm, or on attention's keys, has no effect and so no gradient.
        if _is_bias(item) and item.module not in dead_layers:
            return True
        if item.name not in self._idle and self._is_in_idle_expert(item):
            self._idle.add(item.name)
        return item.name in self._idle or isinstance(item.module, nn.Embedding)

    def _is_in_idle_expert(self, item: Weight) -> bool:
        """A mixture may run all its experts, and mask their outputs."""
        for members, member in pairwise(item.path):
            is_list = isinstance(members, nn.ModuleList | nn.ModuleDict)
            if is_list and members in self._learning and member not in self._learning:
                if members not in self._lists:
                    self._lists[members] = _SideBySide(members)
                if self._lists[members].seen:
                    return True
        return False

    def _leave_lists(self) -> None:
        while self._lists:
            for handle in self._lists.popitem()[1].handles:
                handle.remove()

    def _follow_gradient(self, item: Weight, size: float | None) -> None:
        if self._revivals[item.name] >= 2:
            return
        if item.name not in self._suspects and not isinstance(item.module, torch.jit.ScriptModule):
            new = self._suspects[item.name] = _Suspect(_rate(item))
            new.hook = item.module.register_forward_pre_hook(new.ran)
        if (suspect := self._suspects.get(item.name)) is None:
            return
        # While the rate is zero or rising, what LoRA's zero half feeds may be all but dead.
        is_excused = size is not None and (
            _rate(item) == 0 or (size and _rate(item) > suspect.rate)
        )
        suspect.steps += suspect.ran.seen and not is_excused
        suspect.ran.seen = False
        suspect.rate = _rate(item)
        if suspect.steps < PATIENCE:
            return
        if size is None:
            self._convict(item, "none")
        elif size == 0:
            self._convict(item, "zero")
        else:
            self._convict(item, "tiny")

    def _follow_weight(self, item: Weight) -> None:
        if item.name not in self._bits or not item.updated.numel():
            return
        [bits] = self._bits[item.name]
        rate = _rate(item)
        before, since, rate_before = self._still.get(item.name, (None, 0, 0.0))
        if bits != before or rate > rate_before or rate == 0:
            since = self._steps
        self._still[item.name] = bits, since, rate
        if self._steps - since >= PATIENCE:
            self._convict(item, "absent" if item.group is None else "rounded")

    def _acquit(self, name: str) -> None:
        if suspect := self._suspects.pop(name, None):
            suspect.hook.remove()
            self._revivals[name] += suspect.steps > 0  # one that comes and goes is rarely used

    def _convict(self, item: Weight, cause: str) -> None:
        self._acquit(item.name)
        self._reported.add(item.name)
        self._stalled[item.name] = [cause, item.stage, str(item.updated.dtype).split(".")[-1]]

    def _report(self, record: Record) -> Report:
        """One cause at a time; another follows in the next step."""
        gathered = record.mesh.world.gather(self._stalled)
        first, (cause, stage, dtype) = next(item for own in gathered for item in own.items())
        holders = defaultdict(list)
        for rank, own in enumerate(gathered):
            for name in (name for name in own if own[name][0] == cause):
                holders[name].append(rank)
        self._stalled = {
            name: found for name, found in self._stalled.items() if name not in holders
        }
        names = ", ".join(f"'{name}'" for name in list(holders)[:4])
        if len(holders) > 4:
            names += ", ..."
        what, *advice = _CAUSES[cause]
        return make_report(
            "parameter-stalled",
            f"for {PATIENCE} steps, {len(holders)} trainable parameter(s) "
            f"{what.format(dtype=dtype)}: {names}.",
            advise(*advice, ruled_out=record.ruled_out),
            step=record.step,
            ranks=[rank for ranks in holders.values() for rank in ranks],
            stage=stage,
            module=first,
            phase="update" if cause in ("rounded", "absent") else "backward",
            evidence={"cause": cause, "parameters": list(holders)},
        )


def _is_bias(item: Weight) -> bool:
    return "bias" in item.name.rpartition(".")[2]


def _rate(item: Weight) -> float:
    """1 where it is unknown, or is a tensor, which would have to be waited for."""
    rate = (item.group or {}).get("lr")
    if isinstance(rate, int | float):
        return rate
    return 1.0


CHECK = StalledParameter
