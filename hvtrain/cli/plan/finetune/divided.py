"""The skeleton of a model as one of several tensor ranks holds it."""

import copy

from torch import Tensor, nn

from hvtrain.comm.backends.base import Backend
from hvtrain.comm.group import Group
from hvtrain.comm.progress import Progress
from hvtrain.comm.tensor_group import TensorGroup
from hvtrain.pipeline.slicing import plan_slices
from hvtrain.tensor_parallel.slices import PlannedSlices, Slices


class Divided:
    """`whole` stays as it is, since the split into stages goes by that."""

    def __init__(self, whole: nn.Module, stages: int, ranks: int) -> None:
        self.model = whole
        self.slices = Slices()
        self.description: list[str] = []
        if ranks > 1:
            plan = plan_slices(whole, None, None, stages, ranks)
            self.description.append(plan.describe(whole))
            self.model = copy.deepcopy(whole)
            self.slices = PlannedSlices(self.model, plan, _ImaginedPeers(ranks))
        self.part_of = dict(zip(whole.parameters(), self.model.parameters(), strict=True))
        self.original_of = dict(zip(self.model.modules(), whole.modules(), strict=True))


class _ImaginedPeers(TensorGroup):
    """The first of some tensor ranks whose sums take no memory."""

    def __init__(self, ranks: int) -> None:
        Group.__init__(self, Backend(), tuple(range(ranks)), Progress())

    def add_up(self, tensor: Tensor) -> None:
        pass
