"""Put this rank's stages on their devices, and drop everything else from memory."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hvtrain.bits import as_dense, as_words, in_memory_order
from hvtrain.comm.group import Group
from hvtrain.comm.mesh import Mesh
from hvtrain.errors import InputError
from hvtrain.internals import swap_contents
from hvtrain.pipeline.partition.assign import Partition
from hvtrain.pipeline.partition.layout import Layout
from hvtrain.tensor_parallel.slices import Slices
from hvtrain.weights.masters import flatten_recurrent_layers
from hvtrain.weights.slots import buffer_slots, tensor_names_of, tensors_of
from hvtrain.weights.weight import Weight

_MARKER = 0xA5
_MARKED_END = 2**16  # elements


class Placement:
    """Where each parameter and buffer lives: on the first of this rank's stages that needs it."""

    def __init__(
        self, model: nn.Module, partition: Partition, layout: Layout, mesh: Mesh, slices: Slices
    ) -> None:
        self.model = model
        self.partition = partition
        self.layout = layout
        self.slices = slices
        self.mesh = mesh
        self.held = {weight.tensor: weight for weight in self._held_weights()}
        # By slot, because a module may replace its buffer with a new tensor.
        self.buffers = [
            (slot, self.held[slot.tensor]._replace(role="buffer"))
            for slot in buffer_slots([model])
            if slot.tensor in self.held
        ]
        self.layers: dict[int, list[nn.Module]] = {}
        if partition.layers:
            self.layers = {stage: partition.layers[stage] for stage in layout.workers}

    def move_tensors(self) -> list[Tensor]:
        """Returns those that were built on the meta device. They are filled with a marker."""
        unloaded = []
        for tensor in self.partition.holders:
            tensor.grad = None
            if tensor not in self.held:
                if not tensor.is_meta:
                    _replace(tensor, torch.empty_like(tensor, device="meta"))
                continue
            device = self.held[tensor].device
            if tensor.is_meta:
                _replace(tensor, _marked(torch.empty_like(tensor, device=device.torch_device)))
                unloaded.append(tensor)
            tensor.data = device.place(tensor.data)
        flatten_recurrent_layers(self.model)
        return unloaded

    def require_values(self, unloaded: list[Tensor]) -> None:
        if not unloaded:
            return
        present = set(tensors_of([self.model]))
        for tensor in unloaded:
            if tensor in present and tensor.numel() and _is_still_marked(tensor):
                raise InputError(
                    f"'{self.held[tensor].name}' was built on the meta device and has no value. "
                    "Call pipe.load_state_dict(path) or initialise it, before the first step. A "
                    "buffer that no file holds must be built off the meta device, as "
                    "Pipeline.from_pretrained and accelerate.init_empty_weights() do."
                )

    def group_of(self, tensor: Tensor, tensor_rank: int) -> Group:
        """All the ranks that hold a copy of what that tensor rank holds of it."""
        stages = map(self.layout.holder_of, self.partition.holders[tensor])
        if tensor in self.slices.cuts:
            return self.mesh.group(stage=stages, tensor_rank=tensor_rank)
        return self.mesh.group(stage=stages)

    def parameters(self) -> Iterator[Weight]:
        """Those that are held, under their present names, which change when adapters merge."""
        for number, (name, tensor) in enumerate(self.model.named_parameters()):
            if tensor in self.held:
                yield self.held[tensor]._replace(number=number, name=name)

    def _held_weights(self) -> Iterator[Weight]:
        workers = self.layout.workers
        names = tensor_names_of(self.model)
        tensor_rank = self.mesh.here.tensor_rank
        for number, (tensor, stages) in enumerate(self.partition.holders.items()):
            if own := [stage for stage in stages if stage in workers]:
                copies = self.group_of(tensor, tensor_rank)
                is_sliced = tensor in self.slices.cuts
                is_repeated = not is_sliced and tensor not in self.slices.partial
                yield Weight(
                    number,
                    names.get(tensor, "a buffer of pipeline_layers()"),
                    "parameter" if isinstance(tensor, nn.Parameter) else "buffer",
                    tensor,
                    stage=own[0],
                    device=workers[own[0]].device,
                    copies=copies,
                    is_tied=copies.size > self.mesh.replicas,
                    slice=tensor_rank if is_sliced else 0,
                    repeats=self.mesh.tensor_ranks if is_repeated else 1,
                )


def _marked(tensor: Tensor) -> Tensor:
    parts = [in_memory_order(tensor)]
    if tensor.is_cpu:  # there, a model takes no memory until it is written to
        parts = _ends_of(tensor)
    for part in parts:
        if tensor.is_floating_point():
            part.fill_(torch.nan)  # which survives a cast
        else:
            part.view(torch.uint8).fill_(_MARKER)
    return tensor


def _is_still_marked(tensor: Tensor) -> bool:
    ends = torch.cat(_ends_of(tensor))
    if tensor.is_floating_point():
        return bool(ends.isnan().all())
    return bool((as_words(ends, 1) == _MARKER).all())


def _ends_of(tensor: Tensor) -> list[Tensor]:
    flat = in_memory_order(as_dense(tensor))
    return [flat[:_MARKED_END], flat[-_MARKED_END:]]


def _replace(tensor: Tensor, data: Tensor) -> None:
    """Keeps the object, so that tied weights stay tied. `.data =` cannot reach the meta device."""
    # Not torch.utils.swap_tensors, which refuses the weak references that recurrent layers keep.
    swap_contents(tensor, data.requires_grad_(tensor.requires_grad))
