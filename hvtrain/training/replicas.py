"""Before training, prove that the ranks which share weights can sum their gradients."""

import os
import socket

import torch
from torch import Tensor

from hvtrain.comm.group import Group
from hvtrain.comm.mesh import Mesh
from hvtrain.control.processes import delay_aborts
from hvtrain.errors import InputError, TrainingFault, shared
from hvtrain.optim.buckets import BUCKET_BYTES
from hvtrain.report import make_report

_TRIAL_ELEMENTS = 2**16
_WARM_UP_RATIO = 8  # from one size that is tried to the next


def try_allreduce(mesh: Mesh, groups: list[Group], devices: list[torch.device]) -> None:
    """Every rank calls this, with its own groups in an order that all share."""
    groups = [g for g in groups if g.size > 1]
    if mesh.tensor_ranks > 1:
        groups.append(mesh.open_tensor_group())
    gpus = [d for d in devices if d.type == "cuda"]
    if mesh.backend.reduces_over_nccl and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        require_own_gpus(
            mesh, groups, [str(torch.cuda.get_device_properties(d).uuid) for d in gpus]
        )
    # Under Gloo, Horovod's thread aborts the process if a member of one of its groups dies.
    if (gpus and groups) or mesh.backend.exit_ends_other_groups:
        delay_aborts()
    # Each device, because each has a communicator of its own.
    trials = [(group, device) for group in groups for device in devices]
    wrong = sum(group.count_wrong_sums(device, _TRIAL_ELEMENTS) for group, device in trials)
    if ranks := [rank for rank, found in enumerate(mesh.world.gather(wrong)) if found]:
        message = "a trial allreduce gave a wrong sum, before training began."
        advice = "Run `hvtrain doctor` under the launcher to find the faulty transport."
        raise TrainingFault(
            make_report("transfer-corrupt", message, advice, step=0, ranks=ranks, phase="set-up")
        )


def warm_up(group: Group, weights: list[Tensor], *, gathers: bool) -> None:
    """NCCL picks an algorithm by a collective's size, and allocates for each at its first use.

    That must happen now, and not when the activations have filled the card.
    """
    if group.size == 1:
        return
    trained = [weight for weight in weights if weight.is_cuda and weight.requires_grad]
    for device in dict.fromkeys(weight.device for weight in trained):
        sizes = [weight.numel() for weight in trained if weight.device == device]
        # A bucket closes with the weight that fills it, and bfloat16 may be summed as float32.
        elements = min(sum(sizes), BUCKET_BYTES // 2 + max(sizes))
        while elements:
            zeros = torch.zeros(elements, device=device)
            group.allreduce(zeros, f"hvtrain.warm-up.{elements}")()
            if gathers:
                rows = torch.zeros(group.size, -(-elements // group.size), device=device)
                group.reduce_scatter(rows, f"hvtrain.warm-up.rows.{elements}")()
                group.allgather(rows[0])
            elements //= _WARM_UP_RATIO


def require_own_gpus(mesh: Mesh, groups: list[Group], gpus: list[str]) -> None:
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    held = mesh.world.gather([f"{host}/{gpu}" for gpu in gpus])
    peers = {rank for group in groups for rank in group.ranks} - {mesh.rank}
    sharers = [rank for rank in sorted(peers) if set(held[rank]) & set(held[mesh.rank])]
    for rank, others in enumerate(mesh.world.gather(sharers)):
        if others:
            raise shared(
                InputError(
                    f"Ranks {rank} and {others[0]} must sum their gradients, but share a GPU, "
                    "which NCCL refuses. Start at most one rank for each GPU, and check "
                    "CUDA_VISIBLE_DEVICES and `devices`."
                )
            )
