"""Every tensor that passes between stages goes through here, and is probed at both ends."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.comm.job import Job
from hvtrain.devices.worker import InFlight, Link, Worker
from hvtrain.errors import InputError
from hvtrain.pipeline.wire import Receiver, Sender
from hvtrain.trace.observer import Crossing, Observer
from hvtrain.tree import SINGLE_TENSOR, Structure, tensor_names

Edge = tuple[int, int]


class Label(NamedTuple):
    """Says what the tensors of a transfer are."""

    root: str
    structure: Structure
    chosen: Sequence[int] | None = None  # which of the structure's tensors are present
    requires_grad: Sequence[bool] = ()

    def names(self) -> list[str]:
        names = tensor_names(self.structure, self.root)
        return names if self.chosen is None else [names[index] for index in self.chosen]


class Transfers:
    """`workers` holds this rank's stages. Any other stage is on a rank of the same replica."""

    def __init__(
        self, workers: dict[int, Worker], stages: int, job: Job, through_host: set[Edge]
    ) -> None:
        self._workers = workers
        self._through_host = through_host
        self._links: dict[Edge, Link] = {}
        self._in_flight: dict[Crossing, tuple[InFlight, Label]] = {}
        self._senders: dict[Edge, Sender] = {}
        self._receivers: dict[Edge, Receiver] = {}
        self._observer = Observer()
        self._job = job
        for stage, worker in workers.items():
            for other in (stage - 1, stage + 1):
                if 0 <= other < stages and other not in workers:
                    self._connect(stage, other, worker)

    def begin(self, observer: Observer, step: int, microbatches: int, training: bool) -> None:
        self._observer = observer
        self._job._progress.passes += 1
        for (source, target), end in (*self._senders.items(), *self._receivers.items()):
            used = training or source < target
            end.begin(self._job._progress.passes, step, microbatches, used=used)

    def send(self, crossing: Crossing, tensors: Sequence[Tensor], label: Label) -> None:
        """Call with the source's worker active."""
        edge, worker = crossing[:2], self._workers[crossing.source]
        tensors = [_plain(tensor, worker, label, index) for index, tensor in enumerate(tensors)]
        fingerprints = self._observer.sending(crossing, worker, tensors, label.names)
        if edge in self._senders:
            extra = [torch.stack(fingerprints)] if fingerprints else []
            self._senders[edge].send([*tensors, *extra], (label, bool(extra)))
            return
        in_flight = self._link(edge).send(tensors)
        if self._observer.serialise:
            in_flight.copied.synchronize()
        self._in_flight[crossing] = in_flight, label

    def receive(self, crossing: Crossing) -> tuple[list[Tensor], Label]:
        """Call with the target's worker active."""
        edge, worker = crossing[:2], self._workers[crossing.target]
        fingerprints: Sequence[Tensor] | None = None
        if edge in self._receivers:
            self._post_sends(block=True)  # the peer may need them before it can answer
            tensors, (label, fingerprinted) = self._receivers[edge].receive()
            fingerprints = tensors.pop().unbind() if fingerprinted else ()
        else:
            in_flight, label = self._in_flight.pop(crossing)
            tensors = self._link(edge).receive(in_flight)
        self._observer.received(crossing, worker, tensors, label.names, fingerprints)
        return tensors, label

    def move(self, crossing: Crossing, tensor: Tensor, name: str) -> Tensor:
        """Send and receive one tensor between two stages of this rank."""
        with self._workers[crossing.source].active():
            self.send(crossing, [tensor], Label(name, SINGLE_TENSOR))
        with self._workers[crossing.target].active():
            return self.receive(crossing)[0][0]

    def poll(self) -> None:
        self._post_sends(block=False)

    def end(self) -> None:
        """Finish the protocol, however far the pass got, so that no peer is left waiting."""
        for sender in self._senders.values():
            sender.abort()
        self._post_sends(block=True)
        for receiver in self._receivers.values():
            receiver.drain()
        for sender in self._senders.values():
            sender.finish()
        self._in_flight.clear()
        self._observer = Observer()

    def _post_sends(self, *, block: bool) -> None:
        for sender in self._senders.values():
            sender.post(block=block)

    def _link(self, edge: Edge) -> Link:
        if edge not in self._links:
            staged = edge in self._through_host or edge[::-1] in self._through_host
            source, target = (self._workers[stage] for stage in edge)
            self._links[edge] = Link(source, target, through_host=staged)
        return self._links[edge]

    def _connect(self, stage: int, other: int, worker: Worker) -> None:
        job = self._job
        end = partial(_make_end, job, job.replica * job.stages + other % job.stages, worker)
        self._senders[stage, other] = end(Sender, stage, other)
        self._receivers[other, stage] = end(Receiver, other, stage)


def _make_end(job: Job, peer: int, worker: Worker, kind: Any, source: int, target: int) -> Any:
    tag = 2 * source + (target > source)
    return kind(job._engine.messenger(), peer, tag, worker, job._progress)


def _plain(tensor: Tensor, worker: Worker, label: Label, index: int) -> Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InputError(
            f"{label.names()[index]} is sparse or nested, and cannot pass between stages. "
            "Make it dense, or split the model elsewhere."
        )
    if tensor.is_cpu and worker.device.torch_device.type != "cpu":
        raise InputError(
            f"{label.names()[index]} is on the CPU, and cannot pass between stages on GPUs. "
            "Make it on the stage's device, or pass a plain number or list."
        )
    lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.detach().resolve_conj().resolve_neg() if lazy else tensor.detach()
