"""For `whole_batch_loss="all"`: the last stages of the replicas give each other their outputs."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.comm.group import Group
from hvtrain.devices.base import Device
from hvtrain.errors import InputError, PeerAbortedError
from hvtrain.pipeline.channels.plain import Reader, Writer, dump, load
from hvtrain.pipeline.outputs import concatenate
from hvtrain.tree import flatten, map_tensors, unflatten, without_objects

_FAILED = b""


class Part(NamedTuple):
    """What a loss is taken of."""

    output: Any
    target: Any
    examples: int
    count: Any  # of the targets that the model's own loss is the mean of, if that is known


def report_failure(replicas: Group) -> None:
    """In place of `gather_parts`, in which the other replicas wait."""
    replicas.gather_uneven(_FAILED)


def gather_parts(replicas: Group, own: Part | None, device: Device) -> list[Part]:
    """Those of the replicas that have examples, in their order. Only `own` has a graph."""
    try:
        message = _encode(own, device)
    except Exception:
        report_failure(replicas)
        raise
    # By way of the host, since the replicas' shapes differ and NCCL may be busy with transfers.
    messages = replicas.gather_uneven(message)
    if _FAILED in messages:
        raise PeerAbortedError
    if own is None:
        return []
    parts = []
    for place, message in enumerate(messages):
        if place == replicas.place:
            parts.append(own)
        elif (part := _decode(message, device)) is not None:
            parts.append(part)
    return parts


def join_parts(parts: list[Part]) -> tuple[Any, Any]:
    """The output and the target."""
    outputs, targets, examples, counts = map(list, zip(*parts, strict=True))
    try:
        return concatenate(outputs, examples, counts), concatenate(targets, examples)
    except InputError as error:
        raise InputError(
            "whole_batch_loss='all' joins the replicas' outputs, and their targets, along "
            "dimension 0, but they differ in another way. Pool the output inside the model, or "
            "pad all batches to one length, and return only tensors."
        ) from error


def _encode(part: Part | None, device: Device) -> bytes:
    contents = None
    if part is not None:
        contents = tuple(part)
    tensors, structure = flatten(contents)
    writer = Writer()
    plain = [
        writer.write_structure(without_objects(structure)),
        writer.write_all(map(partial(_on_host, device), tensors)),
    ]
    return dump(plain, b"".join(writer.blobs))


def _decode(message: bytes, device: Device) -> Part | None:
    (structure, tensors), blobs = load(memoryview(message))
    reader = Reader(blobs)
    structure = reader.read_structure(structure)
    contents = unflatten(reader.read_all(tensors), structure)
    if contents is None:
        return None
    return Part(*map_tensors(device.upload, contents))


def _on_host(device: Device, tensor: Tensor) -> Tensor:
    return device.read(tensor.detach())
