"""The weights of a user's own loop, which may move, freeze or replace them at any step."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hvtrain.amp.optimizers import scaling_of
from hvtrain.comm.group import Group
from hvtrain.comm.mesh import Mesh
from hvtrain.devices.choose import device_of
from hvtrain.trace.weights import confirm_nonfinite
from hvtrain.watching.probes import Stages, unobserved
from hvtrain.weights.inventory import Inventory, is_mask
from hvtrain.weights.masters import MasterWeights
from hvtrain.weights.weight import Weight, is_sharded, local


class WatchedInventory(Inventory):
    """Call `refresh` before reading its lists."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        stages: Stages,
        mesh: Mesh,
        replicas: Group,
    ) -> None:
        super().__init__(model, mesh, replicas)
        self._optimizer = optimizer
        self._stages = stages
        self._listed_for: object = None
        self._buffer_shapes: dict[str, torch.Size] = {}
        # FSDP takes these out of the model while it computes with whole copies.
        self._shards = {name: p for name, p in model.named_parameters() if is_sharded(p)}
        self._gradient_holders: dict[Tensor, Tensor] = {}  # a slice has no `grad` of its own
        with unobserved():
            self._masks = {name for name, p in model.named_parameters() if is_mask(local(p))}
        self.buffers()  # which notes the masks among them

    def refresh(self) -> None:
        masters = MasterWeights()
        if scaling := scaling_of(self._optimizer):
            masters = scaling.masters
        groups = self._optimizer.param_groups
        named = {name: self._shards.get(name, p) for name, p in self._model.named_parameters()}
        tensors = [*named.values(), *(master for _, master in masters.pairs())]
        holders = {local(tensor): tensor for tensor in tensors}
        signature = (
            list(named),
            [(id(own), device_of(own), holder.requires_grad) for own, holder in holders.items()],
            [(id(group), len(group["params"])) for group in groups],
        )
        if signature == self._listed_for:
            return
        parameters = [
            self._located(number, name, "parameter", parameter)
            for number, (name, parameter) in enumerate(named.items())
        ]
        self._list_parameters(parameters, masters, groups)
        self._gradient_holders = holders
        self._listed_for = signature

    def updated(self) -> list[Tensor]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def gradient_of(self, tensor: Tensor) -> Tensor | None:
        """`tensor` is that of a parameter or a master weight."""
        return local(self._gradient_holders.get(tensor, tensor).grad)

    def gradients(self) -> list[Weight]:
        """The checked weights that have a dense one, with that in the place of their tensor."""
        found = []
        for weight in self.checked:
            gradient = self.gradient_of(weight.tensor)
            if gradient is not None and not gradient.is_sparse:
                found.append(weight._replace(tensor=gradient))
        return found

    def buffers(self) -> list[Weight]:
        """A buffer is a mask, for good, if it was not finite when first seen in some shape."""
        buffers = [
            self._located(number, name, "buffer", local(buffer))
            for number, (name, buffer) in enumerate(self._model.named_buffers())
            if not is_lazy(buffer) and buffer.layout is torch.strided
        ]
        if new := [b for b in buffers if self._buffer_shapes.get(b.name) != b.tensor.shape]:
            self._buffer_shapes |= {buffer.name: buffer.tensor.shape for buffer in new}
            with unobserved():
                self._buffer_masks |= {found["name"] for found in confirm_nonfinite(new)}
        return self.without_masks(buffers)

    def _located(self, number: int, name: str, role: str, tensor: Tensor) -> Weight:
        copies = self._replicas
        if role == "buffer" or is_sharded(tensor):
            copies = self._alone
        device = device_of(local(tensor))
        return Weight(number, name, role, tensor, self._stages.of_device(device), device, copies)
