"""All the weights of this rank. Reduction, the update and the checks work from these lists."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hvtrain.bits import has_range
from hvtrain.comm.group import Group
from hvtrain.comm.mesh import Mesh
from hvtrain.devices.choose import HOST
from hvtrain.internals import saved_buffers
from hvtrain.weights.masters import MasterWeights
from hvtrain.weights.weight import Weight, local

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Inventory(ABC):
    """`replicas` are the ranks that should compute the same function as this one.

    The Trainer has put each tensor in its place, whereas `watch` has to look where it is. Their
    subclasses differ in that alone.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, replicas: Group) -> None:
        self._model = model
        self._replicas = replicas
        self._alone = mesh.alone
        self.parameters: list[Weight] = []
        self.trained: list[Weight] = []  # those of them that should learn
        self.checked: list[Weight] = []  # the parameters, each after its wider master
        self._masks: set[str] | None = None  # the names of the parameters that may hold -inf
        self._buffer_masks: set[str] = set()

    @abstractmethod
    def buffers(self) -> list[Weight]:
        """As they are now, without those that are known to be masks."""

    def shared_buffers(self) -> list[Weight]:
        """Those that replicas should agree on: all that are saved, but for a norm's statistics."""
        saved = {
            f"{name}.{key}".lstrip(".")
            for name, module in self._model.named_modules()
            for key in saved_buffers(module)
            if not key.endswith(_STATISTICS)
        }
        return [
            buffer._replace(copies=self._replicas)
            for buffer in self.buffers()
            if buffer.name in saved and buffer.tensor.layout is torch.strided
        ]

    def without_masks(self, suspects: list[Weight]) -> list[Weight]:
        """Of some that are not finite, leave out those that were masks when first checked."""
        if self._masks is None:
            self._masks = {w.name for w in suspects if w.role != "buffer" and is_mask(w.tensor)}
        masks = self._masks | self._buffer_masks
        return [weight for weight in suspects if weight.name not in masks]

    def _list_parameters(
        self, parameters: Iterable[Weight], masters: MasterWeights, groups: list[dict[str, Any]]
    ) -> None:
        """`parameters` hold the model's own tensors, and `groups` are the optimizers'."""
        group_of = {tensor: group for group in groups for tensor in group["params"]}
        self.parameters = []
        self.trained = []
        self.checked = []
        for weight in parameters:
            parameter = weight.tensor
            updated = masters.of(parameter)
            weight = weight._replace(tensor=local(parameter), group=group_of.get(updated))
            if updated is not parameter:
                weight = weight._replace(master=local(updated))
            if parameter.requires_grad and weight.tensor.numel():
                weight = weight._replace(path=_path_to(self._model, weight.name))
                self.trained.append(weight)
            if masters.is_wider(parameter):
                master = weight._replace(role="master weight", tensor=weight.updated)
                if masters.are_shares:  # no two replicas have the same one
                    master = master._replace(copies=self._alone)
                if masters.are_on_host:
                    master = master._replace(device=HOST)
                self.checked.append(master)
            self.checked.append(weight)
            self.parameters.append(weight)


def is_mask(weight: Tensor) -> bool:
    """It holds -inf, and no NaN or +inf, as a CRF's forbidden transitions do."""
    return has_range(weight) and bool((weight.amin() == -torch.inf) & (weight.amax() < torch.inf))


def _path_to(model: nn.Module, parameter_name: str) -> tuple[nn.Module, ...]:
    """A parametrised weight counts as its layer's, although a submodule stores it."""
    path = [model]
    for name in parameter_name.split(".")[:-1]:
        if name == "parametrizations":
            break
        path.append(path[-1].get_submodule(name))
    return tuple(path)
