"""Trainable parameters that do not learn, and why.

All are sampled now and then. One that looks dead is measured in every step, and counts as dead only
in the steps in which its module runs, so that a rare expert or another task's head raises no alarm.
"""

import math
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.bits import as_flat, as_words
from hvtrain.faults.check import Finding, Numbers
from hvtrain.faults.evidence import Evidence, Learner
from hvtrain.faults.report import Report, make_report
from hvtrain.internals import no_function_modes
from hvtrain.trace.weights import Checked, measure_norms

PERIOD = 11  # steps; a prime, so that it meets each of several tasks that take turns
PATIENCE = 66  # steps
_NOTHING = 1e-8  # a gradient's largest element; this is Adam's usual epsilon
_CAUSES = {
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
        "Keep the weights in float32: call model.float() before training. Autocast, as in "
        "opt_level='bf16', still computes in half precision.",
    ),
    "absent": (
        "get gradients but never change, because no optimizer holds them",
        "Build the optimizer after the model's last change, or freeze them.",
    ),
}


class _Ran:
    """A forward pre-hook."""

    seen = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets one that does nothing."""
        return getattr, (nullcontext(), "__exit__")

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling():
            with no_function_modes():
                self.seen |= module.training and all(
                    a.numel() for a in args if isinstance(a, Tensor)
                )


@dataclass
class _Suspect:
    rate: float  # when it was first seen dead
    ran: _Ran = field(default_factory=_Ran)
    hook: Any = None
    steps: int = 0


class StalledParameter(Finding):
    kinds, fields = ("parameter-stalled",), "?"

    def __init__(self) -> None:
        self._suspects: dict[str, _Suspect] = {}
        self._still: dict[str, tuple[int, int, float]] = {}  # bits, since which sample, and rate
        self._revivals: Counter[str] = Counter()
        self._stalled: dict[str, list[Any]] = {}  # its cause, stage and dtype, until reported
        self._reported: set[str] = set()
        self._steps = 0

    def probe(self, evidence: Evidence) -> None:
        self._is_sample = (self._steps + 1) % PERIOD == 0
        own = evidence.learners if self._is_sample or self._suspects else ()
        self._chosen = [item for item in own if self._is_sample or item.name in self._suspects]
        gradients, self._factor, self._bits = [], 1.0, {}
        for item in self._chosen:
            gradient, self._factor = evidence.gradient_of(item)
            if gradient is not None:
                gradients.append(Checked(0, item.name, "", gradient, None, item.device, ()))
            if self._is_sample and (item.group is None or item.updated.itemsize == 2):
                bits = as_words(as_flat(item.updated), 8).sum()
                self._bits[item.name] = evidence.readout.add(item.device, [bits])
        self._largest = measure_norms(gradients, evidence.readout, math.inf)

    def summarise(self, evidence: Evidence) -> Numbers:
        return (bool(self._stalled),)

    def diagnose(self, evidence: Evidence, summaries: list[Numbers]) -> Report | None:
        report = self._report(evidence) if (True,) in summaries else None
        self._steps += 1
        largest = {item.name: size * self._factor for item, size in self._largest()}
        alive = {i.module for i in self._chosen if not largest.get(i.name, 0) < _NOTHING}
        for item in (item for item in self._chosen if item.name not in self._reported):
            size = largest.get(item.name, 0.0) if evidence.got_gradient(item) else None
            # A bias before a norm, or on attention's keys, has no effect and so no gradient.
            is_idle_bias = size is not None and "bias" in item.name and item.module in alive
            is_unlooked_up = size is not None and isinstance(item.module, nn.Embedding)
            if size is not None and not size < _NOTHING:
                self._acquit(item.name)
                self._follow_weight(item)
            elif not (is_idle_bias or is_unlooked_up) and self._revivals[item.name] < 2:
                self._follow_gradient(item, size)
        return report

    def close(self) -> None:
        for name in list(self._suspects):
            self._acquit(name)

    def _follow_gradient(self, item: Learner, size: float | None) -> None:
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
        suspect.ran.seen, suspect.rate = False, _rate(item)
        if suspect.steps >= PATIENCE:
            self._convict(item, "none" if size is None else "tiny" if size else "zero")

    def _follow_weight(self, item: Learner) -> None:
        if item.name not in self._bits or not item.updated.numel():
            return
        [bits], rate = self._bits[item.name], _rate(item)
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

    def _convict(self, item: Learner, cause: str) -> None:
        self._acquit(item.name)
        self._reported.add(item.name)
        self._stalled[item.name] = [cause, item.stage, str(item.updated.dtype).split(".")[-1]]

    def _report(self, evidence: Evidence) -> Report:
        """One cause at a time; another follows in the next step."""
        gathered = evidence.mesh.world.gather(self._stalled)
        first, (cause, stage, dtype) = next(item for own in gathered for item in own.items())
        holders = defaultdict(list)
        for rank, own in enumerate(gathered):
            for name in (name for name in own if own[name][0] == cause):
                holders[name].append(rank)
        self._stalled = {
            name: found for name, found in self._stalled.items() if name not in holders
        }
        names = ", ".join(f"'{name}'" for name in list(holders)[:4]) + ", ..." * (len(holders) > 4)
        what, advice = _CAUSES[cause]
        return make_report(
            "parameter-stalled",
            f"for {PATIENCE} steps, {len(holders)} trainable parameter(s) "
            f"{what.format(dtype=dtype)}: {names}.",
            advice,
            step=evidence.step,
            ranks=[rank for ranks in holders.values() for rank in ranks],
            stage=stage,
            module=first,
            phase="update" if cause in ("rounded", "absent") else "backward",
            evidence={"cause": cause, "parameters": list(holders)},
        )


def _rate(item: Learner) -> float:
    """1 where it is unknown, or is a tensor, which would have to be waited for."""
    rate = (item.group or {}).get("lr")
    return rate if isinstance(rate, int | float) else 1.0


CHECK = StalledParameter
