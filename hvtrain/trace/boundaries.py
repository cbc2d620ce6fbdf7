"""The probes that are always on: a fingerprint and a range for each tensor at each boundary."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hvtrain.bits import has_range, in_memory_order
from hvtrain.devices.worker import Worker
from hvtrain.trace.fingerprint import Fingerprinter, as_hex
from hvtrain.trace.observer import Crossing, Names, Observer
from hvtrain.trace.readout import Readout

_fingerprinters: WeakKeyDictionary[Worker, Fingerprinter] = WeakKeyDictionary()


@dataclass
class _Probe:
    names: Names
    sent: Sequence[int]
    received: Sequence[int] = ()
    ranged: Sequence[int] = ()
    limits: Sequence[float] = ()


class BoundaryProbes(Observer):
    """One pass's evidence. Its findings can be asked for once the readout has been fetched."""

    def __init__(self, readout: Readout) -> None:
        self._readout = readout
        self._probes: dict[Crossing, _Probe] = {}

    def sending(
        self, crossing: Crossing, worker: Worker, tensors: Sequence[Tensor], names: Names
    ) -> list[Tensor]:
        prints = _fingerprints(worker, tensors)
        ranged = [i for i, tensor in enumerate(tensors) if has_range(tensor)]
        limits = [limit for i in ranged for limit in torch.aminmax(tensors[i])]
        sent, ranges = (self._readout.add(worker.device, scalars) for scalars in (prints, limits))
        self._add(crossing, _Probe(names, sent, (), ranged, ranges))
        return prints

    def received(
        self,
        crossing: Crossing,
        worker: Worker,
        tensors: Sequence[Tensor],
        names: Names,
        sent_fingerprints: Sequence[Tensor] | None,
    ) -> None:
        if sent_fingerprints is not None:
            sent = self._readout.add(worker.device, sent_fingerprints)
            self._add(crossing, _Probe(names, sent))
        prints = _fingerprints(worker, tensors)
        self._probes[crossing].received = self._readout.add(worker.device, prints)

    def _add(self, crossing: Crossing, probe: _Probe) -> None:
        if crossing in self._probes:  # from the first of a step's two forward passes
            earlier = crossing._replace(serial=-(2**20) - crossing.serial)
            self._probes[earlier] = self._probes[crossing]
        self._probes[crossing] = probe

    def mismatches(self) -> list[dict[str, Any]]:
        """The tensors that arrived with other bits than they left with."""
        return [
            _where(crossing, probe, index) | {"sent": as_hex(sent), "received": as_hex(received)}
            for crossing, probe in self._probes.items()
            if probe.received != probe.sent
            for index, (sent, received) in enumerate(zip(probe.sent, probe.received, strict=False))
            if sent != received
        ]

    def fingerprints(self) -> Iterator[tuple[Crossing, int, int]]:
        """Of each tensor as it left its sender."""
        for crossing, probe in self._probes.items():
            for index, value in enumerate(probe.sent):
                yield crossing, index, value

    def nonfinite(self) -> list[dict[str, Any]]:
        """Only evidence, never a fault in itself: a healthy mask holds -inf."""
        return [
            _where(crossing, self._probes[crossing], index) | {"min": low, "max": high}
            for crossing, index, low, high in self.ranges()
            if not (math.isfinite(low) and math.isfinite(high))
        ]

    def ranges(self) -> Iterator[tuple[Crossing, int, float, float]]:
        for crossing, probe in self._probes.items():
            limits = probe.limits
            for index, low, high in zip(probe.ranged, limits[::2], limits[1::2], strict=True):
                yield crossing, index, low, high


def has_norm(tensor: Tensor) -> bool:
    return has_range(tensor) or (tensor.is_complex() and tensor.numel() > 0)


def _fingerprints(worker: Worker, tensors: Sequence[Tensor]) -> list[Tensor]:
    if worker not in _fingerprinters:
        _fingerprinters[worker] = Fingerprinter()
    fingerprint = _fingerprinters[worker]
    return [fingerprint(in_memory_order(tensor)) for tensor in tensors]  # a transfer keeps strides


def _where(crossing: Crossing, probe: _Probe, index: int) -> dict[str, Any]:
    return crossing._asdict() | {"tensor": probe.names()[index]}
