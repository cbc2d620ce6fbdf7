"""The loader's worker processes: they never hang a run, and never outlive it."""

import json
import os
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from hvtrain.uniter.data.workers import Workers
from tests.launch import RunningJob, launch

UNCHECKED = {"HVTRAIN_CHECK_STREAMS": "0"}


def allocate(shape, dtype):
    return torch.empty(shape, dtype=getattr(torch, dtype.name))


def command(data, folder, steps, *flags):
    run = ["-m", "hvtrain", "train", "--config", data / "pretrain.json", "--output_dir", folder]
    return [*run, "--num_train_steps", steps, *flags]


def test_results_come_in_order_and_arrays_as_tensors():
    with closing(Workers(np.arange, 2, allocate)) as workers:
        results = list(workers.map([3, 0, 500_000, 1], ahead=3))
    torch.testing.assert_close(results, [torch.arange(n) for n in (3, 0, 500_000, 1)])


def test_a_worker_that_is_killed_raises_an_error():
    workers = Workers(signal.raise_signal, 1, allocate)
    with closing(workers), pytest.raises(RuntimeError, match=r"status -9.*lower n_workers"):
        list(workers.map([signal.SIGKILL] * 3, ahead=2))


def test_no_worker_outlives_a_killed_rank(data, tmp_path):
    arguments = command(data, tmp_path, 10**6, "--n_workers", 2)
    with RunningJob("alone", 1, arguments, UNCHECKED) as job:
        job.wait_until(lambda: "validation" in job.output() or "validating" in job.output())
        assert len(job.pids()) == 3
        os.kill(job.process.pid, signal.SIGKILL)
        assert not job.wait(10).survivors


@pytest.mark.exhaustive
@pytest.mark.timeout(3100)
def test_a_thousand_validations_with_four_workers_end(data, tmp_path):
    flags = ["--n_workers", 4, "--valid_steps", 1, "--save_every", 1000, "--pipeline_stages", 2]
    launch("mpi", 2, *command(data, tmp_path, 1000, *flags), env=UNCHECKED, timeout=3000)
    record = json.loads(Path(tmp_path, "log/run.json").read_text())
    assert (record["finished"], len(record["validations"])) == (True, 1000)
