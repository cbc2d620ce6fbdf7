"""Turn the user's device names into workers, and find the device of the user's tensors."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from hvtrain.devices.base import Device
from hvtrain.devices.cuda import CudaDevice
from hvtrain.devices.memory import allocation_of
from hvtrain.devices.simulated import SimulatedDevice
from hvtrain.devices.worker import Worker
from hvtrain.errors import InputError

DeviceName = str | int | torch.device

HOST = SimulatedDevice(0)
HOST.name = "cpu"
_gpu = cache(CudaDevice)


def device_of(tensor: Tensor) -> Device:
    if tensor.is_cuda:
        return _gpu(tensor.device.index)
    allocation = allocation_of(tensor)
    if allocation is None or allocation.device.name == "host":
        return HOST
    return allocation.device


def gpus_have_bfloat16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def share_of_gpus(gpus: int, local_rank: int, local_size: int) -> list[int]:
    """An equal, consecutive share for each rank of this host, or one that ranks must share."""
    if not gpus:
        return []
    if gpus < local_size:
        return [local_rank % gpus]
    each = gpus // local_size
    return list(range(local_rank * each, (local_rank + 1) * each))


def default_devices(count: int | None, local_rank: int, local_size: int) -> list[DeviceName]:
    """`count` devices from this rank's share, repeated if it is short; None takes it all."""
    share = share_of_gpus(torch.cuda.device_count(), local_rank, local_size)
    if not share:
        return ["cpu"] * (count or 1)
    count = count or len(share)
    share = share[:count]
    return [f"cuda:{share[index * len(share) // count]}" for index in range(count)]


def make_workers(names: Sequence[DeviceName]) -> list[Worker]:
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise InputError(f"devices={names!r} must be a list, such as ['cuda:0', 'cuda:1'].")
    devices = [_parse(name) for name in names]
    if all(device.type == "cpu" for device in devices):
        return [Worker(SimulatedDevice(index)) for index in range(len(devices))]
    if any(device.type != "cuda" for device in devices):
        raise InputError(f"devices={names!r} must be all CUDA devices, or all 'cpu'.")
    return [Worker(_gpu(_gpu_index(device))) for device in devices]


def _parse(name: DeviceName) -> torch.device:
    try:
        if isinstance(name, int):
            return torch.device("cuda", name)
        return torch.device(name)
    except (RuntimeError, TypeError):
        raise InputError(f"devices: {name!r} is not a device; use 'cuda:N' or 'cpu'.") from None


def _gpu_index(device: torch.device) -> int:
    visible = torch.cuda.device_count()
    if (device.index or 0) >= visible:
        raise InputError(
            f"devices: {device} does not exist, as this process sees {visible} GPU(s). "
            "Check CUDA_VISIBLE_DEVICES, or use 'cpu' for simulated devices."
        )
    if device.index is None:
        return torch.cuda.current_device()
    return device.index
