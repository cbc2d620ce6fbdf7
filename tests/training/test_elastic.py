"""Under torchrun's elastic restart, a job goes on without a lost host, and takes it back later."""

import random
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import hvtrain
from tests.launch import RunningJob, free_port, on_ranks
from tests.toys import assert_close, make_trainer, mlp, vector_batch

# Shorter than torchrun's own, which would wait half a minute for the lost host.
RENDEZVOUS = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"


def trainer_and_loader(**options):
    trainer = make_trainer(
        mlp(), pipeline={"devices": ["cpu"]}, optimizer=torch.optim.AdamW, **options
    )
    examples = TensorDataset(*vector_batch(0, 43))
    return trainer, hvtrain.init().loader(examples, 6, shuffle=True)


def train(folder, sharded):
    """It leaves a file for each step, named for the number of replicas, until told to `finish`."""
    job, folder = hvtrain.init(), Path(folder)
    options = {"output_dir": folder / "run", "save_every": 3, "shard_optimizer": sharded == "True"}
    trainer, loader = trainer_and_loader(**options)

    def on_step(result):
        (folder / f"{job.replicas}-{result.step}").touch()
        time.sleep(0.2)  # so that a host's start takes few steps, in which rounding could add up
        if (folder / "finish").exists():
            trainer.stop()

    trainer.fit(loader, 10**6, on_step)


def host(port, holds_the_rendezvous, arguments):
    options = [
        "--nnodes=1:2",
        "--nproc-per-node=1",
        "--max-restarts=9",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        f"--rdzv-conf={RENDEZVOUS},is_host={holds_the_rendezvous}",
        "--local-addr=127.0.0.1",
    ]
    command = ["-m", "torch.distributed.run", *options, "--no-python", sys.executable]
    # Without the first, torchrun never tells a host that joins later where rank 0 is.
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "HVTRAIN_CHECK_STREAMS": "0"}
    return RunningJob("alone", 1, [*command, *arguments], env)


def steps_with(replicas, folder):
    return sorted(int(path.name[2:]) for path in folder.glob(f"{replicas}-*"))


def trials():
    for seed in range(10):
        for sharded in (True, False):
            marks = [] if (seed, sharded) == (0, True) else [pytest.mark.exhaustive]
            yield pytest.param(seed, sharded, marks=marks)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("seed", "sharded"), list(trials()))
def test_a_host_that_is_lost_and_returns_changes_no_weight(seed, sharded, tmp_path):
    draw, port = random.Random(seed), free_port()
    arguments = on_ranks(train, tmp_path, sharded)

    def wait_for_steps(replicas):
        wanted = len(steps_with(replicas, tmp_path)) + draw.randint(4, 9)
        first.wait_until(lambda: len(steps_with(replicas, tmp_path)) >= wanted, timeout=180)

    with host(port, True, arguments) as first:
        with host(port, False, arguments):
            wait_for_steps(replicas=2)
            time.sleep(draw.uniform(0, 0.2))
        # Leaving that block has killed the second host's agent and its rank.
        wait_for_steps(replicas=1)
        with host(port, False, arguments) as second:
            wait_for_steps(replicas=2)
            (tmp_path / "finish").touch()
            endings = [first.wait(90), second.wait(90)]
    for ended in endings:
        assert (ended.returncode, ended.survivors) == (0, []), ended.output

    disturbed, _ = trainer_and_loader()
    disturbed.load(tmp_path / "run")
    assert disturbed.steps_done == steps_with(2, tmp_path)[-1] > steps_with(1, tmp_path)[-1]
    undisturbed, loader = trainer_and_loader()
    undisturbed.fit(loader, disturbed.steps_done)
    assert_close(disturbed.pipe.state_dict(), undisturbed.pipe.state_dict())
