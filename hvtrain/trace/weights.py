"""Measurements of many tensors, in a number of operations that goes with their bytes alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hvtrain.bits import as_flat, as_words
from hvtrain.comm.backends.base import Ranks
from hvtrain.devices.base import Device
from hvtrain.devices.foreach import norms_of
from hvtrain.internals import stored_values
from hvtrain.trace.boundaries import has_norm
from hvtrain.trace.fingerprint import Fingerprinter
from hvtrain.trace.readout import Readings, Readout
from hvtrain.weights.weight import Weight

PRIME = 2**61 - 1
_SAMPLE = 2048  # elements, or up to twice as many


def measure_norms(
    items: Iterable[Weight], readout: Readout, order: float = 2
) -> Callable[[], list[tuple[Weight, float]]]:
    """Call the result once the readout is fetched. Merely huge values may give infinity."""
    alike = defaultdict(list)
    for item in items:
        if has_norm(stored_values(item.tensor)):
            alike[item.device, item.tensor.device, item.tensor.dtype].append(item)
    found = [
        (own, readout.add(key[0], [norms_of([stored_values(item.tensor) for item in own], order)]))
        for key, own in alike.items()
    ]
    return lambda: [pair for own, [norms] in found for pair in zip(own, norms, strict=True)]


def fingerprint_samples(tensors: Iterable[Tensor], device: Device, readout: Readout) -> Readings:
    """Of evenly spaced elements of each, wherever it is."""
    flats = (as_flat(t) for t in tensors if t.layout is torch.strided and not t.is_nested)
    samples = (flat[:: len(flat) // _SAMPLE | 1].contiguous() for flat in flats)
    on_host = Fingerprinter()
    on_device = Fingerprinter()
    prints = [on_host(s) if s.is_cpu else on_device(device.upload(s)) for s in samples]
    return readout.add(device, prints)


def measure_drift(
    items: Iterable[Weight], readout: Readout, rank: int, *, thorough: bool = False
) -> Callable[[], int]:
    """The result gives this rank's term of a sum that is 0 modulo PRIME when all copies are equal.

    It compares plain sums of the bits, which any drift changes; `thorough` uses fingerprints.
    """
    alike = defaultdict(list)
    for item in items:
        if item.copies.size > 1:
            alike[item.copies.ranks, item.device].append(as_flat(item.tensor))
    found = []
    for (ranks, device), flats in alike.items():
        if thorough:
            sums = list(map(Fingerprinter(), flats))
        else:
            sums = list(sums_of_bits(flats, device))
        found.append((ranks, readout.add(device, sums)))

    def term() -> int:
        totals: dict[Ranks, int] = defaultdict(int)
        for ranks, sums in found:
            totals[ranks] = (totals[ranks] + sum(sums)) % 2**64
        return sum(total * _coefficient(rank, ranks) for ranks, total in totals.items()) % PRIME

    return term


def checksums(items: Iterable[Weight]) -> list[dict[str, Any]]:
    """Each shared tensor's fingerprint. It waits for the device, so it is for a diagnosis."""
    return [
        item.describe() | {"checksum": Fingerprinter()(as_flat(item.tensor)).item()}
        for item in items
        if item.copies.size > 1
    ]


def confirm_nonfinite(suspects: Iterable[Weight]) -> list[dict[str, Any]]:
    counted = ((item, int((~item.tensor.detach().isfinite()).sum())) for item in suspects)
    return [item.describe() | {"count": n, "of": item.tensor.numel()} for item, n in counted if n]


def sums_of_bits(flats: list[Tensor], device: Device) -> Iterator[Tensor]:
    """Small tensors are joined first. The total does not depend on which."""
    packs: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for words in (as_words(flat, 8) for flat in flats):
        if words.nbytes >= device.launch_bytes:
            yield words.sum()
            continue
        packs[words.dtype].append(words)
        sizes[words.dtype] += words.nbytes
        if sizes[words.dtype] >= device.launch_bytes:
            del sizes[words.dtype]
            yield torch.cat(packs.pop(words.dtype)).sum()
    yield from (torch.cat(pack).sum() for pack in packs.values())


def _coefficient(rank: int, ranks: Ranks) -> int:
    """Those of a group add up to 0."""
    if rank == ranks[0]:
        return -sum(_coefficient(peer, ranks) for peer in ranks[1:])
    return (rank**3 * 0x9E3779B97F4A7C15 + rank * 0xBF58476D1CE4E5B9 + len(ranks)) % PRIME
