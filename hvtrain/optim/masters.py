"""Float32 master weights for a float16 model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.devices.foreach import copy_all
from hvtrain.optim.levels import OptLevel


class MasterWeights:
    """The tensors that the optimizer updates in place of the model's. At first there are none."""

    def __init__(self) -> None:
        self._masters: dict[Tensor, nn.Parameter] = {}
        self._in_float32: set[Tensor] = set()

    def cast(
        self, level: OptLevel, model: nn.Module, optimizers: Iterable[torch.optim.Optimizer]
    ) -> None:
        """Cast the model, and give the optimizers float32 copies if the level wants them."""
        to_cast = level.tensors_to_cast(model)
        self._in_float32 = {t for t in to_cast if level.master_weights and not t.is_meta}
        # Before the cast, so that the masters keep the bits that float16 drops.
        for optimizer in optimizers:
            self.adopt(optimizer)
        for tensor in to_cast:
            tensor.grad = None
            tensor.data = tensor.data.to(level.model_dtype)
        if to_cast:
            flatten_recurrent_layers(model)

    def of(self, parameter: Tensor) -> Tensor:
        """The tensor that the optimizer updates for this parameter of the model."""
        return self._masters.get(parameter, parameter)

    def is_wider(self, parameter: Tensor) -> bool:
        return parameter in self._in_float32 and parameter in self._masters

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(self._masters.items())

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Put masters in place of the optimizer's parameters, newly added ones too."""
        for group in optimizer.param_groups:
            for index, parameter in enumerate(group["params"]):
                if not self._needs_master(parameter):
                    continue
                if parameter not in self._masters:
                    own = self.part(parameter, parameter.detach())
                    own = own.to(torch.float32, copy=True) if parameter in self._in_float32 else own
                    self._masters[parameter] = nn.Parameter(own, parameter.requires_grad)
                group["params"][index] = self._masters[parameter]
                if parameter in optimizer.state:
                    state = self.part_of_state(parameter, optimizer.state.pop(parameter))
                    optimizer.state[self._masters[parameter]] = state

    def before_update(self) -> None:
        """For a subclass."""

    def copy_to_model(self, updated: Iterable[Tensor] | None = None) -> None:
        """`updated` are the parameters that the optimizer has changed, if that is known."""
        copy_all(list(self._masters), list(self._masters.values()))

    def value_of(self, tensor: Tensor) -> Tensor:
        """A parameter or buffer at its full precision. Every replica must ask for the same."""
        return (
            self.whole(tensor, self.of(tensor).detach())
            if self.is_wider(tensor)
            else tensor.detach()
        )

    @torch.no_grad()
    def assign(self, tensor: Tensor, value: Tensor) -> None:
        if self.is_wider(tensor):
            self.of(tensor).copy_(self.part(tensor, value))
        tensor.copy_(value)

    def part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """What this rank keeps of something that has the parameter's shape."""
        return whole

    def whole(self, parameter: Tensor, part: Tensor) -> Tensor:
        return part

    def part_of_state(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        """The same for the optimizer's state."""
        return state

    def _needs_master(self, parameter: Tensor) -> bool:
        return parameter in self._in_float32


def flatten_recurrent_layers(model: nn.Module) -> None:
    """After a move or a cast, cuDNN would otherwise gather their weights in every call."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
