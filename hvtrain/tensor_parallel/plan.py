"""What is divided, as plain data that holds for any rank."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from hvtrain.weights.cut import Cut

_MOST_NAMED = 4


class Region(NamedTuple):
    """All names are within the module `scope`, so that a region can serve for others like it."""

    scope: str
    row: str  # the layer whose output is summed
    entries: list[str]  # the layers that are given the region's input, in the order of their calls
    inner: list[str]  # the weights of its layers, and of all between them
    is_unbroken: bool  # whether it begins with one call, and no other layer's falls within it
    cuts: dict[str, Cut]
    counts: list[str]  # attributes that a rank needs divided, such as a number of heads

    def path(self, name: str) -> str:
        """The name within the whole model."""
        return join(self.scope, name)

    @property
    def row_biases(self) -> list[str]:
        """Each rank adds a share of these, so that the sum holds them once."""
        whole = (name for name in self.inner if name not in self.cuts)
        return [name for name in whole if is_within(name, self.row) and name.endswith("bias")]


class Plan(NamedTuple):
    regions: list[Region]
    # These are cut along the vocabulary.
    tables: list[str]
    heads: list[str]
    ranks: int

    @classmethod
    def from_json(cls, data: list[Any]) -> "Plan":
        plan = cls(*data)
        regions = [Region(*fields) for fields in plan.regions]
        for region in regions:
            region.cuts.update({name: Cut(*cut) for name, cut in region.cuts.items()})
        return plan._replace(regions=regions)

    def cuts(self, model: nn.Module) -> dict[Tensor, Cut]:
        """For a model whose weights are still whole."""
        cuts: dict[Tensor, Cut] = {}
        for region in self.regions:
            for name, cut in region.cuts.items():
                cuts[model.get_parameter(region.path(name))] = cut
        for name in (*self.tables, *self.heads):
            for weight in model.get_submodule(name).parameters():
                cuts[weight] = Cut(0, [len(weight)], self.ranks)
        return cuts

    def left_whole(self, model: nn.Module) -> list[str]:
        """Patterns for the names of the matrices that are not divided, the largest first."""
        cuts = self.cuts(model)
        sizes: Counter[str] = Counter()
        for name, weight in model.named_parameters():
            if weight.dim() > 1 and weight not in cuts and ".lora_" not in name:
                sizes[re.sub(r"\.\d+\.", ".*.", name).removesuffix(".weight")] += weight.numel()
        return [pattern for pattern, _ in sizes.most_common()]

    def describe(self, model: nn.Module) -> str:
        """One line, with what stays whole. The model's weights must still be whole."""
        cuts = self.cuts(model)
        total = sum(weight.numel() for weight in model.parameters())
        held = total - sum(weight.numel() for weight in cuts) * (1 - 1 / self.ranks)
        text = f"Each of {self.ranks} tensor ranks holds {held / total:.0%} of the weights."
        largest = self.left_whole(model)
        if not largest:
            return f"{text} Every matrix is divided."
        listed = ", ".join(largest[:_MOST_NAMED])
        if len(largest) > _MOST_NAMED:
            listed += f" and {len(largest) - _MOST_NAMED} more, none of them larger"
        return f"{text} These stay whole: {listed}."


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def is_within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(f"{module}.")


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that has the attribute or weight of this name, and the last part of the name."""
    module, _, key = name.rpartition(".")
    return model.get_submodule(module), key


def common_scope(names: Iterable[str]) -> str:
    """The innermost module that holds all of these."""
    common = []
    for parts in zip(*(name.split(".") for name in names), strict=False):
        if len(set(parts)) > 1:
            break
        common.append(parts[0])
    return ".".join(common)
