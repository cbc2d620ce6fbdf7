"""Give a model its level's casts, and keep it in step with its master weights."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.amp.casts import autocast
from hvtrain.comm.group import Group
from hvtrain.internals import REPLICATE, replica_for_data_parallel, running_ddp
from hvtrain.tree import map_tensors
from hvtrain.weights.levels import HALF_TYPES, OptLevel, widen
from hvtrain.weights.masters import MasterWeights
from hvtrain.weights.slots import weights_of


class CastModels:
    """Its methods are the models' hooks, so a deep copy of a model gets a copy of its own."""

    def __init__(
        self,
        level: OptLevel,
        models: list[nn.Module],
        optimizers: list[torch.optim.Optimizer],
        output_dtype: torch.dtype | None,
    ) -> None:
        together = nn.ModuleList(models)
        self._level = level = level.for_buffers_of(together)
        self._output_dtype = output_dtype
        self.masters = MasterWeights()
        self.masters.cast(level, together, optimizers)
        self.reduction_deferred = False  # whether the latest forward pass ran under no_sync()
        self._as_cast = {weight: weight.detach().clone() for weight, _ in self.masters.pairs()}
        self._settled = not self._as_cast
        for model in dict.fromkeys(models):
            self._cast_calls(model, model.forward)
            vars(model)[REPLICATE] = partial(self._replicate, model)
        for module in together.modules():
            if any(tensor.dtype in HALF_TYPES for tensor in weights_of(module).values()):
                # Through the base class, which TorchScript does not block.
                nn.Module.register_state_dict_post_hook(module, partial(self._save))
                nn.Module.register_load_state_dict_pre_hook(module, self._load)

    @torch.no_grad()
    def settle(self, world: Group) -> None:
        """Before the first update, follow edits to the model, such as DDP's broadcast.

        The root of a broadcast sees no edit, and must drop its extra bits as the others do.
        """
        if self._settled:
            return
        self._settled = True
        pairs = self.masters.pairs()
        self._follow_masters()
        own = [index for index, pair in enumerate(pairs) if not _agree(*pair)]
        for index in {index for edited in world.gather(own) for index in edited}:
            weight, master = pairs[index]
            master.copy_(weight)

    def follow_edits(self) -> None:
        """A script that has not asked for a cast knows of no masters, and may edit its weights."""
        if self._level.model_dtype is None:
            self.masters.follow_edits()

    def _cast_calls(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        vars(model)["forward"] = update_wrapper(partial(self._forward, forward), forward)

    def _replicate(self, model: nn.Module) -> nn.Module:
        """nn.DataParallel's replicas would otherwise all call the original, on its device."""
        self._follow_masters()  # before the replicas' threads could
        replica = replica_for_data_parallel(model)
        self._cast_calls(replica, MethodType(type(model).forward, replica))
        return replica

    def _follow_masters(self) -> None:
        """A broadcast of `state_dict()` writes to the masters."""
        while self._as_cast:
            weight, as_cast = self._as_cast.popitem()
            if torch.equal(weight, as_cast.to(weight.device)):
                weight.data.copy_(self.masters.of(weight).detach())

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        level = self._level
        dtype = self._output_dtype
        self._follow_masters()
        if torch.is_grad_enabled() and (ddp := running_ddp()):
            self.reduction_deferred = not ddp.require_backward_grad_sync
        args, kwargs = level.cast_inputs((args, kwargs))
        with autocast(level.autocast_dtype) if level.autocast_dtype else nullcontext():
            output = forward(*args, **kwargs)
        if dtype is None:
            return level.cast_outputs(output)
        return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, output)

    def _save(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name, tensor in weights_of(module).items():
            if prefix + name in state:
                master = self.masters.of(tensor)
                if master is not tensor and _agree(tensor, master):
                    state[prefix + name] = master.detach()
                elif self._level.model_dtype is not None:
                    state[prefix + name] = widen(state[prefix + name])

    @torch.no_grad()
    def _load(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, tensor in weights_of(module).items():
            saved = state.get(prefix + name)
            master = self.masters.of(tensor)
            if master is not tensor and isinstance(saved, Tensor) and saved.shape == master.shape:
                master.copy_(saved)


def _agree(weight: Tensor, master: Tensor) -> bool:
    return torch.equal(weight, master.detach().to(weight))
