"""Fingerprint the user's own copies between devices at both ends, forward and backward."""

import inspect
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.bits import as_flat
from hvtrain.comm.progress import Progress
from hvtrain.devices.base import Device, Stream
from hvtrain.devices.choose import HOST, device_of
from hvtrain.devices.patching import intercepted
from hvtrain.internals import has_context
from hvtrain.trace.fingerprint import Fingerprinter, as_hex
from hvtrain.trace.readout import Readings, Readout
from hvtrain.watching.probes import Probe, Stages, unobserved

COPIES_KEPT = 4096
_STREAMS_KEPT = 16


class _Copy(NamedTuple):
    place: dict[str, Any]
    sent: Probe
    received: Probe


class Copies:
    def __init__(self, stages: Stages, progress: Progress) -> None:
        self._stages = stages
        self._progress = progress
        self._pending: deque[_Copy] = deque(maxlen=COPIES_KEPT)
        self._read: list[tuple[dict[str, Any], Readings, Readings]] = []
        self._fingerprinter: Callable[..., Fingerprinter] = lru_cache(_STREAMS_KEPT)(
            _new_fingerprinter
        )
        self._attached = False
        self.serialise = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Wrapping these few methods costs far less than a mode, which sees every operation."""
        with ExitStack() as stack:
            if len(self._stages.devices) > 1:
                for name in ("to", "cuda", "type_as"):
                    stack.enter_context(intercepted(Tensor, name, self._move))
                stack.enter_context(intercepted(Tensor, "copy_", self._copy_into))
            self._attached = True
            stack.callback(setattr, self, "_attached", False)  # graphs may outlive the block
            yield

    def read(self, readout: Readout) -> None:
        self._read = [
            (c.place, c.sent.read(readout), c.received.read(readout)) for c in self._pending
        ]
        self._pending.clear()

    def mismatches(self) -> list[dict[str, Any]]:
        """In the order of the copies, once the readout has been fetched."""
        return [
            place | {"sent": as_hex(sent), "received": as_hex(received)}
            for place, [sent], [received] in self._read
            if sent != received
        ]

    def links(self) -> list[list[str]]:
        return [place["devices"] for place, _, _ in self._read]

    def _move(self, move: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._observe(tensor, partial(move, tensor, *args, **kwargs))

    def _copy_into(self, copy: Callable[..., Tensor], into: Tensor, *args: Any, **kw: Any) -> Any:
        if args:
            source = args[0]
        else:
            source = kw.get("other")
        return self._observe(source, partial(copy, into, *args, **kw))

    def _observe(self, source: Any, copy: Callable[[], Tensor]) -> Tensor:
        if self.serialise and isinstance(source, Tensor) and source.is_cuda:
            for index in range(torch.cuda.device_count()):
                if has_context(index):
                    torch.cuda.synchronize(index)
        result = copy()
        if not isinstance(source, Tensor) or result is source or not _crosses(source, result):
            return result
        frames = traceback.walk_stack(inspect.currentframe())
        caller, line = next(islice(frames, 3, None))  # past the handler and its wrapper
        site = f"{caller.f_code.co_filename}:{line}"
        microbatch = self._progress.position.microbatch
        self._compare(source, result, f"the tensor copied at {site}", microbatch, "forward")
        if result.grad_fn is not None and source.requires_grad:
            name = f"the gradient of the tensor copied at {site}"
            result.grad_fn.register_hook(partial(self._on_backward, name, microbatch))
        return result

    def _on_backward(self, name: str, microbatch: int | None, made: Any, given: Any) -> None:
        if not self._attached:
            return
        for gradient in made:
            if gradient is not None and given[0] is not None and _crosses(given[0], gradient):
                self._compare(given[0], gradient, name, microbatch, "backward")

    def _compare(
        self, source: Tensor, result: Tensor, name: str, microbatch: int | None, phase: str
    ) -> None:
        if source.shape != result.shape:
            return  # broadcast, or summed on its way back
        origin = device_of(source)
        target = device_of(result)
        place = {
            "source": self._stage(origin),
            "target": self._stage(target),
            "devices": [origin.name, target.name],
            "microbatch": microbatch,
            "phase": phase,
            "tensor": name,
            "shape": list(source.shape),
        }
        # The copy held up the current streams of both devices, so both fingerprints follow it.
        with unobserved():
            sent = self._fingerprint(origin, source.type(result.dtype))
            self._pending.append(_Copy(place, sent, self._fingerprint(target, result)))

    def _stage(self, device: Device) -> int:
        """A device that holds no weights, such as the loss's, comes after those that do."""
        stage = self._stages.of_device(device)
        if stage is None:
            return len(self._stages.devices)
        return stage

    def _fingerprint(self, device: Device, tensor: Tensor) -> Probe:
        fingerprint = self._fingerprinter(device, device.current_stream())
        return Probe.on(device, fingerprint(as_flat(tensor)))


def _new_fingerprinter(_device: Device, _stream: Stream) -> Fingerprinter:
    return Fingerprinter()


def _crosses(source: Tensor, result: Tensor) -> bool:
    if source.layout is not torch.strided or source.is_nested:
        return False
    ends = {device_of(source), device_of(result)}
    return len(ends) == 2 and HOST not in ends
