"""The tensors that a watched step checks: weights, master weights, buffers and gradients."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hvtrain.amp.optimizers import scaling_of
from hvtrain.comm.backends.base import Ranks
from hvtrain.devices.choose import device_of
from hvtrain.faults.record import Learner, path_to
from hvtrain.trace.weights import Checked, confirm_nonfinite, is_mask, should_be_shared
from hvtrain.watching.probes import Stages, unobserved
from hvtrain.watching.shards import is_sharded, local


class Weights:
    """`ranks` are those whose weights must be equal."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, stages: Stages, ranks: Ranks
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._stages = stages
        self._ranks = ranks
        self._learners: list[Learner] = []
        self._learners_for: object = None
        self.held: dict[int, Tensor] = {}  # what the optimizer has for each learner, by number
        self._buffer_shapes: dict[str, torch.Size] = {}
        # FSDP takes these out of the model while it computes with whole copies.
        self._shards = {name: p for name, p in model.named_parameters() if is_sharded(p)}
        with unobserved():
            self._masks = {name for name, p in model.named_parameters() if is_mask(local(p))}
        self.buffers()

    def updated(self) -> list[Tensor]:
        return [tensor for group in self._optimizer.param_groups for tensor in group["params"]]

    def parameters(self) -> list[Checked]:
        return [self._checked(*item, self._ranks) for item in self._named()]

    def learners(self) -> list[Learner]:
        groups = self._optimizer.param_groups
        named = [item for item in self._named() if item[2] == "parameter" and item[3].requires_grad]
        signature = [id(item[3]) for item in named], [(id(g), len(g["params"])) for g in groups]
        if signature != self._learners_for:
            group_of = {tensor: group for group in groups for tensor in group["params"]}
            scaling = scaling_of(self._optimizer)
            self._learners = []
            self.held = {}
            for number, name, _, parameter in named:
                updated = self.held[number] = (
                    scaling.masters.of(parameter) if scaling else parameter
                )
                item = self._checked(number, name, "", updated, ())
                place = item.stage, item.device, path_to(self._model, name)
                if item.tensor.numel():
                    self._learners += [
                        Learner(number, name, *place, item.tensor, group_of.get(updated))
                    ]
            self._learners_for = signature
        return self._learners

    def shared_buffers(self) -> list[Checked]:
        return should_be_shared(self._model, self.buffers(), self._ranks)

    def without_masks(self, items: list[Checked]) -> list[Checked]:
        return [item for item in items if item.name not in self._masks]

    def gradients(self) -> list[Checked]:
        return [
            self._checked(number, name, role, tensor, self._ranks)._replace(
                tensor=local(tensor.grad)
            )
            for number, name, role, tensor in self._named()
            if tensor.grad is not None and not tensor.grad.is_sparse
        ]

    def buffers(self) -> list[Checked]:
        """Leaves out those that were not finite when first seen in this shape, such as masks."""
        items = [
            self._checked(number, name, "buffer", buffer, ())
            for number, (name, buffer) in enumerate(self._model.named_buffers())
            if not is_lazy(buffer) and buffer.layout is torch.strided
        ]
        if new := [i for i in items if self._buffer_shapes.get(i.name) != i.tensor.shape]:
            self._buffer_shapes |= {item.name: item.tensor.shape for item in new}
            with unobserved():
                self._masks |= {found["name"] for found in confirm_nonfinite(new)}
        return self.without_masks(items)

    def _named(self) -> Iterator[tuple[int, str, str, Tensor]]:
        scaling = scaling_of(self._optimizer)
        for number, (name, parameter) in enumerate(self._model.named_parameters()):
            parameter = self._shards.get(name, parameter)
            if scaling and (master := scaling.masters.of(parameter)) is not parameter:
                yield 2 * number, name, "master weight", master
            yield 2 * number + 1, name, "parameter", parameter

    def _checked(self, number: int, name: str, role: str, tensor: Tensor, ranks: Ranks) -> Checked:
        if is_sharded(tensor):
            tensor = local(tensor)
            ranks = ()
        device = device_of(tensor)
        return Checked(number, name, role, tensor, self._stages.of_device(device), device, ranks)
