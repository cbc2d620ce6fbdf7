from collections import OrderedDict, UserDict, defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from hvtrain.tree import flatten, map_tensors, opaque_holder, snapshot, tensor_names, unflatten
from tests.toys import Carried, Extras


@dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor


def test_every_container_keeps_its_type():
    t = [torch.tensor(float(n)) for n in range(7)]
    rest = {"a": [t[3], None], "b": OrderedDict(c=t[4]), "d": UserDict(e=t[5]), "f": Frozen(t[6])}
    tree = Carried(t[0], Extras(t[1], t[2], "text"), defaultdict(list, rest))
    tensors, structure = flatten(tree)
    assert tensors == t
    assert unflatten(tensors, structure) == tree
    doubled = map_tensors(lambda tensor: 2 * tensor, tree)
    assert (doubled.rest["f"].value, doubled.rest["d"]["e"], tree.rest["d"]["e"]) == (12, 10, 5)
    assert tensor_names(structure, "x")[1::2] == [
        "x.extras.mask",
        "x.rest['a'][0]",
        "x.rest['d']['e']",
    ]


def test_a_tensor_that_appears_twice_stays_one_tensor():
    first, second = map_tensors(torch.clone, [torch.ones(1)] * 2)
    assert first is second


def test_objects_that_hide_tensors_are_found_and_can_be_frozen():
    cache = SimpleNamespace(layers=[SimpleNamespace(keys=torch.ones(1))], size=torch.ones(1))
    assert opaque_holder(flatten([cache])[1]) is SimpleNamespace
    assert opaque_holder(flatten([SimpleNamespace(size=3)])[1]) is None
    (frozen,) = snapshot([cache])
    keys, cache.layers[0].keys = cache.layers[0].keys, None
    assert frozen.layers[0].keys is keys
