"""The order in which a model calls its modules and uses its weights."""

from typing import NamedTuple

from torch import Tensor, nn

from hvtrain.pipeline.partition.profile import Profile, blank_profile
from hvtrain.pipeline.partition.work import TABLES
from hvtrain.weights.slots import tensor_names_of


class Order(NamedTuple):
    calls: list[nn.Module]  # the one that begins at each position
    used: dict[Tensor, list[int]]  # the positions at which each parameter or buffer is used
    profile: Profile
    span: range  # the positions that count

    def first_call(self, module: nn.Module, after: int = -1) -> int | None:
        later = range(max(after + 1, self.span.start), self.span.stop)
        return next((position for position in later if self.calls[position] is module), None)

    def between(self, start: int, end: int) -> "Order":
        span = range(start, end)
        used = {tensor: [p for p in found if p in span] for tensor, found in self.used.items()}
        return self._replace(used=used, span=span)


def order_of(model: nn.Module, profile: Profile | None) -> Order:
    """That of execution or, until a profile has shown it, that of definition."""
    modules = dict(model.named_modules())
    if profile is None:
        profile = blank_profile(len(modules))
        profile["calls"] = list(modules)
        profile["lookups"] = [n for n, m in enumerate(modules.values()) if isinstance(m, TABLES)]
    calls = [modules.get(name, model) for name in profile["calls"]]
    entered = {module: position for position, module in reversed(list(enumerate(calls)))}
    tensor_names = tensor_names_of(model)
    used: dict[Tensor, list[int]] = {}
    latest = 0  # what the profile did not see stays with what is defined before it
    for module in modules.values():
        latest = entered.get(module, latest)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            seen = profile["used"].get(tensor_names[tensor])
            used[tensor] = seen or [*used.get(tensor, ()), latest]
    return Order(calls, used, profile, range(len(calls)))
