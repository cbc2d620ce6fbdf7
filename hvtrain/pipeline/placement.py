"""Put this rank's stages on their devices, and drop everything else from memory."""

import torch
from torch import Tensor, nn

from hvtrain.devices.worker import Worker
from hvtrain.pipeline.anatomy import recomputable_blocks
from hvtrain.pipeline.partition import Partition
from hvtrain.pipeline.slots import all_slots, buffer_slots, tensor_names_of


class Placement:
    """`workers` maps this rank's stages to their workers; `worker_count` covers the replica."""

    def __init__(
        self,
        model: nn.Module,
        partition: Partition,
        workers: dict[int, Worker],
        worker_count: int,
        schedule: str,
        recomputed: set[int],
    ) -> None:
        self.model, self.workers, self.worker_count = model, workers, worker_count
        self.schedule, self.recomputed = schedule, recomputed
        self.stages = len(partition.split) + 1
        self.holders = partition.holders
        self.names = tensor_names_of(model)
        self.home: dict[Tensor, int] = {}
        self.unloaded: list[Tensor] = []  # built on the meta device, and NaN until loaded
        for tensor, stages in self.holders.items():
            self.names.setdefault(tensor, "a buffer of pipeline_layers()")
            self._settle(tensor, next((stage for stage in stages if stage in workers), None))
        self.home_by_id = {id(tensor): stage for tensor, stage in self.home.items()}
        # By slot, because a module may replace its buffer with a new tensor.
        self.buffer_homes = [
            (slot, self.home[slot.tensor])
            for slot in buffer_slots([model])
            if slot.tensor in self.home
        ]
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()

        self.layers = {s: partition.layers[s] for s in workers} if partition.layers else {}
        self.buffers = {stage: buffer_slots(layers) for stage, layers in self.layers.items()}
        self.borrowed = {
            stage: [slot for slot in all_slots(layers) if self.home[slot.tensor] != stage]
            for stage, layers in self.layers.items()
        }

        self.split_modules = partition.split_modules
        # PyTorch's own modules apply no custom autograd function.
        self.custom_modules = [
            module
            for module in (model.modules() if self.split_modules else ())
            if not type(module).__module__.startswith("torch.nn.") and module is not model
        ]
        self.blocks = (
            recomputable_blocks(model, self.split_modules)
            if recomputed and self.split_modules
            else []
        )

    def distinct_workers(self) -> list[Worker]:
        return list(dict.fromkeys(self.workers.values()))

    def _settle(self, tensor: Tensor, stage: int | None) -> None:
        tensor.grad = None
        if stage is None:
            if not tensor.is_meta:
                _replace(tensor, torch.empty_like(tensor, device="meta"))
            return
        self.home[tensor] = stage
        device = self.workers[stage].device
        if tensor.is_meta:
            blank = torch.nan if tensor.is_floating_point() else 0
            _replace(tensor, torch.full_like(tensor, blank, device=device.torch_device))
            self.unloaded.append(tensor)
        tensor.data = device.place(tensor.data)


def _replace(tensor: Tensor, data: Tensor) -> None:
    """Keeps the object, so that tied weights stay tied. `.data =` cannot reach the meta device."""
    if isinstance(tensor, nn.Parameter):
        data = nn.Parameter(data, tensor.requires_grad)
    data.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, data)
