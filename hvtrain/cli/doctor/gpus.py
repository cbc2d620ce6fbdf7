"""What is known of the GPUs, and which of that spells trouble."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hvtrain.cli.doctor.findings import Finding, well
from hvtrain.cli.install_horovod.machine import output_of

_KERNEL_EXEC_TIMEOUT = 17  # in the driver's CUdevice_attribute; PyTorch does not expose it
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)[a-z]?")


class Gpu(NamedTuple):
    number: int
    name: str
    capability: tuple[int, int]
    has_watchdog: bool | None  # None if the driver would not say

    @property
    def model(self) -> str:
        return f"{self.name} (capability {self.capability[0]}.{self.capability[1]})"


def query_gpus() -> list[Gpu]:
    if not torch.cuda.is_available():
        return []
    return [
        Gpu(n, torch.cuda.get_device_name(n), torch.cuda.get_device_capability(n), _watchdog(n))
        for n in range(torch.cuda.device_count())
    ]


def count_driver_gpus() -> int:
    listing = output_of(["nvidia-smi", "--list-gpus"]) or ""
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def _watchdog(number: int) -> bool | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    limited = ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), number)
        or driver.cuDeviceGetAttribute(ctypes.byref(limited), _KERNEL_EXEC_TIMEOUT, device)
    )
    if failed:
        return None
    return bool(limited.value)


def judge_absence(driver_gpus: int, torch_cuda: str | None) -> Finding:
    if not driver_gpus:
        return well("gpus", "none; stages will run on simulated devices")
    message = f"the driver has {driver_gpus}, but torch can use none"
    if torch_cuda is None:
        return Finding("gpus", "warning", message, "This is a CPU build: install a CUDA torch.")
    remedy = f"Check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch_cuda}."
    return Finding("gpus", "warning", message, remedy)


def judge_gpus(gpus: Sequence[Gpu], architectures: Sequence[str]) -> Iterator[Finding]:
    """`architectures` are those that torch was compiled for, such as sm_80."""
    models = [gpu.model for gpu in gpus]
    listing = ", ".join(f"{models.count(model)} of {model}" for model in dict.fromkeys(models))
    yield judge_generations("gpus", listing, {gpu.capability for gpu in gpus})
    for gpu in gpus:
        which = f"cuda:{gpu.number}, {gpu.model},"
        if architectures and not any(_runs(name, gpu.capability) for name in architectures):
            message = f"{which} has no kernels in this torch, only {', '.join(architectures)} do"
            yield Finding("gpus", "error", message, "Install a torch that was built for this GPU.")
        if gpu.has_watchdog:
            yield Finding(
                "display-watchdog",
                "warning",
                f"{which} kills kernels that run for a few seconds: 'the launch timed out'",
                "Move the display to another GPU, stop the display server, or leave this GPU out "
                "of CUDA_VISIBLE_DEVICES.",
            )
        elif gpu.has_watchdog is None:
            message = f"the driver did not say whether {which} limits a kernel's run time"
            remedy = "Look for an active display in `nvidia-smi -q`."
            yield Finding("display-watchdog", "skipped", message, remedy)


def judge_generations(check: str, listing: str, capabilities: set[tuple[int, int]]) -> Finding:
    if len(capabilities) < 2:
        return well(check, listing)
    remedy = (
        "The slowest sets the pace, their arithmetic differs, and peer-to-peer copies may be "
        "unavailable. Choose one generation with CUDA_VISIBLE_DEVICES."
    )
    return Finding(check, "warning", f"mixed GPU generations: {listing}", remedy)


def _runs(architecture: str, capability: tuple[int, int]) -> bool:
    """Binaries run on later GPUs of one major version, and PTX on all later ones."""
    if not (match := _ARCHITECTURE.fullmatch(architecture)):
        return True  # not NVIDIA's naming, so nothing can be said against it
    built = int(match[2]), int(match[3])
    return built <= capability and (match[1] == "compute" or built[0] == capability[0])
