"""The checks of a Trainer's arguments, so that none fails once training has begun."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hvtrain.errors import InputError, require_count, require_timeout
from hvtrain.optim.several import Optimizers
from hvtrain.optim.sharded import is_elementwise
from hvtrain.pipeline.pipeline import Pipeline
from hvtrain.training.optimizer_trial import require_separable

_UNFIT = {
    "LBFGS": "evaluates the loss again and again within a step. Use another optimizer",
    "SparseAdam": "needs sparse gradients, and the Trainer's are dense. Use Adam",
    "ZeroRedundancyOptimizer": "communicates itself. Use its inner one with shard_optimizer=True",
}


def check_parts(pipe: Any, optimizers: Optimizers, loss_fn: Any, schedulers: list[Any]) -> None:
    if not isinstance(pipe, Pipeline):
        raise InputError("Trainer needs a Pipeline first. Wrap the model: hvtrain.Pipeline(model).")
    wrapped = isinstance(pipe.model, torch.nn.parallel.DistributedDataParallel)
    if wrapped or any(hasattr(optimizer, "skip_synchronize") for optimizer in optimizers):
        raise InputError(
            "Trainer reduces the gradients itself. Drop hvd.DistributedOptimizer and "
            "DistributedDataParallel, or keep your own loop and use hvtrain.watch."
        )
    for optimizer in optimizers:
        _check_optimizer(optimizer)
        for group in optimizer.param_groups:
            group["params"] = [p for p in group["params"] if p is not pipe.placeholder]
        if pipe.split_model.mesh.stages > 1:
            require_separable(optimizer, pipe.split_model.layout.distinct_workers()[0].device)
        if pipe.split_model.slices.cuts and not is_elementwise(optimizer):
            raise InputError(
                f"tensor_parallel gives each rank slices of the weights, but "
                f"{type(optimizer).__name__} may use whole tensors, as Muon, Adafactor and 8-bit "
                "optimizers do. Use one such as AdamW or, if it does update each element on its "
                "own, set optimizer.elementwise = True."
            )
    masters = (master for _, master in pipe.split_model.masters.pairs())  # of an earlier Trainer
    require_own_parameters(optimizers, {*pipe.model.parameters(), *masters})
    if loss_fn is not None and not callable(loss_fn):
        raise InputError("loss_fn must be a function of (output, target).")
    if any(isinstance(s, torch.optim.lr_scheduler.ReduceLROnPlateau) for s in schedulers):
        raise InputError(
            "ReduceLROnPlateau needs a metric. Step it yourself, in fit's on_step, and pass it as "
            "state={'plateau': plateau}, so that a resume restores it."
        )


def require_own_parameters(optimizers: Optimizers, own: set[Tensor]) -> None:
    seen: set[Tensor] = set()
    for optimizer in optimizers:
        held = {tensor for group in optimizer.param_groups for tensor in group["params"]}
        if strangers := held - own:
            tensor = strangers.pop()
            raise InputError(
                f"The optimizer holds a tensor of shape {list(tensor.shape)} that is not a "
                "parameter of the pipeline's model, so its gradient would not be reduced. Make it "
                "part of the model, and build a new optimizer from pipe.parameters()."
            )
        if shared := held & seen:
            tensor = shared.pop()
            raise InputError(
                f"Two optimizers hold one parameter, of shape {list(tensor.shape)}, which would be "
                "updated twice. Give each its own."
            )
        seen |= held


def check_numbers(grad_norm: Any, timeout: Any, save_every: Any, output_dir: Any) -> None:
    if grad_norm is not None and not (isinstance(grad_norm, int | float) and grad_norm > 0):
        raise InputError(f"grad_norm={grad_norm!r} must be above 0, or None for no clipping.")
    require_timeout(timeout)
    if save_every is not None:
        require_count("save_every", save_every)
        if not output_dir:
            raise InputError("save_every needs an output_dir to save to.")


def check_whole_batch_loss(whole_batch_loss: Any, loss_fn: Any) -> None:
    if isinstance(whole_batch_loss, str) and whole_batch_loss != "all":
        raise InputError(f"whole_batch_loss={whole_batch_loss!r} is not False, True or 'all'.")
    if whole_batch_loss and loss_fn is None:
        raise InputError(
            f"whole_batch_loss={whole_batch_loss!r} needs a loss_fn, to give the joined outputs to."
        )


def check_state(state: Any) -> None:
    rule = (
        "state must map names to objects that have state_dict() and load_state_dict(), as in "
        "state={'ema': ema}"
    )
    if not isinstance(state, Mapping):
        raise InputError(rule)
    for name, thing in state.items():
        can_save = hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
        if not (isinstance(name, str) and can_save):
            raise InputError(f"{rule}; {name!r} does not.")


def _check_optimizer(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer must be a torch optimizer, or a list of them, not a {name}.")
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _UNFIT:
            raise InputError(f"The Trainer cannot use {name}, which {_UNFIT[kind.__name__]}.")
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
    except TypeError:
        raise InputError(
            f"The Trainer cannot use {name}, whose step() needs arguments, such as a closure. Use "
            "another optimizer, or keep your own loop and use hvtrain.watch."
        ) from None
