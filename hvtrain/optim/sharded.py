"""ZeRO-1: each replica keeps the optimizer's state, and the master weights, for its share alone.

If the optimizer updates each element on its own, every parameter is cut into one run of elements
for each replica, so the shares are even whatever the parameters' sizes. After an update, the
replicas exchange their runs. Under any other optimizer, one replica owns the whole parameter, and
the others' shares of it are empty.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn.functional import pad

from hvtrain.bits import in_memory_order, is_dense
from hvtrain.comm.group import Group
from hvtrain.devices.choose import device_of
from hvtrain.devices.foreach import copy_all
from hvtrain.errors import InputError
from hvtrain.optim.owners import Owners
from hvtrain.tree import flatten
from hvtrain.weights.masters import MasterWeights, pinned_as

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop),
    *(optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
_COUNTERS = ("step", "mu", "eta", "mu_product")  # state that is one number for a whole parameter
_EXCHANGE_BYTES = 2**24


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether its `step` is known to update each element from that element's own history."""
    owner = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    is_known = owner in (*_ELEMENTWISE, optim.AdamW) or owner.__name__ in ("FusedAdam", "FusedSGD")
    return is_known or bool(getattr(optimizer, "elementwise", False))


class ShardedWeights(MasterWeights):
    """`replicas` hold the same `parameters` as this rank."""

    are_shares = True

    def __init__(self, parameters: Iterable[Tensor], replicas: Group, *, on_host: bool) -> None:
        super().__init__(on_host=on_host)
        self._parameters = set(parameters)
        self._replicas = replicas
        self._place = replicas.place
        self._owners = Owners(replicas)

    def is_cut(self, parameter: Tensor) -> bool:
        return parameter not in self._owners

    def is_updated_here(self, parameter: Tensor) -> bool:
        return self.is_cut(parameter) or self._owners.is_own(parameter)

    def adopt(self, optimizer: optim.Optimizer) -> None:
        if not is_elementwise(optimizer):
            held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            self._keep_whole([p for p in held if p in self._parameters and self.is_cut(p)])
        super().adopt(optimizer)

    def before_update(self) -> None:
        """A share that needs no wider copy is a view, and its parameter may have moved."""
        for parameter, share in self.pairs():
            if not self.is_wider(parameter):
                share.data = self.part(parameter, parameter.detach())

    @torch.no_grad()
    def copy_to_model(self, updated: Iterable[Tensor] | None = None) -> None:
        batches: dict[Any, list[Tensor]] = defaultdict(list)
        sizes: Counter[Any] = Counter()
        changed = [p for p in updated or () if p in self._masters and p.numel()]
        for parameter in filter(self.is_cut, changed):
            batches[kind := (device_of(parameter), parameter.dtype)].append(parameter)
            sizes[kind] += parameter.nbytes
            if sizes[kind] >= _EXCHANGE_BYTES:
                del sizes[kind]
                self._exchange(batches.pop(kind))
        for batch in batches.values():
            self._exchange(batch)
        self._spread([parameter for parameter in changed if not self.is_cut(parameter)])

    def part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if not self.is_updated_here(parameter):
            return whole.new_empty(0)
        if not self.is_cut(parameter):
            return whole
        if whole.stride() != parameter.stride():
            whole = torch.empty_like(parameter, dtype=whole.dtype, device=whole.device).copy_(whole)
        size = self._run_length(parameter)
        return in_memory_order(whole)[self._place * size : (self._place + 1) * size]

    @torch.no_grad()
    def whole(self, parameter: Tensor, part: Tensor) -> Tensor:
        if not self.is_cut(parameter):
            if not self.is_updated_here(parameter):
                part = part.new_empty(parameter.shape)
            self._replicas.broadcast([part], self._owners.rank_of(parameter))
            return part
        whole = torch.empty_like(parameter, dtype=part.dtype)
        if whole.numel():
            self._gather([whole], [part.to(whole.device)])
        return whole

    def part_of_state(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        if not self.is_updated_here(parameter):
            return {}
        if not self.is_cut(parameter):
            return state
        if not can_be_cut(state, parameter.shape):
            raise InputError(
                "shard_optimizer=True cannot divide this optimizer's existing state, part of which "
                "has no value for each element, as an 8-bit optimizer's has not. Drop "
                "optimizer.elementwise = True, so that it is sharded by whole tensors."
            )
        return state | {key: self.part(parameter, state[key]).clone() for key in per_element(state)}

    def _needs_master(self, parameter: Tensor) -> bool:
        if parameter in self._parameters and not is_dense(parameter):
            parameter.data = parameter.data.contiguous()
        return parameter in self._parameters

    def _keep_whole(self, parameters: list[Tensor]) -> None:
        # The optimizer of an earlier Trainer may have had them in runs.
        earlier = {p: self.value_of(p) for p in parameters if p in self._masters}
        self._owners.deal(parameters)
        for parameter, value in earlier.items():
            master = nn.Parameter(self._first_value(parameter), parameter.requires_grad)
            self._masters[parameter] = master
            self.assign(parameter, value)

    def _spread(self, parameters: list[Tensor]) -> None:
        for parameter in filter(self.is_updated_here, parameters):
            parameter.copy_(self._on_device(parameter))
        self._owners.spread(parameters)

    def _exchange(self, parameters: list[Tensor]) -> None:
        self._gather(parameters, [self._on_device(parameter) for parameter in parameters])

    def _on_device(self, parameter: Tensor) -> Tensor:
        """This replica's share, where the parameter is."""
        share = self.of(parameter)
        if self.is_on_host(parameter):
            return device_of(parameter).upload(pinned_as(parameter, share))
        return share

    def _gather(self, wholes: list[Tensor], parts: list[Tensor]) -> None:
        """One operation packs the runs, and one unpacks them. Uneven tensors need a second copy."""
        replicas = self._replicas.size
        sizes = [self._run_length(whole) for whole in wholes]
        runs = []
        rooms = []
        uneven = []
        padded = []
        for whole, part, size in zip(wholes, parts, sizes, strict=True):
            if part.numel() == size:
                runs.append(part)
            else:
                runs.append(pad(part, (0, size - part.numel())))
            if whole.numel() == replicas * size:
                rooms.append(whole.as_strided((replicas, size), (size, 1)))
            else:
                rooms.append(whole.new_empty(replicas, size))
                uneven.append(in_memory_order(whole))
                padded.append(rooms[-1].as_strided((whole.numel(),), (1,)))
        own = torch.cat(runs, out=wholes[0].new_empty(sum(sizes)))
        # The race checker cannot see which simulated device Horovod allocates the rows on.
        rows = device_of(own).place(self._replicas.allgather(own))
        torch.split_with_sizes_copy(rows, sizes, 1, out=rooms)
        copy_all(uneven, padded)

    def _run_length(self, parameter: Tensor) -> int:
        return -(-parameter.numel() // self._replicas.size)


def can_be_cut(state: dict[str, Any], shape: torch.Size) -> bool:
    """Whether each of its tensors is a counter, or has a value for each element of `shape`."""
    others = [value for value in state.values() if not isinstance(value, Tensor)]
    nested, _ = flatten(others)
    return not nested and all(state[key].shape == shape for key in per_element(state))


def per_element(state: dict[str, Any]) -> list[str]:
    return [key for key in state if isinstance(state[key], Tensor) and key not in _COUNTERS]
