"""The records of the weights, and putting back what a pass has changed."""

import random

import numpy as np
import torch
from torch import nn

import hvtrain
from hvtrain.devices.choose import HOST
from hvtrain.randomness import HOST_STREAMS, Randomness
from hvtrain.watching.inventory import WatchedInventory
from hvtrain.watching.probes import Stages
from hvtrain.weights.saved import Saved
from hvtrain.weights.slots import buffer_slots


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        for name in ("edited", "replaced", "resized"):
            self.register_buffer(name, torch.ones(2))

    def forward(self):
        self.calls += 1
        self.edited += 1
        self.replaced = self.replaced * 2
        self.resized.resize_(len(self.resized) + 1).fill_(self.calls)
        return draw()

    def values(self):
        return [buffer.tolist() for buffer in self.buffers()]


def test_all_that_a_pass_has_changed_is_put_back():
    model = Restless()
    saved = Saved.take([model], [HOST])
    assert not saved.has_drawn()
    drawn = model()
    assert saved.has_drawn()
    saved.restore()
    assert model.calls == 0
    assert model.values() == Restless().values()
    assert model() == drawn


def test_buffers_go_back_to_the_start_of_the_latest_step():
    model = Restless()
    saved = Saved()
    for _ in range(3):
        saved.take_buffers(buffer_slots([model]))
        before = model.values()
        drawn = model()
        saved.restore()
        assert model.values() == before
        assert model()[:2] == drawn[:2]


def test_repeating_some_draws_does_not_disturb_the_next():
    start = Randomness(HOST_STREAMS)
    first, second, third = (draw() for _ in range(3))
    start.restore()
    assert [draw(), draw()] == [first, second]
    with start.repeated():
        assert draw() == first
    assert draw() == third


def test_the_inventory_follows_a_loop_that_changes_its_model():
    mesh = hvtrain.init().mesh
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1)
    inventory = WatchedInventory(model, optimizer, Stages(model), mesh, mesh.world)

    def rates():
        inventory.refresh()
        return {weight.name: weight.group and weight.group["lr"] for weight in inventory.trained}

    assert rates() == {"0.weight": 0.1, "0.bias": 0.1, "1.weight": None, "1.bias": None}
    model[0].bias.requires_grad_(False)
    assert rates() == {"0.weight": 0.1, "1.weight": None, "1.bias": None}
    optimizer.add_param_group({"params": [model[1].bias], "lr": 0.5})
    assert rates() == {"0.weight": 0.1, "1.weight": None, "1.bias": 0.5}
    model[0].weight = nn.Parameter(torch.ones(2, 2))
    assert rates() == {"0.weight": None, "1.weight": None, "1.bias": 0.5}
    assert inventory.checked[0].tensor is model[0].weight
