"""Prove an installed Horovod by launching two ranks. Run as a script, this is one of them."""

import os
import sys

from hvtrain.cli.install_horovod.steps import PYTHON, Steps

_RANKS = 2
_TIMEOUT_SECONDS = 180  # generous, because a first import of torch from a network disk is slow


def prove_allreduce(controller: str, steps: Steps) -> None:
    horovodrun = [*PYTHON, "-m", "horovod.runner.launch", f"--{controller.lower()}"]
    steps.run(
        f"Checking a {_RANKS}-rank allreduce over {controller}",
        [*horovodrun, "-np", str(_RANKS), *PYTHON, __file__, controller],
        os.environ | {"OMP_NUM_THREADS": "1"},
        _TIMEOUT_SECONDS,
    )


def _run_rank(controller: str) -> None:
    if controller == "MPI":
        from mpi4py import MPI  # noqa: F401  It must share Horovod's MPI, so prove that too.
    import horovod.torch as hvd
    import torch

    hvd.init()
    devices = ["cpu"]
    if hvd.nccl_built() and torch.cuda.device_count() >= _RANKS:  # NCCL ranks can't share a GPU
        torch.cuda.set_device(hvd.local_rank())
        devices.append("cuda")
    expected = [float(sum(range(1, _RANKS + 1)))] * 4
    for device in devices:
        mine = torch.full((4,), hvd.rank() + 1.0, device=device)
        total = hvd.allreduce(mine, op=hvd.Sum, name=f"proof.{device}").tolist()
        if total != expected:
            sys.exit(f"The allreduce on {device} gave {total}, not {expected}.")
        print(f"The allreduce on {device} is right.")
    # One rank's shutdown can leave the other waiting for ever for a sum on its card.
    hvd.allreduce(torch.zeros(1, device="cpu"), name="proof.done")
    hvd.shutdown()


if __name__ == "__main__":
    _run_rank(sys.argv[1])
