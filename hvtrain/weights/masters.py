"""Float32 master weights, without which half precision rounds most updates away."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.devices.choose import device_of
from hvtrain.devices.foreach import copy_all
from hvtrain.weights.levels import HALF_TYPES, OptLevel, widen


class MasterWeights:
    """The tensors that the optimizer updates in place of the model's. At first there are none.

    If they are `on_host`, so is the optimizer's state, and weights in float32 get masters too.
    """

    are_shares = False  # whether each replica has only a part of each

    def __init__(self, *, on_host: bool = False) -> None:
        self.are_on_host = on_host
        self._masters: dict[Tensor, nn.Parameter] = {}
        self._in_float32: set[Tensor] = set()  # the weights whose master is, or will be, wider
        self._eligible: set[Tensor] = set()  # those that join them once they are trained

    def cast(
        self, level: OptLevel, model: nn.Module, optimizers: Iterable[torch.optim.Optimizer]
    ) -> None:
        """Cast the model, and give the optimizers float32 copies if the level wants them."""
        types = level.types_in(model)
        changed = [tensor for tensor, dtype in types.items() if tensor.dtype != dtype]
        own = (parameter for parameter in model.parameters() if not parameter.is_meta)
        if self.are_on_host:
            self._eligible = {p for p in own if p.dtype in (*HALF_TYPES, torch.float32)}
        elif level.master_weights:
            self._eligible = {p for p in own if types.get(p, p.dtype) in HALF_TYPES}
        # Before the cast, so that the masters keep the bits that it drops, of frozen weights too.
        self.widen(changed)
        for optimizer in optimizers:
            self.adopt(optimizer)
        for tensor in changed:
            tensor.grad = None
            tensor.data = tensor.data.to(types[tensor])
        if changed:
            flatten_recurrent_layers(model)

    def of(self, parameter: Tensor) -> Tensor:
        """The tensor that the optimizer updates for this parameter of the model."""
        return self._masters.get(parameter, parameter)

    def is_wider(self, parameter: Tensor) -> bool:
        return parameter in self._in_float32 and parameter in self._masters

    def is_on_host(self, parameter: Tensor) -> bool:
        """Whether its master is."""
        return self.are_on_host and self.is_wider(parameter)

    def is_cut(self, parameter: Tensor) -> bool:
        """Whether each replica updates one run of its elements."""
        return False

    def is_updated_here(self, parameter: Tensor) -> bool:
        """Whether this rank updates any of it."""
        return True

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(self._masters.items())

    def widen(self, parameters: Iterable[Tensor]) -> None:
        """Those in half precision get float32 masters, as soon as an optimizer holds them."""
        for parameter in self._eligible.intersection(parameters) - self._in_float32:
            self._in_float32.add(parameter)
            if parameter in self._masters:  # a replica's share, which was a view until now
                self._masters[parameter].grad = None
                self._masters[parameter].data = self._first_value(parameter)

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Put masters in place of the optimizer's parameters, newly added or thawed ones too."""
        self.widen(parameter for parameter in self._eligible if parameter.requires_grad)
        for group in optimizer.param_groups:
            for index, parameter in enumerate(group["params"]):
                if self._needs_master(parameter):
                    group["params"][index] = self._take_over(parameter, optimizer)

    def before_update(self) -> None:
        """For a subclass."""

    def copy_to_model(self, updated: Iterable[Tensor] | None = None) -> None:
        """`updated` are the parameters that the optimizer has changed, if that is known."""
        if not self.are_on_host:
            copy_all(list(self._masters), list(self._masters.values()))
            return
        for parameter, master in self._masters.items():
            # The host rounds the next one while this one is on its way.
            parameter.detach().copy_(pinned_as(parameter, master), non_blocking=True)

    @torch.no_grad()
    def follow_edits(self) -> None:
        """Take over what the program has written to the model, or the next update would undo it."""
        for parameter, master in self._masters.items():
            if self.is_wider(parameter):
                master.copy_(self._with_edits(parameter))

    def value_of(self, tensor: Tensor) -> Tensor:
        """A parameter or buffer at its full precision. Every replica must ask for the same."""
        if not self.is_wider(tensor):
            return tensor.detach()
        value = self.of(tensor).detach()
        if not torch.equal(value.to(tensor.dtype), self._beside_master(tensor)):
            value = self._with_edits(tensor)
        return self.whole(tensor, value)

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

    def _take_over(self, parameter: Tensor, optimizer: torch.optim.Optimizer) -> nn.Parameter:
        """Returns its master, which inherits any state."""
        if parameter not in self._masters:
            value = self._first_value(parameter)
            self._masters[parameter] = nn.Parameter(value, parameter.requires_grad)
        master = self._masters[parameter]
        if parameter in optimizer.state:
            state = self.part_of_state(parameter, optimizer.state.pop(parameter))
            for key, value in state.items():
                if self.is_wider(parameter) and isinstance(value, Tensor):
                    state[key] = widen(value)
            optimizer.state[master] = state
        return master

    def _first_value(self, parameter: Tensor) -> Tensor:
        if parameter in self._in_float32:
            return self._beside_master(parameter).to(torch.float32, copy=True)
        return self.part(parameter, parameter.detach())

    def _beside_master(self, parameter: Tensor) -> Tensor:
        """The part of the weight that its master stands for, where that master is."""
        own = self.part(parameter, parameter.detach())
        if self.are_on_host:
            return device_of(own).read(own)
        return own

    def _with_edits(self, parameter: Tensor) -> Tensor:
        """The master where it still rounds to the model's weight, and elsewhere that weight."""
        master = self.of(parameter).detach()
        weight = self._beside_master(parameter)
        return torch.where(master.to(weight.dtype) == weight, master, weight)


def pinned_as(parameter: Tensor, master: Tensor) -> Tensor:
    """A master on the host, in the parameter's type, from which an upload need not block."""
    return device_of(parameter).host_buffer_like(master, parameter.dtype).copy_(master.detach())


def flatten_recurrent_layers(model: nn.Module) -> None:
    """After a move or a cast, cuDNN would otherwise gather their weights in every call."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
