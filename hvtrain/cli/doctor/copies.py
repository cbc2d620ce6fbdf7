"""Send known bytes between each pair of devices, over the link that a pipeline would use."""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

import torch

from hvtrain.cli.doctor.findings import Finding, headline, well
from hvtrain.devices.choose import make_workers
from hvtrain.devices.worker import Link, Worker

_SIZES = (4096, 2**24)  # small and large copies take different routes
_PEER_REMEDY = (
    "The usual cause is peer-to-peer traffic through an IOMMU or PCIe ACS: boot with iommu=pt, or "
    "disable ACS. Until then, pass Pipeline(..., through_host=[(STAGE, STAGE)]) for this link, "
    "and set NCCL_P2P_DISABLE=1."
)
_HARDWARE_REMEDY = "Check `nvidia-smi -q` and the kernel's log for errors, and avoid this device."


def check_copies(devices: Sequence[str], begin: Callable[[str], None]) -> Iterator[Finding]:
    """`begin` hears of each copy before it starts, in case it never ends."""
    pairs = list(permutations(make_workers(devices), 2))
    sound = 0
    for source, target in pairs:
        route = f"from {source.device.name} to {target.device.name}"
        begin(f"copying {route}")
        if (fault := _fault_of(source, target, through_host=False)) is None:
            sound += 1
        elif _fault_of(source, target, through_host=True) is None:
            message = f"a copy {route} {fault}, but one through the host is intact"
            yield Finding("copies", "error", message, _PEER_REMEDY)
        else:
            message = f"a copy {route} {fault}, and one through the host fails too"
            yield Finding("copies", "error", message, _HARDWARE_REMEDY)
    if sound:
        names = ", ".join(dict.fromkeys(source.device.name for source, _ in pairs))
        yield well("copies", f"{sound} of {len(pairs)} routes among {names} keep every byte")


def _fault_of(source: Worker, target: Worker, *, through_host: bool) -> str | None:
    # Never seeded, so that memory left over from an earlier copy cannot pass for this one.
    generator = torch.Generator()
    generator.seed()
    try:
        link = Link(source, target, through_host=through_host)
        for size in _SIZES:
            sent = torch.randint(256, (size,), dtype=torch.uint8, generator=generator)
            with source.active():
                staged = source.device.upload(sent)
            [arrived] = link.receive(link.send([staged]))
            with target.active():
                wrong = int(torch.count_nonzero(target.device.read(arrived) != sent))
            if wrong:
                return f"changed {wrong:,} of {size:,} bytes"
    except RuntimeError as error:
        return f"failed ({headline(error)})"
    return None
