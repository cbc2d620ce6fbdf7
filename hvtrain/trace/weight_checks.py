"""Checks that weights are finite, and that all copies of each are equal."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.comm.engine import Ranks
from hvtrain.comm.exchange import as_words
from hvtrain.devices.base import Device
from hvtrain.trace.boundaries import has_range
from hvtrain.trace.fingerprint import Fingerprinter
from hvtrain.trace.readout import Readings, Readout
from hvtrain.trace.report import Report, locate, make_report, name_ranks

PRIME = 2**61 - 1


class Checked(NamedTuple):
    number: int  # the same on every rank that holds it
    name: str
    role: str  # "parameter", "master weight" or "buffer"
    tensor: Tensor
    stage: int | None
    device: Device
    ranks: Ranks  # those whose copies must be equal


class WeightCheck:
    """Starts one look at the tensors. Its results are there once the readout has been fetched.

    A step compares plain sums of the bits, which any drift changes; `thorough` uses fingerprints.
    """

    def __init__(self, items: Iterable[Checked], readout: Readout, *, thorough: bool) -> None:
        self._sizes: list[tuple[list[Checked], Readings]] = []
        self._sums: list[tuple[list[Checked], Readings]] = []
        by_device: dict[Device, list[Checked]] = defaultdict(list)
        for item in items:
            by_device[item.device].append(item)
        for device, own in by_device.items():
            floats = [item for item in own if has_range(item.tensor)]
            self._sizes.append((floats, readout.add(device, _sizes(floats))))
            shared = [item for item in own if len(item.ranks) > 1]
            checksum = Fingerprinter() if thorough else _sum_of_bits
            self._sums.append((shared, readout.add(device, [checksum(i.tensor) for i in shared])))

    def suspects(self) -> list[Checked]:
        """Those that are not finite, or merely huge."""
        return [item for item, size in _paired(self._sizes) if not math.isfinite(size)]

    def drift(self, rank: int) -> int:
        """This rank's term of a sum that is 0 modulo PRIME when all copies are equal."""
        shares: dict[Ranks, int] = defaultdict(int)
        for item, checksum in _paired(self._sums):
            shares[item.ranks] += checksum * _coefficient(item.number)
        total = 0
        for ranks, share in shares.items():
            balancing = -sum(_coefficient(-peer) for peer in ranks[1:])
            total += share * (balancing if rank == ranks[0] else _coefficient(-rank))
        return total % PRIME

    def checksums(self) -> list[dict[str, Any]]:
        return [describe(item) | {"checksum": checksum} for item, checksum in _paired(self._sums)]


def describe(item: Checked) -> dict[str, Any]:
    return {"number": item.number, "name": item.name, "role": item.role, "stage": item.stage}


def is_mask(weight: Tensor) -> bool:
    """It holds -inf, and no NaN or +inf, as a CRF's forbidden transitions do."""
    return has_range(weight) and bool((weight.amin() == -torch.inf) & (weight.amax() < torch.inf))


def confirm_nonfinite(suspects: Iterable[Checked]) -> list[dict[str, Any]]:
    counted = ((item, int((~item.tensor.detach().isfinite()).sum())) for item in suspects)
    return [describe(item) | {"count": n, "of": item.tensor.numel()} for item, n in counted if n]


def nonfinite_report(step: int, found: Sequence[list[dict[str, Any]]]) -> Report | None:
    """`found` holds each rank's confirmed tensors, and `step` is the one that changed them."""
    everything = [item for items in found for item in items]
    if not everything:
        return None
    first = min(everything, key=lambda item: item["number"])
    ranks = [rank for rank, items in enumerate(found) if first["number"] in _numbers(items)]
    if first["role"] == "buffer":
        when, advice = "after this step's forward pass", "Check the range of its module's input."
    elif step == 0:
        when, advice = "before the first step", "Check the initialisation or the loaded weights."
    else:
        when = "after this step's update, although its gradient was finite"
        advice = (
            "Check the optimizer: eps=0, or an eps too small for float16, divides zero by zero, "
            "and too high a rate overflows. No checkpoint holds these values."
        )
    return make_report(
        "nonfinite-update",
        f"{locate(step, ranks, first['stage'])}: {first['count']} of the {first['of']} values of "
        f"{first['role']} '{first['name']}' are not finite {when}.",
        advice,
        step=step,
        ranks=ranks,
        stage=first["stage"],
        module=first["name"],
        phase="update",
        evidence={"tensors": sorted({item["name"] for item in everything})[:20]},
    )


def divergence_report(
    step: int, checksums: Sequence[list[dict[str, Any]]], when: str, advice: str
) -> Report:
    """`checksums` holds each rank's; at least one tensor must differ."""
    copies: dict[int, dict[int, dict[str, Any]]] = defaultdict(dict)
    for rank, items in enumerate(checksums):
        for item in items:
            copies[item["number"]][rank] = item
    differing = [
        held
        for _, held in sorted(copies.items())
        if len({i["checksum"] for i in held.values()}) > 1
    ]
    held = differing[0]
    (usual, most), (_, next_most) = Counter(i["checksum"] for i in held.values()).most_common(2)
    has_majority = most > next_most
    ranks = [rank for rank, item in held.items() if not has_majority or item["checksum"] != usual]
    first = held[ranks[0]]
    tied = "tied " * (len({item["stage"] for item in held.values()}) > 1)
    against = f"from that of {name_ranks(held.keys() - ranks)}" if has_majority else "between them"
    return make_report(
        "replica-divergence",
        f"{locate(step, ranks, first['stage'])}: {tied}{first['role']} '{first['name']}' differs "
        f"{against} {when}. It is the first of {len(differing)} such tensor(s).",
        advice,
        step=step,
        ranks=ranks,
        stage=first["stage"],
        module=first["name"],
        phase="update",
        evidence={
            "checksums": {rank: f"{item['checksum'] % 2**64:016x}" for rank, item in held.items()},
            "tensors": [next(iter(copy.values()))["name"] for copy in differing[:20]],
        },
    )


def _sizes(items: list[Checked]) -> list[Tensor]:
    """For each tensor, a scalar that is not finite if any element is not."""
    tensors = [item.tensor.detach() for item in items]
    if not tensors or tensors[0].is_cpu:
        return [tensor.sum() if tensor.itemsize > 2 else _largest(tensor) for tensor in tensors]
    sizes: dict[int, Tensor] = {}
    for dtype in {tensor.dtype for tensor in tensors}:  # one kernel for each
        alike = {index: tensor for index, tensor in enumerate(tensors) if tensor.dtype == dtype}
        sizes.update(zip(alike, torch._foreach_norm(list(alike.values()), math.inf), strict=True))
    return [sizes[index] for index in range(len(tensors))]


def _largest(tensor: Tensor) -> Tensor:
    return tensor.abs().amax()


def _sum_of_bits(tensor: Tensor) -> Tensor:
    return as_words(tensor, torch.int64).sum()


def _coefficient(key: int) -> int:
    return (key * key * key * 0x9E3779B97F4A7C15 + key * 0xBF58476D1CE4E5B9 + 1) % PRIME


def _paired(groups: list[tuple[list[Checked], Readings]]) -> list[tuple[Checked, Any]]:
    return [pair for items, found in groups for pair in zip(items, found.values, strict=True)]


def _numbers(items: list[dict[str, Any]]) -> set[int]:
    return {item["number"] for item in items}
