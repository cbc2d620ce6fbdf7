"""The weights that the Trainer has placed on this rank."""

from typing import Any

from hvtrain.comm.mesh import Mesh
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.trace.weights import confirm_nonfinite
from hvtrain.weights.inventory import Inventory
from hvtrain.weights.masters import MasterWeights
from hvtrain.weights.saved import Saved
from hvtrain.weights.slots import Slot
from hvtrain.weights.weight import Weight


class PlacedInventory(Inventory):
    """It lasts until the weights move or are loaded, are frozen or thawed, or join an optimizer."""

    def __init__(
        self, mesh: Mesh, placement: Placement, masters: MasterWeights, groups: list[dict[str, Any]]
    ) -> None:
        super().__init__(placement.model, mesh, mesh.copies)
        self._list_parameters(placement.parameters(), masters, groups)
        self.before_step = Saved()
        self._slots: list[Slot] = []
        self._buffers: list[Weight] = []
        names = {module: name for name, module in placement.model.named_modules()}
        # By name, since ranks may have registered their buffers in different orders.
        buffers = sorted(placement.buffers, key=lambda pair: (names[pair[0].module], pair[0].key))
        for number, (slot, buffer) in enumerate(buffers):
            name = f"{names[slot.module]}.{slot.key}".lstrip(".")
            self._slots.append(slot)
            # Each replica's batches change them, so their copies may differ.
            self._buffers.append(buffer._replace(number=number, name=name, copies=mesh.alone))

    def remember(self) -> None:
        """Before each step, so that a retry, a rerun or a skip leaves no mark."""
        self.before_step.take_buffers(self._slots)

    def buffers(self) -> list[Weight]:
        return [
            buffer._replace(tensor=slot.tensor)
            for buffer, slot in zip(self._buffers, self._slots, strict=True)
            if buffer.name not in self._buffer_masks
        ]

    def without_masks(self, suspects: list[Weight]) -> list[Weight]:
        """A buffer is a mask, for good, if it was not finite before the step."""
        before = [
            suspect._replace(tensor=self.before_step.buffer(suspect.number))
            for suspect in suspects
            if suspect.role == "buffer"
        ]
        self._buffer_masks |= {found["name"] for found in confirm_nonfinite(before)}
        return super().without_masks(suspects)
