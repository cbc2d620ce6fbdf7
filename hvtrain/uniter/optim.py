"""The original's optimizers, parameter groups and learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hvtrain.amp.fused import fused_class
from hvtrain.devices.choose import device_of
from hvtrain.internals import fused_adamw_
from hvtrain.uniter.config.options import Options

_EXEMPT_FROM_DECAY = ("bias", "LayerNorm.weight")
_RATE_FLOOR = 1e-8
_EPSILON = {"adam": 1e-8, "adamw": 1e-6}


class AdamW(Optimizer):
    """AdamW with epsilon added before the bias correction, and the decay applied after the step.

    A parameter that has had a gradient once keeps moving, as if absent ones were zero.
    """

    elementwise = True  # so it can be sharded

    def __init__(
        self, params: Any, lr: float, betas: tuple[float, float], eps: float = _EPSILON["adamw"]
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is None and not self.state.get(parameter):
                    continue
                state = self.state[parameter]
                if not state:
                    state["step"] = 0
                    state["exp_avg"] = torch.zeros_like(parameter)
                    state["exp_avg_sq"] = torch.zeros_like(parameter)
                state["step"] += 1
                alike[device_of(parameter), parameter.dtype, int(state["step"])].append(parameter)
            for (_, _, step), parameters in alike.items():
                self._update(parameters, step, group)

    def _update(self, parameters: list[Tensor], step: int, group: Mapping[str, Any]) -> None:
        # Rescaling epsilon, the rate and the decay turns PyTorch's rule into this one exactly,
        # and its fused kernel reads each tensor once where separate operations take seven passes.
        beta1, beta2 = group["betas"]
        kept = 1 - group["lr"] * group["weight_decay"]
        steps = parameters[0].new_full((), step, dtype=torch.float32)
        fused_adamw_(
            parameters,
            [torch.zeros_like(p) if p.grad is None else p.grad.contiguous() for p in parameters],
            [self.state[p]["exp_avg"] for p in parameters],
            [self.state[p]["exp_avg_sq"] for p in parameters],
            [],
            [steps] * len(parameters),
            lr=group["lr"] * kept,
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"] / kept,
            eps=group["eps"] / math.sqrt(1 - beta2**step),
            amsgrad=False,
            maximize=False,
        )


def _treat_absent_gradients_as_zero(optimizer: Optimizer) -> None:
    filled: list[Tensor] = []

    def fill(*_: Any) -> None:
        filled[:] = [p for p, state in optimizer.state.items() if state and p.grad is None]
        for parameter in filled:
            parameter.grad = torch.zeros_like(parameter)

    def empty(*_: Any) -> None:
        for parameter in filled:
            parameter.grad = None

    optimizer.register_step_pre_hook(fill)
    optimizer.register_step_post_hook(empty)


def build_optimizer(
    named_parameters: Iterable[tuple[str, Tensor]], options: Options, head_multiplier: float
) -> Optimizer:
    # Always these four groups, empty or not, so that every stage has the same ones.
    groups: dict[tuple[bool, bool], dict[str, Any]] = {
        (in_head, decays): {
            "params": [],
            "lr": options.learning_rate * (head_multiplier if in_head else 1),
            "weight_decay": options.weight_decay if decays else 0.0,
        }
        for in_head in (False, True)
        for decays in (True, False)
    }
    for name, parameter in named_parameters:
        decays = not any(part in name for part in _EXEMPT_FROM_DECAY)
        groups[not name.startswith("uniter."), decays]["params"].append(parameter)
    if options.fused_optimizer:
        optimizer = fused_class("FusedAdam")(
            list(groups.values()),
            lr=options.learning_rate,
            betas=options.betas,
            eps=_EPSILON[options.optim],
            adam_w_mode=options.optim == "adamw",
        )
    elif options.optim == "adamw":
        return AdamW(list(groups.values()), options.learning_rate, options.betas)
    else:
        kind = torch.optim.Adam if options.optim == "adam" else torch.optim.Adamax
        optimizer = kind(list(groups.values()), options.learning_rate, options.betas)
    _treat_absent_gradients_as_zero(optimizer)
    return optimizer


def learning_rate(update: int, options: Options) -> float:
    """The rate of update number `update`, counted from 1: a linear rise, then a linear fall."""
    warmup = options.warmup_steps
    total = options.num_train_steps
    if update < warmup:
        share = update / warmup
    else:
        share = (total - update) / max(total - warmup, 1)
    if share > 0:
        return options.learning_rate * share
    return _RATE_FLOOR


def build_scheduler(optimizer: Optimizer, options: Options) -> LambdaLR:
    return LambdaLR(
        optimizer, lambda done: learning_rate(done + 1, options) / options.learning_rate
    )
