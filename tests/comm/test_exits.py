"""A healthy job exits with 0, whichever rank finishes first."""

import random
import time
from pathlib import Path

import pytest

import hvtrain
from tests.launch import launch, on_ranks
from tests.toys import make_trainer, mlp, vector_batch

LAUNCHES = 50
# It is registered before torch and hvtrain are imported, so it runs after all their hooks.
_LIST_THREADS_AT_EXIT = """
import atexit, pathlib, threading

@atexit.register
def list_threads():
    names = [path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    for name in names + [thread.name for thread in threading.enumerate()]:
        print("thread at exit:", name, flush=True)

"""


def finish_apart(folder, seed):
    """The seed decides the layout, the job's last act, and which rank then lingers."""
    draw = random.Random(int(seed))
    job = hvtrain.init(stages=draw.choice([1, 2]))
    trainer = make_trainer(mlp(2), pipeline={"devices": ["cpu"]}, output_dir=folder, save_every=1)
    batches = [vector_batch(job.replica)]
    trainer.fit(batches, steps=2)
    last_acts = [
        lambda: None,
        lambda: trainer.step(*batches[0]),
        lambda: trainer.evaluate(batches),
        trainer.pipe.state_dict,
        job.barrier,
    ]
    draw.choice(last_acts)()
    Path(folder, f"finished-{job.rank}").touch()
    if job.rank == draw.randrange(job.size):
        time.sleep(draw.choice([0, 0.01, 0.1, 2]))


@pytest.mark.exhaustive
@pytest.mark.timeout(LAUNCHES * 240)
@pytest.mark.parametrize("launchers", [["mpi", "gloo"], ["torchrun"]], ids="-".join)
def test_many_launches_in_a_row_all_exit_with_0(launchers, tmp_path):
    """`make test-all` runs other tests beside it, which keep the machine busy."""
    failures = {}
    for seed in range(LAUNCHES):
        launcher = launchers[seed % len(launchers)]
        folder = tmp_path / str(seed)
        ended = launch(launcher, 2, *on_ranks(finish_apart, folder, seed), check=False)
        print(f"{launcher}, seed {seed}: status {ended.returncode}", flush=True)
        finished = list(folder.glob("finished-*"))
        if ended.returncode != 0 or len(finished) != 2 or list(folder.glob("faults/*")):
            failures[seed] = ended.output
    assert failures == {}


def test_no_thread_that_holds_tensors_outlives_the_exit_hooks(tmp_path):
    """One that asks for the GIL once Python is shutting down aborts the process."""
    option, program, *arguments = on_ranks(finish_apart, tmp_path, 0)
    ended = launch("torchrun", 2, option, _LIST_THREADS_AT_EXIT + program, *arguments)
    assert "thread at exit: MainThread" in ended.output
    assert "thread at exit: hvtrain-joining" not in ended.output
    assert "thread at exit: hvtrain-save" not in ended.output
    # PyTorch keeps its default group, which has two on each rank, and which hvtrain never uses.
    assert ended.output.count("thread at exit: pt_gloo_runloop") <= 4, ended.output
