"""Float32 master weights for a float16 model."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hvtrain.devices.foreach import copy_all
from hvtrain.optim.levels import OptLevel


class MasterWeights:
    """Casts the model, and has the optimizers update float32 copies where the level wants them."""

    def __init__(
        self, level: OptLevel, model: nn.Module, optimizers: Iterable[torch.optim.Optimizer]
    ) -> None:
        to_cast = level.tensors_to_cast(model)
        self._masters: dict[Tensor, nn.Parameter] = {}
        self._mastered = {t for t in to_cast if level.master_weights and not t.is_meta}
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

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(self._masters.items())

    def copy_to_model(self) -> None:
        copy_all(list(self._masters), list(self._masters.values()))

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Put masters in place of the optimizer's float16 parameters, newly added ones too."""
        for group in optimizer.param_groups:
            for index, parameter in enumerate(group["params"]):
                if parameter not in self._mastered:
                    continue
                if parameter not in self._masters:
                    full = parameter.detach().to(torch.float32, copy=True)
                    self._masters[parameter] = nn.Parameter(full, parameter.requires_grad)
                group["params"][index] = self._masters[parameter]
                if parameter in optimizer.state:
                    optimizer.state[self._masters[parameter]] = optimizer.state.pop(parameter)


def flatten_recurrent_layers(model: nn.Module) -> None:
    """After a move or a cast, cuDNN would otherwise gather their weights in every call."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
