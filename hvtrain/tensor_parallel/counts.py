"""Which of a module's whole numbers a rank may need divided, such as its number of heads."""

import re
from collections.abc import Iterator

from torch import nn

from hvtrain.tensor_parallel.adjustments import CONFIG
from hvtrain.tensor_parallel.layers import input_dim
from hvtrain.tensor_parallel.plan import Region, is_within, join

_HEADS = re.compile(r"(?!d_|dim|size)(.*_)?n?(heads?|kv)(_per_partition)?")
_GROUPS = re.compile(r".*_(groups|rep)")  # of the queries that share a key
_NO_WIDTH = re.compile(r"(?<!all_)head_(dim|size)|^d_head|idx|layer|_groups")


def possible_counts(scope: nn.Module, region: Region, ranks: int) -> Iterator[list[str]]:
    """The likeliest first. Most models take their widths from their tensors. A trial decides."""
    sizes = {width for cut in region.cuts.values() for width in (*cut.parts, sum(cut.parts))}
    has_whole_keys = any(not _has_cuts(region, name) for name in region.entries)
    certain = []
    heads = []
    widths = []
    for prefix, module in scope.named_modules():
        if cut := region.cuts.get(join(prefix, "weight")):
            certain += [join(prefix, key) for key in _counts_of_layer(module, cut.dim)]
        elif _has_cuts(region, prefix):
            for key, value in vars(module).items():
                if type(value) is not int or value % ranks:
                    continue
                if _GROUPS.fullmatch(key) and has_whole_keys:
                    certain.append(join(prefix, key))
                elif _HEADS.fullmatch(key):
                    heads.append(join(prefix, key))
                elif value in sizes and not _NO_WIDTH.search(key):
                    widths.append(join(prefix, key))
    choices = [heads, heads + widths, [], widths]
    if hasattr(vars(scope).get("config"), "num_attention_heads"):
        choices.append([*heads, f"{CONFIG}num_attention_heads"])
    for chosen in dict.fromkeys(map(tuple, choices)):
        yield [*certain, *chosen]


def _has_cuts(region: Region, module: str) -> bool:
    return any(is_within(name, module) for name in region.cuts)


def _counts_of_layer(layer: nn.Module, dim: int) -> list[str]:
    if input_dim(layer) == 0 and dim == 1:
        return ["nf"]  # the width of the output of GPT-2's layer
    if isinstance(layer, nn.Conv1d) and layer.groups > 1:
        return ["groups"]
    return []
